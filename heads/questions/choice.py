"""The choice among named options."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from turnout.heads.questions.base import Answer, Floats, LabelValue, QuestionType, clamp, label_text
from turnout.heads.questions.checks import MalformedAnswer, checked_probabilities, is_likeliest, only_fields
from turnout.heads.questions.content import FIRST_BAD_ITEM_ONLY, Content
from turnout.heads.questions.edges import Edges


class Choice(QuestionType):
    """One of several named options."""

    type: Literal["choice"]
    criteria: Annotated[dict[str, Content | None], FIRST_BAD_ITEM_ONLY] = Field(min_length=1)

    has_options: ClassVar[bool] = True

    @property
    def outcomes(self) -> list[str]:
        """Sorted, so that the caller's order never reaches the model."""
        return sorted(self.criteria)

    @property
    def outcome_count(self) -> int:
        return len(self.criteria)

    def described_outcomes(self) -> dict[str, Content | None]:
        return {name: self.criteria[name] for name in self.outcomes}

    def in_reverse(self) -> tuple[Self, dict[str, str]]:
        """Options are sorted by name, so only new names change their order. Each gets a number in front."""
        digits = len(str(self.outcome_count))
        renamed = {name: f"{place:0{digits}} {name}" for place, name in enumerate(reversed(self.outcomes), 1)}
        criteria = {new_name: self.criteria[name] for name, new_name in renamed.items()}
        return self.model_copy(update={"criteria": criteria}), renamed

    def outcome_of(self, label: LabelValue) -> str | None:
        text = label_text(label)
        return text if label is not None and text in self.criteria else None

    def label_of(self, outcome: str) -> str:
        return outcome

    def answer(self, probabilities: Floats, none: float | None = None, edges: Edges | None = None) -> Answer:
        outcomes, count, top = self.outcomes, self.outcome_count, int(probabilities.argmax())
        # TypeSafe's definition: 0 if all the options are equally likely, and 1 if one is certain.
        confidence = (count * probabilities[top] - 1) / (count - 1) if count > 1 else 1
        by_option = dict(zip(outcomes, probabilities.tolist(), strict=True))
        answer = {
            "type": "choice",
            "choice": outcomes[top],
            "confidence": clamp(confidence, 1),
            "probabilities": self.criteria | by_option,  # In the caller's order.
        }
        return answer if none is None else answer | {"x_none": none}

    def _given_shares(self, answer: Answer) -> dict[str, float]:
        if "probabilities" not in answer and answer["choice"] in self.criteria:
            return {name: float(name == answer["choice"]) for name in self.outcomes}
        return super()._given_shares(answer)

    def top_in(self, answer: Answer) -> str:
        # A server that rounds may show a tie where it had a winner.
        return answer["choice"] if "choice" in answer else super().top_in(answer)

    def _checked_opinion(self, answer: Answer) -> Answer:
        shares, choice = checked_probabilities(self.outcomes, answer), answer.get("choice")
        if not isinstance(choice, str) or choice not in self.criteria:
            raise MalformedAnswer("the choice is not one of the options")
        if shares and not is_likeliest(choice, shares):
            raise MalformedAnswer("the choice is not the option with the highest probability")
        return only_fields(answer, "type", "choice", "confidence", "probabilities")

    def renamed_options(self, other: QuestionType) -> dict[str, str]:
        assert isinstance(other, Choice)
        return dict(zip(self.criteria, other.criteria, strict=True))

    def restated(self, answer: Answer, asked: QuestionType) -> Answer:
        own_names, restated = asked.renamed_options(self), dict(answer)
        if "choice" in answer:
            restated["choice"] = own_names[answer["choice"]]
        if "probabilities" in answer:
            restated["probabilities"] = {own_names[name]: share for name, share in answer["probabilities"].items()}
        return restated
