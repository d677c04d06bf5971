"""Fitted temperatures and thresholds, and how they turn logits into an answer."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from turnout.heads.answers import Outcome
from turnout.heads.calibration.guard import Guard, words_by_field
from turnout.heads.calibration.image_guard import Vectors, looks_of
from turnout.heads.calibration.joint import JointThreshold, JointThresholds
from turnout.heads.calibration.keys import question_key
from turnout.heads.calibration.limits import Limits
from turnout.heads.calibration.question_set import QuestionSet
from turnout.heads.calibration.repertoire import Repertoire
from turnout.heads.calibration.scope import OptionList, Scope
from turnout.heads.images import Asset
from turnout.heads.questions import Floats, Question, Request, Schema

log = logging.getLogger(__name__)
MAX_LOGGED_REASONS = 100


class Reason(StrEnum):
    """Why an answer is not accepted. Callers branch on these, as `x_reason`."""

    STALE_CALIBRATION = "stale_calibration"
    UNKNOWN_QUESTION = "unknown_question"
    UNKNOWN_OPTION = "unknown_option"
    UNKNOWN_OPTION_LIST = "unknown_option_list"
    UNKNOWN_QUESTION_SET = "unknown_question_set"
    UNFAMILIAR_STATE = "unfamiliar_state"
    TOO_FEW_LABELS = "too_few_labels"
    BELOW_THRESHOLD = "below_threshold"
    POSSIBLE_MISS = "possible_miss"
    # Only under joint thresholds:
    KEPT_FOR_TEACHER = "kept_for_teacher"
    OTHER_ANSWER_DEFERRED = "other_answer_deferred"
    PROMISE_BROKEN = "promise_broken"  # Only from a server, whose audits showed it.
    # Only in fallback mode:
    NOT_CALIBRATED = "not_calibrated"
    NO_LOCAL_ANSWER = "no_local_answer"


FOREIGN = {"x_accept": False, "x_reason": Reason.UNFAMILIAR_STATE.value}

# These come from how a program words its requests, so they will come again, and the log says so once.
LOGGED_REASONS = {
    Reason.UNKNOWN_QUESTION: "no threshold was fitted for its type and instructions",
    Reason.UNKNOWN_OPTION: "it has options or criteria that its threshold was not fitted on",
    Reason.UNKNOWN_OPTION_LIST: "its threshold was fitted on other lists of options, and does not hold for this one",
    Reason.UNKNOWN_QUESTION_SET: "this model reads all the questions together, and was calibrated on another set",
}


# What an error is in a promise: an answer other than the true one, or other than the upstream's.
Judge = Literal["outcomes", "opinions"]


def _is_absent(value: Any) -> bool:
    """A field of format 3 or 4 is written only if it is set. An older file then keeps its text, and so its digest."""
    return value in (None, [], {})


def probability_if_missed(outcome: str, question: Question, probabilities: Floats) -> float | None:
    """The outcome's probability. None if the answer cannot miss it, since it is the answer or is not listed."""
    if question.outcome_of(outcome) != outcome:
        return None
    place = question.outcomes.index(outcome)
    return None if place == probabilities.argmax() else float(probabilities[place])


class MissCutoff(Schema):
    """What keeps a limit on misses. An answer that is the outcome itself cannot miss it, and always passes."""

    outcome: str
    max_miss: float
    # Any other answer passes if it gives the outcome a probability under this. None passes no other answer.
    cutoff: float | None
    labels: int  # Those that are this outcome.
    judged_by: Judge = "outcomes"

    def objection(self, question: Question, probabilities: Floats) -> Reason | None:
        probability = probability_if_missed(self.outcome, question, probabilities)
        if probability is None:
            return None
        if self.cutoff is None:
            return Reason.TOO_FEW_LABELS
        return None if probability < self.cutoff else Reason.POSSIBLE_MISS


