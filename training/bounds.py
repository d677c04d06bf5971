"""Confidence bounds on a rate when the cases come in groups, whose members tend to be right or wrong together."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from turnout.heads.answers import Floats

RISK = 0.05  # One less the confidence.


def by_group(groups: NDArray[np.int64], events: NDArray[np.bool_]) -> tuple[Floats, Floats]:
    """Each group's count of events, and its size."""
    sizes = np.bincount(groups).astype(np.float64)
    return np.bincount(groups, events, len(sizes)).astype(np.float64)[sizes > 0], sizes[sizes > 0]


def independent_groups(sizes: Floats) -> float:
    """Kish's count: what the cases are worth if each group is wholly right or wholly wrong."""
    return float(sizes.sum() ** 2 / (sizes @ sizes)) if len(sizes) else 0.0


def upper_bound(events: Floats, sizes: Floats, risk: float = RISK) -> float:
    """Clopper and Pearson's bound, at the sample size that the spread between groups leaves (Korn and Graubard).

    Few events say nothing of how they cluster, so the spread is estimated as if one more group had
    been wholly bad. With no events, a group then counts as one case.
    """
    total = sizes.sum()
    if events.sum() == total:
        return 1.0
    extra = sizes @ sizes / total
    rate = (events.sum() + extra) / (total + extra)
    spread = np.square(events - rate * sizes).sum() + (extra * (1 - rate)) ** 2
    worth = total / min(max(spread / ((total + extra) * rate * (1 - rate)), 1), extra)
    seen = events.sum() / total * worth
    return float(betaincinv(seen + 1, worth - seen, 1 - risk))


def interval(events: Floats, sizes: Floats) -> tuple[float, float]:
    return 1 - upper_bound(sizes - events, sizes, RISK / 2), upper_bound(events, sizes, RISK / 2)


def labels_needed(max_error: float, risk: float = RISK) -> int:
    """The fewest independent labels that can show `max_error`, if none of them is wrong."""
    return math.ceil(math.log(risk) / math.log(1 - max_error))
