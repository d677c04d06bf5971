"""One threshold and its promise, from true outcomes, the upstream's opinions, or both.

An opinion is no truth, so the two never add up to one error rate. A threshold promises one of two things: few answers
that are wrong, or few that differ from the upstream's. The first is given wherever it accepts as much, and wherever the
outcomes show that the second is not good enough.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from turnout.heads.calibration.calibrator import Judge, ThresholdFit
from turnout.training.judging.bounds import labels_needed, labels_needed_with_errors
from turnout.training.judging.predictions import Prediction, sample_of
from turnout.training.judging.thresholds import AssistedLabels, Evidence, Labels, ThresholdSearch

MIN_OUTCOMES = 20  # Fewer may all be complaints, so they never overturn the opinions.
ROUNDING = 1e-12  # A threshold is stored this much lower, so that the answer that set it still clears it.


def labels_of(predictions: Sequence[Prediction], temperature: float, judge: Judge) -> Labels:
    if judge == "outcomes":
        judged = [p for p in predictions if not p.is_opinion]
        errors = sample_of(judged, (p.top != p.truth.label for p in judged))
    else:
        judged = [p for p in predictions if p.is_opinion or p.opinion is not None]
        errors = sample_of(judged, (p.top != p.opinion for p in judged))
        errors = replace(errors, weights=np.array([p.opinion_weight for p in judged]))
    return Labels(np.array([p.outcome.certainty(temperature) for p in judged]), errors)


@dataclass(frozen=True)
class _Attempt:
    judge: Judge
    search: ThresholdSearch
    threshold: float | None


class Promise:
    """`eligible` are those of `predictions` that the guard and the scope would let through."""

    def __init__(
        self, predictions: Sequence[Prediction], eligible: Sequence[Prediction], temperature: float, max_error: float
    ) -> None:
        self._predictions, self._eligible = predictions, eligible
        self._temperature, self._max_error = temperature, max_error
        self._outcomes, self._opinions = (labels_of(eligible, temperature, judge) for judge in ("outcomes", "opinions"))
        self._opinion_count = sum(p.is_opinion for p in predictions)
        self._overturned: float | None = None  # A threshold that the opinions allowed and the outcomes did not.
        self._chosen = self._choose()

    @property
    def part(self) -> ThresholdFit:
        threshold = self._chosen.threshold
        return ThresholdFit(
            temperature=self._temperature,
            threshold=None if threshold is None else threshold - ROUNDING,
            labels=len(self._predictions),
            judged_by=self._chosen.judge,
            max_error=self._max_error,
            coverage=0.0 if threshold is None else self._coverage(threshold),
        )

    def _choose(self) -> _Attempt:
        assisted = self._assisted_outcomes()
        by_outcomes = self._attempt("outcomes", assisted.for_proof() if assisted else self._outcomes)
        if not self._opinion_count:
            return by_outcomes
        by_opinions = self._attempt("opinions", self._opinions)
        if by_opinions.threshold is None:
            has_more = by_opinions.search.worth > by_outcomes.search.worth
            return by_opinions if by_outcomes.threshold is None and has_more else by_outcomes
        if by_outcomes.threshold is not None and by_outcomes.threshold <= by_opinions.threshold:
            return by_outcomes
        checked, truth = self._outcomes.above(by_opinions.threshold), assisted or self._outcomes
        if len(checked) >= MIN_OUTCOMES and truth.refutes(by_opinions.threshold, self._max_error):
            self._overturned = by_opinions.threshold
            return by_outcomes
        return by_opinions

    def _attempt(self, judge: Judge, evidence: Evidence) -> _Attempt:
        search = ThresholdSearch(evidence)
        return _Attempt(judge, search, search.threshold_for(self._max_error))

    def _assisted_outcomes(self) -> AssistedLabels | None:
        """Opinions can correct the outcomes only if nearly every outcome has one to compare with."""
        outcomes = [p for p in self._eligible if not p.is_opinion]
        paired = [p for p in outcomes if p.opinion is not None]
        if not paired or len(paired) < 0.95 * len(outcomes) or not self._opinion_count:
            return None
        # An outcome with no opinion counts as an agreement, where its error weighs the most.
        disagreed = np.array([p.opinion not in (None, p.top) for p in outcomes])
        return AssistedLabels(self._opinions, self._outcomes, disagreed)

    def _coverage(self, threshold: float) -> float:
        judge: Judge = "opinions" if 2 * self._opinion_count > len(self._predictions) else "outcomes"
        accepted = (self._opinions if judge == "opinions" else self._outcomes).above(threshold)
        return float(accepted.weights.sum() / labels_of(self._predictions, 1.0, judge).errors.weights.sum())

    def describe(self) -> str:
        threshold = self._chosen.threshold
        sentences = [self._why_nothing()] if threshold is None else self._what_is_promised(threshold)
        if self._overturned is not None:
            checked = self._outcomes.above(self._overturned)
            sentences.append(
                f"Agreeing with the upstream would accept {self._coverage(self._overturned):.0%}, but true outcomes "
                f"show {checked.events.sum():,} of {len(checked):,} such answers to be wrong."
            )
        return " ".join(sentences)

    def advice(self) -> str:
        """How to get a threshold. Empty if there is one."""
        if self._chosen.threshold is not None:
            return ""
        if audits := sum(p.weight > 1 for p in self._predictions):
            more = f"Record for longer or raise --audit, since only {audits:,} locally answered requests were audited."
        elif (wanted := labels_needed_with_errors(self._max_error)) > self._chosen.search.worth:
            more = f"Add labelled cases. About {wanted:,} independent ones to calibrate on usually do."
        else:
            more = "Add labelled cases, or train a better decider."
        if least := self._chosen.search.least_promise():
            error, threshold = least
            return f"{more} Or allow more errors: --max-error {error:g} would accept {self._coverage(threshold):.0%}."
        return more

    @property
    def _labels(self) -> str:
        count, opinions = len(self._predictions), self._opinion_count
        if opinions:
            return f"{count - opinions:,} true outcomes and {opinions:,} answers of the upstream's"
        return f"{count:,} labels"

    @property
    def _are_errors(self) -> str:
        return "differ from the upstream's" if self._chosen.judge == "opinions" else "are wrong"

    def _what_is_promised(self, threshold: float) -> list[str]:
        sentences = [
            f"It accepts {self._coverage(threshold):.0%}, and with 95% confidence at most {_percent(self._max_error)} "
            f"of the accepted answers {self._are_errors} (threshold {threshold:.4f} and temperature "
            f"{self._temperature:.2f}, from {self._labels})."
        ]
        if self._chosen.judge == "opinions" and len(checked := self._outcomes.above(threshold)):
            sentences.append(
                f"Of the accepted answers with a true outcome, {checked.events.sum():,} of {len(checked):,} were wrong."
            )
        return sentences

    def _why_nothing(self) -> str:
        worth, needed = self._chosen.search.worth, labels_needed(self._max_error)
        text = (
            f"It accepts nothing: {self._labels} cannot show that at most {_percent(self._max_error)} of its surest "
            f"answers {self._are_errors}."
        )
        if worth < needed:
            text += f" That takes at least {needed} independent labels, and these count as {worth:.0f}."
        return text


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
