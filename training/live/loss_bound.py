"""Bounding a loss of success from paired episodes, and spending the seeds on that.

A seed is *lost* if the teacher alone succeeds on it and the decider does not, and *gained* in the opposite case. The
loss is the chance of the first less that of the second. The test is exact: outcomes are ranked by Tango's score, and
the p-value is the worst over every plausible rate of such differing pairs (Berger and Boos's method).
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import numpy as np
from scipy.special import bdtr, betaincinv
from scipy.stats import binom

from turnout.training.judging.bounds import RISK, labels_needed
from turnout.training.live.stores import digest_of

NUISANCE_RISK = 0.0005  # The part of the risk that is spent on ruling out rates of differing pairs.
NUISANCE_POINTS = 60
BISECTIONS = 14
MIN_CHOOSING_SEEDS, MAX_CHOOSING_SEEDS = 10, 100


@dataclass(frozen=True)
class PairedOutcomes:
    seeds: int
    lost: int
    gained: int = 0

    @property
    def loss(self) -> float:
        return (self.lost - self.gained) / self.seeds

    def confirms(self, max_loss: float) -> bool:
        """If the true loss is above `max_loss`, this is true with a chance of at most `RISK`."""
        return self.loss < max_loss and _p_value(self, max_loss) <= RISK

    def upper_bound(self, max_loss: float) -> float:
        """The least loss that these outcomes confirm. It is at most `max_loss` just if they confirm that."""
        low, high = (0.0, max_loss) if self.confirms(max_loss) else (max_loss, 1.0)
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            low, high = (low, middle) if self.confirms(middle) else (middle, high)
        return high


@cache
def _p_value(seen: PairedOutcomes, loss: float) -> float:
    """The greatest chance of outcomes as favourable as these, if the true loss is `loss`."""
    seeds = seen.seeds
    least, most = share_interval(seen.lost + seen.gained, seeds, NUISANCE_RISK)
    if most < loss:
        return NUISANCE_RISK
    differing = np.linspace(max(least, loss), most, NUISANCE_POINTS)[:, None]
    gain_rate, lose_rate = (differing - loss) / 2, (differing + loss) / 2

    # For each count of gains, the most losses that score as well as what was seen. The score rises with losses.
    gains, score_seen = np.arange(seeds + 1), _score(seen.lost, seen.gained, seeds, loss) + 1e-9
    most_lost, too_many = np.full(seeds + 1, -1), seeds - gains + 1
    while (is_open := too_many - most_lost > 1).any():
        middle = np.maximum((most_lost + too_many) // 2, 0)
        is_as_good = _score(np.minimum(middle, seeds - gains), gains, seeds, loss) <= score_seen
        most_lost = np.where(is_open & is_as_good, middle, most_lost)
        too_many = np.where(is_open & ~is_as_good, middle, too_many)

    gains, most_lost = gains[most_lost >= 0], most_lost[most_lost >= 0]
    few_enough = bdtr(most_lost, seeds - gains, np.minimum(lose_rate / (1 - gain_rate), 1))
    return float((binom.pmf(gains, seeds, gain_rate) * few_enough).sum(axis=1).max()) + NUISANCE_RISK


def _score(lost: Any, gained: Any, seeds: int, loss: float) -> Any:
    """Standard errors by which the observed loss is above `loss`. The counts may be arrays."""
    linear = (2 * seeds - lost + gained) * loss - lost - gained
    likeliest_gain_rate = (np.sqrt(linear**2 + 8 * seeds * gained * loss * (1 - loss)) - linear) / (4 * seeds)
    return (lost - gained - seeds * loss) / np.sqrt(seeds * (2 * likeliest_gain_rate + loss * (1 - loss)))


def share_interval(events: int, total: int, risk: float = RISK) -> tuple[float, float]:
    """Clopper and Pearson's two-sided interval."""
    least = betaincinv(events, total - events + 1, risk / 2) if events else 0.0
    most = betaincinv(events + 1, total - events, 1 - risk / 2) if events < total else 1.0
    return float(least), float(most)


def confirmed_in_order(outcomes: Iterable[PairedOutcomes], max_loss: float) -> int:
    """How many candidates pass before the first that fails.

    Their order must be fixed before these seeds are played. Passing a bad candidate then means passing the first bad
    one, so the whole sequence has the risk of a single test.
    """
    passed = 0
    for each in outcomes:
        if not each.confirms(max_loss):
            break
        passed += 1
    return passed


def confirming_seeds_needed(max_loss: float, lost: int = 0) -> int:
    """The fewest that confirm `max_loss` if so many are lost and none is gained."""
    too_few = labels_needed(max_loss) - 1
    enough = next(n for n in _doublings(too_few + lost + 1) if PairedOutcomes(n, lost).confirms(max_loss))
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        is_enough = middle > lost and PairedOutcomes(middle, lost).confirms(max_loss)
        too_few, enough = (too_few, middle) if is_enough else (middle, enough)
    return enough


def _doublings(start: int) -> Iterator[int]:
    return (start * 2**times for times in count())


def losses_allowed(seeds: int, max_loss: float) -> int:
    """The most of these confirming seeds that may be lost, if none is gained. -1 if there are too few for any bound."""
    return confirmed_in_order((PairedOutcomes(seeds, lost) for lost in range(seeds + 1)), max_loss) - 1


def seeds_needed(max_loss: float, lost: int = 0) -> int:
    """For a whole trial, with its choosing seeds."""
    confirming = confirming_seeds_needed(max_loss, lost)
    return next(total for total in count(confirming) if total - _fewest_choosing(total) >= confirming)


def _fewest_choosing(seeds: int) -> int:
    return min(max(MIN_CHOOSING_SEEDS, seeds // 10), MAX_CHOOSING_SEEDS)


def split_seeds(seeds: list[int], max_loss: float) -> tuple[list[int], list[int]] | None:
    """The seeds that choose, and those that confirm. None if there are too few for any promise.

    Choosing takes a tenth, and up to a quarter where that does not lower the number of seeds that may be lost.
    """
    fewest = _fewest_choosing(len(seeds))
    allowed = losses_allowed(len(seeds) - fewest, max_loss) if len(seeds) > fewest else -1
    if allowed < 0:
        return None
    most = max(fewest, min(len(seeds) // 4, MAX_CHOOSING_SEEDS))
    sizes = range(most, fewest - 1, -1)
    choosing = next(size for size in sizes if PairedOutcomes(len(seeds) - size, allowed).confirms(max_loss))
    shuffled = sorted(seeds, key=digest_of)  # Seeds may number a sorted list of problems, so neither part is a range.
    return sorted(shuffled[:choosing]), sorted(shuffled[choosing:])
