"""Nothing attends to the last layer's output, so its MLP matters only where a row is read."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn


class _Current(threading.local):
    """Two passes may be in the same module at once."""

    mlp: nn.Module | None = None
    rows: Tensor
    count: int


_current, _hooking, _hooked = _Current(), threading.Lock(), WeakSet[nn.Module]()


@contextmanager
def only_at(mlp: nn.Module, rows: Tensor, count: int) -> Iterator[None]:
    """Within this, and on this thread, `mlp` runs on `rows` of its `count`, and gives zeros for the others."""
    with _hooking:
        if mlp not in _hooked:
            _hooked.add(mlp)
            mlp.register_forward_pre_hook(_narrow)
            mlp.register_forward_hook(_widen)
    rows = rows if len(rows) else rows.new_zeros(1)  # Not every kernel takes an empty input.
    _current.mlp, _current.rows, _current.count = mlp if len(rows) < count else None, rows, count
    try:
        yield
    finally:
        _current.mlp = None


def _narrow(mlp: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    return inputs[0].index_select(1, _current.rows) if mlp is _current.mlp else None


def _widen(mlp: nn.Module, _: Any, output: Tensor) -> Tensor:
    if mlp is not _current.mlp:
        return output
    return output.new_zeros(1, _current.count, output.shape[-1]).index_copy_(1, _current.rows, output)
