"""Proper losses over a padded batch of questions. Logits are -inf where a question has no such outcome."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.heads.questions import QUESTION_TYPES, Question
from turnout.training.cases.truth import Truth


@dataclass(frozen=True)
class Target:
    """One labelled question."""

    kind: str  # The question's type.
    count: int  # Of its outcomes.
    shares: dict[int, float]  # By the outcome's index. Empty if no option is right.
    weight: float

    @classmethod
    def of(cls, question: Question, truth: Truth, weight: float) -> "Target":
        outcomes = question.outcomes
        return cls(question.type, len(outcomes), {outcomes.index(o): p for o, p in truth.shares.items()}, weight)


@dataclass(frozen=True)
class Targets:
    shares: Tensor  # [questions, outcomes]
    weights: Tensor  # [questions]
    rows_of_kind: dict[str, Tensor]  # For each type that occurs, a mask [questions].
    has_options: Tensor  # [questions]

    @classmethod
    def of(cls, targets: Sequence[Target], device: torch.device) -> "Targets":
        shares = np.zeros((len(targets), max(target.count for target in targets)), dtype=np.float32)
        for row, target in enumerate(targets):
            for column, share in target.shares.items():
                shares[row, column] = share
        kinds = [target.kind for target in targets]
        return cls(
            torch.from_numpy(shares).to(device),
            torch.tensor([target.weight for target in targets], device=device),
            {kind: torch.tensor([own == kind for own in kinds], device=device) for kind in dict.fromkeys(kinds)},
            torch.tensor([QUESTION_TYPES[kind].has_options for kind in kinds], device=device),
        )

    @property
    def answerable(self) -> Tensor:
        return self.shares.sum(-1) > 0


def answer_loss(logits: Tensor, targets: Targets) -> Tensor:
    """[questions]: each one's loss by its own type, and zero where no option is right."""
    log_p = logits.log_softmax(-1)
    by_kind = [QUESTION_TYPES[kind].loss(log_p, targets.shares) * rows for kind, rows in targets.rows_of_kind.items()]
    return torch.stack(by_kind).sum(0) * targets.answerable


def none_loss(logits: Tensor, none: Tensor, is_none: Tensor) -> Tensor:
    """The log loss of "none of these" against all the options together."""
    return F.binary_cross_entropy_with_logits(none - logits.logsumexp(-1), is_none.float(), reduction="none")
