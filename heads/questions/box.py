"""The box question: where in an image something is."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from turnout.heads.questions.base import Answer, Floats, LabelValue, QuestionType
from turnout.heads.questions.checks import MalformedAnswer, check_number, only_fields
from turnout.heads.questions.content import Content, as_text
from turnout.heads.questions.edges import MIN_OVERLAP, Edges

MISS, HIT = "miss", "hit"
MIN_CHANCE = 1e-9  # Keeps the logit of a confidence of 0 or 1 finite.
MIN_SIDE = 1e-4  # Of an answer, as a fraction of the image's side.
SHOWN_DECIMALS = 4


def box_logits(edges: Sequence[float], confidence: float) -> list[float]:
    """What a format's `logits` returns for a box, as a tensor.

    `edges` are top, bottom, left and right. `confidence` is the chance that their IoU with the true box is 0.5 or more.
    """
    chances = (1 - confidence, confidence)
    return [*edges, *(math.log(max(chance, MIN_CHANCE)) for chance in chances)]


class Box(QuestionType):
    """A rectangle around what the instructions name. There is always one, so a caller asks apart whether it is there.

    Its probabilities are of the two things that may become of an answer: it misses the true box, or hits it. So
    temperatures and thresholds work as they do for any other question. What a label or an answer names, though, is a
    rectangle. `outcome_of` and `top_in` give that as text, and only `agree` can compare two of them.
    """

    type: Literal["box"]
    criteria: None = Field(default=None, exclude=True)  # It has none, and refuses any.

    lists_outcomes: ClassVar[bool] = False
    labels_are_outcomes: ClassVar[bool] = False
    needs_image: ClassVar[bool] = True
    varying_part: ClassVar[str] = "instructions"

    @property
    def outcomes(self) -> list[str]:
        return [MISS, HIT]

    @property
    def outcome_count(self) -> int:
        return 2

    def described_outcomes(self) -> dict[str, Content | None]:
        return dict.fromkeys(self.outcomes)

    def wording(self) -> list[Any]:
        """The instructions name a target, which often changes with each request, as a choice's options may."""
        return [self.type, None, None]

    @property
    def unlisted_criteria(self) -> Any:
        return self.instructions

    def outcome_of(self, label: LabelValue) -> str | None:
        edges = Edges.read(label)
        return edges.as_text() if edges else None

    def label_of(self, outcome: str) -> LabelValue:
        return None if outcome in self.outcomes else Edges.from_text(outcome).as_json()

    def in_words(self, outcome: str) -> str:
        if outcome in self.outcomes:
            return outcome
        return as_text({side: round(edge, SHOWN_DECIMALS) for side, edge in Edges.from_text(outcome).as_json().items()})

    def describe_labels(self) -> str:
        return 'a box: {"top", "bottom", "left", "right"} as fractions from 0 to 1, with top < bottom and left < right'

    def agree(self, outcome: str | None, other: str | None) -> bool:
        if outcome is None or other is None:
            return False
        return Edges.from_text(outcome).overlap(Edges.from_text(other)) >= MIN_OVERLAP

    def split_logits(self, logits: Floats) -> tuple[Floats, Edges]:
        top, bottom, left, right = logits[:4].tolist()
        return logits[4:], Edges(*_ordered(top, bottom), *_ordered(left, right))

    def answer(self, probabilities: Floats, none: float | None = None, edges: Edges | None = None) -> Answer:
        assert edges is not None
        return {"type": "box", "box": edges.as_json(), "confidence": float(probabilities[1])}

    def _given_shares(self, answer: Answer) -> dict[str, float]:
        """A box with no confidence is taken as sure, as is a choice with no probabilities."""
        confidence = 1.0 if answer.get("confidence") is None else answer["confidence"]
        return {MISS: 1 - confidence, HIT: confidence}

    def top_in(self, answer: Answer) -> str:
        if (outcome := self.outcome_of(answer["box"])) is None:
            raise ValueError("the box is no rectangle in the image")
        return outcome

    def probability_in(self, answer: Answer) -> float:
        return self.shares_in(answer)[HIT]

    def _checked_opinion(self, answer: Answer) -> Answer:
        if Edges.read(answer.get("box")) is None:
            raise MalformedAnswer("the box is no rectangle in the image")
        if answer.get("confidence") is not None:
            check_number(answer["confidence"], "a confidence", most=1)
        return only_fields(answer, "type", "box", "confidence")

    def brier(self, probabilities: Floats, shares: Floats) -> float:
        """For two outcomes it is usual to count the miss once."""
        return super().brier(probabilities, shares) / 2


def _ordered(start: float, end: float) -> tuple[float, float]:
    """Two opposite edges, inside the image and apart. Edges that cross become a sliver around their midpoint."""
    start, end = max(start, 0.0), min(end, 1.0)
    if end - start >= MIN_SIDE:
        return start, end
    start = min(max((start + end - MIN_SIDE) / 2, 0.0), 1 - MIN_SIDE)
    return start, min(start + MIN_SIDE, 1.0)
