"""Whether a question is ready to hand over, and if it is not, what is missing, in words for an operator."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from turnout.heads.calibration.calibrator import Reason
from turnout.server.console.totals import QuestionTotals
from turnout.server.profiles import Profile, Promise
from turnout.server.recording.counting import EARLIER
from turnout.server.verdicts import CLEARED, NOT_ACCEPTED
from turnout.server.watching.drift import Drift, Share, Sign
from turnout.server.watching.limits import MIN_OUTCOMES
from turnout.server.watching.question import QuestionWatch
from turnout.training.judging.bounds import labels_needed

ONE_SIDED_95 = 1.645  # Standard errors.
RETRAIN = "Import this recording, and train on it."
RECALIBRATE = "Import this recording, and calibrate on it."

# Each finishes the words "Not accepted: ...".
REASONS: dict[str, str] = {
    Reason.NO_LOCAL_ANSWER: "the decider gave no answer, or has not yet",
    Reason.NOT_CALIBRATED: "the decider has no thresholds",
    NOT_ACCEPTED: "no reason was recorded",
    Reason.BELOW_THRESHOLD: "not certain enough",
    Reason.UNFAMILIAR_STATE: "the state is unlike the calibration traffic",
    Reason.POSSIBLE_MISS: "it might miss an outcome that has a limit",
    Reason.TOO_FEW_LABELS: "too few labels for a threshold",
    Reason.UNKNOWN_QUESTION: "this wording was not calibrated",
    Reason.UNKNOWN_OPTION: "it has an option that was not calibrated",
    Reason.UNKNOWN_OPTION_LIST: "this list of options was not calibrated",
    Reason.UNKNOWN_QUESTION_SET: "it was calibrated beside other questions",
    Reason.STALE_CALIBRATION: "the calibration is for other weights",
    Reason.KEPT_FOR_TEACHER: "that answer is always left to the teacher",
    Reason.OTHER_ANSWER_DEFERRED: "another answer in the request was not accepted",
    Reason.PROMISE_BROKEN: "audits showed its promise to be broken",
}


@dataclass(frozen=True)
class Readiness:
    profile: Profile
    question: str
    totals: QuestionTotals
    watch: QuestionWatch

    def as_json(self) -> dict[str, Any]:
        promises, every, cleared = self._promises, self.totals.every, self.totals.cleared
        others = every - cleared
        drift = self.watch.evidence.windows.drift(self._allowed) if promises else None
        missing, warnings = list(self._missing()), list(_warnings(drift, self._allowed)) if drift else []
        if self.watch.is_suspended:
            status = "suspended"
        elif self.profile.key.startswith(EARLIER):
            status, missing = "unknown", ["The recording does not say what this decider promised."]
        else:
            status = "not_ready" if missing else "drifting" if warnings else "ready"
        return {
            "name": self.question,
            "status": status,
            "suspended_at": self.watch.suspended_at if self.watch.is_suspended else None,
            "promises": list(dict.fromkeys(_in_words(promise) for promise in promises)),
            "missing": missing,
            "drift": warnings,
            "allowed_disagreement": self._allowed if promises and not promises[0].joint else None,
            "accepted": Share(cleared["asked"], every["asked"]),
            # These stay apart, since in fallback mode the upstream sees all of one kind and few of the other.
            "disagreed_when_accepted": self._audits,
            "disagreed_otherwise": Share(others["disagreed"], others["compared"]),
            "wrong_when_accepted": self._outcomes,
            "recent": drift if drift and drift.accepted.total else None,
            "fair_labels": every["fair_labels"],
            "picked_labels": every["picked_labels"],
            "not_accepted": [
                {"why": REASONS.get(reason, reason), "count": count}
                for reason, count in self.totals.asked_by_reason.most_common()
                if reason not in CLEARED
            ],
        }

    @property
    def _promises(self) -> list[Promise]:
        """Those that accept anything."""
        return [promise for promise in self.profile.promises.get(self.question, ()) if promise.threshold is not None]

    @property
    def _allowed(self) -> float:
        return self.watch.upstream_errors.allowed_in_all(self._promises)

    @property
    def _audits(self) -> Share:
        return Share(self.totals.cleared["disagreed"], self.totals.cleared["compared"])

    @property
    def _outcomes(self) -> Share:
        return Share(self.totals.cleared["wrong"], self.totals.cleared["fair_labels"])

    def _missing(self) -> Iterator[str]:
        if self.watch.is_suspended:
            yield self.watch.cause
            yield (
                "See what changed under Disagreed, and train on this recording. If the upstream is the one at fault, "
                "label a fair sample and calibrate on that."
            )
        elif not self._promises:
            yield self._why_no_threshold()
        elif not self.totals.every["asked"]:
            yield "Traffic. No recorded request has asked it yet."
        elif not self.totals.cleared["asked"]:
            reason, _ = self.totals.asked_by_reason.most_common(1)[0]
            yield f"Accepted answers. It has had none, mostly for this reason: {REASONS.get(reason, reason)}. {RETRAIN}"
        elif not self._promises[0].joint:
            yield from self._missing_evidence()

    def _why_no_threshold(self) -> str:
        fits = self.profile.promises.get(self.question)
        if not self.profile.promises:
            return f"A threshold. This decider has no calibration that applies, so it accepts nothing. {RETRAIN}"
        if not fits:
            return f"A threshold. This question was not among the decider's cases. {RETRAIN}"
        if fits[0].joint:
            return "A threshold. The decider's joint thresholds accept no answer to this question."
        fit = max(fits, key=lambda promise: promise.labels)
        every, needed = self.totals.every, labels_needed(fit.max_error)
        on_hand = f"This recording has {every['compared']:,} upstream answers and {every['fair_labels']:,} outcomes."
        if fit.labels < needed:
            return (
                f"Labels. It was calibrated on {fit.labels:,}, and a promise of {_percent(fit.max_error)} takes at "
                f"least {needed:,}. {on_hand} {RECALIBRATE}"
            )
        return (
            f"A threshold. Its {fit.labels:,} labels could not show that even its surest answers err at most "
            f"{_percent(fit.max_error)}. {on_hand} Train on more labels, or allow it more with --max-error."
        )

    def _missing_evidence(self) -> Iterator[str]:
        """The calibration has made its promise. Live traffic only has to bear it out."""
        max_error = max(promise.max_error for promise in self._promises)
        audits, outcomes, needed = self._audits, self._outcomes, labels_needed(max_error)
        if outcomes.total >= MIN_OUTCOMES and outcomes.exceeds(max_error, ONE_SIDED_95):
            yield (
                f"Accuracy. True outcomes show {_of(outcomes)} accepted answers to be wrong, and the limit is "
                f"{_percent(max_error)}. {RETRAIN}"
            )
        elif outcomes.total >= needed and outcomes.rate <= max_error:
            return
        elif audits.total >= MIN_OUTCOMES and audits.exceeds(self._allowed, ONE_SIDED_95):
            yield (
                f"Agreement. The upstream disagreed with {_of(audits)} accepted answers, and "
                f"{_percent(self._allowed)} is allowed. Label a fair sample to see who is right."
            )
        elif audits.total < needed:
            yield (
                f"A check on live traffic: {needed - audits.total:,} more accepted answers that the upstream answers "
                f"too, or {max(1, needed - outcomes.total):,} more with a true outcome."
            )


def _warnings(drift: Drift, allowed: float) -> Iterator[str]:
    if Sign.UNFAMILIAR_STATES in drift.signs:
        at_first = f", against {drift.unfamiliar_at_first.rate:.0%} at first" if drift.unfamiliar_at_first else ""
        yield f"{drift.unfamiliar.rate:.0%} of the last {drift.unfamiliar.total} states were unfamiliar{at_first}."
    if Sign.ACCEPT_RATE in drift.signs and drift.accepted_at_first:
        yield (
            f"It accepted {drift.accepted.rate:.0%} of its last {drift.accepted.total} answers, against "
            f"{drift.accepted_at_first.rate:.0%} at first."
        )
    if Sign.AUDITS in drift.signs:
        yield (
            f"The upstream disagreed with {drift.disagreed.rate:.0%} of the last {drift.disagreed.total} accepted "
            f"answers that it checked, and {_percent(allowed)} is allowed."
        )


def _in_words(promise: Promise) -> str:
    if promise.joint:
        return f"{promise.joint} Audits cannot test this promise, so they never suspend the question."
    errs = "differ from the upstream's" if promise.judged_by == "opinions" else "are wrong"
    start = "After an error, at" if promise.after_error else "At"
    sentences = [f"{start} most {_percent(promise.max_error)} of accepted answers {errs}."]
    sentences += [f"At most {_percent(miss.max_miss)} of “{miss.outcome}” is missed." for miss in promise.misses]
    return " ".join(sentences)


def _of(share: Share) -> str:
    return f"{share.count:,} of {share.total:,} ({share.rate:.1%})"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
