"""A promise in words and figures: what it accepts, why not more, and what would help."""

import math
import shlex
from collections import Counter
from dataclasses import dataclass, replace

from turnout.heads.calibration.calibrator import MissCutoff
from turnout.training.calibrating.findings import Finding, Outlook, ThresholdFacts
from turnout.training.calibrating.promises import Promise, Promises
from turnout.training.judging.bounds import labels_needed, labels_needed_with_errors
from turnout.training.judging.promised import OTHER_MAX_ERRORS

MULTIPLES = (1.5, 2, 3, 5, 10)  # Of the labels at hand, for the outlook.
WORTHWHILE_GAIN = 0.05  # In coverage.
SHOWN_CHARACTERS = 60


@dataclass(frozen=True)
class Explanation:
    name: str  # Of the question.
    promise: Promise
    others: Promises  # What else the same labels could promise.

    def finding(self, title: str, where: str) -> Finding:
        rates = sorted({*OTHER_MAX_ERRORS, self.promise.max_error})
        coverage_by_max_error = {rate: self.others.at(rate).coverage for rate in rates}
        facts = ThresholdFacts(self.promise.stored(), coverage_by_max_error, self._outlook())
        return Finding(title, " ".join(self._sentences()), where, " ".join(self._advice()), facts)

    # What it accepts

    def _sentences(self) -> list[str]:
        promise = self.promise
        sentences = [self._why_no_other_answer(cutoff) for cutoff in self._short_of_labels]
        sentences += self._why_nothing() if promise.threshold is None else self._what_is_promised(promise.threshold)
        if promise.overturned is not None:
            accepted = promise.accepted_at(promise.overturned)
            checked = promise.answers.labels("outcomes", accepted).errors
            sentences.append(
                f"Agreeing with the upstream would accept {promise.answers.share(accepted):.0%}, but true outcomes "
                f"show {checked.events.sum():,} of {len(checked):,} such answers to be wrong."
            )
        if self._cutoffs and (plain := Promises(promise.answers).at(promise.max_error).coverage) > promise.coverage:
            sentences.append(f"With no limit on misses it would accept {plain:.0%}.")
        return sentences + self._most_missed_outcome()

    def _what_is_promised(self, threshold: float) -> list[str]:
        promise = self.promise
        sentences = [
            f"It accepts {promise.coverage:.0%}, and with 95% confidence at most {_percent(promise.max_error)} "
            f"of the accepted answers {self._are_errors} (threshold {threshold:.4f} and temperature "
            f"{promise.answers.temperature:.2f}, from {self._labels})."
        ]
        sentences += [self._what_is_promised_of_misses(each) for each in self._cutoffs if each.cutoff is not None]
        if promise.judge == "opinions" and len(checked := promise.answers.labels("outcomes", promise.accepted).errors):
            sentences.append(
                f"Of the accepted answers with a true outcome, {checked.events.sum():,} of {len(checked):,} were wrong."
            )
        return sentences

    def _why_nothing(self) -> list[str]:
        max_error = self.promise.max_error
        worth, needed = self.promise.search.worth, labels_needed(max_error, self.others.risk)
        labels = self._labels
        if self._cutoffs:
            labels = f"the {self.promise.candidates.sum():,} answers that the limits on misses leave"
        sentences = [
            f"It accepts nothing: {labels} cannot show that at most {_percent(max_error)} of its surest "
            f"answers {self._are_errors}."
        ]
        if worth < needed:
            sentences.append(f"That takes at least {needed} independent labels, and these count as {worth:.0f}.")
        return sentences

    def _what_is_promised_of_misses(self, cutoff: MissCutoff) -> str:
        return (
            f"With the same confidence, at most {_percent(cutoff.max_miss)} of the cases {_whose_label(cutoff)} are "
            f"accepted with another answer (from {cutoff.labels:,} such cases)."
        )

    def _why_no_other_answer(self, cutoff: MissCutoff) -> str:
        worth = int(self._worth(cutoff))
        counted = f", which count as {worth:,} independent ones" if worth < cutoff.labels else ""
        return (
            f"No answer but {_quoted(cutoff.outcome)} can be accepted: showing that at most "
            f"{_percent(cutoff.max_miss)} of the cases {_whose_label(cutoff)} are missed takes at least "
            f"{labels_needed(cutoff.max_miss, self.others.risk):,} of them, and there are {cutoff.labels:,}{counted}."
        )

    def _most_missed_outcome(self) -> list[str]:
        """A rare outcome can bear most of the errors that a limit on all answers allows."""
        promise = self.promise
        verdicts = promise.answers.verdicts[promise.judge]
        misses = replace(verdicts.errors, events=verdicts.errors.events & promise.accepted)
        missed = Counter(verdicts.labels[misses.events & verdicts.has_label])
        limited = {cutoff.outcome for cutoff in promise.cutoffs}
        by_outcome = {
            outcome: misses.where(verdicts.has_label & (verdicts.labels == outcome))
            for outcome in missed
            if outcome is not None and outcome not in limited
        }
        worst = max(by_outcome, key=lambda outcome: by_outcome[outcome].lower_bound(), default=None)
        if worst is None or by_outcome[worst].lower_bound() <= 2 * promise.max_error:
            return []
        return [
            f"But {by_outcome[worst].rate:.0%} of the cases labelled {_quoted(worst)} are accepted with another "
            f"answer. To limit that, add --max-miss {shlex.quote(f'{self.name}:{worst}=RATE')}."
        ]

    # What would help

    def _advice(self) -> list[str]:
        if self._short_of_labels:
            return [self._advice_on_misses(cutoff) for cutoff in self._short_of_labels]
        return self._advice_on_errors() if self.promise.threshold is None else []

    def _advice_on_errors(self) -> list[str]:
        promise = self.promise
        if self._audits:
            more = self._record_for_longer
        elif (wanted := labels_needed_with_errors(promise.max_error)) > promise.search.worth:
            more = f"Add labelled cases. About {wanted:,} independent ones to calibrate on usually do."
        else:
            more = "Add labelled cases, or train a better decider."
        if least := promise.search.least_promise():
            error, _ = least
            coverage = self.others.at(error).coverage
            return [more, f"Or allow more errors: --max-error {error:g} would accept {coverage:.0%}."]
        return [more]

    def _advice_on_misses(self, cutoff: MissCutoff) -> str:
        worth, risk = self._worth(cutoff), self.others.risk
        lacking = math.ceil(labels_needed(cutoff.max_miss, risk) - worth)
        more = self._record_for_longer if self._audits else f"Add at least {lacking:,} cases {_whose_label(cutoff)}."
        least = math.ceil(100 * (1 - risk ** (1 / worth))) / 100 if worth else 1.0
        limits = [
            replace(limit, max_miss=least) if limit.outcome == cutoff.outcome else limit
            for limit in self.others.miss_limits
        ]
        coverage = Promises(self.promise.answers, limits).at(self.promise.max_error).coverage
        if least > 0.5 or coverage <= self.promise.coverage:
            return more
        option = f"--max-miss {self.name}:{cutoff.outcome}={least:g}"
        return f"{more} Or allow more misses: {option} would accept {coverage:.0%}."

    def _outlook(self) -> Outlook | None:
        """The fewest more labels that would bring half of what ten times as many would."""
        promise, count = self.promise, len(self.promise.answers)
        coverage_at = {
            multiple: Promises(promise.answers.multiplied(multiple), self.others.miss_limits)
            .at(promise.max_error)
            .coverage
            for multiple in MULTIPLES
        }
        best_gain = max(coverage_at.values()) - promise.coverage
        if best_gain >= WORTHWHILE_GAIN:
            wanted = promise.coverage + max(best_gain / 2, WORTHWHILE_GAIN)
            multiple = min((each for each in MULTIPLES if coverage_at[each] >= wanted), default=MULTIPLES[-1])
            return Outlook(_roughly((multiple - 1) * count), coverage_at[multiple])
        usually_enough = labels_needed_with_errors(promise.max_error)
        if promise.threshold is None and count < usually_enough:
            return Outlook(_roughly(usually_enough - count), coverage=None)
        return None

    # Parts of sentences

    @property
    def _cutoffs(self) -> list[MissCutoff]:
        """Without those for an outcome that these answers' lists never had."""
        pairs = zip(self.others.miss_limits, self.promise.cutoffs, strict=True)
        return [cutoff for limit, cutoff in pairs if limit.is_listed]

    @property
    def _short_of_labels(self) -> list[MissCutoff]:
        return [cutoff for cutoff in self._cutoffs if cutoff.cutoff is None]

    def _worth(self, cutoff: MissCutoff) -> float:
        """Of the outcome's labels, as a number of independent ones."""
        answers = self.promise.answers
        limit = next(limit for limit in self.others.miss_limits if limit.outcome == cutoff.outcome)
        return limit.labels(answers, cutoff.judged_by, answers.is_eligible).sample.worth

    @property
    def _audits(self) -> int:
        return sum(p.weight > 1 for p in self.promise.answers.predictions)

    @property
    def _record_for_longer(self) -> str:
        return (
            f"Record for longer or raise --audit, since only {self._audits:,} locally answered requests were audited."
        )

    @property
    def _labels(self) -> str:
        count, opinions = len(self.promise.answers), self.promise.answers.opinion_count
        if opinions:
            return f"{count - opinions:,} true outcomes and {opinions:,} answers of the upstream's"
        return f"{count:,} labels"

    @property
    def _are_errors(self) -> str:
        return "differ from the upstream's" if self.promise.judge == "opinions" else "are wrong"


def _whose_label(cutoff: MissCutoff) -> str:
    outcome = _quoted(cutoff.outcome)
    return f"to which the upstream says {outcome}" if cutoff.judged_by == "opinions" else f"whose truth is {outcome}"


def _quoted(outcome: str) -> str:
    return repr(outcome[:SHOWN_CHARACTERS])


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _roughly(count: float) -> int:
    """To two significant figures."""
    return math.ceil(float(f"{count:.2g}"))
