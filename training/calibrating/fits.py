"""From a decider's answers on labelled cases to its calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from turnout.heads.calibration.calibrator import Calibration, Calibrator, QuestionFit, StateFacts, ThresholdFit
from turnout.heads.calibration.guard import Guard
from turnout.heads.calibration.keys import question_key
from turnout.heads.calibration.limits import Limits, QuestionLimits
from turnout.heads.calibration.question_set import QuestionSet
from turnout.training.calibrating.answers import LabelledAnswers
from turnout.training.calibrating.explanation import Explanation
from turnout.training.calibrating.findings import Finding
from turnout.training.calibrating.guards import FittedGuard, Guards
from turnout.training.calibrating.misses import MissLimit
from turnout.training.calibrating.promises import Promises
from turnout.training.calibrating.strata import Stratum, narrowed, strata_of
from turnout.training.calibrating.temperatures import temperature
from turnout.training.cases.titles import Titles
from turnout.training.cases.truth import is_post_error, state_key
from turnout.training.judging.bounds import labels_needed
from turnout.training.judging.predictions import Prediction, grouped, sample_of
from turnout.training.judging.thresholds import contradicts

MOMENTS = {False: "not after an error", True: "after an error"}
MIN_LABELS = 10  # For a temperature of a question's own. Below it, that of all questions of its type is used.


@dataclass(frozen=True)
class _Fitted:
    fit: QuestionFit  # Its `guard` is not set yet.
    guard: Guard | None
    findings: list[Finding]


def fit(
    predictions: Sequence[Prediction],
    limits: Limits | float,
    weights: str,
    *,
    quantisation: str = "none",
    guards: Guards | None = None,
    earlier: Calibration | None = None,
    keep_all_guards: bool = False,
) -> tuple[Calibration, list[Finding]]:
    """The calibration, and what was found on the way. `earlier` is the one that the decider has now, if any.

    Without `guards`, they are fitted on the predictions' own states. A number for `limits` is one `max_error`.
    `keep_all_guards` is for joint thresholds, which may accept a question that earned no threshold of its own.
    """
    limits = limits if isinstance(limits, Limits) else Limits(limits)
    if guards is None:
        cases = list({id(p.case): p.case for p in predictions}.values())
        guards = Guards(cases, Titles(cases))
    by_type: dict[str, float] = {
        kind: temperature(alike) for kind, alike in grouped(predictions, lambda p: p.question.type).items()
    }
    blank = Calibration(
        weights=weights,
        quantisation=quantisation,
        max_error=limits.max_error,
        max_error_by_question=dict(limits.max_error_by_question),
        max_miss={name: dict(rates) for name, rates in limits.max_miss.items()},
        temperatures=by_type,
        questions=[],
    )
    fitted: list[_Fitted] = []
    notes = _idle_limits(predictions, limits)
    for title, titled in grouped(predictions, lambda p: p.title).items():
        own_limits = limits.of(titled[0].name)
        wordings = grouped(titled, lambda p: (question_key(p.question), p.asked_in and p.asked_in.key)).values()
        common = [alike for alike in wordings if len(alike) >= MIN_LABELS or len(wordings) == 1]
        for alike in common:
            fallback = temperature(alike) if len(alike) >= MIN_LABELS else by_type[alike[0].question.type]
            fitted += [_fit_stratum(stratum, guards.of(title), fallback, own_limits) for stratum in strata_of(alike)]
        if rare := len(wordings) - len(common):
            text = f"{rare:,} of its wordings have under {MIN_LABELS} labels, and accept nothing."
            advice = (
                f"A threshold belongs to one wording, and takes at least {labels_needed(own_limits.max_error)} labels. "
                "Keep the instructions the same, and put what varies in the state."
            )
            if titled[0].asked_in:
                advice += " This model reads all the questions together, so always ask the same ones, in one order."
            notes.append(Finding(title, text, advice=advice))
    withdrawals: list[Finding] = []
    if earlier and earlier.joint:
        command = "turnout trial" if earlier.joint.promise.kind == "trial" else "turnout calibrate --policy"
        notes.append(
            Finding("", f"The thresholds from `{command}` are not kept, nor their promise. Run it again for that.")
        )
    elif earlier and _is_same_decider(earlier, blank) and _is_from_fallback(predictions, earlier):
        fitted, withdrawals = _keeping_earlier(fitted, earlier, blank, predictions, guards)
    findings = [finding for each in fitted for finding in each.findings]
    return _assembled(blank, fitted, keep_all_guards), withdrawals + findings + notes


def _idle_limits(predictions: Sequence[Prediction], limits: Limits) -> list[Finding]:
    """A limit that came with an earlier decider may name a question or an outcome that has been renamed since."""
    by_name = grouped(predictions, lambda p: p.name)
    idle = [f"--max-error {name}" for name in limits.max_error_by_question if name not in by_name]
    idle += [
        f"--max-miss {name}:{outcome}"
        for name, rates in limits.max_miss.items()
        for outcome in rates
        if not any(p.question.outcome_of(outcome) == outcome for p in by_name.get(name, ()))
    ]
    return [Finding("", f"The limit {limit} has no effect, since no case to calibrate on has it.") for limit in idle]


def _fit_stratum(stratum: Stratum, guard: FittedGuard | None, fallback: float, limits: QuestionLimits) -> _Fitted:
    first = stratum.predictions[0]
    # The promise is tested on just those answers that could be accepted.
    eligible = {id(p) for p in stratum.covered if guard and state_key(p.case) in guard.familiar and not p.is_foreign}
    kinds = grouped(stratum.predictions, lambda p: is_post_error(p.case))
    parts: dict[bool, ThresholdFit] = {}
    findings = []
    for post_error in sorted({False, *kinds}):
        some = kinds.get(post_error, [])
        fitted = temperature(some) if len(some) >= MIN_LABELS else fallback
        answers = LabelledAnswers.of(some, eligible, fitted)
        promises = Promises(answers, [MissLimit.on(answers, *limit) for limit in limits.max_miss.items()])
        promise = promises.at(limits.max_error)
        parts[post_error] = promise.stored()
        if some:
            moment = MOMENTS[post_error] if True in kinds else ""
            where = ", ".join(filter(None, [stratum.description, moment]))
            findings.append(Explanation(first.name, promise, promises).finding(first.title, where))

    def goes_wrong(some: list[Prediction]) -> bool:
        for post_error, alike in grouped(some, lambda p: is_post_error(p.case)).items():
            part = parts[post_error]
            accepted = {id(p) for p in alike if id(p) in eligible and not part.objection(p.question, p.outcome)}
            answers = LabelledAnswers.of(alike, accepted, part.temperature)
            if accepted and contradicts(answers.labels(part.judged_by, answers.is_eligible).errors, limits.max_error):
                return True
        return False

    scope, left_out = narrowed(stratum, goes_wrong)
    if left_out:
        text = f"These are never accepted, since too many were wrong: {'; '.join(left_out)}."
        findings.append(Finding(first.title, text, stratum.description))
    question_sets = [p.asked_in for p in stratum.predictions if p.asked_in]
    found = QuestionFit(
        name=first.name,
        key=question_key(first.question),
        scope=scope,
        ordinary=parts[False],
        post_error=parts.get(True),
        asked_in=QuestionSet.common_to(question_sets) if question_sets else None,
    )
    return _Fitted(found, guard.guard if guard else None, findings)


def _assembled(blank: Calibration, fitted: Sequence[_Fitted], keep_all_guards: bool = False) -> Calibration:
    """Each guard is stored once, and only if a threshold needs it."""
    guards: list[Guard] = []
    fits = []
    for each in fitted:
        guard = each.guard if keep_all_guards or _has_threshold(each.fit) else None
        if guard and guard not in guards:
            guards.append(guard)
        fits.append(each.fit.model_copy(update={"guard": guards.index(guard) if guard else None}))
    return blank.model_copy(update={"questions": fits, "guards": guards})


def _has_threshold(found: QuestionFit) -> bool:
    return any(part and part.threshold is not None for part in (found.ordinary, found.post_error))


def _is_same_decider(earlier: Calibration, new: Calibration) -> bool:
    return (earlier.weights, earlier.quantisation) == (new.weights, new.quantisation)


def _is_from_fallback(predictions: Sequence[Prediction], earlier: Calibration) -> bool:
    """It has audits, or else opinions on next to nothing that was accepted, as when no request was drawn for one."""
    if any(p.weight > 1 or p.opinion_weight > 1 for p in predictions):
        return True
    opinions = [p for p in predictions if p.is_opinion]
    return len(_accepted(Calibrator(earlier, earlier.weights, earlier.quantisation), opinions)) < len(opinions) / 50


def _keeping_earlier(
    fitted: list[_Fitted], earlier: Calibration, blank: Calibration, predictions: Sequence[Prediction], guards: Guards
) -> tuple[list[_Fitted], list[Finding]]:
    """For a recording made in fallback mode, which has labels for few of the requests that were accepted.

    Those few can seldom prove a threshold anew, but they can refute one. So an earlier threshold stays unless they
    do, or unless a new one accepts more. The findings say which were refuted.
    """
    before, after = (
        Calibrator(each, blank.weights, blank.quantisation) for each in (earlier, _assembled(blank, fitted))
    )
    by_key = grouped(predictions, lambda p: question_key(p.question))
    withdrawals = []
    for key in dict.fromkeys(old.key for old in earlier.questions if _has_threshold(old)):
        old_fits, alike = [old for old in earlier.questions if old.key == key], by_key.get(key, [])
        names = {old.name for old in old_fits} | {p.name for p in alike}
        limits = [blank.limits.of(name) for name in names]
        if not all(earlier.limits.of(old.name).are_as_strict_as(new) for old in old_fits for new in limits):
            continue
        accepted = _accepted(before, alike)
        errors = sample_of(accepted, (p.top != p.truth.label for p in accepted))
        title = alike[0].title if alike else old_fits[0].name
        audit = f"Of the answers that it accepts, {errors.events.sum():,} of {len(errors):,} were wrong"
        refutations = [audit for new in limits if contradicts(errors, new.max_error)]
        refutations += [text for new in limits for text in _too_many_misses(alike, accepted, new)]
        if refutations:
            withdrawals.append(Finding(title, f"The earlier threshold is withdrawn. {refutations[0]}."))
        elif not (now := _accepted(after, alike)) or sum(p.weight for p in now) < errors.weights.sum():
            refitted = guards.of(title)
            new_guard = refitted.guard if refitted else None  # For a calibration of format 1, which had none.
            kept = [_Fitted(old, new_guard if old.guard is None else earlier.guards[old.guard], []) for old in old_fits]
            text = f"It keeps its earlier threshold. {audit}, which neither refutes it nor proves a better one."
            kept[0].findings.append(Finding(title, text))
            fitted = [each for each in fitted if each.fit.key != key] + kept
    return fitted, withdrawals


def _too_many_misses(
    predictions: Sequence[Prediction], accepted: Sequence[Prediction], limits: QuestionLimits
) -> list[str]:
    """A sentence for each limit on misses that accepting these answers breaks."""
    missed, sentences = {id(p) for p in accepted if p.top != p.truth.label}, []
    heaviest = max((p.weight for p in accepted), default=0.0)
    for outcome, max_miss in limits.max_miss.items():
        labelled = [p for p in predictions if p.truth.label == outcome]
        misses = replace(sample_of(labelled, (id(p) in missed for p in labelled)), unseen_weight=heaviest)
        if contradicts(misses, max_miss):
            sentences.append(f"It accepts {misses.rate:.0%} of the cases labelled {outcome!r} with another answer")
    return sentences


def _accepted(calibrator: Calibrator, predictions: Sequence[Prediction]) -> list[Prediction]:
    return [p for p in predictions if calibrator.judge(p.name, p.question, StateFacts.of(p.case), p.outcome)[1] is None]
