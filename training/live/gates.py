"""Which steps a decider takes in a trial. The verdicts come from the very `Calibrator` that will serve them."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from turnout.engine import Decider, answering
from turnout.heads.answers import Outcome
from turnout.heads.calibration.calibrator import Calibration, Calibrator, Reason, StateFacts
from turnout.heads.calibration.guard import Guard
from turnout.heads.calibration.joint import JointPromise, JointThreshold, JointThresholds, TriedForms
from turnout.heads.calibration.keys import question_key
from turnout.heads.calibration.limits import DEFAULT_MAX_ERROR
from turnout.heads.calibration.question_set import QuestionSet
from turnout.heads.calibration.repertoire import Repertoire
from turnout.heads.cases import Case
from turnout.heads.errors import BadRequest, InvalidRequest, NotFinite, TooManyTokens
from turnout.heads.questions import Answer, Floats, Question, Request
from turnout.training.calibrating.guards import Guards
from turnout.training.cases.titles import Titles
from turnout.training.judging.thresholds import LEAST_CERTAINTY, STRICT_ERROR
from turnout.training.live.episodes import Labels, group_of, top_labels

REFUSED = "refused"  # Beside the values of `Reason`: the decider gave no answer at all.
# The candidates' shares of the steps that nothing else holds back. They are closer where the last risky steps are.
CANDIDATE_SHARES = (0.2, 0.4, 0.55, 0.65, 0.72, 0.78, 0.83, 0.87, 0.9, 0.93, 0.955, 0.975, 0.99)
LAST_MARGIN = 0.1  # The last candidate's odds are lower than the least certain step's by about this share.
MAX_DOUBTFUL_SHARE = 0.15  # If more steps have less than even odds, as where many answers are right, that is normal.
ROUNDING = 1e-7  # Certainties that are this close are taken to be equal.
MIN_FAMILIAR_SHARE = 0.8  # A decider's guard that lets in fewer of the task's states is replaced.


@dataclass(frozen=True)
class Reading:
    """What a decider makes of one request. That is enough to apply any gate without asking it again."""

    labels: Labels = field(default_factory=dict)
    refusal: str | None = None
    present_objection: str | None = REFUSED  # Why the thresholds that it has now defer the step.
    objection: str | None = REFUSED  # Why any joint threshold would defer it.
    certainties: dict[str, float] = field(default_factory=dict)  # By the name of the joint threshold.

    def least_certainty(self, ungated: Collection[str]) -> float:
        return min((value for name, value in self.certainties.items() if name not in ungated), default=math.inf)


Gate = Callable[[Reading], str | None]  # It gives the reason for which a step goes to the teacher, if it does.


def present_gate(reading: Reading) -> str | None:
    return reading.present_objection


def no_gate(_: Reading) -> None:
    return None


def closed_gate(_: Reading) -> str:
    return "teacher_alone"


@dataclass(frozen=True)
class Candidate:
    """One threshold on the certainty of every answer, but for those to the `ungated` questions."""

    threshold: float
    ungated: frozenset[str] = frozenset()

    def __call__(self, reading: Reading) -> str | None:
        if reading.objection or reading.least_certainty(self.ungated) >= self.threshold:
            return reading.objection
        return Reason.BELOW_THRESHOLD.value

    def applied_to(self, open_calibration: Calibration, promise: JointPromise) -> Calibration:
        assert open_calibration.joint is not None
        questions = []
        for each in open_calibration.joint.questions:
            threshold = 0.0 if each.name in self.ungated else self.threshold
            questions.append(each.model_copy(update={"threshold": threshold, "threshold_after_error": threshold}))
        return open_calibration.with_joint(JointThresholds(promise=promise, questions=questions))


def candidates_for(readings: Sequence[Reading], ungated: frozenset[str], max_loss: float) -> list[Candidate]:
    """From cautious to generous.

    Even the last defers an answer that is less certain than any of these. No trial speaks for such answers, and
    they are the first sign that a task has changed. So is an answer with less than even odds, which a strict promise
    therefore never accepts, unless the task has such answers all the time.
    """
    certainties = np.sort([each.least_certainty(ungated) for each in readings if each.objection is None])[::-1]
    certainties = certainties[np.isfinite(certainties)]
    if not len(certainties):
        return [Candidate(1.0, ungated)]
    least = float(certainties[-1])
    thresholds = [max(0.0, least - LAST_MARGIN * least * (1 - least) - ROUNDING)]
    for share in CANDIDATE_SHARES:
        last_taken = certainties[int(share * (len(certainties) - 1))]
        # Halfway to the next value, so that rounding in another batch or on another machine seldom changes a verdict.
        if len(lower := certainties[certainties < last_taken - ROUNDING]):
            thresholds.append(float(last_taken + lower[0]) / 2)
    if max_loss <= STRICT_ERROR and np.mean(certainties < LEAST_CERTAINTY) <= MAX_DOUBTFUL_SHARE:
        thresholds = [max(threshold, LEAST_CERTAINTY) for threshold in thresholds]
    return [Candidate(threshold, ungated) for threshold in sorted(set(thresholds), reverse=True)]


class _Listener(Calibrator):
    """Takes the calibrator's place for one request, and keeps just what a calibrator is given to judge."""

    def __init__(self, repertoire: Repertoire | None) -> None:
        super().__init__(repertoire=repertoire)
        self.heard: list[tuple[str, Question, StateFacts, Outcome]] = []

    def answer(
        self, name: str, question: Question, state: StateFacts, logits: Floats, is_foreign: bool = False
    ) -> Answer:
        self.heard.append((name, question, state, Outcome.of(question, logits, is_foreign)))
        return super().answer(name, question, state, logits, is_foreign)


