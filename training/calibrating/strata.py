"""Dividing one wording's labels by their option lists, so that each threshold is about lists that are alike."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from turnout.heads.calibration.scope import Scope
from turnout.heads.questions import as_text
from turnout.training.cases.titles import RECURRING_GROUPS, recurs
from turnout.training.judging.predictions import Prediction, grouped

# A list is judged alone with this many groups, or this share of the labels. So many groups also make a band.
STRATUM_GROUPS, STRATUM_SHARE = 200, 0.2
# Lists or options that were never seen are covered only if this share of the groups had ones that were as new.
NEW_LIST_SHARE, NEW_OPTION_SHARE = 0.2, 0.05
BAND_RATIO = 4 / 3  # Lists whose lengths differ by less are about as hard, and are better judged together.
SHOWN_OPTIONS = 4


@dataclass(frozen=True)
class Stratum:
    predictions: list[Prediction]
    covered: list[Prediction]  # Those that the scope would cover, had it been fitted without them.
    scope: Scope
    description: str  # Which lists these are. Empty if they are all of the wording's.
    pooled: bool = False


def strata_of(predictions: Sequence[Prediction]) -> list[Stratum]:
    """It looks at the lists only, and never at the labels."""
    by_list = grouped(predictions, lambda p: p.listed.key)
    all_groups = _count_groups(predictions)
    strata, rest = [], []
    for key, alike in by_list.items():
        groups = _count_groups(alike)
        is_common = len(alike) >= STRATUM_SHARE * len(predictions) and recurs(groups, all_groups)
        if is_common or groups >= STRATUM_GROUPS or len(by_list) == 1:
            scope = Scope(lists=frozenset([key]), options=alike[0].listed.option_keys)
            strata.append(Stratum(alike, alike, scope, _describe_list(alike[0], by_list.values())))
        else:
            rest += alike
    if rest:
        options = _OptionCounts(predictions)
        strata += [stratum for band in _bands(rest) for stratum in _pools(band, options)]
    return strata if len(strata) > 1 else [replace(strata[0], description="")]


def narrowed(stratum: Stratum, goes_wrong: Callable[[list[Prediction]], bool]) -> tuple[Scope, list[str]]:
    """The scope without the lists on which a pooled threshold is seen to fail, and a description of those."""
    scope = stratum.scope
    if not stratum.pooled:
        return scope, []
    by_list = grouped(stratum.covered, lambda p: p.listed.key)
    bad_lists = {key for key in scope.lists if goes_wrong(by_list[key])}
    unlisted = [p for p in stratum.covered if p.listed.key not in scope.lists]
    by_size = grouped(unlisted, lambda p: len(p.listed))
    bad_sizes = set(scope.other_sizes) if goes_wrong(unlisted) else {n for n in by_size if goes_wrong(by_size[n])}
    options = _OptionCounts(stratum.predictions)
    new_is_bad = scope.max_new_share > 0 and goes_wrong([p for p in unlisted if options.new_share(p)])
    changes = {
        "lists": scope.lists - bad_lists,
        "excluded_lists": scope.excluded_lists | bad_lists,
        "other_sizes": [size for size in scope.other_sizes if size not in bad_sizes],
        "max_new_share": 0.0 if new_is_bad else scope.max_new_share,
    }
    left_out = [f"the list {_some_of(by_list[key][0].listed.texts)}" for key in sorted(bad_lists)]
    left_out += [f"rare lists of length {size}" for size in sorted(bad_sizes)]
    if new_is_bad:
        left_out.append("lists with new options")
    return scope.model_copy(update=changes), left_out


class _OptionCounts:
    def __init__(self, predictions: Iterable[Prediction]) -> None:
        in_groups = (
            set().union(*(p.listed.option_keys for p in alike))
            for alike in grouped(predictions, lambda p: p.group).values()
        )
        self.groups_with = Counter(option for options in in_groups for option in options)

    def new_share(self, prediction: Prediction) -> float:
        """The share of its options that no other group had."""
        return sum(self.groups_with[option] == 1 for option in prediction.listed.option_keys) / len(prediction.listed)


def _bands(predictions: list[Prediction]) -> list[list[Prediction]]:
    """By the lists' lengths. A list of one is always answered with certainty, so it never shares a band."""
    by_size = grouped(predictions, lambda p: len(p.listed))
    single = [by_size.pop(1)] if 1 in by_size else []
    bands: list[list[Prediction]] = []
    for size in sorted(by_size):
        if not bands or (_count_groups(bands[-1]) >= STRATUM_GROUPS and size >= BAND_RATIO * len(bands[-1][0].listed)):
            bands.append([])
        bands[-1] += by_size[size]
    if len(bands) > 1 and _count_groups(bands[-1]) < STRATUM_GROUPS:
        last = bands.pop()
        bands[-1] += last
    return single + bands


