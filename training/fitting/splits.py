"""Dividing cases by group into training, validation, calibration and test, each with its share of every label."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass

from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.training.cases.truth import PICKED, group_key, stands_for_traffic, state_key, truths

MIN_GROUPS = 8
IN_EVERY_SPLIT = 10  # A label with this many groups is in each split, however small that split's share is.
# Each held-out split's share of the groups, and the number past which more would teach it little.
HELD_OUT = {"test": (0.15, 1000), "calibration": (0.15, 800), "validation": (0.10, 400)}
PURPOSES = {
    "training": "the decider learns from them",
    "validation": "they choose among its versions",
    "calibration": "they set its thresholds",
    "test": "they measure the result",
}


@dataclass(frozen=True)
class Splits:
    training: list[Case]
    validation: list[Case]
    calibration: list[Case]
    test: list[Case]
    made_left_out: int  # Made and picked cases whose group was held out.

    def describe(self) -> list[str]:
        parts = {name: getattr(self, name) for name in ("training", *reversed(HELD_OUT))}
        lines = [
            f"{len(cases):,} cases in {len(set(map(group_key, cases))):,} groups ({name} split): {PURPOSES[name]}"
            for name, cases in parts.items()
        ]
        trained = set(map(state_key, self.training))
        for name in HELD_OUT:
            if copies := sum(state_key(case) in trained for case in parts[name]):
                lines.append(f"{copies:,} {name} cases have a state that is also in the training split")
        if self.made_left_out:
            lines.append(
                f"{self.made_left_out:,} made-up or picked cases are not used, since their groups are held out"
            )
        return lines


def check_groups(cases: Sequence[Case], test: Sequence[Case] | None) -> None:
    groups = set(map(group_key, cases))
    unpicked = {group_key(case) for case in cases if PICKED not in case.tags}
    if len(unpicked) < MIN_GROUPS:
        besides = "" if unpicked == groups else " besides those that `turnout review` picked"
        raise TurnoutError(
            f"These cases form {len(unpicked)} groups{besides}, and training needs at least {MIN_GROUPS}: "
            "whole groups are held out to measure the result. Add more tasks, or import with a finer --group-by."
        )
    if shared := [case.group for case in test or () if case.group is not None and group_key(case) in groups]:
        raise TurnoutError(f"The group {shared[0]!r} is in both the test file and the training files.")


def by_group(cases: Sequence[Case]) -> dict[str, list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[group_key(case)].append(case)
    return dict(groups)


def split(
    cases: Sequence[Case], seed: int, test: Sequence[Case] | None = None, trained_on: Set[str] = frozenset()
) -> Splits:
    """With `test` given, the cases are divided among the other three.

    `trained_on` has the keys of groups that the starting weights have seen, which can only be trained on again.
    """
    check_groups(cases, test)
    can_judge = {group_key(case) for case in cases if PICKED not in case.tags} - set(trained_on)
    groups = {key: some for key, some in by_group(cases).items() if key in can_judge}
    if len(groups) < MIN_GROUPS:
        raise TurnoutError(
            f"Only {len(groups)} groups of these cases are new to the decider, and at least {MIN_GROUPS} are needed to "
            "measure the result. Add more cases."
        )
    shares = {
        name: max(1, min(round(share * len(groups)), most)) / len(groups)
        for name, (share, most) in HELD_OUT.items()
        if name != "test" or test is None
    }
    parts, made = {"test": list(test or ())}, 0
    for name, keys in _deal(by_rarest_label(groups, random.Random(seed)), shares).items():
        chosen = [case for key in keys for case in groups[key]]
        parts[name] = [case for case in chosen if name == "training" or stands_for_traffic(case)]
        made += len(chosen) - len(parts[name])
    parts["training"] += [case for case in cases if group_key(case) not in can_judge]
    return Splits(**parts, made_left_out=made)


def by_rarest_label(groups: dict[str, list[Case]], rng: random.Random) -> list[list[str]]:
    """The groups' keys, shuffled, with those together whose rarest label is the same. The rarest come first."""
    labels = {
        key: {
            (name, str(truth.label))
            for case in cases
            for name, truth in truths(case).items()
            if case.questions[name].labels_are_outcomes
        }
        for key, cases in groups.items()
    }
    counts = Counter(label for own in labels.values() for label in own)
    strata = defaultdict(list)
    for key in rng.sample(sorted(groups), len(groups)):
        strata[min(((counts[label], label) for label in labels[key]), default=None)].append(key)
    return sorted(strata.values(), key=len)


def _deal(strata: list[list[str]], shares: dict[str, float]) -> dict[str, list[str]]:
    """Each held-out split takes its share of each stratum. What rounding leaves over is made up from the next."""
    dealt: dict[str, list[str]] = {name: [] for name in (*shares, "training")}
    groups_so_far = 0
    for stratum in strata:
        groups_so_far += len(stratum)
        # A label is learned from training, so that keeps half. A label with one group goes wherever its turn falls.
        spare = max(1, len(stratum) // 2)
        held_out: list[str] = []
        for name, share in shares.items():
            at_least = 1 if len(stratum) >= IN_EVERY_SPLIT else 0
            due = max(round(share * groups_so_far) - len(dealt[name]), at_least)
            taken = stratum[len(held_out) : min(len(held_out) + due, spare)]
            dealt[name] += taken
            held_out += taken
        dealt["training"] += stratum[len(held_out) :]
    for name in shares:
        if not dealt[name]:
            dealt[name].append(dealt["training"].pop())
    return dealt
