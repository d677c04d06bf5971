"""Which unlabelled cases to label next.

A decider learns most from the cases that it is torn over. But those are no fair sample of the traffic, so they cannot
set a threshold, and a random sample is drawn beside them. Each group belongs for good to one of the two draws, by its
hash. So the random sample stays fair in later rounds, however many hard cases have been picked from the same file.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np

from turnout.heads.questions import Floats

RANDOM_SHARE = 0.5  # Of the groups, and of the cases that are listed. With a quarter, thresholds lag behind accuracy.


@dataclass(frozen=True)
class Candidate:
    group: str  # A hash in hexadecimal, as `group_key` gives.
    state: str  # Equal for copies.
    probabilities: Mapping[str, Floats]  # By question.

    @property
    def is_for_random_sample(self) -> bool:
        return int(self.group, 16) < RANDOM_SHARE * 16 ** len(self.group)


def choose(candidates: Sequence[Candidate], count: int) -> tuple[list[int], list[int]]:
    """The places of the picks, best first, and of the random sample, in a random order. At most `count` in all."""
    reserved = [place for place, each in enumerate(candidates) if each.is_for_random_sample]
    reserved.sort(key=lambda place: candidates[place].group)
    picks = _most_torn_first(candidates)
    random_count = max(round(RANDOM_SHARE * count), count - len(picks))
    sample = reserved[:random_count]
    return picks[: count - len(sample)], sample


def _most_torn_first(candidates: Sequence[Candidate]) -> list[int]:
    """The questions take turns, so that one which cannot be learned does not use up the labels. No copies."""
    margins: dict[str, dict[int, float]] = {}
    for place, candidate in enumerate(candidates):
        if not candidate.is_for_random_sample:
            for name, probabilities in candidate.probabilities.items():
                margins.setdefault(name, {})[place] = _margin(probabilities)
    rankings = [sorted(by_place, key=by_place.__getitem__) for by_place in margins.values()]
    by_state: dict[str, int] = {}
    for place in chain.from_iterable(zip_longest(*rankings)):
        if place is not None:
            by_state.setdefault(candidates[place].state, place)
    return list(by_state.values())


def _margin(probabilities: Floats) -> float:
    """How far the likeliest outcome is ahead of the next."""
    second, first = np.sort(np.append(probabilities, 0))[-2:]
    return float(first - second)
