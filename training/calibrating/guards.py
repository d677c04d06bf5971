"""Fitting the guard against unfamiliar states. It is fitted on states alone, so it needs no labels and spends none."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from turnout.heads.calibration.guard import HASH_TYPE, WEIGHT_TYPE, Guard, WordFeatures, words_by_field
from turnout.heads.calibration.image_guard import looks_of
from turnout.heads.cases import Case
from turnout.heads.images import Asset
from turnout.heads.questions import Floats
from turnout.training.calibrating.image_guards import fit_image_guard
from turnout.training.calibrating.word_rates import everyday_rates
from turnout.training.cases.titles import Titles
from turnout.training.cases.truth import group_key, sampling_weight, state_key

REFUSED_SHARE = 0.06  # Of real traffic. Refusing fewer lets in much more unrelated text.
MIN_GROUPS = 3
FIELD_GROUPS = 20  # A field needs this many groups, or half of them, for a floor of its own.
REQUIRED_SHARE, EMPTY_SHARE = 0.98, 0.1
# A word's weight is the log of how much likelier it is here than in everyday language, counted from a tenth as likely.
LEAST_RATIO, MOST_RATIO, RAREST_RATE = 0.1, 150.0, 2e-6
PAIR_GROUPS = 2  # Pairs from a single group are not kept, since a text could be pieced together from them.
UNKNOWN_SHARE, LEAST_FLOOR = 0.15, 1e-3  # A field may lack any known word only if this share of the traffic does.
TOLERANCE = 0.5  # However uniform a field is, a score this little under its median is familiar.


class Guards:
    """One guard for each set of questions that are asked of the same states."""

    def __init__(self, cases: Sequence[Case], titles: Titles) -> None:
        self._by_title: dict[str, FittedGuard] = {}
        for alike, states in _traffics(cases, titles):
            if len({state.group for state in states.values()}) >= MIN_GROUPS:
                self._by_title |= dict.fromkeys(alike, _with_images(_fit(states), states))

    def of(self, title: str) -> "FittedGuard | None":
        """None if the question had too few states to tell what is like them."""
        return self._by_title.get(title)


@dataclass(frozen=True, eq=False)
class FittedGuard:
    guard: Guard
    familiar: set[str]  # By `state_key`: the states that would pass if they came as new traffic.


@dataclass
class _State:
    words: dict[int, list[int]]
    images: list[Asset]
    group: str
    weight: float = 0.0  # How many requests it stands for.
    copies: int = 0


def _traffics(cases: Sequence[Case], titles: Titles) -> list[tuple[list[str], dict[str, _State]]]:
    """The titles that share most of their states, and those states by key."""
    uses: dict[str, dict[str, list[tuple[Case, str]]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        key = state_key(case)
        for name, question in case.questions.items():
            uses[titles.of(name, question)][key].append((case, name))
    traffics: list[tuple[list[str], dict[str, _State]]] = []
    traffic_of: dict[str, int] = {}  # By state: the first traffic that had it.
    for title, by_state in sorted(uses.items(), key=lambda item: -len(item[1])):
        shared = Counter(traffic_of[key] for key in by_state if key in traffic_of).most_common(1)
        if shared and 2 * shared[0][1] >= len(by_state):
            number = shared[0][0]
        else:
            number = len(traffics)
            traffics.append(([], {}))
        alike, states = traffics[number]
        alike.append(title)
        for key, asked in by_state.items():
            traffic_of.setdefault(key, number)
            if key not in states:
                case = asked[0][0]
                weight = sum(sampling_weight(case, name) for case, name in asked)
                words = words_by_field(case.without_references(case.state))
                states[key] = _State(words, case.all_assets, group_key(case), weight, len(asked))
    return traffics


def _fit(states: dict[str, _State]) -> FittedGuard:
    """Every state is scored with its own group left out, so its score is like that of a new one."""
    worded = {key: state for key, state in states.items() if state.words}
    empty_share = 1 - sum(state.weight for state in worded.values()) / sum(state.weight for state in states.values())
    empty_is_familiar = empty_share >= EMPTY_SHARE
    familiar = states.keys() - worded.keys() if empty_is_familiar else set()
    if not worded:
        guard = Guard(floors={}, required_fields=[], empty_is_familiar=True, keys=b"", weights=b"")
        return FittedGuard(guard, familiar)

    all_groups = len({state.group for state in worded.values()})
    least_groups = min(FIELD_GROUPS, all_groups / 2)
    groups_with = _groups_by_field([(state.group, list(state.words)) for state in worded.values()])
    own_fields = {field: count for field, count in groups_with.items() if count >= least_groups}
    features = [WordFeatures.of(state.words, own_fields) for state in worded.values()]
    groups = [state.group for state in worded.values()]
    table = _WordTable(features, groups)
    scores = [each.scores(table.weights_without_own_group(each)) for each in features]

    groups_with = _groups_by_field([(group, each.fields) for group, each in zip(groups, features, strict=True)])
    judged = {field: count for field, count in groups_with.items() if count >= least_groups}
    floors, required = _floors(judged, features, scores, [state.weight for state in worded.values()])
    keys, weights = table.stored()
    guard = Guard(
        floors=floors, required_fields=required, empty_is_familiar=empty_is_familiar, keys=keys, weights=weights
    )
    for (key, state), each, score in zip(worded.items(), features, scores, strict=True):
        # A state that came twice will come again, and the served guard will then know its words.
        if guard.is_familiar(state.words) if state.copies > 1 else guard.admits(each, score):
            familiar.add(key)
    return FittedGuard(guard, familiar)


def _with_images(fitted: FittedGuard, states: dict[str, _State]) -> FittedGuard:
    shown = [(key, asset) for key, state in states.items() for asset in state.images]
    if not shown:
        return fitted
    distinct = {asset.digest: asset for _, asset in shown}
    looks = {digest: looks_of(asset.decode()) for digest, asset in distinct.items()}
    images, passes = fit_image_guard(
        np.stack([looks[asset.digest] for _, asset in shown]), [states[key].group for key, _ in shown]
    )
    unfamiliar = {key for (key, _), does_pass in zip(shown, passes, strict=True) if not does_pass}
    without_images = {key for key, state in states.items() if not state.images}
    requires_image = len(without_images) < EMPTY_SHARE * len(states)
    if requires_image:
        unfamiliar |= without_images
    guard = fitted.guard.model_copy(update={"images": images, "requires_image": requires_image})
    return FittedGuard(guard, fitted.familiar - unfamiliar)


def _groups_by_field(fields_of_states: list[tuple[str, list[int]]]) -> Counter[int]:
    pairs = {(field, group) for group, fields in fields_of_states for field in fields}
    return Counter(field for field, _ in pairs)


class _WordTable:
    """In how many groups each word of a field, and each pair of words, occurred."""

    def __init__(self, features: Sequence[WordFeatures], groups: Sequence[str]) -> None:
        numbers = np.unique(groups, return_inverse=True)[1].astype(np.uint64)
        group_of = numbers.repeat([len(each.words) for each in features])  # [all words]
        field_of = np.concatenate([np.repeat(each.fields, each.lengths) for each in features])
        words = np.concatenate([each.words for each in features])
        keys = np.concatenate([each.keys for each in features], axis=1)  # [2, all words]

        self.keys, first_place = np.unique(keys, return_index=True)
        keys_with_groups = np.unique(keys.astype(np.uint64) << np.uint64(32) | group_of)
        self.counts = np.unique(keys_with_groups >> np.uint64(32), return_counts=True)[1]
        self.is_word = first_place < len(words)

        # What one more group adds to a word's ratio: one over its field's total count, and over its everyday rate.
        places, word_counts = first_place[self.is_word], self.counts[self.is_word]
        fields = np.unique(field_of[places], return_inverse=True)[1]
        field_totals = np.bincount(fields, word_counts)[fields]
        counts_by_word: Counter[int] = Counter()
        for word, count in zip(words[places].tolist(), word_counts.tolist(), strict=True):
            counts_by_word[word] += count
        rates = everyday_rates(counts_by_word)
        everyday = np.array([max(rates[word], RAREST_RATE) for word in words[places].tolist()])
        self.ratio_per_group = np.zeros(len(self.keys))
        self.ratio_per_group[self.is_word] = 1 / (field_totals * everyday)
        self._weights_without_one = self._weights(self.counts - 1)

    def _weights(self, counts: NDArray[np.int64]) -> NDArray[np.float16]:
        of_words = np.log1p(np.minimum(counts * self.ratio_per_group, MOST_RATIO) / LEAST_RATIO)
        of_pairs = np.where(counts >= PAIR_GROUPS, counts / (counts + 1), 0)
        return np.where(self.is_word, of_words, of_pairs).astype(WEIGHT_TYPE)

    def weights_without_own_group(self, features: WordFeatures) -> NDArray[np.float16]:
        return self._weights_without_one[self.keys.searchsorted(features.keys)]

    def stored(self) -> tuple[bytes, bytes]:
        weights = self._weights(self.counts)
        return self.keys[weights > 0].astype(HASH_TYPE).tobytes(), weights[weights > 0].tobytes()


def _floors(
    groups_by_field: dict[int, int],
    features: Sequence[WordFeatures],
    scores: Sequence[Floats],
    weights: Sequence[float],
) -> tuple[dict[int, float], list[int]]:
    """Each field's floor, and the fields that are required."""
    entries: dict[int, list[tuple[float, float]]] = defaultdict(list)
    for each, state_scores, weight in zip(features, scores, weights, strict=True):
        for field, score in zip(each.fields, state_scores.tolist(), strict=True):
            entries[field].append((score, weight))
    spreads = {field: _Spread(np.array(entries[field]), groups) for field, groups in sorted(groups_by_field.items())}
    presence = {field: spread.weight / sum(weights) for field, spread in spreads.items()}
    # The fields share the refusals. One that hardly varies, such as a flag, takes none of them.
    varying = sum(presence[field] for field, spread in spreads.items() if spread.lowest < spread.highest_floor)
    share = REFUSED_SHARE / max(varying, 1)
    floors = {field: min(spread.quantile(share), spread.highest_floor) for field, spread in spreads.items()}
    required = [field for field in spreads if presence[field] >= REQUIRED_SHARE]
    # In a small sample of broad traffic, some real texts have no known word. Nonsense must not pass on their account.
    for field in required:
        if spreads[field].quantile(UNKNOWN_SHARE) > 0:
            floors[field] = max(floors[field], LEAST_FLOOR)
    return floors, required


class _Spread:
    """The scores of one field."""

    def __init__(self, entries: Floats, groups: int) -> None:
        """`entries` is [states, 2]: a score and a weight."""
        self.scores, places = np.unique(entries[:, 0], return_inverse=True)
        self.weight = float(entries[:, 1].sum())
        # Of n groups and a new one, the new one is the lowest once in n + 1 times.
        self._shares = np.bincount(places, entries[:, 1]).cumsum() / self.weight * groups / (groups + 1)
        self.lowest = float(self.scores[0])
        median = float(self.scores[self._shares.searchsorted(self._shares[-1] / 2)])
        self.highest_floor = max(median - TOLERANCE, median / 2)

    def quantile(self, share: float) -> float:
        """Under the lowest score it falls towards zero, which is what a text of only unknown words scores."""
        if share < self._shares[0]:
            return self.lowest * min(1.0, share / min(self._shares[0], 1 - self._shares[-1]))
        refused = self._shares.searchsorted(share, side="right")
        return float(self.scores[refused - 1 : refused + 1].mean())
