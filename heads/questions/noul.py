"""The yes/no question. The hosted APIs call it a noul."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator
from pydantic_core import PydanticCustomError

from turnout.heads.questions.base import Answer, Floats, LabelValue, QuestionType, auroc
from turnout.heads.questions.checks import check_number, only_fields
from turnout.heads.questions.content import FIRST_BAD_ITEM_ONLY, Content
from turnout.heads.questions.edges import Edges

OUTCOME_OF_LABEL = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}


class Noul(QuestionType):
    """A yes/no question."""

    type: Literal["noul"]
    criteria: Annotated[dict[Literal["true", "false"], Content | None], FIRST_BAD_ITEM_ONLY] | None = None

    lists_outcomes: ClassVar[bool] = False
    figure_names: ClassVar[tuple[str, ...]] = ("recall", "false_alarms", "auroc")

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if self.instructions is None and not self.sides:
            raise PydanticCustomError(
                "empty_noul", "A yes/no question needs instructions, or a true or false criterion"
            )
        return self

    @property
    def outcomes(self) -> list[str]:
        return ["false", "true"]

    @property
    def outcome_count(self) -> int:
        return 2

    def described_outcomes(self) -> dict[str, Content | None]:
        given = self.criteria or {}
        return {"false": given.get("false"), "true": given.get("true")}

    @property
    def sides(self) -> dict[str, Any]:
        given = self.criteria or {}
        both = {"Yes": given.get("true"), "No": given.get("false")}
        return {word: side for word, side in both.items() if side is not None}

    def outcome_of(self, label: LabelValue) -> str | None:
        return OUTCOME_OF_LABEL.get(str(label).lower())

    def label_of(self, outcome: str) -> bool:
        return outcome == "true"

    def in_words(self, outcome: str) -> str:
        return "yes" if self.label_of(outcome) else "no"

    def answer(self, probabilities: Floats, none: float | None = None, edges: Edges | None = None) -> Answer:
        return {"type": "noul", "noul": float(probabilities[1])}

    def _given_shares(self, answer: Answer) -> dict[str, float]:
        return {"false": 1 - answer["noul"], "true": answer["noul"]}

    def _checked_opinion(self, answer: Answer) -> Answer:
        check_number(answer.get("noul"), "a probability", most=1)
        return only_fields(answer, "type", "noul")

    def brier(self, probabilities: Floats, shares: Floats) -> float:
        """For two outcomes it is usual to count the miss once."""
        return super().brier(probabilities, shares) / 2

    @classmethod
    def figures(
        cls, probabilities: Sequence[Floats], truths: Sequence[str | None], weights: Floats
    ) -> dict[str, float | None]:
        p_no, p_yes = np.array(probabilities).T
        is_yes = np.array([truth == "true" for truth in truths])

        def share_answered_yes(among: NDArray[np.bool_]) -> float | None:
            return float(np.average((p_yes > p_no)[among], weights=weights[among])) if among.any() else None

        return {
            "recall": share_answered_yes(is_yes),
            "false_alarms": share_answered_yes(~is_yes),
            "auroc": auroc(p_yes, is_yes, weights),
        }
