"""One threshold and its promises, from true outcomes, the upstream's opinions, or both.

An opinion is no truth, so the two never add up to one error rate. A threshold promises one of two things: few answers
that are wrong, or few that differ from the upstream's. The first is given wherever it accepts as much, and wherever the
outcomes show that the second is not good enough.

Limits on misses add a cutoff each. Deferring some answers changes the error rate of the rest, so the cutoffs come
first, and the threshold is tested on what they let through.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from turnout.heads.calibration.calibrator import Judge, MissCutoff, ThresholdFit
from turnout.training.calibrating.answers import MIN_OUTCOMES, LabelledAnswers, Mask
from turnout.training.calibrating.misses import MissLimit
from turnout.training.judging.bounds import RISK
from turnout.training.judging.thresholds import ThresholdSearch

ROUNDING = 1e-12  # A threshold is stored this much lower, so that the answer that set it still clears it.


@dataclass(frozen=True)
class Promise:
    """Which answers are accepted, and what is promised of them."""

    max_error: float
    judge: Judge
    threshold: float | None
    cutoffs: list[MissCutoff]
    candidates: Mask  # The answers that all but the threshold would accept.
    search: ThresholdSearch
    answers: LabelledAnswers
    overturned: float | None = None  # A threshold that the opinions allowed and the outcomes did not.

    def accepted_at(self, threshold: float | None) -> Mask:
        return self.candidates & (self.answers.certainty >= (np.inf if threshold is None else threshold))

    @property
    def accepted(self) -> Mask:
        return self.accepted_at(self.threshold)

    @property
    def coverage(self) -> float:
        return self.answers.share(self.accepted)

    def stored(self) -> ThresholdFit:
        return ThresholdFit(
            temperature=self.answers.temperature,
            threshold=None if self.threshold is None else self.threshold - ROUNDING,
            labels=len(self.answers),
            judged_by=self.judge,
            max_error=self.max_error,
            coverage=self.coverage,
            misses=self.cutoffs,
        )


class Promises:
    """What these answers can promise, for any limit on errors and these limits on misses."""

    def __init__(self, answers: LabelledAnswers, miss_limits: Sequence[MissLimit] = ()) -> None:
        self.answers, self.miss_limits = answers, miss_limits
        # Each promise gets an equal part of the risk, so that they all hold together.
        self.risk = RISK / (1 + sum(limit.is_listed for limit in miss_limits))

    def at(self, max_error: float) -> Promise:
        """The promise that accepts the most."""
        cutoffs_first = self._after_cutoffs.at(max_error)
        plain_threshold = self._without_cutoffs.at(max_error).threshold if self.miss_limits else None
        if plain_threshold is None:
            return cutoffs_first
        # An unsure answer is deferred anyway, and so is no miss. Allowing for that can loosen the cutoffs.
        sure = self.answers.is_eligible & (self.answers.certainty >= plain_threshold)
        return max(cutoffs_first, self._with_cutoffs(sure).at(max_error), key=lambda promise: promise.coverage)

    @cached_property
    def _after_cutoffs(self) -> "_Thresholds":
        return self._with_cutoffs(self.answers.is_eligible)

    @cached_property
    def _without_cutoffs(self) -> "_Thresholds":
        return _Thresholds(self.answers, self.answers.is_eligible, [], self.risk)

    def _with_cutoffs(self, may_be_accepted: Mask) -> "_Thresholds":
        cutoffs, candidates = [], may_be_accepted
        for limit in self.miss_limits:
            cutoffs.append(limit.fit(self.answers, may_be_accepted, self.risk))
            candidates = candidates & limit.passes(cutoffs[-1].cutoff)
        return _Thresholds(self.answers, candidates, cutoffs, self.risk)


class _Thresholds:
    """The search for a threshold among some of the answers, by either judge."""

    def __init__(self, answers: LabelledAnswers, candidates: Mask, cutoffs: list[MissCutoff], risk: float) -> None:
        self._answers, self._candidates, self._cutoffs = answers, candidates, cutoffs
        self._outcomes = answers.labels("outcomes", candidates)
        self._assisted = answers.assisted_outcomes(candidates)
        self._searches = {
            "outcomes": ThresholdSearch(
                self._assisted.for_proof() if self._assisted else self._outcomes, risk, answers.multiple
            ),
            "opinions": ThresholdSearch(answers.labels("opinions", candidates), risk, answers.multiple),
        }

    def at(self, max_error: float) -> Promise:
        by_outcomes = self._judged_by("outcomes", max_error)
        if not self._answers.opinion_count:
            return by_outcomes
        by_opinions = self._judged_by("opinions", max_error)
        if by_opinions.threshold is None:
            has_more = by_opinions.search.worth > by_outcomes.search.worth
            return by_opinions if by_outcomes.threshold is None and has_more else by_outcomes
        if by_outcomes.threshold is not None and by_outcomes.threshold <= by_opinions.threshold:
            return by_outcomes
        checked, truth = self._outcomes.above(by_opinions.threshold), self._assisted or self._outcomes
        if len(checked) >= MIN_OUTCOMES and truth.refutes(by_opinions.threshold, max_error):
            return replace(by_outcomes, overturned=by_opinions.threshold)
        return by_opinions

    def _judged_by(self, judge: Judge, max_error: float) -> Promise:
        search = self._searches[judge]
        threshold = search.threshold_for(max_error)
        return Promise(max_error, judge, threshold, self._cutoffs, self._candidates, search, self._answers)
