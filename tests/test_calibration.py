"""Fitting temperatures and thresholds, applying them, and the metrics, on answers from a known truth."""

import logging

import numpy as np
import pytest
from sklearn import metrics as sk

from turnout.heads.answers import softmax
from turnout.heads.calibration import Calibration, Calibrator
from turnout.heads.cases import Case
from turnout.heads.questions import parse
from turnout.training.calibrate import fit
from turnout.training.metrics import measure
from turnout.training.predictions import prediction
from turnout.training.truth import truths

CHOICE = {"type": "choice", "instructions": "Which?", "criteria": {"a": None, "b": "Bee", "c": None}}
NOUL = {"type": "noul", "instructions": "So?"}


def question_of(data):
    return parse(Case, {"id": 0, "state": "", "questions": {"q": data}}).questions["q"]


def simulate(count, question=CHOICE, sharpness=6, overconfidence=2, seed=0, state=None, null_share=0):
    rng, made = np.random.default_rng(seed), []
    for n in range(count):
        asked = question(n) if callable(question) else question
        outcomes = question_of(asked).outcomes
        logits = sharpness * rng.normal(size=len(outcomes))
        label = None if rng.random() < null_share else str(rng.choice(outcomes, p=softmax(logits)))
        data = {"id": n, "state": {"n": [seed, n]} | (state or {}), "questions": {"q": asked}, "labels": {"q": label}}
        case = parse(Case, data)
        answer = Calibrator().answer("q", case.questions["q"], case.state, logits * overconfidence)
        made.append(prediction(case, "q", truths(case)["q"], answer))
    return made


def calibrator(predictions, weights="w"):
    stored = fit(predictions, 0.05, "w")[0].model_dump_json()
    return Calibrator(Calibration.model_validate_json(stored), weights)


def accepts(fitted, question=CHOICE, state="x", margin=200.0, name="q", none=()):
    asked = question_of(question)
    return fitted.answer(name, asked, state, np.array([margin] + [0.0] * (len(asked.outcomes) - 1) + [*none]))[
        "x_accept"
    ]


@pytest.mark.parametrize("question", [CHOICE, NOUL, {"type": "score", "criteria": ["x", "y", "z"]}])
def test_the_temperature_is_recovered_and_applied(question):
    fitted = calibrator(simulate(1500, question, sharpness=2))
    temperature = fitted.calibration.questions[0].ordinary.temperature
    assert temperature == pytest.approx(2, rel=0.12)
    asked = question_of(question)
    logits = np.arange(len(asked.outcomes), dtype=float)
    assert fitted.answer("q", asked, "x", logits) == Calibrator().answer("q", asked, "x", logits / temperature) | {
        "x_accept": False
    }


@pytest.mark.parametrize("overconfidence", [0.3, 1, 20])
def test_the_fitted_temperature_is_no_worse_than_one(overconfidence):
    predictions = simulate(400, NOUL, sharpness=1.5, overconfidence=overconfidence)
    fitted = calibrator(predictions).calibration.questions[0].ordinary.temperature
    one, ours = (-sum(np.log(p.outcome.probabilities(t) @ p.shares + 1e-300) for p in predictions) for t in (1, fitted))
    assert ours <= one


def test_a_threshold_belongs_to_the_weights_the_wording_and_the_options(caplog):
    predictions = simulate(800)
    fitted = calibrator(predictions)
    assert accepts(fitted) and accepts(fitted, name="renamed") and not accepts(fitted, margin=0.5)
    assert accepts(fitted, CHOICE | {"criteria": {"c": None, "a": None}})
    assert not accepts(fitted, none=[200.0])
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert not accepts(fitted, CHOICE | {"instructions": "Which one?"})
            assert not accepts(fitted, CHOICE | {"criteria": {"a": None, "d": None}})
            assert not accepts(fitted, CHOICE | {"criteria": {"a": None, "b": "Wasp"}})
            assert not accepts(fitted, {"type": "noul", "instructions": "Which?"})
        assert not accepts(calibrator(predictions, weights="other"))
    assert [
        word in message for word, message in zip(["instructions", "options", "weights"], caplog.messages, strict=True)
    ] == [True] * 3


def test_a_nouls_criteria_are_fixed_unless_they_varied():
    other = NOUL | {"criteria": {"true": "something new"}}
    assert not accepts(calibrator(simulate(600, NOUL)), other)
    assert accepts(calibrator(simulate(600, lambda n: NOUL | {"criteria": {"true": f"call {n}"}})), other)


def test_post_error_states_have_their_own_fit_and_silence_gets_the_stricter():
    ordinary = simulate(800, state={"after_error": False}, sharpness=30, overconfidence=0.2)
    after = {"state": {"after_error": True}, "seed": 1, "sharpness": 4, "overconfidence": 3}
    fitted = calibrator(ordinary + simulate(1500, **after))
    parts = fitted.calibration.questions[0]
    assert parts.ordinary.temperature < 0.5 < 2 < parts.post_error.temperature
    states = [{"after_error": False}, {"after_error": True}, "does not say"]
    assert [accepts(fitted, state=state, margin=2.0) for state in states] == [True, False, False]
    assert [accepts(fitted, state=state) for state in states] == [True, True, True]
    assert [accepts(calibrator(ordinary + simulate(12, **after)), state=state) for state in states] == [
        True,
        False,
        False,
    ]
    assert [accepts(calibrator(ordinary), state=state) for state in states] == [True, False, True]


def test_too_little_data_accepts_nothing_and_says_what_it_needs():
    calibration, (line,) = fit(simulate(20, sharpness=500), 0.05, "w")
    assert calibration.questions[0].ordinary.threshold is None
    assert "accepts nothing" in line and "needs 59" in line and "could promise 13.9%" in line


def test_accepting_a_case_with_no_right_option_is_an_error():
    assert accepts(calibrator(simulate(600, sharpness=50)))
    assert not accepts(calibrator(simulate(600, sharpness=50, null_share=0.15)))


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn(seed):
    predictions = simulate(300, NOUL, sharpness=1, seed=seed)
    yes, p = (
        np.array([x.truth.label == "true" for x in predictions]),
        np.array([x.probabilities[1] for x in predictions]),
    )
    figures = measure(predictions)
    expected = {
        "accuracy": sk.accuracy_score(yes, p > 0.5),
        "brier": sk.brier_score_loss(yes, p),
        "log_loss": sk.log_loss(yes, p),
        "recall": sk.recall_score(yes, p > 0.5),
        "false_alarms": 1 - sk.recall_score(~yes, p <= 0.5),
        "auroc": sk.roc_auc_score(yes, p),
        "majority": max(yes.mean(), 1 - yes.mean()),
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert figures["accuracy_interval"][0] < figures["accuracy"] < figures["accuracy_interval"][1]
    assert figures["beats_majority"] and not measure(simulate(300, NOUL, sharpness=0.01, seed=seed))["beats_majority"]


def test_ece_tells_calibrated_from_overconfident():
    assert measure(simulate(3000, sharpness=1, overconfidence=1))["ece"] < 0.03
    assert measure(simulate(3000, sharpness=1, overconfidence=4))["ece"] > 0.2
