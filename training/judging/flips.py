"""How often an answer depends on the order of its options."""

from collections.abc import Sequence

import numpy as np

from turnout.heads.answers import top_of
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Choice, Question, Score
from turnout.training.judging.predictions import Answerer, Prediction


def flip_rate(answerer: Answerer, predictions: Sequence[Prediction]) -> float | None:
    """The share of these choices or scores that change in the reverse order. None if all were refused that way."""
    reversals = [_reversed(p.question) for p in predictions]
    cases = [
        p.case.model_copy(update={"questions": {p.name: question}})
        for p, (question, _) in zip(predictions, reversals, strict=True)
    ]
    flipped, weights = [], []
    for p, (question, renamed), answers in zip(predictions, reversals, answerer.answer(cases), strict=True):
        if not isinstance(answers, TurnoutError):
            flipped.append(top_of(question, answers[p.name]) != renamed[p.top])
            weights.append(p.weight)
    return float(np.average(flipped, weights=weights)) if flipped else None


def _reversed(question: Question) -> tuple[Question, dict[str, str]]:
    """The question in reverse, and each outcome's name in it.

    Turnout sorts options by name, so only new names change the order that the model sees. They get a number in front.
    """
    backwards = question.outcomes[::-1]
    if isinstance(question, Score):
        renamed = dict(zip(backwards, question.outcomes, strict=True))
        return question.model_copy(update={"criteria": question.criteria[::-1]}), renamed
    assert isinstance(question, Choice)
    digits = len(str(len(backwards)))
    renamed = {name: f"{place:0{digits}} {name}" for place, name in enumerate(backwards, 1)}
    return question.model_copy(
        update={"criteria": {new: question.criteria[old] for old, new in renamed.items()}}
    ), renamed
