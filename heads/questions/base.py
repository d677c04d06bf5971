"""What every type of question does: its outcomes, labels, answer, loss and figures."""

import math
import reprlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from turnout.heads.questions.checks import MalformedAnswer
from turnout.heads.questions.content import Content, Schema
from turnout.heads.questions.edges import Edges

if TYPE_CHECKING:  # Reading a request must not wait for torch.
    from torch import Tensor

Floats = NDArray[np.float64]
Answer = dict[str, Any]  # As it goes on the wire.
LabelValue = str | bool | int | dict[str, float] | None  # As a case has it.

BRIER_WEIGHT = 0.5


class QuestionType(Schema):
    """A question has a few named outcomes. Logits and probabilities are always in the order of `outcomes`."""

    type: str
    instructions: Content | None = None

    # Whether the outcomes are options: the caller names them, their order means nothing, and none may be right.
    has_options: ClassVar[bool] = False
    # Whether the caller supplies the outcomes, so that a prompt has to list them.
    lists_outcomes: ClassVar[bool] = True
    # Whether a label names one of `outcomes`. If not, it has no soft form, and `agree` says if an answer is right.
    labels_are_outcomes: ClassVar[bool] = True
    needs_image: ClassVar[bool] = False
    varying_part: ClassVar[str] = "criteria"  # What messages call `unlisted_criteria`.
    figure_names: ClassVar[tuple[str, ...]] = ()  # The keys of `figures`.

    # Outcomes

    @property
    @abstractmethod
    def outcomes(self) -> list[str]: ...

    @property
    @abstractmethod
    def outcome_count(self) -> int: ...

    @abstractmethod
    def described_outcomes(self) -> dict[str, Content | None]:
        """The outcomes in order, each with what the criteria say of it."""

    @property
    def sides(self) -> dict[str, Any]:
        """Criteria that a prompt shows with the instructions, and not as a list, by the word that leads each."""
        return {}

    @property
    def unlisted_criteria(self) -> Any:
        """For a type that lists no outcomes: what may change while the wording stays the same."""
        return self.sides

    def wording(self) -> list[Any]:
        """What makes it this question. Two questions with the same wording differ at most in their criteria."""
        return [self.type, self.instructions, None]

    def in_reverse(self) -> tuple[Self, dict[str, str]] | None:
        """The question with its outcomes shown in reverse, and each outcome's name there. None if that cannot be."""
        return None

    # Labels

    def outcome_of(self, label: LabelValue) -> str | None:
        """The outcome that a label names, if it names one."""
        text = label_text(label)
        return text if label is not None and text in self.outcomes else None

    @abstractmethod
    def label_of(self, outcome: str) -> LabelValue: ...

    def in_words(self, outcome: str) -> str:
        """As people read and write it, in a report or in a table."""
        return outcome

    def describe_labels(self) -> str:
        """Ends a sentence such as "The label is not ..."."""
        return f"one of {reprlib.repr(self.outcomes)}"

    def agree(self, outcome: str | None, other: str | None) -> bool:
        """Whether two results of `outcome_of` or `top_in` count as the same answer."""
        return outcome == other

    # Answers

    def split_logits(self, logits: Floats) -> tuple[Floats, Edges | None]:
        """What a format returned, as the outcomes' logits and, for a box, its edges."""
        return logits, None

    @abstractmethod
    def answer(self, probabilities: Floats, none: float | None = None, edges: Edges | None = None) -> Answer:
        """Every field is derived from the very numbers that are sent, which are not rounded.

        `none` is the probability that no option is right, from a head that has one. `edges` are a box's.
        """

    def shares_in(self, answer: Answer) -> dict[str, float]:
        """Any server's answer as a probability for each outcome. Raises a built-in error if it is no such answer."""
        given = self._given_shares(answer)
        total = sum(given.values())
        if not (min(given.values()) >= 0 and 0 < total < math.inf):
            raise ValueError("the probabilities are not a distribution")
        return {outcome: share / total for outcome, share in given.items()}

    def _given_shares(self, answer: Answer) -> dict[str, float]:
        return {outcome: answer["probabilities"][outcome] for outcome in self.outcomes}

    def top_in(self, answer: Answer) -> str:
        shares = self.shares_in(answer)
        return max(shares, key=shares.__getitem__)

    def probability_in(self, answer: Answer) -> float:
        """The probability that an answer gives itself of being right."""
        return self.shares_in(answer)[self.top_in(answer)]

    def read_opinion(self, answer: Answer) -> Answer | None:
        """Checks another server's answer, and keeps only what it thinks, since other fields may repeat the request.

        None is a sound answer that gives no label: a refusal, or a score without probabilities.
        """
        if answer.get("type") == "refusal":
            return None
        if answer.get("type") != self.type:
            raise MalformedAnswer(f"the answer to a {self.type} question is of another type")
        return self._checked_opinion(answer)

    @abstractmethod
    def _checked_opinion(self, answer: Answer) -> Answer | None: ...

    def renamed_options(self, other: "QuestionType") -> dict[str, str]:
        """`other` is this question with some of its text changed. Each option's name there, by its name here."""
        return {}

    def restated(self, answer: Answer, asked: "QuestionType") -> Answer:
        """An answer to `asked`, which is this question with some of its text changed, in this question's words."""
        return dict(answer)

    # Training and judging

    @classmethod
    def loss(cls, log_p: "Tensor", shares: "Tensor") -> "Tensor":
        """A proper loss for each row of [questions, outcomes]: log loss, Brier, and the type's own term."""
        miss = log_p.exp() - shares
        log_loss = -(shares * log_p.masked_fill(shares == 0, 0)).sum(-1)
        own = cls._own_loss(miss)
        return log_loss + BRIER_WEIGHT * miss.square().sum(-1) + own

    @classmethod
    def _own_loss(cls, miss: "Tensor") -> "Tensor | float":
        return 0.0

    def brier(self, probabilities: Floats, shares: Floats) -> float:
        return float(np.square(probabilities - shares).sum())

    @classmethod
    def figures(
        cls, probabilities: Sequence[Floats], truths: Sequence[str | None], weights: Floats
    ) -> dict[str, float | None]:
        """The report's figures that only this type has, over some answers and their true outcomes."""
        return {}


def label_text(label: LabelValue) -> str:
    """A boolean is spelt as in JSON."""
    return str(label).lower() if isinstance(label, bool) else str(label)


def clamp(value: Any, most: int) -> float:
    return float(min(max(value, 0), most))


def auroc(scores: Floats, positive: NDArray[np.bool_], weights: Floats) -> float | None:
    """The chance that a positive scores above a negative. None unless there are both."""
    if positive.all() or not positive.any():
        return None
    from sklearn.metrics import roc_auc_score  # It takes half a second, and only reports need it.

    return float(roc_auc_score(positive, scores, sample_weight=weights))
