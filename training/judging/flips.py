"""How often an answer depends on the order of its options."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from turnout.heads.calibration import calibrator
from turnout.heads.errors import TurnoutError
from turnout.training.judging.predictions import Answerer, Prediction


def flip_rate(answerer: Answerer, predictions: Sequence[Prediction]) -> float | None:
    """The share of these answers that change in the reverse order. None if none could be asked that way."""
    cases, names, unchanged_tops, weights = [], [], [], []
    for p in predictions:
        if reversal := p.question.in_reverse():
            question, renamed = reversal
            others = p.case.questions if p.asked_in else {}  # Without them, the answer could change for that alone.
            cases.append(p.case.model_copy(update={"questions": others | {p.name: question}}))
            names.append(p.name)
            unchanged_tops.append(renamed[p.top])
            weights.append(p.weight)
    with _without_advice_on_questions():
        replies = list(answerer.answer(cases))
    flipped = answered = 0.0
    for case, name, top, weight, answers in zip(cases, names, unchanged_tops, weights, replies, strict=True):
        if not isinstance(answers, TurnoutError):
            answered += weight
            if case.questions[name].top_in(answers[name]) != top:
                flipped += weight
    return flipped / answered if answered else None


@contextmanager
def _without_advice_on_questions() -> Iterator[None]:
    """A calibrated decider warns of questions that it has no threshold for. The user never asked these ones."""
    level = calibrator.log.level
    calibrator.log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        calibrator.log.setLevel(level)
