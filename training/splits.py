"""Dividing cases by group into training, validation, calibration and test."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.training.truth import group_key, seen_keys, state_key

MADE = "made"
MIN_GROUPS = 8
# Each held-out split's share of the groups, and the number past which more would teach it little.
HELD_OUT = {"test": (0.15, 1000), "calibration": (0.15, 800), "validation": (0.10, 400)}


@dataclass(frozen=True)
class Splits:
    training: list[Case]
    validation: list[Case]
    calibration: list[Case]
    test: list[Case]
    made_left_out: int  # Made cases whose group was held out.

    def describe(self) -> list[str]:
        parts = {name: getattr(self, name) for name in ("training", *reversed(HELD_OUT))}
        lines = [f"{name}: {len(c):,} cases in {len(set(map(group_key, c))):,} groups" for name, c in parts.items()]
        trained = set(map(state_key, self.training))
        for name in HELD_OUT:
            if copies := sum(state_key(case) in trained for case in parts[name]):
                lines.append(f"{copies:,} {name} cases have a state that is also in the training split")
        if self.made_left_out:
            lines.append(f"{self.made_left_out:,} made cases of held-out groups are not used")
        return lines


def split(cases: Sequence[Case], seed: int, test: Sequence[Case] | None = None) -> Splits:
    """With `test` given, the cases are divided among the other three."""
    groups = defaultdict(list)
    for case in cases:
        groups[group_key(case)].append(case)
    if len(groups) < MIN_GROUPS:
        raise TurnoutError(
            f"These cases form {len(groups)} groups, and training needs at least {MIN_GROUPS}: whole groups are held "
            "out to measure the result. Add more tasks, or import with a finer --group-by."
        )
    if shared := [case.group for case in test or () if case.group is not None and group_key(case) in groups]:
        raise TurnoutError(f"The group {shared[0]!r} is in both the test file and the training files.")
    remaining = sorted(groups)
    random.Random(seed).shuffle(remaining)
    held, made = {"test": list(test or ())}, 0
    for name, (share, most) in HELD_OUT.items():
        if name != "test" or test is None:
            chosen = [
                case for _ in range(max(1, min(round(share * len(groups)), most))) for case in groups[remaining.pop()]
            ]
            held[name] = [case for case in chosen if MADE not in case.tags]
            made += len(chosen) - len(held[name])
    return Splits([case for key in remaining for case in groups[key]], **held, made_left_out=made)


def unseen(cases: Sequence[Case], seen: set[str]) -> list[Case]:
    """The cases that share neither a state nor a group with what a decider was trained on."""
    return [case for case in cases if seen.isdisjoint(seen_keys([case]))]
