"""From the evidence for each outcome to its logit. The weights are the same for every option, so order cannot count."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from turnout.heads.matching.scorers import Vector
from turnout.heads.questions import Question

SCORE_SCALE = 10.0  # Brings a scorer's estimate of a probability to where its weight is about 1.
LEAST_ESTIMATE = 0.02  # Added before taking its logarithm.
# For the first columns of `Evidence.learned`: the n-grams' estimate, the examples', and the logarithm of each.
USUAL_LEARNED_WEIGHTS = (0.2, 0.4, 0.1, 0.2)
N_GRAM_COLUMNS = (0, 2)


@dataclass(frozen=True)
class Evidence:
    """What is known of one request's outcomes."""

    matches: Vector  # [outcomes, kinds of match]. There are no kinds unless the outcomes are options.
    learned: Vector  # [outcomes, kinds of score]
    known: NDArray[np.bool_]  # [outcomes]: whether the cases listed it, so that its scores mean something.
    none_estimates: Vector  # [scorers]: that no option is right.

    @classmethod
    def of(
        cls, question: Question, matches: Vector, estimates: Vector, shares: Vector, columns: NDArray[np.int64]
    ) -> "Evidence":
        """`estimates` is [scorers, columns], and `shares` is each column's share of the labels.

        `columns` has each outcome's, or -1. The last column is for "no option is right".
        """
        own = estimates[:, columns]
        learned = [*(own * SCORE_SCALE), *np.log(own.clip(0, 1) + LEAST_ESTIMATE)]
        if not question.has_options:  # The outcomes are in order, so a level near the likely ones is likely too.
            levels, weights = np.arange(len(columns)), own.clip(0, 1).sum(0) + 1e-6
            distances = (levels - levels @ weights / weights.sum()) / max(len(columns) - 1, 1)
            learned += [-4 * distances**2, np.log(shares[columns] + LEAST_ESTIMATE)]
        return cls(matches, np.array(learned, np.float32).T, columns >= 0, estimates[:, -1] * SCORE_SCALE)

    @classmethod
    def of_mentions(cls, scores: Vector) -> "Evidence":
        """For a head that goes by nothing else. Every option is as good as new to it."""
        learned = np.zeros((len(scores), len(USUAL_LEARNED_WEIGHTS)), np.float32)
        return cls(scores[:, None], learned, np.zeros(len(scores), np.bool_), np.zeros(0, np.float32))

    @property
    def of_known(self) -> Vector:
        """[outcomes, kinds]: all that counts for an outcome that the cases listed."""
        return np.concatenate([self.learned, self.matches], axis=1)

    def among(self, chosen: NDArray[np.bool_]) -> "Evidence":
        return Evidence(self.matches[chosen], self.learned[chosen], self.known[chosen], self.none_estimates)

    def as_if_new(self) -> "Evidence":
        return replace(self, known=np.zeros_like(self.known))


@dataclass(frozen=True)
class Blend:
    for_new: Vector  # [kinds of match], for an option that no case listed.
    for_known: Vector  # [kinds of score + kinds of match]
    for_none: Vector  # For `none_signs`. Empty if the head does not say that no option is right.

    def logits(self, evidence: Evidence) -> Vector:
        """One for each outcome, and then, if it has weights for that, one for "no option is right"."""
        logits = self.outcome_logits(evidence)
        if not self.for_none.size:
            return logits
        return np.append(logits, _log_total(logits) + none_signs(evidence, logits) @ self.for_none)

    def outcome_logits(self, evidence: Evidence) -> Vector:
        if evidence.known.all():
            return evidence.of_known @ self.for_known
        # The matches alone settle how likely the new options are. The known ones share the rest by all the evidence.
        logits = evidence.matches @ self.for_new
        if evidence.known.any():
            of_known = evidence.of_known[evidence.known] @ self.for_known
            logits[evidence.known] = of_known - _log_total(of_known) + _log_total(logits[evidence.known])
        return logits


def none_signs(evidence: Evidence, logits: Vector) -> Vector:
    """What tells that no option is right: how weak the best one is. A new option's signs have weights of their own."""
    top = int(logits.argmax())
    if_new = np.append(np.float32(1), evidence.matches[top])
    if_known = np.concatenate([if_new, evidence.learned[top], evidence.none_estimates])
    if evidence.known[top]:
        return np.concatenate([np.zeros_like(if_new), if_known])
    return np.concatenate([if_new, np.zeros_like(if_known)])


def _log_total(logits: Vector) -> np.float32:
    return np.logaddexp.reduce(logits)
