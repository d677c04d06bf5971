"""What a format is: one prompt layout and one head."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from turnout.heads.errors import BadRequest, InvalidRequest, Problem, TooManyTokens
from turnout.heads.formats.vocabulary import NoImages, Vocabulary
from turnout.heads.questions import Question, Request
from turnout.heads.segments import Segment

MAX_QUESTION_TOKENS = 32_768
MAX_REQUEST_TOKENS = 65_536

# The vocabulary matrix's weight and bias for some token ids.
OutputRows = Callable[[Sequence[int]], tuple[Tensor, Tensor]]
# By type of question: how a format words an outcome, given its name and its description.
OutcomeWordings = Mapping[str, Callable[[str, Any], str]]


@dataclass(frozen=True)
class Options:
    """A question's options as segments that do not see the state, so that their encodings can be cached."""

    key: bytes
    segments: list[Segment]
    tokens: int


@dataclass(frozen=True)
class Readout:
    """The segments whose reads answer one question."""

    question: Question
    segments: list[Segment]
    options: Options | None = None


class Renderer(Protocol):
    """A format's prompt layout, without its head."""

    max_options: int
    question_types: tuple[str, ...] = ("noul", "choice", "score")  # Those that it has a prompt for.
    reads_last_only: bool = True  # Whether it reads nothing but each segment's last token.
    two_way: bool = False
    questions_interact: bool = False  # Whether an answer may depend on the request's other questions, or on its name.
    no_images: NoImages | None = NoImages("it reads only text and JSON. Use a vision model.")
    max_images: int | None = None  # In one request, if its makers set a limit.

    @property
    def reads_images(self) -> bool:
        return self.no_images is None

    def take_images(self, vocabulary: Vocabulary) -> None:
        """A format whose prompt has a place for images calls this once. It then reads them if its base can."""
        self.no_images = vocabulary.images if isinstance(vocabulary.images, NoImages) else None

    def render(self, request: Request) -> Iterator[Readout]:
        """One readout for each question, in order. Questions that have one prompt share one list of segments."""


class Format(Renderer, Protocol):
    """A prompt layout, and the head that turns what is read from it into logits."""

    def move_to(self, device: torch.device, dtype: torch.dtype) -> None:
        """An encoder's format is told once where the encoder runs. A head with layers of its own goes there too."""
        return None

    def encode_options(self, vectors: Tensor) -> Tensor:
        """From the reads of a readout's `options` to what `logits` needs of them. The result is cached."""
        return vectors

    def logits(self, readout: Readout, vectors: Sequence[Tensor], options: Tensor | None) -> Tensor | Readout:
        """One logit for each of the question's outcomes, and last, if the head has it, one for "none of these".

        For a box, it is the numbers of `box_logits`.

        A format that needs a second round returns that round's readout instead.
        """

    def knows_image(self, readout: Readout, vectors: Sequence[Tensor]) -> bool:
        """False if the head can tell that the image, or what is asked of it, is unlike all that it learned from."""
        return True


def word_outcomes(question: Question, wordings: OutcomeWordings) -> list[str]:
    """The text that a prompt shows for each outcome, in order."""
    word = wordings[question.type]
    return [word(outcome, description) for outcome, description in question.described_outcomes().items()]


def render(format: Renderer, request: Request, max_tokens: int) -> tuple[list[Readout], int]:
    """The request's readouts and its count of tokens, or a refusal as soon as a limit is passed."""
    if request.has_images:
        _check_images(format, request)
    for name, question in request.questions.items():
        if question.needs_image and not request.assets_seen_by(question):
            raise BadRequest(
                f"questions.{name[:80]}: {question.type} questions need an image, and this one has none. "
                "Send it in `images`, or in `assets` with its reference in the state."
            )
        _check_question(format, name, question)
    readouts: list[Readout] = []
    total, counted = 0, set[bytes]()
    for name, readout in zip(request.questions, format.render(request), strict=True):
        check_length(name, readout, max_tokens)
        if not readouts or readout.segments is not readouts[-1].segments:
            total += _count(readout.segments, counted) + (readout.options.tokens if readout.options else 0)
        if total > MAX_REQUEST_TOKENS:
            raise TooManyTokens(
                f"state and questions come to at least {total:,} tokens; the limit is {MAX_REQUEST_TOKENS:,}. "
                "Ask the questions in several requests."
            )
        readouts.append(readout)
    return readouts, total


def _check_images(format: Renderer, request: Request) -> None:
    if format.no_images:
        raise format.no_images.refusal()
    count = len(request.images) + len(request.assets)
    if format.max_images is not None and count > format.max_images:
        raise BadRequest(f"The request has {count} images; this model reads at most {format.max_images}.")


def _check_question(format: Renderer, name: str, question: Question) -> None:
    if question.type not in format.question_types:
        raise BadRequest(f"questions.{name[:80]}: this model cannot answer a {question.type} question.")
    if question.has_options and question.outcome_count > format.max_options:
        message = f"This choice has {question.outcome_count:,} options; the limit is {format.max_options:,}"
        raise InvalidRequest([Problem(("questions", name, "criteria"), message, "too_long")])


def check_length(name: str, readout: Readout, max_tokens: int) -> None:
    if (tokens := max(segment.end for segment in readout.segments)) > max_tokens:
        raise TooManyTokens(f"state and questions.{name[:80]} come to {tokens:,} tokens; the limit is {max_tokens:,}.")


def _count(segments: Sequence[Segment], counted: set[bytes]) -> int:
    """Shared segments count once, but a repeated question's last one each time, which bounds their number."""
    counted.discard(segments[-1].key)
    total = 0
    for start in segments:
        segment: Segment | None = start
        while segment and segment.key not in counted:
            counted.add(segment.key)
            total += len(segment.tokens)
            segment = segment.parent
    return total
