"""Proper losses over a padded batch of questions. Logits are -inf where a question has no such outcome."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.heads.questions import Question
from turnout.training.cases.truth import Truth

BRIER_WEIGHT = 0.5


@dataclass(frozen=True)
class Target:
    """One labelled question."""

    kind: str
    count: int
    shares: dict[int, float]  # By the outcome's index. Empty if no option is right.
    weight: float

    @classmethod
    def of(cls, question: Question, truth: Truth, weight: float) -> "Target":
        outcomes = question.outcomes
        return cls(question.type, len(outcomes), {outcomes.index(o): p for o, p in truth.shares.items()}, weight)


@dataclass(frozen=True)
class Targets:
    shares: Tensor  # [questions, outcomes]
    weights: Tensor
    is_score: Tensor
    is_choice: Tensor

    @classmethod
    def of(cls, targets: Sequence[Target], device: torch.device) -> "Targets":
        shares = np.zeros((len(targets), max(target.count for target in targets)), dtype=np.float32)
        for row, target in enumerate(targets):
            for column, share in target.shares.items():
                shares[row, column] = share
        return cls(
            torch.from_numpy(shares).to(device),
            torch.tensor([target.weight for target in targets], device=device),
            *(torch.tensor([t.kind == kind for t in targets], device=device) for kind in ("score", "choice")),
        )

    @property
    def answerable(self) -> Tensor:
        return self.shares.sum(-1) > 0


def answer_loss(logits: Tensor, targets: Targets) -> Tensor:
    """For each question: log loss, Brier, and for a score the squared distance between the cumulative shares."""
    log_p = logits.log_softmax(-1)
    miss = log_p.exp() - targets.shares
    log_loss = -(targets.shares * log_p.masked_fill(targets.shares == 0, 0)).sum(-1)
    ordinal = miss.cumsum(-1).square().sum(-1) * targets.is_score
    return (log_loss + BRIER_WEIGHT * miss.square().sum(-1) + ordinal) * targets.answerable


def none_loss(logits: Tensor, none: Tensor, is_none: Tensor) -> Tensor:
    """The log loss of "none of these" against all the options together."""
    return F.binary_cross_entropy_with_logits(none - logits.logsumexp(-1), is_none.float(), reduction="none")
