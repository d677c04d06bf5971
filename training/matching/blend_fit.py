"""Fitting a blend: a few weights, on evidence from heads that had not seen the rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from turnout.heads.matching.blend import N_GRAM_COLUMNS, USUAL_LEARNED_WEIGHTS, Blend, Evidence, none_signs
from turnout.heads.matching.scorers import Vector

BLEND_FOLDS = 5
MAX_NUMBERS = 3_000_000  # Rows x outcomes x kinds of evidence. A few weights need no more than a sample.
MAX_NONE_ROWS = 1500
PRIOR_SPREAD = 0.5  # How far a weight is expected to be from its usual value.
HALF_TRUST_ROWS = 10  # With so few labels, the scorers start at half of their usual weights.
MATCH_SHARE_IF_KNOWN = 0.3  # Of its usual weight, since the scorers then say much of the same.
# "No option is right" is also taught on lists with the right option taken out. They get this share of the weight,
# or the second if so many real rows had no right option, since those show the true rate.
MADE_SHARE, MADE_SHARE_BESIDE_REAL, ENOUGH_REAL = 0.2, 0.02, 20


@dataclass(frozen=True)
class Answered:
    """One row's evidence, and its truth."""

    evidence: Evidence
    shares: Vector  # [outcomes]. All zero if no option is right.
    weight: float
    fold: int
    was_taught: bool  # Whether the other folds have a label of its outcome. If not, its scores say nothing of theirs.


def fit_blends(
    rows: Sequence[Answered], usual: Vector, has_options: bool, seed: int, ngrams_only: bool = False
) -> list[Blend]:
    """One for each of BLEND_FOLDS, fitted without the rows whose fold leaves that remainder, and then one on all.

    `usual` is the weight of each kind of match before any label.
    """
    shuffled = [rows[number] for number in np.random.default_rng(seed).permutation(len(rows))]
    sizes = np.cumsum([row.evidence.of_known.size for row in shuffled])
    sample = shuffled[: sizes.searchsorted(MAX_NUMBERS) + 1]
    answerable = [row for row in sample if row.shares.any()]

    for_new = _Choices([(row.evidence.matches, row.shares, row) for row in answerable]).fit(usual)
    of_known = [
        (row.evidence.of_known[row.evidence.known], row.shares[row.evidence.known], row)
        for row in answerable
        if row.was_taught
    ]
    learned_kinds = rows[0].evidence.learned.shape[1]
    trust = len(rows) / (len(rows) + HALF_TRUST_ROWS)
    start = np.concatenate([trust * _padded(USUAL_LEARNED_WEIGHTS, learned_kinds), MATCH_SHARE_IF_KNOWN * usual])
    # A higher score must never count against an outcome. With few labels of each, held-out rows would suggest it.
    least = np.where(np.arange(len(start)) < len(USUAL_LEARNED_WEIGHTS), 0, -np.inf)
    most = np.full(len(start), np.inf)
    if ngrams_only:
        others = ~np.isin(np.arange(len(start)), N_GRAM_COLUMNS)
        start[others] = least[others] = most[others] = 0
    for_known = _Choices(of_known).fit(start, least, most)

    nothing = np.zeros(0, np.float32)
    blends = [Blend(new, known, nothing) for new, known in zip(for_new, for_known, strict=True)]
    if not has_options:
        return blends
    for_none = _fit_none(shuffled[:MAX_NONE_ROWS], blends)
    return [Blend(blend.for_new, blend.for_known, none) for blend, none in zip(blends, for_none, strict=True)]


def _fit_none(rows: Sequence[Answered], blends: Sequence[Blend]) -> list[Vector]:
    made_share = MADE_SHARE_BESIDE_REAL if sum(not row.shares.any() for row in rows) >= ENOUGH_REAL else MADE_SHARE
    choices = []
    for row in rows:
        is_wrong = row.shares == 0
        lists = [(row.evidence, is_wrong.all(), 1 - made_share)]
        if is_wrong.any() and not is_wrong.all():
            lists.append((row.evidence.among(is_wrong), True, made_share))
        for evidence, none_is_right, share in lists:
            for view in [evidence, evidence.as_if_new()] if evidence.known.any() else [evidence]:
                signs = none_signs(view, blends[row.fold % BLEND_FOLDS].outcome_logits(view))
                truth = np.array([not none_is_right, none_is_right], np.float32) * share
                choices.append((np.stack([np.zeros_like(signs), signs]), truth, row))
    return _Choices(choices).fit(np.zeros(choices[0][0].shape[1], np.float32), spread=4 * PRIOR_SPREAD)


def _padded(weights: Sequence[float], length: int) -> Vector:
    return np.pad(np.array(weights, np.float32), (0, length - len(weights)))


class _Choices:
    """A conditional logit: each row chooses among its own outcomes, by one set of weights on their evidence."""

    def __init__(self, rows: Sequence[tuple[Vector, Vector, Answered]]) -> None:
        """Each row comes as its evidence [outcomes, kinds], its truth [outcomes], and where they are from."""
        self._rows = rows = [row for row in rows if row[1].any() and row[0].size]
        if rows:
            self._lengths = np.array([len(truth) for _, truth, _ in rows])
            self._starts = self._lengths.cumsum() - self._lengths
            self._evidence = np.concatenate([evidence for evidence, _, _ in rows])
            self._truths = np.concatenate([truth * row.weight for _, truth, row in rows]).astype(np.float32)
            self._folds = np.array([row.fold % BLEND_FOLDS for _, _, row in rows]).repeat(self._lengths)

    def fit(
        self, usual: Vector, least: NDArray | None = None, most: NDArray | None = None, spread: float = PRIOR_SPREAD
    ) -> list[Vector]:
        """The weights without each of BLEND_FOLDS, and then with all. With no rows they are the usual ones."""
        if not self._rows:
            return [usual.astype(np.float32)] * (BLEND_FOLDS + 1)
        bounds = None if least is None or most is None else list(zip(least, most, strict=True))
        fits = []
        for fold in range(BLEND_FOLDS + 1):
            truths = self._truths * (self._folds != fold)
            arguments = (truths, np.add.reduceat(truths, self._starts), usual, spread)
            options = {"maxiter": 100, "ftol": 1e-5, "maxcor": 30}
            fit = minimize(self._cost, usual, arguments, "L-BFGS-B", jac=True, bounds=bounds, options=options)
            fits.append(fit.x.astype(np.float32))
        return fits

    def _cost(
        self, weights: NDArray, truths: Vector, totals: Vector, usual: Vector, spread: float
    ) -> tuple[float, NDArray]:
        """The log loss and the pull towards `usual`, with their gradient. `totals` is each row's sum of `truths`."""
        logits = self._evidence @ weights.astype(np.float32)
        logits -= np.maximum.reduceat(logits, self._starts).repeat(self._lengths)
        odds = np.exp(logits)
        sums = np.add.reduceat(odds, self._starts)
        loss = float(np.sum(totals * np.log(sums), dtype=np.float64) - np.sum(truths * logits, dtype=np.float64))
        slope = (odds * (totals / sums).repeat(self._lengths) - truths) @ self._evidence
        moved = (weights - usual) / spread
        return loss + moved @ moved / 2, slope + moved / spread