class Reader:
    """Asks a decider, and judges its answers by its present thresholds and by joint ones. Threads may share it."""

    def __init__(self, decider: Decider) -> None:
        self._served = decider.default
        self._present = self._open = self._served.calibrator
        self._readings: dict[str, Reading] = {}
        self.refitted_guards: list[str] = []  # The names of the questions.

    @property
    def has_thresholds(self) -> bool:
        return self._present.applies

    @property
    def quantisation(self) -> str:
        return self._served.quantisation

    @property
    def open_calibration(self) -> Calibration:
        """The one that `open_gate` made."""
        assert self._open.calibration is not None
        return self._open.calibration

    def open_gate(
        self, steps: Sequence[tuple[int, Request]], kept: Mapping[str, Sequence[str]], promise: JointPromise
    ) -> None:
        """Give the questions of these steps joint thresholds of 0. Each step comes with its seed.

        This settles all of the gate but its thresholds, so it must come before any reading.
        """
        served = self._served
        weights, quantisation = served.checkpoint.digest, served.quantisation
        calibration = self._present.calibration
        if calibration is None or not self._present.applies:
            calibration = Calibration(
                weights=weights, quantisation=quantisation, max_error=DEFAULT_MAX_ERROR, temperatures={}, questions=[]
            )
        steps_by_question: dict[tuple[str, str], list[tuple[int, Request]]] = defaultdict(list)
        for seed, request in steps:
            masked = served.as_in_its_cases(request).request
            for name, question in masked.questions.items():
                steps_by_question[name, question.type].append((seed, masked))
        guards, thresholds = list(calibration.guards), []
        for (name, _), asked in sorted(steps_by_question.items()):
            tried = self._forms_of(name, asked)
            if guard := self._guard_for(name, asked, calibration):
                if guard not in guards:
                    guards.append(guard)
                tried = tried.model_copy(update={"guard": guards.index(guard)})
            outcomes = list(kept.get(name, ()))
            thresholds.append(
                JointThreshold(name=name, threshold=0, threshold_after_error=0, kept_outcomes=outcomes, tried=tried)
            )
        joint = JointThresholds(promise=promise, questions=thresholds)
        opened = calibration.model_copy(update={"guards": guards}).with_joint(joint)
        self._open = Calibrator(opened, weights, quantisation)

    def read(self, key: str, request: Request) -> Reading:
        """`key` is a turn's `key_in_order`. A request is read once, so every arm sees the same answer to it."""
        if key not in self._readings:
            try:
                reading = self._read(request)
            except (BadRequest, InvalidRequest, TooManyTokens, NotFinite) as error:
                reading = Reading(refusal=str(error))
            self._readings.setdefault(key, reading)
        return self._readings[key]

    def _read(self, request: Request) -> Reading:
        listener = _Listener(self._present.repertoire)
        answers = answering.submit(replace(self._served, calibrator=listener), request).result().answers
        present_objections, objections = [], []
        certainties: dict[str, float] = {}
        for name, question, facts, outcome in listener.heard:
            present_objections.append(self._present.judge(name, question, facts, outcome)[1])
            temperature, objection = self._open.judge(name, question, facts, outcome)
            objections.append(objection)
            if joint := self._open.joint_threshold_of(name, question):
                certainties[joint.name] = min(outcome.certainty(temperature), certainties.get(joint.name, 1.0))
        return Reading(top_labels(request, answers), None, _first(present_objections), _first(objections), certainties)

    def _forms_of(self, name: str, asked: Sequence[tuple[int, Request]]) -> TriedForms:
        questions = [(seed, request.questions[name]) for seed, request in asked]
        if not self._served.format.questions_interact:
            return TriedForms.of(questions)
        return TriedForms.of(questions, [(seed, QuestionSet.of(request.questions)) for seed, request in asked])

    def _guard_for(self, name: str, asked: Sequence[tuple[int, Request]], calibration: Calibration) -> Guard | None:
        """The decider's own, if it suits the task. It knows far more states than a few episodes show."""
        wordings = {question_key(request.questions[name]) for _, request in asked}
        states = [StateFacts.of(request) for _, request in asked]
        for number in dict.fromkeys(fit.guard for fit in calibration.questions if fit.key in wordings):
            guard = None if number is None else calibration.guards[number]
            if guard and np.mean([state.is_familiar_to(guard) for state in states]) >= MIN_FAMILIAR_SHARE:
                return guard
        cases = [
            Case.model_construct(
                state=request.state,
                questions={name: request.questions[name]},
                assets=request.assets,
                images=request.images,
                group=group_of(seed),
            )
            for seed, request in asked
        ]
        fitted = Guards(cases, Titles([])).of(name)
        if fitted is None:
            return None
        self.refitted_guards.append(name)
        return fitted.guard


def _first(reasons: Sequence[Reason | None]) -> str | None:
    return next((reason.value for reason in reasons if reason), None)
