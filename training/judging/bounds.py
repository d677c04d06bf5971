"""Confidence bounds on a rate when the cases come in groups, whose members tend to be right or wrong together."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from turnout.heads.questions import Floats

RISK = 0.05  # One less the confidence.


@dataclass(frozen=True)
class Sample:
    """Labels, each of which is an event or not, such as a wrong answer."""

    events: NDArray[np.bool_]
    groups: NDArray[np.int64]
    weights: Floats  # How many requests each stands for: one over its chance of being labelled.
    unseen_weight: float = 0.0  # What an event could weigh, if heavier ones than these labels may have been missed.
    multiple: float = 1.0  # Only for guesses: the bounds are those that so many times as many labels might give.

    def __len__(self) -> int:
        return len(self.events)

    def where(self, chosen: NDArray[np.bool_]) -> "Sample":
        return replace(self, events=self.events[chosen], groups=self.groups[chosen], weights=self.weights[chosen])

    @cached_property
    def _by_group(self) -> tuple[Floats, Floats]:
        """Each group's weight of events, and its whole weight."""
        sizes = np.bincount(self.groups, self.weights).astype(np.float64)
        events = np.bincount(self.groups, self.weights * self.events).astype(np.float64)
        return events[sizes > 0], sizes[sizes > 0]

    @property
    def rate(self) -> float:
        """1 if there are no labels, since then nothing rules it out."""
        return float(np.average(self.events, weights=self.weights)) if len(self) else 1.0

    @property
    def worth(self) -> float:
        """As a number of independent labels, if each group is wholly right or wholly wrong."""
        return float(self.multiple * self.weights.sum() / self._lump) if len(self) else 0.0

    @property
    def _lump(self) -> float:
        """The weight that goes wrong at once: that of a typical label's group (Kish), or of the heaviest label."""
        _, sizes = self._by_group
        return float(max(sizes @ sizes / sizes.sum(), self.weights.max(), self.unseen_weight))

    def upper_bound(self, risk: float = RISK) -> float:
        """Clopper and Pearson's bound, at the sample size that the spread between groups leaves (Korn and Graubard).

        Few events say nothing of how they cluster, so the spread is estimated as if one more lump had
        been wholly bad. With no events, a group then counts as one case.
        """
        if self.events.all():
            return 1.0
        (events, sizes), lump = self._by_group, self._lump
        total = sizes.sum()
        rate = (events.sum() + lump) / (total + lump)
        spread = np.square(events - rate * sizes).sum() + (lump * (1 - rate)) ** 2
        if_ungrouped = self.weights @ self.weights / total
        weight_per_label = min(max(spread / ((total + lump) * rate * (1 - rate)), if_ungrouped), lump)
        seen, count = events.sum() / weight_per_label, total / weight_per_label
        # Imagined labels go wrong a little more often than these did, or a lucky few would promise too much.
        seen, count = seen + (self.multiple - 1) * min(seen + 0.5, count), self.multiple * count
        return float(betaincinv(seen + 1, count - seen, 1 - risk))

    def lower_bound(self, risk: float = RISK) -> float:
        return 1 - replace(self, events=~self.events).upper_bound(risk)

    def interval(self) -> tuple[float, float]:
        return self.lower_bound(RISK / 2), self.upper_bound(RISK / 2)


def assisted_bound(disagreements: Sample, errors_if_disagreed: Sample, errors_if_agreed: Sample, risk: float) -> float:
    """A prediction-powered bound on the true error, from many opinions and fewer true outcomes.

    The opinions measure how often we disagree with the upstream. The outcomes measure how often we are wrong on each
    side of that, so it does no harm if disagreements are likelier to get an outcome. The three margins are combined
    as independent ones (Zou and Donner's method of variance estimates recovery).
    """
    share, most = disagreements.rate, disagreements.upper_bound(risk)
    disagreed, agreed = errors_if_disagreed.rate, errors_if_agreed.rate
    worst_share = most if disagreed >= agreed else disagreements.lower_bound(risk)
    margins = (
        (disagreed - agreed) * (worst_share - share),
        most * (errors_if_disagreed.upper_bound(risk) - disagreed),
        (1 - share) * (errors_if_agreed.upper_bound(risk) - agreed),
    )
    return min(1.0, share * disagreed + (1 - share) * agreed + math.hypot(*margins))


def labels_needed(max_error: float, risk: float = RISK) -> int:
    """The fewest independent labels that can show `max_error`, if none of them is wrong."""
    return math.ceil(math.log(risk) / math.log(1 - max_error))


def labels_needed_with_errors(max_error: float) -> int:
    """About how many can show `max_error`, if they are wrong half that often."""
    counts = (round(labels_needed(max_error) * 1.1**n) for n in range(200))
    return next(n for n in counts if betaincinv(n * max_error / 2 + 1, n - n * max_error / 2, 1 - RISK) <= max_error)