class ThresholdFit(Schema):
    """The fit for ordinary states, or for those after an error."""

    temperature: float = Field(gt=0)
    threshold: float | None  # None accepts nothing.
    labels: int
    judged_by: Judge = "outcomes"
    # (3) The promise. It is within the question's limit, and lower if it was kept from an earlier calibration.
    max_error: float | None = Field(default=None, exclude_if=_is_absent)
    coverage: float | None = Field(default=None, exclude_if=_is_absent)  # (3) The share of its cases that it accepts.
    misses: list[MissCutoff] = Field(default_factory=list, exclude_if=_is_absent)  # (3)

    def objection(self, question: Question, outcome: Outcome) -> Reason | None:
        """Why this part does not accept the answer, if it does not."""
        if self.threshold is None:
            return Reason.TOO_FEW_LABELS
        if not outcome.certainty(self.temperature) >= self.threshold:  # So written that NaN is refused.
            return Reason.BELOW_THRESHOLD
        objections = (miss.objection(question, outcome.probabilities(self.temperature)) for miss in self.misses)
        return next(filter(None, objections), None)


class QuestionFit(Schema):
    """One wording has several fits if it was asked with lists that must be judged apart."""

    name: str
    key: str  # See `question_key`.
    scope: Scope
    guard: int | None = None  # An index into the calibration's guards. Format 1 had none.
    ordinary: ThresholdFit
    post_error: ThresholdFit | None
    # (4) For a model whose questions sway each other: the whole set with which this one was asked.
    asked_in: QuestionSet | None = Field(default=None, exclude_if=_is_absent)

    def parts(self, post_error: bool | None) -> list[ThresholdFit]:
        """The parts that must all accept. `post_error` is None if the state does not say."""
        if post_error:
            return [self.post_error or ThresholdFit(temperature=self.ordinary.temperature, threshold=None, labels=0)]
        return [self.ordinary, self.post_error] if post_error is None and self.post_error else [self.ordinary]


class Calibration(Schema):
    # 3 and 4 add the fields marked so. Format 1 is brought into this shape as it is read, and keeps its number.
    format_version: Literal[1, 2, 3, 4] = 4
    weights: str  # The checkpoint's digest.
    quantisation: str = "none"
    max_error: float  # Read this and the next two through `limits`.
    max_error_by_question: dict[str, float] = Field(default_factory=dict, exclude_if=_is_absent)  # (3)
    max_miss: dict[str, dict[str, float]] = Field(default_factory=dict, exclude_if=_is_absent)  # (3)
    temperatures: dict[str, float]  # By type, for questions with no fit of their own.
    questions: list[QuestionFit]
    guards: list[Guard] = Field(default_factory=list)
    joint: JointThresholds | None = Field(default=None, exclude_if=_is_absent)  # (4)

    @property
    def limits(self) -> Limits:
        """`limits.of(fit.name)` has one question's `max_error`, and its `max_miss` by outcome."""
        return Limits(self.max_error, self.max_error_by_question, self.max_miss)

    def with_joint(self, joint: JointThresholds | None) -> Self:
        """These take the place of any earlier joint thresholds. Questions that they do not name keep their own."""
        return self.model_copy(update={"joint": joint, "format_version": 4})

    @model_validator(mode="after")
    def _has_each_guard(self) -> Self:
        named = [fit.guard for fit in self.questions]
        named += [each.tried.guard for each in self.joint.questions if each.tried] if self.joint else []
        if any(guard not in (None, *range(len(self.guards))) for guard in named):
            raise ValueError("a question names a guard that is not in the file")
        return self


def after_error(state: Any) -> bool | None:
    """None if the state does not say."""
    said = state.get("after_error") if isinstance(state, dict) else None
    return said if isinstance(said, bool) else None


