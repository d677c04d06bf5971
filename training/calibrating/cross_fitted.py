"""Answers to a decider's own cases, each from a head that was fitted without that case's fold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from turnout.heads.answers import Outcome
from turnout.heads.calibration.calibrator import FOREIGN, Calibrator, StateFacts
from turnout.heads.calibration.guard import Guard
from turnout.heads.cases import Case
from turnout.training.calibrating.guards import Guards
from turnout.training.cases.titles import Titles
from turnout.training.cases.truth import state_key, truths
from turnout.training.judging.predictions import Prediction, prediction


def cross_fitted_predictions(
    cases: Sequence[Case], outcomes: Mapping[tuple[int, str], Outcome], titles: Titles
) -> list[Prediction]:
    """`outcomes` is by a case's `id()` and a question's name. These are not calibrated yet."""
    predictions = []
    for case in cases:
        for name, truth in truths(case).items():
            outcome = outcomes.get((id(case), name))
            if outcome and case.has_images:
                answer = outcome.answer(case.questions[name]) | (FOREIGN if outcome.is_foreign else {})
                predictions.append(prediction(case, name, truth, answer, titles))
            elif outcome:
                question, probabilities = case.questions[name], outcome.probabilities()
                listed = question.outcomes
                shares = np.array([truth.shares.get(each, 0.0) for each in listed])
                title, top = titles.of(name, question), listed[int(probabilities.argmax())]
                predictions.append(Prediction(case, name, title, truth, probabilities, shares, top, outcome.none, None))
    return predictions


def as_served(predictions: Sequence[Prediction], calibrator: Calibrator, guards: Guards) -> list[Prediction]:
    """With the probabilities and the x_accept that each would get, if its state came as a new one."""
    served = []
    for p in predictions:
        guard = guards.of(p.title)
        state = _JudgedState(p.case, is_familiar=guard is not None and state_key(p.case) in guard.familiar)
        temperature, reason = calibrator.judge(p.name, p.question, state, p.outcome)
        served.append(replace(p, probabilities=p.outcome.probabilities(temperature), accept=reason is None))
    return served


class _JudgedState(StateFacts):
    """The stored guard knows this state's own words, so its verdict is replaced by one from without them."""

    def __init__(self, case: Case, is_familiar: bool) -> None:
        super().__init__(case.state)
        self._is_familiar = is_familiar

    def is_familiar_to(self, guard: Guard) -> bool:
        return self._is_familiar
