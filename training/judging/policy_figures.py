"""How often a policy acts on a decider's answers, and how often that action is wrong: in figures, and in words."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from turnout.heads.calibration.joint import JointPromise
from turnout.training.cases.truth import is_post_error
from turnout.training.judging.bounds import Sample
from turnout.training.judging.policy import (
    DEFER,
    NEEDS_A_LABEL,
    Policy,
    PolicyCase,
    about_cases_left_out,
    given_answer,
    policy_cases,
    sample_of_cases,
)
from turnout.training.judging.predictions import Prediction
from turnout.training.judging.verdicts import Verdict, percent

SHOWN_CONFUSIONS = 20
VERDICTS_IN_ORDER = ("wrong", "deferred", "right")
ONLY_ACCEPTED = "if it acted only on accepted answers"

Figures = dict[str, Any]


@dataclass(frozen=True)
class _Judged:
    of: PolicyCase
    taken: str
    all_accepted: bool  # The answers that the policy read.

    @property
    def acts(self) -> bool:
        return self.taken != DEFER

    @property
    def is_wrong(self) -> bool:
        return self.acts and self.taken != self.of.right.name


def judge_policy(policy: Policy, predictions: Sequence[Prediction], promise: JointPromise | None) -> Figures:
    """`promise` is that of the decider's joint thresholds, if it has any. It is tested if it is about this policy."""
    cases, left_out = policy_cases(policy, predictions)
    judged = [_judge(policy, each) for each in cases]
    slices = {"all": _measure(judged)}
    if after_error := [each for each in judged if is_post_error(each.of.case)]:
        if others := [each for each in judged if not is_post_error(each.of.case)]:
            slices["not after an error"] = _measure(others)
        slices["after an error"] = _measure(after_error)
    unaccepted = [each for each in judged if each.acts and not each.all_accepted]
    is_calibrated = any(p.accept is not None for p in predictions)
    if unaccepted and is_calibrated:
        slices[ONLY_ACCEPTED] = _measure(judged, only_accepted=True)

    max_error = promise.limit if promise and _is_about(promise, policy) else None
    covered = _errors([each for each in judged if each.acts and each.all_accepted])
    pairs = Counter((each.of.right.name, each.taken) for each in judged)
    return {
        "name": policy.reference,
        "left_out": left_out,
        "slices": slices,
        "confusion": [
            {"right": right, "taken": taken, "cases": count} for (right, taken), count in pairs.most_common()
        ],
        "acted_on_unaccepted": len(unaccepted) if is_calibrated else 0,
        "max_error": max_error,
        "promise_broken": bool(max_error and len(covered) and covered.lower_bound() > max_error),
    }


def _judge(policy: Policy, case: PolicyCase) -> _Judged:
    action = policy.act(case.case, {name: given_answer(p) for name, p in case.predictions.items()})
    all_accepted = all(p.accept for name, p in case.predictions.items() if name in action.questions_read)
    return _Judged(case, action.name, all_accepted)


def _is_about(promise: JointPromise, policy: Policy) -> bool:
    """The same file may have been named from another folder."""
    return promise.kind == "policy" and PurePath(promise.subject).name == PurePath(policy.reference).name


def _errors(acted: Sequence[_Judged]) -> Sample:
    return sample_of_cases([each.of for each in acted], [each.is_wrong for each in acted])


def _measure(judged: Sequence[_Judged], only_accepted: bool = False) -> Figures:
    acts = [each.acts and (each.all_accepted or not only_accepted) for each in judged]
    coverage = sample_of_cases([each.of for each in judged], acts)
    errors = _errors(judged).where(np.array(acts))
    return {
        "cases": len(judged),
        "acted": len(errors),
        "wrong": int(errors.events.sum()),
        "coverage": coverage.rate,
        "coverage_interval": coverage.interval(),
        "error": errors.rate if len(errors) else None,
        "error_interval": errors.interval() if len(errors) else None,
    }


def policy_verdict(figures: Mapping[str, Any]) -> Verdict:
    overall, limit = figures["slices"]["all"], figures["max_error"]
    if not overall["acted"]:
        headline = f"It defers all {overall['cases']:,} cases."
    else:
        headline = (
            f"It acts on {percent(overall['coverage'])} of {overall['cases']:,} cases, and {percent(overall['error'])} "
            "of those actions are wrong."
        )
    is_over_limit = limit is not None and (figures["slices"].get(ONLY_ACCEPTED, overall)["error"] or 0) > limit
    paragraphs = [_about_the_promise(figures, is_over_limit)]
    if figures["acted_on_unaccepted"]:
        paragraphs.append(
            f"In {figures['acted_on_unaccepted']:,} cases it acts although an answer that it reads is not accepted. "
            "To defer a case, it must return None."
        )
    if unsettled := sum(pair["cases"] for pair in figures["confusion"] if pair["taken"] == NEEDS_A_LABEL):
        paragraphs.append(
            f"In {unsettled:,} cases the decider's answers led it to a question with no label. They count as wrong."
        )
    if figures["left_out"]:
        paragraphs.append(about_cases_left_out(figures["left_out"]))
    is_sound = limit is not None and overall["acted"] and not (is_over_limit or figures["acted_on_unaccepted"])
    return Verdict("bad" if figures["promise_broken"] else "good" if is_sound else "unproven", headline, paragraphs)


def _about_the_promise(figures: Mapping[str, Any], is_over_limit: bool) -> str:
    if figures["max_error"] is None:
        return "No promise covers these actions. For one, run turnout calibrate --policy on other cases."
    promise = f"the promise that at most {percent(figures['max_error'])} are wrong where every answer is accepted"
    if figures["promise_broken"]:
        return f"These cases break {promise}."
    if is_over_limit:
        return f"These cases fall short of {promise}, but by so little that it could be chance."
    return f"These cases agree with {promise}."


def policy_tables(figures: Mapping[str, Any]) -> list[tuple[list[str], list[list[str]]]]:
    """The header and rows of the figures by slice, and of the commonest pairs of a right and a taken action."""
    slices = [
        [title, f"{each['cases']:,}", _with_interval(each, "coverage"), _with_interval(each, "error")]
        for title, each in figures["slices"].items()
    ]
    pairs = sorted(figures["confusion"], key=lambda pair: VERDICTS_IN_ORDER.index(_verdict_on(pair)))
    confusion = [[pair["right"], pair["taken"], _verdict_on(pair), f"{pair['cases']:,}"] for pair in pairs]
    if rest := pairs[SHOWN_CONFUSIONS:]:
        others = [f"{len(rest):,} more pairs", "", "", f"{sum(pair['cases'] for pair in rest):,}"]
        confusion[SHOWN_CONFUSIONS:] = [others]
    return [
        (["Slice", "Cases", "Acts on (95%)", "Wrong actions (95%)"], slices),
        (["Right action", "Action taken", "Verdict", "Cases"], confusion),
    ]


def _verdict_on(pair: Mapping[str, Any]) -> str:
    if pair["taken"] == DEFER:
        return "deferred"
    return "right" if pair["taken"] == pair["right"] else "wrong"


def _with_interval(figures: Mapping[str, Any], key: str) -> str:
    if figures[key] is None:
        return ""
    least, most = figures[f"{key}_interval"]
    return f"{figures[key]:.3f} ({least:.3f} to {most:.3f})"
