"""Thresholds for all the questions that a policy reads, chosen together so that few of its actions are wrong.

Trying every combination of thresholds would spend the labels on the search. So the combinations are put in one order
without looking at any label, and tested in that order as one question's thresholds are.

A question's *stake* is how often its second answer would change the action, relative to the question where that is
most often so. An answer's doubt, times that stake, is about the chance that it spoils the action. A case is as certain
as its most dangerous answer allows, and one level of that certainty gives every question a threshold.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from turnout.heads.calibration.calibrator import Calibration, Calibrator, StateFacts, after_error
from turnout.heads.calibration.joint import JointPromise, JointThreshold, JointThresholds
from turnout.heads.errors import TurnoutError
from turnout.training.calibrating.findings import Finding
from turnout.training.calibrating.fits import MOMENTS
from turnout.training.calibrating.guards import Guards
from turnout.training.calibrating.promises import ROUNDING
from turnout.training.cases.truth import state_key
from turnout.training.judging.bounds import labels_needed
from turnout.training.judging.policy import (
    ACCEPTED,
    DEFER,
    Policy,
    PolicyCase,
    about_cases_left_out,
    certain_answer,
    policy_cases,
    sample_of_cases,
)
from turnout.training.judging.predictions import Prediction, grouped
from turnout.training.judging.thresholds import Labels, ThresholdSearch

LEAST_STAKE = 0.02  # A question that never changed an action in these cases still may in others.


@dataclass(frozen=True)
class _Tried:
    """What the policy does with one case if all its answers are accepted."""

    of: PolicyCase
    taken: str
    questions_read: frozenset[str]
    certainty: dict[str, float]  # By question, after its temperature.
    never_accepted: frozenset[str]  # The questions that a guard or a scope refuses, whatever their threshold.


def with_policy_thresholds(
    calibration: Calibration, policy: Policy, predictions: Sequence[Prediction], guards: Guards
) -> tuple[Calibration, list[Finding]]:
    """`calibration` was just fitted to `predictions`, with all of its guards. Its `max_error` is the policy's limit."""
    by_kind = grouped(predictions, lambda p: p.is_opinion)
    cases, left_out = policy_cases(policy, by_kind.get(False, predictions))  # An opinion is no truth, so never both.
    promise = JointPromise(kind="policy", subject=policy.reference, limit=calibration.max_error, samples=len(cases))
    accepting_all = _calibrator_without_thresholds(calibration, promise)
    tried = [_try(policy, case, accepting_all, guards) for case in cases]
    names_read = set().union(*(each.questions_read | each.of.right.questions_read for each in tried))
    names = sorted(names_read & {name for case in cases for name in case.predictions})
    if not names:
        raise TurnoutError(f"{policy.reference} reads none of the answers, so no threshold can change what it does.")
    stakes = _stakes(policy, tried, names)

    # A state that does not say whether it follows an error gets the stricter threshold, so there must be only one.
    states_say = any(after_error(case.case.state) is not None for case in cases)
    by_moment = defaultdict[bool, list[_Tried]](list)
    for each in tried:
        by_moment[after_error(each.of.case.state) is True].append(each)
    levels: dict[bool, float | None] = dict.fromkeys(MOMENTS)
    findings = []
    for is_after_error, some in sorted(by_moment.items()):
        levels[is_after_error], text = _choose_level(some, stakes, promise.limit)
        findings.append(Finding(policy.reference, text, MOMENTS[is_after_error] if True in by_moment else ""))

    thresholds = [
        JointThreshold(
            name=name,
            threshold=_threshold(levels[False], stake),
            threshold_after_error=_threshold(levels[states_say], stake),
        )
        for name, stake in stakes.items()
    ]
    if any(level is not None for level in levels.values()):
        gate = f"The policy must return None unless x_accept is true for {', '.join(names)}."
        findings.append(Finding("", f"{promise.in_words()} {gate}"))
    if False not in by_kind:
        findings.append(
            Finding("", "These cases have no true outcomes, so a wrong action is one unlike the upstream's.")
        )
    if left_out:
        findings.append(Finding("", about_cases_left_out(left_out)))
    return calibration.with_joint(JointThresholds(promise=promise, questions=thresholds)), findings


