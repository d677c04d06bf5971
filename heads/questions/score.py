"""The score on ordered levels."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from turnout.heads.questions.base import Answer, Floats, QuestionType, clamp
from turnout.heads.questions.checks import (
    ROUNDING,
    MalformedAnswer,
    check_number,
    checked_probabilities,
    is_likeliest,
    only_fields,
)
from turnout.heads.questions.content import FIRST_BAD_ITEM_ONLY, Content, as_text
from turnout.heads.questions.edges import Edges

if TYPE_CHECKING:
    from torch import Tensor

MAX_SCORE_LEVELS = 10


class Score(QuestionType):
    """A position on ordered levels, lowest first."""

    type: Literal["score"]
    criteria: Annotated[list[Content], FIRST_BAD_ITEM_ONLY] = Field(min_length=1, max_length=MAX_SCORE_LEVELS)

    @property
    def outcomes(self) -> list[str]:
        return [str(level) for level in range(len(self.criteria))]

    @property
    def outcome_count(self) -> int:
        return len(self.criteria)

    def described_outcomes(self) -> dict[str, Content | None]:
        return dict(zip(self.outcomes, self.criteria, strict=True))

    def wording(self) -> list[Any]:
        """Other levels make another scale, and so another question."""
        return [self.type, self.instructions, self.criteria]

    def in_reverse(self) -> tuple[Self, dict[str, str]]:
        renamed = dict(zip(reversed(self.outcomes), self.outcomes, strict=True))
        return self.model_copy(update={"criteria": self.criteria[::-1]}), renamed

    def label_of(self, outcome: str) -> int:
        return int(outcome)

    def in_words(self, outcome: str) -> str:
        return as_text(self.criteria[int(outcome)])

    def answer(self, probabilities: Floats, none: float | None = None, edges: Edges | None = None) -> Answer:
        count = self.outcome_count
        levels = np.arange(count)
        # TypeSafe's definition: the mean distance from the likeliest level, against that of an even spread.
        spread, even_spread = probabilities @ abs(levels - int(probabilities.argmax())), (count * count // 4) / count
        confidence = 1 - spread / even_spread if count > 1 else 1
        return {
            "type": "score",
            "score": clamp(probabilities @ levels, count - 1),
            "confidence": clamp(confidence, 1),
            "legend": self.described_outcomes(),
            "probabilities": dict(zip(self.outcomes, probabilities.tolist(), strict=True)),
        }

    def _checked_opinion(self, answer: Answer) -> Answer | None:
        shares, score = checked_probabilities(self.outcomes, answer), answer.get("score")
        levels = range(self.outcome_count)
        check_number(score, "a score", most=levels[-1])
        if shares is None:
            return None
        # Most servers give the expected level, and some the likeliest.
        expected = sum(level * shares[str(level)] for level in levels)
        is_expected = abs(answer["score"] - expected) <= ROUNDING * (1 + sum(levels))
        if not is_expected and not is_likeliest(f"{score:g}", shares):
            raise MalformedAnswer("the score does not follow from the probabilities")
        return only_fields(answer, "type", "score", "confidence", "probabilities")

    def restated(self, answer: Answer, asked: QuestionType) -> Answer:
        return answer | {"legend": self.described_outcomes()} if "legend" in answer else dict(answer)

    @classmethod
    def _own_loss(cls, miss: "Tensor") -> "Tensor":
        """The squared distance between the cumulative shares, so that a near miss costs less than a far one."""
        return miss.cumsum(-1).square().sum(-1)
