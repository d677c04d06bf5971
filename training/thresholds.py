"""The lowest threshold whose accepted answers err at most so often, with 95% confidence."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from turnout.heads.answers import Floats
from turnout.training.bounds import RISK, by_group, independent_groups, labels_needed, upper_bound

CANDIDATES = 100
STARTS = (1.4, 3, 6)  # In multiples of the fewest labels that could pass.


@dataclass(frozen=True)
class Search:
    threshold: float | None
    accepted: float  # The share of these labels that clear it.
    groups: float  # What the labels are worth as independent ones.
    bound_for_all: float  # The error that could be promised if everything were accepted.


def falling_thresholds(certainty: Floats, count: int) -> Floats:
    """At most `count`, highest first, each accepting about the same number more. The last accepts everything."""
    return np.unique(np.quantile(certainty, np.linspace(0, 1, count, endpoint=False), method="lower"))[::-1]


def search(certainty: Floats, wrong: NDArray[np.bool_], groups: NDArray[np.int64], max_error: float) -> Search:
    """Fixed-sequence testing: from the highest threshold down, stopping at the first that fails.

    The first thresholds accept so few answers that one unlucky error would end the search. So it has
    three starts, each with a third of the risk, and a test that passes hands its risk on (Wiens's
    fallback procedure). The sequence and the starts depend on the certainties, never on the labels.
    """
    if not len(certainty):
        return Search(None, 0.0, 0.0, 1.0)
    candidates = falling_thresholds(certainty, CANDIDATES)
    counts = [by_group(groups[certainty >= value], wrong[certainty >= value]) for value in candidates]
    worth = np.array([independent_groups(sizes) for _, sizes in counts])
    enough = [np.flatnonzero(worth >= multiple * labels_needed(max_error)) for multiple in STARTS]
    starts = [int(indices[0]) if len(indices) else len(candidates) - 1 for indices in enough]
    threshold, risk = None, 0.0
    for index, value in enumerate(candidates):
        risk += starts.count(index) * RISK / len(starts)
        if risk and upper_bound(*counts[index], risk) <= max_error:
            threshold = float(value)
        else:
            risk = 0.0
    accepted = 0.0 if threshold is None else float((certainty >= threshold).mean())
    return Search(threshold, accepted, float(worth[-1]), upper_bound(*counts[-1]))