def _calibrator_without_thresholds(calibration: Calibration, promise: JointPromise) -> Calibrator:
    """It refuses only what no joint threshold could let through."""
    names = sorted({fit.name for fit in calibration.questions})
    lowest = [JointThreshold(name=name, threshold=0.0, threshold_after_error=0.0) for name in names]
    joint = JointThresholds(promise=promise, questions=lowest)
    return Calibrator(calibration.with_joint(joint), calibration.weights, calibration.quantisation)


def _try(policy: Policy, case: PolicyCase, calibrator: Calibrator, guards: Guards) -> _Tried:
    state, key = StateFacts.of(case.case), state_key(case.case)
    answers, certainty, never_accepted = {}, {}, set()
    # An answer with no label defers a live request like any other, even if the policy does not read it there.
    for p in (*case.predictions.values(), *case.unlabelled):
        name = p.name
        temperature, reason = calibrator.judge(name, p.question, state, p.outcome)
        if name in case.predictions:
            answers[name] = p.outcome.answer(p.question, temperature) | ACCEPTED
        certainty[name] = p.outcome.certainty(temperature)
        guard = guards.of(p.title)  # It knows these very states, so it is asked which would pass as new traffic.
        if reason or p.is_foreign or guard is None or key not in guard.familiar:
            never_accepted.add(name)
    action = policy.act(case.case, answers)
    return _Tried(case, action.name, action.questions_read, certainty, frozenset(never_accepted))


def _stakes(policy: Policy, tried: Sequence[_Tried], names: Collection[str]) -> dict[str, float]:
    """Each answer counts by its doubt, since thresholds only ever part the doubtful answers."""
    all_doubt, costly_doubt = dict.fromkeys(names, 1e-9), dict.fromkeys(names, 0.0)
    for each in tried:
        case, predictions = each.of.case, each.of.predictions
        if_right = {name: certain_answer(p, p.top) for name, p in predictions.items()}
        expected = policy.act(case, if_right).name
        for name in predictions.keys() & all_doubt.keys():
            p, doubt = predictions[name], 1 - each.certainty[name]
            all_doubt[name] += doubt
            if not p.question.labels_are_outcomes or p.question.outcome_count < 2:
                costly_doubt[name] += doubt
                continue
            second = p.question.outcomes[int(np.argsort(p.probabilities)[-2])]
            if policy.act(case, if_right | {name: certain_answer(p, second)}).name != expected:
                costly_doubt[name] += doubt
    shares = {name: max(costly_doubt[name] / all_doubt[name], LEAST_STAKE) for name in names}
    return {name: share / max(shares.values()) for name, share in shares.items()}


def _choose_level(tried: Sequence[_Tried], stakes: dict[str, float], max_error: float) -> tuple[float | None, str]:
    """The lowest level that keeps the promise, if one does, and what that means for the user."""
    acting = [each for each in tried if each.taken != DEFER and each.never_accepted.isdisjoint(stakes)]
    errors = sample_of_cases([each.of for each in acting], [each.taken != each.of.right.name for each in acting])
    labels = Labels(np.array([_certainty_of_case(each, stakes) for each in acting]), errors)
    search, all_weight = ThresholdSearch(labels), sum(each.of.weight for each in tried)

    def share_at(level: float) -> str:
        return f"{labels.above(level).weights.sum() / all_weight:.0%} of {len(tried):,} cases"

    if (level := search.threshold_for(max_error)) is not None:
        thresholds = ", ".join(f"{name} {_threshold(level, stake):.3f}" for name, stake in stakes.items())
        outcome = f"It acts on {share_at(level)}, and {labels.above(level).rate:.1%} of those actions were wrong."
        return level, f"{outcome} Thresholds: {thresholds}."
    text = (
        f"Nothing is accepted, since these {len(tried):,} cases cannot show that at most {max_error:.1%} of its "
        f"actions are wrong. That takes {labels_needed(max_error)} independent actions or more, with none wrong."
    )
    if least := search.least_promise():
        text += f" With --max-error {least[0]:g}, it would act on {share_at(least[1])}."
    return None, text


def _certainty_of_case(tried: _Tried, stakes: dict[str, float]) -> float:
    dangers = (stakes[name] * (1 - certainty) for name, certainty in tried.certainty.items() if name in stakes)
    return 1 - max(dangers, default=0.0)


def _threshold(level: float | None, stake: float) -> float | None:
    """The certainty at which a question's answer is just within the level."""
    return None if level is None else max(1 - (1 - level + ROUNDING) / stake, 0.0)
