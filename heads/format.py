"""What a format is: one prompt layout and one head."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from turnout.heads.errors import InvalidRequest, Problem, TooManyTokens
from turnout.heads.questions import Choice, Question, Request
from turnout.heads.segments import Segment

MAX_QUESTION_TOKENS = 32_768
MAX_REQUEST_TOKENS = 65_536

# The vocabulary matrix's weight and bias for some token ids.
OutputRows = Callable[[Sequence[int]], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Readout:
    """The segments whose reads answer one question."""

    question: Question
    segments: list[Segment]


class Format(Protocol):
    max_options: int

    def render(self, request: Request) -> Iterator[Readout]:
        """One readout for each question, in order. None depends on the other questions, or on its name."""

    def logits(self, readout: Readout, vectors: Sequence[Tensor]) -> Tensor:
        """From each segment's reads to one logit for each of the question's outcomes."""


def render(format: Format, request: Request, max_tokens: int) -> tuple[list[Readout], int]:
    """The request's readouts and its count of tokens, or a refusal as soon as a limit is passed."""
    for name, question in request.questions.items():
        if isinstance(question, Choice) and len(question.criteria) > format.max_options:
            message = f"This choice has {len(question.criteria):,} options; the limit is {format.max_options:,}"
            raise InvalidRequest([Problem(("questions", name, "choice", "criteria"), message, "too_long")])
    readouts, total, counted = [], 0, set[bytes]()
    for name, readout in zip(request.questions, format.render(request), strict=True):
        if (tokens := _count(readout.segments, set())) > max_tokens:
            raise TooManyTokens(
                f"state and questions.{name[:80]} come to {tokens:,} tokens; the limit is {max_tokens:,}."
            )
        total += _count(readout.segments, counted)
        if total > MAX_REQUEST_TOKENS:
            raise TooManyTokens(
                f"state and questions come to at least {total:,} tokens; the limit is {MAX_REQUEST_TOKENS:,}. "
                "Ask the questions in several requests."
            )
        readouts.append(readout)
    return readouts, total


def _count(segments: Iterable[Segment], counted: set[bytes]) -> int:
    """Shared ancestors count once. A repeated question counts each time, which bounds their number."""
    total = 0
    for segment in segments:
        total += len(segment.tokens)
        ancestor = segment.parent
        while ancestor and ancestor.key not in counted:
            counted.add(ancestor.key)
            total += len(ancestor.tokens)
            ancestor = ancestor.parent
    return total
