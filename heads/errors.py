"""Failures that a user can act on. Each message names the value, the limit and the fix."""

from collections.abc import Sequence
from dataclasses import dataclass

Location = tuple[str | int, ...]


class TurnoutError(Exception):
    """The command line prints these without a traceback."""


@dataclass(frozen=True)
class Problem:
    loc: Location
    msg: str
    type: str


class InvalidRequest(TurnoutError):
    """The request breaks the schema, or a limit of the decider's head."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__("; ".join(f"{'.'.join(map(str, p.loc)) or 'request'}: {p.msg}" for p in problems))
        self.problems = problems


class BadRequest(TurnoutError):
    """The request is unreadable, or asks for a model or feature that is not served."""


class TooManyTokens(TurnoutError):
    """The request is longer than the context limit."""


class ImageTooLarge(TurnoutError):
    """An image, or all of a request's together, is over a limit on bytes, pixels or count."""


class Overloaded(TurnoutError):
    """The queue is full. The same request may succeed later."""


class OutOfMemory(TurnoutError):
    """The request does not fit on the device even when it runs alone."""


class NotFinite(TurnoutError):
    """The model produced NaN or infinity for this request."""


class LoadError(TurnoutError):
    """A model cannot be found, or cannot be run exactly."""