class StateFacts:
    """What calibration needs to know of one request's state. It is worked out once for all the questions."""

    def __init__(
        self, state: Any, questions: Mapping[str, Question] | None = None, images: Sequence[Asset] = ()
    ) -> None:
        self.state = state
        self._images = images
        self._questions = questions or {}  # All of the request's.
        self.after_error = after_error(state)
        self._verdicts: dict[int, bool] = {}

    @classmethod
    def of(cls, request: Request) -> Self:
        return cls(request.without_references(request.state), request.questions, request.all_assets)

    @cached_property
    def question_set(self) -> QuestionSet:
        return QuestionSet.of(self._questions)

    @cached_property
    def _words(self) -> dict[int, list[int]]:
        return words_by_field(self.state)

    @cached_property
    def _looks(self) -> list[Vectors]:
        return [looks_of(asset.decode()) for asset in self._images]

    def is_familiar_to(self, guard: Guard) -> bool:
        if id(guard) not in self._verdicts:
            self._verdicts[id(guard)] = guard.is_familiar(self._words) and guard.knows_images(self._looks)
        return self._verdicts[id(guard)]


class Calibrator:
    """Answers for one decider. Without a calibration, the answers are the head's own and have no `x_accept`.

    `repertoire` is what the head can answer at all, or None if it reads any question.
    """

    def __init__(
        self,
        calibration: Calibration | None = None,
        weights: str = "",
        quantisation: str = "none",
        repertoire: Repertoire | None = None,
    ) -> None:
        self.calibration, self.repertoire = calibration, repertoire
        self.names = {fit.name for fit in calibration.questions} if calibration else set()
        self._logged: set[str] = set()
        self._fits: dict[str, list[QuestionFit]] = defaultdict(list)
        fitted_to = calibration and (calibration.weights, calibration.quantisation)
        self.applies = fitted_to == (weights, quantisation)
        self.joint = calibration.joint if calibration and self.applies else None
        if self.joint:
            self.names |= {each.name for each in self.joint.questions}
        if calibration and self.applies:
            for fit in calibration.questions:
                self._fits[fit.key].append(fit)
        elif calibration:
            log.warning("The calibration was fitted to other weights or another quantisation, so nothing is accepted.")

    def answer(
        self, name: str, question: Question, state: StateFacts, logits: Floats, is_foreign: bool = False
    ) -> dict[str, Any]:
        outcome = Outcome.of(question, logits, is_foreign)
        if self.calibration is None:
            # A threshold is fitted on these answers, and must know which of them it would never get to accept.
            return outcome.answer(question) | (FOREIGN if is_foreign else {})
        temperature, reason = self.judge(name, question, state, outcome)
        if reason in LOGGED_REASONS:
            self._log_once(name, LOGGED_REASONS[reason])
        verdict = {"x_accept": False, "x_reason": reason.value} if reason else {"x_accept": True}
        return outcome.answer(question, temperature) | verdict

    def judge(self, name: str, question: Question, state: StateFacts, outcome: Outcome) -> tuple[float, Reason | None]:
        """The temperature to answer with, and why the answer is not accepted, if it is not.

        Under joint thresholds, `hold_together` has the last word, once all the request's answers are in.
        """
        temperature, reason = self._judge_by_own_fit(name, question, state, outcome)
        if joint := self.joint_threshold_of(name, question):
            reason = self._joint_objection(joint, name, question, state, outcome, temperature)
        return temperature, reason

    def hold_together(self, questions: Mapping[str, Question], answers: dict[str, Any]) -> dict[str, Any]:
        """One request's answers, where none under the joint thresholds is accepted unless all of those are."""
        if self.joint is None or len(answers) == 1:
            return answers
        held = [name for name, question in questions.items() if self.joint_threshold_of(name, question)]
        if all(answers[name]["x_accept"] for name in held):
            return answers
        deferred = {"x_accept": False, "x_reason": Reason.OTHER_ANSWER_DEFERRED.value}
        return answers | {name: answers[name] | deferred for name in held if answers[name]["x_accept"]}

    def joint_threshold_of(self, name: str, question: Question) -> JointThreshold | None:
        if self.joint is None:
            return None
        fit = self.fit_of(name, question)
        return self.joint.find(name, question, fit.name if fit else None)

    def _joint_objection(
        self,
        joint: JointThreshold,
        name: str,
        question: Question,
        state: StateFacts,
        outcome: Outcome,
        temperature: float,
    ) -> Reason | None:
        assert self.calibration is not None
        if joint.tried is None:
            fit, reason = self._find_fit(name, question, state)
            if fit is None or reason:
                return reason
            guard = fit.guard
        else:
            listed, guard = OptionList.of(question), joint.tried.guard
            if not joint.tried.has_options(listed):
                return Reason.UNKNOWN_OPTION
            if not joint.tried.has_list(listed):
                return Reason.UNKNOWN_OPTION_LIST
            if joint.tried.asked_in and not any(each.covers(state.question_set) for each in joint.tried.asked_in):
                return Reason.UNKNOWN_QUESTION_SET
        threshold = joint.threshold_for(state.after_error)
        if threshold is None:
            return Reason.TOO_FEW_LABELS
        if not self._is_familiar(guard, state, outcome):
            return Reason.UNFAMILIAR_STATE
        if joint.kept_outcomes and question.outcomes[int(outcome.logits.argmax())] in joint.kept_outcomes:
            return Reason.KEPT_FOR_TEACHER
        return None if outcome.certainty(temperature) >= threshold else Reason.BELOW_THRESHOLD

    def _judge_by_own_fit(
        self, name: str, question: Question, state: StateFacts, outcome: Outcome
    ) -> tuple[float, Reason | None]:
        if self.calibration is None or not self.applies:
            return 1.0, Reason.STALE_CALIBRATION
        fit, reason = self._find_fit(name, question, state)
        if fit is None:
            return self.calibration.temperatures.get(question.type, 1.0), reason
        parts = fit.parts(state.after_error)
        strictest = max(parts, key=lambda part: math.inf if part.threshold is None else part.threshold)
        if reason is None:
            if strictest.threshold is None:
                reason = Reason.TOO_FEW_LABELS
            elif not self._is_familiar(fit.guard, state, outcome):
                reason = Reason.UNFAMILIAR_STATE
            else:
                reason = next(filter(None, (part.objection(question, outcome) for part in parts)), None)
        return strictest.temperature, reason

    def _is_familiar(self, guard: int | None, state: StateFacts, outcome: Outcome) -> bool:
        assert self.calibration is not None
        return not outcome.is_foreign and (guard is None or state.is_familiar_to(self.calibration.guards[guard]))

    def fit_of(self, name: str, question: Question) -> QuestionFit | None:
        """The fit for this wording and these options, whatever the caller has named it."""
        return self._find_fit(name, question)[0]

    def _find_fit(
        self, name: str, question: Question, state: StateFacts | None = None
    ) -> tuple[QuestionFit | None, Reason | None]:
        """With both a fit and a reason, the fit's temperature applies and its threshold does not."""
        # The name only settles which fit is meant when several would do.
        candidates = sorted(self._fits.get(question_key(question), ()), key=lambda fit: fit.name != name)
        if not candidates:
            return None, Reason.UNKNOWN_QUESTION
        if state and candidates[0].asked_in:
            candidates = [fit for fit in candidates if fit.asked_in and fit.asked_in.covers(state.question_set)]
            if not candidates:
                return None, Reason.UNKNOWN_QUESTION_SET
        listed = OptionList.of(question)
        # A list that has a fit of its own must never be let in by another fit, as one of many.
        for fit in candidates:
            if listed.key in fit.scope.lists:
                return fit, None
        for fit in candidates:
            if fit.scope.covers(listed):
                return fit, None
        for fit in candidates:
            if fit.scope.knows_options(listed):
                return fit, Reason.UNKNOWN_OPTION_LIST
        return None, Reason.UNKNOWN_OPTION

    def _log_once(self, name: str, reason: str) -> None:
        # Only a name from the calibration is logged. Any other is a caller's text.
        subject = f"The question {name[:80]!r}" if name in self.names else "A question"
        message = f"{subject} was not accepted: {reason}."
        if message not in self._logged and len(self._logged) < MAX_LOGGED_REASONS:
            self._logged.add(message)
            log.warning(message)
