"""Keeping a limit on misses: of the cases whose truth is one outcome, few are accepted with another answer.

An answer that is the outcome cannot miss it, so it needs no stricter threshold. Any other is deferred if it gives the
outcome too high a probability. Of all rules that catch as many misses, that one defers the fewest answers.
"""

from dataclasses import dataclass, replace

import numpy as np

from turnout.heads.calibration.calibrator import Judge, MissCutoff, probability_if_missed
from turnout.heads.questions import Floats
from turnout.training.calibrating.answers import MIN_OUTCOMES, LabelledAnswers, Mask
from turnout.training.judging.bounds import Sample
from turnout.training.judging.thresholds import contradicts

NO_CUTOFF = 1.0
CANNOT_MISS = -1.0  # In place of a probability. It is under any cutoff.
ROUNDING = 1e-6  # A cutoff is lowered by this share, so that the miss that set it is still deferred when it is served.


@dataclass(frozen=True)
class OutcomeLabels:
    """The cases that one judge labels with the outcome."""

    # Its events are the answers that are misses unless the cutoff defers them.
    sample: Sample
    probability: Floats  # That each answer gave the outcome.

    def misses_under(self, cutoff: float) -> Sample:
        return replace(self.sample, events=self.sample.events & (self.probability < cutoff))

    def cutoff_for(self, max_miss: float, risk: float) -> float | None:
        """The highest that keeps the limit. Misses only grow with the cutoff, so trying them in order costs no risk."""
        found = None
        for cutoff in [*np.unique(self.probability[self.sample.events]).tolist(), NO_CUTOFF]:
            if self.misses_under(cutoff).upper_bound(risk) > max_miss:
                break
            found = cutoff if cutoff == NO_CUTOFF else cutoff * (1 - ROUNDING)
        return found


@dataclass(frozen=True)
class MissLimit:
    outcome: str
    max_miss: float
    probability: Floats  # That each of the answers gave the outcome, or CANNOT_MISS.
    is_listed: bool  # Whether any of their questions has the outcome.

    @classmethod
    def on(cls, answers: LabelledAnswers, outcome: str, max_miss: float) -> "MissLimit":
        given = (
            probability_if_missed(outcome, p.question, p.outcome.probabilities(answers.temperature))
            for p in answers.predictions
        )
        probability = np.array([CANNOT_MISS if each is None else each for each in given])
        is_listed = any(p.question.outcome_of(outcome) == outcome for p in answers.predictions)
        return cls(outcome, max_miss, probability, is_listed)

    def passes(self, cutoff: float | None) -> Mask:
        return self.probability < (cutoff or 0.0)

    def fit(self, answers: LabelledAnswers, may_be_accepted: Mask, risk: float) -> MissCutoff:
        """It is about true outcomes if those defer no more than opinions would, or if they refute the opinions."""
        outcomes = self.labels(answers, "outcomes", may_be_accepted)
        by_outcomes = self._cutoff(outcomes, "outcomes", risk)
        if not answers.opinion_count:
            return by_outcomes
        by_opinions = self._cutoff(self.labels(answers, "opinions", may_be_accepted), "opinions", risk)
        if by_opinions.cutoff is None:
            has_more = by_opinions.labels > by_outcomes.labels
            return by_opinions if by_outcomes.cutoff is None and has_more else by_outcomes
        if by_outcomes.cutoff is not None and by_outcomes.cutoff >= by_opinions.cutoff:
            return by_outcomes
        checked = outcomes.misses_under(by_opinions.cutoff)
        return by_outcomes if len(checked) >= MIN_OUTCOMES and contradicts(checked, self.max_miss) else by_opinions

    def labels(self, answers: LabelledAnswers, judge: Judge, may_be_accepted: Mask) -> OutcomeLabels:
        verdicts = answers.verdicts[judge]
        may_miss = verdicts.has_label & may_be_accepted & (self.probability != CANNOT_MISS)
        # Misses hide among the accepted requests, of which only a few are audited. Often no audit has met one.
        heaviest = float(verdicts.errors.weights[may_miss].max(initial=0.0))
        is_outcome = verdicts.has_label & (verdicts.labels == self.outcome)
        sample = replace(verdicts.errors, events=may_miss, unseen_weight=heaviest)
        return OutcomeLabels(sample.where(is_outcome), self.probability[is_outcome])

    def _cutoff(self, labels: OutcomeLabels, judge: Judge, risk: float) -> MissCutoff:
        cutoff = labels.cutoff_for(self.max_miss, risk)
        return MissCutoff(
            outcome=self.outcome, max_miss=self.max_miss, cutoff=cutoff, labels=len(labels.sample), judged_by=judge
        )
