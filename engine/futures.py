"""Giving a future its outcome when another thread may cancel or fail it at any moment. The first outcome stands."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


def settle(future: Future[T], compute: Callable[[], T]) -> None:
    """Give `future` the result of `compute`, or its exception. If the future is already done, nothing is computed."""
    if future.done():
        return
    try:
        result = compute()
    except Exception as error:
        fail(future, error)
    else:
        with suppress(InvalidStateError):
            future.set_result(result)


def fail(future: Future[Any], error: BaseException) -> None:
    with suppress(InvalidStateError):
        future.set_exception(error)
