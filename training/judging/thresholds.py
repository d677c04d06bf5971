"""The lowest threshold whose accepted answers err at most so often, with 95% confidence."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from turnout.heads.questions import Floats
from turnout.training.judging.bounds import RISK, Sample, assisted_bound, labels_needed

CANDIDATES = 100
STARTS = (1.4, 3, 6)  # In multiples of the fewest labels that could pass.
# On an easy task, even the least sure answers leave the rate of errors low. But a decider that gives its own answer
# less than even odds has usually met something new, so under a strict promise that answer is never accepted.
LEAST_CERTAINTY, STRICT_ERROR = 0.5, 0.1
PROMISES = [thousandths / 1000 for thousandths in range(1, 501)]  # An error rate above a half is of no use.


class Evidence(Protocol):
    """What is known of the errors among the answers that clear a threshold."""

    @property
    def certainty(self) -> Floats: ...

    def worth(self, threshold: float) -> float: ...

    def upper_bound(self, threshold: float, risk: float) -> float: ...


@dataclass(frozen=True)
class Labels:
    certainty: Floats
    errors: Sample

    def above(self, threshold: float) -> Sample:
        return self.errors.where(self.certainty >= threshold)

    def worth(self, threshold: float) -> float:
        return self.above(threshold).worth

    def upper_bound(self, threshold: float, risk: float) -> float:
        return self.above(threshold).upper_bound(risk)

    def refutes(self, threshold: float, max_error: float) -> bool:
        return contradicts(self.above(threshold), max_error)


@dataclass(frozen=True)
class AssistedLabels:
    """True outcomes, set right by the upstream's opinions of many more requests."""

    opinions: Labels  # Its errors are disagreements.
    outcomes: Labels
    disagreed: NDArray[np.bool_]  # For each outcome: whether the upstream's answer differed from ours.

    @property
    def certainty(self) -> Floats:
        return self.opinions.certainty

    def worth(self, threshold: float) -> float:
        return self.outcomes.worth(threshold)

    def upper_bound(self, threshold: float, risk: float) -> float:
        return assisted_bound(self.opinions.above(threshold), *self._errors_by_side(threshold), risk)

    def refutes(self, threshold: float, max_error: float) -> bool:
        share, (if_disagreed, if_agreed) = self.opinions.above(threshold).rate, self._errors_by_side(threshold)
        many = self.worth(threshold) >= _many_labels(max_error)
        disagreed, agreed = (
            side.rate if many and len(side) else side.lower_bound() for side in (if_disagreed, if_agreed)
        )
        return share * disagreed + (1 - share) * agreed > max_error

    def _errors_by_side(self, threshold: float) -> tuple[Sample, Sample]:
        accepted, errors = self.outcomes.certainty >= threshold, self.outcomes.errors
        return errors.where(accepted & self.disagreed), errors.where(accepted & ~self.disagreed)

    def for_proof(self) -> Evidence:
        """People tend to check the requests on which the models disagree, and then the outcomes alone would mislead.

        Where they are a fair sample, they are used alone. Opinions cannot show how often both models are wrong, and at
        a low error rate that is most of the doubt, so they would only widen the bound.
        """
        least, most = replace(self.outcomes.errors, events=self.disagreed).interval()
        return self.outcomes if least <= self.opinions.errors.rate <= most else self


def falling_thresholds(certainty: Floats, count: int) -> Floats:
    """At most `count`, highest first, each accepting about the same number more. The last accepts everything."""
    return np.unique(np.quantile(certainty, np.linspace(0, 1, count, endpoint=False), method="lower"))[::-1]


class ThresholdSearch:
    """Fixed-sequence testing: from the highest threshold down, stopping at the first that fails.

    The first thresholds accept so few answers that one unlucky error would end the search. So it has
    three starts, each with a third of the risk, and a test that passes hands its risk on (Wiens's
    fallback procedure). The sequence and the starts depend on the certainties, never on the labels.
    """

    def __init__(self, evidence: Evidence, risk: float = RISK, multiple: float = 1.0) -> None:
        """`multiple` is that of evidence which is only imagined to be more. The starts go by the real labels."""
        self._risk, self._multiple = risk, multiple
        certainty = evidence.certainty
        self._candidates: list[float] = falling_thresholds(certainty, CANDIDATES).tolist() if len(certainty) else []
        self._worths = np.array([evidence.worth(candidate) for candidate in self._candidates])
        self._upper_bound = cache(evidence.upper_bound)

    @property
    def worth(self) -> float:
        """Of all the labels, as a number of independent ones."""
        return float(self._worths[-1]) if self._candidates else 0.0

    def threshold_for(self, max_error: float) -> float | None:
        fewest = labels_needed(max_error, self._risk) * self._multiple
        enough = [np.flatnonzero(self._worths >= multiple * fewest) for multiple in STARTS]
        starts = [int(indices[0]) if len(indices) else len(self._candidates) - 1 for indices in enough]
        threshold, thirds_of_risk = None, 0
        least = LEAST_CERTAINTY if max_error <= STRICT_ERROR else 0.0
        for index, candidate in enumerate(max(each, least) for each in self._candidates):
            thirds_of_risk += starts.count(index)
            if thirds_of_risk and self._upper_bound(candidate, self._risk * thirds_of_risk / len(STARTS)) <= max_error:
                threshold = candidate
            else:
                thirds_of_risk = 0
        return threshold

    def least_promise(self) -> tuple[float, float] | None:
        """The least error, to a tenth of a percent, for which `threshold_for` finds a threshold, and that threshold."""
        found = ((error, self.threshold_for(error)) for error in PROMISES)
        return next(((error, threshold) for error, threshold in found if threshold is not None), None)


def contradicts(errors: Sample, max_error: float) -> bool:
    """Whether these accepted answers break a promise: beyond doubt, or at all if they are many."""
    if errors.worth >= _many_labels(max_error):
        return errors.rate > max_error
    return errors.lower_bound() > max_error


def _many_labels(max_error: float) -> int:
    return 3 * labels_needed(max_error)
