"""Answers from a model whose truth is known, for testing calibration without running one."""

import random

import numpy as np

from turnout.heads.answers import softmax
from turnout.heads.calibration.calibrator import Calibration, Calibrator, StateFacts
from turnout.heads.cases import Case
from turnout.heads.questions import parse
from turnout.training.calibrating.fits import fit
from turnout.training.cases.titles import Titles
from turnout.training.cases.truth import truths
from turnout.training.judging.predictions import prediction

CHOICE = {"type": "choice", "instructions": "Which?", "criteria": {"a": None, "b": "Bee", "c": None}}
NOUL = {"type": "noul", "instructions": "So?"}
MESSAGE = "my card was declined 1 1"
NO_TITLES = Titles([])


def message(seed, number):
    rng = random.Random(f"{seed} {number}")
    thing, fate = rng.choice(["card", "transfer", "refund", "payment"]), rng.choice(["declined", "late", "doubled"])
    return f"my {thing} was {fate} {seed} {number}"


def question_of(data):
    return parse(Case, {"id": 0, "state": "", "questions": {"q": data}}).questions["q"]


def predicted(state, question, label, logits, titles=NO_TITLES, **fields):
    case = parse(Case, {"id": 0, "state": state, "questions": {"q": question}, "labels": {"q": label}} | fields)
    answer = Calibrator().answer("q", case.questions["q"], StateFacts(state), np.asarray(logits, dtype=float))
    return prediction(case, "q", truths(case)["q"], answer, titles)


def simulate(count, question=CHOICE, sharpness=6, overconfidence=2, seed=0, state=None, null_share=0):
    rng, made = np.random.default_rng(seed), []
    for n in range(count):
        asked = question(n) if callable(question) else question
        outcomes = question_of(asked).outcomes
        logits = sharpness * rng.normal(size=len(outcomes))
        label = None if rng.random() < null_share else str(rng.choice(outcomes, p=softmax(logits)))
        text = message(seed, n)
        made.append(predicted({"text": text} | state if state else text, asked, label, logits * overconfidence))
    return made


def calibrator(predictions, weights="w", **options):
    stored = fit(predictions, 0.05, "w", **options)[0].model_dump_json()
    return Calibrator(Calibration.model_validate_json(stored), weights)


def reason(fitted, question=CHOICE, state=MESSAGE, margin=200.0, name="q", none=()):
    """The `x_reason` of an answer whose first outcome leads by `margin`. None if it is accepted."""
    asked = question_of(question)
    logits = np.array([margin] + [0.0] * (len(asked.outcomes) - 1) + [*none])
    answer = fitted.answer(name, asked, StateFacts(state), logits)
    assert answer["x_accept"] == ("x_reason" not in answer)
    return answer.get("x_reason")


def accepts(*arguments, **options):
    return reason(*arguments, **options) is None


def served(fitted, predictions):
    """The share of these that are accepted, and the share of those that are wrong."""
    accepted = [p for p in predictions if fitted.judge("q", p.question, StateFacts(p.case.state), p.outcome)[1] is None]
    return len(accepted) / len(predictions), np.mean([p.top != p.truth.label for p in accepted] or [0])