def _pools(band: list[Prediction], options: _OptionCounts) -> list[Stratum]:
    """Lists that recur are easier than rare ones, and those than lists with new options.

    Together, the easy ones would earn a threshold that the hard ones fail. So each kind is judged apart if there are
    enough of it. They come easiest first, since a list is served by the first fit that covers it.
    """
    groups_with = {key: _count_groups(alike) for key, alike in grouped(band, lambda p: p.listed.key).items()}
    recurring = frozenset(key for key, groups in groups_with.items() if groups >= RECURRING_GROUPS)
    new = [p for p in band if p.listed.key not in recurring and options.new_share(p)]
    if _count_groups(new) < STRATUM_GROUPS:
        return [_pool(band, options)]
    common = [p for p in band if p.listed.key in recurring]
    rare = [p for p in band if p.listed.key not in recurring and not options.new_share(p)]
    kinds = {"that came often": common, "that came seldom": rare}
    apart = {kind: some for kind, some in kinds.items() if _count_groups(some) >= STRATUM_GROUPS}
    if not apart:
        return [_pool(band, options)]
    apart["that are new"] = new + [p for kind, some in kinds.items() if kind not in apart for p in some]
    strata = []
    for kind, some in apart.items():
        stratum = _pool(some, options)
        scope = stratum.scope.model_copy(update={"excluded_lists": recurring - stratum.scope.lists})
        subject = _describe_lengths(some) if some[0].question.has_options else some[0].question.varying_part
        strata.append(replace(stratum, scope=scope, description=f"with {subject} {kind}"))
    return strata


def _pool(band: list[Prediction], options: _OptionCounts) -> Stratum:
    by_list = grouped(band, lambda p: p.listed.key)
    lists = frozenset(key for key, alike in by_list.items() if _count_groups(alike) >= RECURRING_GROUPS)
    rare = [p for p in band if p.listed.key not in lists]
    groups = _count_groups(band)
    sizes = _supported_sizes(rare) if rare and _count_groups(rare) >= NEW_LIST_SHARE * groups else []
    with_new = [p for p in rare if options.new_share(p)]
    max_new_share = 0.0
    if _count_groups(with_new) >= max(RECURRING_GROUPS, NEW_OPTION_SHARE * groups):
        max_new_share = float(np.quantile([options.new_share(p) for p in with_new], 0.9, method="higher"))
    scope = Scope(lists=lists, options=frozenset(options.groups_with), other_sizes=sizes, max_new_share=max_new_share)
    covered = [
        p for p in band if p.listed.key in lists or (len(p.listed) in sizes and options.new_share(p) <= max_new_share)
    ]
    return Stratum(band, covered, scope, _describe_band(band, len(by_list)), pooled=True)


def _supported_sizes(predictions: list[Prediction]) -> list[int]:
    """The lengths, from the least to the greatest, that enough groups came within a quarter of."""
    groups_by_size = {
        size: {p.group for p in alike} for size, alike in grouped(predictions, lambda p: len(p.listed)).items()
    }

    def groups_near(size: int) -> int:
        return len(set().union(*(groups for other, groups in groups_by_size.items() if 4 * abs(other - size) <= size)))

    sizes = range(min(groups_by_size), max(groups_by_size) + 1)
    return [size for size in sizes if groups_near(size) >= RECURRING_GROUPS]


def _count_groups(predictions: Iterable[Prediction]) -> int:
    return len({p.group for p in predictions})


def _describe_list(prediction: Prediction, all_lists: Iterable[list[Prediction]]) -> str:
    question, examples = prediction.question, [alike[0].question for alike in all_lists]
    if not question.labels_are_outcomes and question.instructions:
        return f"for {_some_of([as_text(question.instructions)])}"
    if not question.has_options:
        return f"with {question.varying_part} that recur"
    own = sorted(set(question.outcomes) - set.intersection(*(set(other.outcomes) for other in examples)))
    description = f"with a list of {question.outcome_count} options"
    return f"{description} that has {_some_of(own)}" if own else description


def _describe_band(band: list[Prediction], lists: int) -> str:
    if not band[0].question.has_options:
        return f"with {band[0].question.varying_part} that vary"
    if lists == 1:
        return f"with the list {_some_of(band[0].question.outcomes)}"
    return f"with {lists:,} {_describe_lengths(band)}"


def _describe_lengths(band: list[Prediction]) -> str:
    least, most = min(len(p.listed) for p in band), max(len(p.listed) for p in band)
    return f"lists of {least} to {most} options" if most > least else f"lists of {least} options"


def _some_of(options: Sequence[str]) -> str:
    shown = ", ".join(repr(option[:40]) for option in options[:SHOWN_OPTIONS])
    return f"{shown} and {len(options) - SHOWN_OPTIONS:,} more" if len(options) > SHOWN_OPTIONS else shown
