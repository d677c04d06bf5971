"""Fitting temperatures and thresholds, and applying them, on answers from a known truth."""

import logging
import re

import numpy as np
import pytest
from simulated import CHOICE, MESSAGE, NOUL, accepts, calibrator, question_of, reason, simulate

from turnout.heads.calibration.calibrator import Calibrator, StateFacts
from turnout.training.calibrating.fits import fit


@pytest.mark.parametrize("question", [CHOICE, NOUL, {"type": "score", "criteria": ["x", "y", "z"]}])
def test_the_temperature_is_recovered_and_applied(question):
    fitted = calibrator(simulate(1500, question, sharpness=2))
    temperature = fitted.calibration.questions[0].ordinary.temperature
    assert temperature == pytest.approx(2, rel=0.12)
    asked = question_of(question)
    logits = np.arange(len(asked.outcomes), dtype=float)
    state = StateFacts(MESSAGE)
    plain = Calibrator().answer("q", asked, state, logits / temperature)
    assert plain.items() < fitted.answer("q", asked, state, logits).items()


@pytest.mark.parametrize("overconfidence", [0.3, 1, 20])
def test_the_fitted_temperature_is_no_worse_than_one(overconfidence):
    predictions = simulate(400, NOUL, sharpness=1.5, overconfidence=overconfidence)
    fitted = calibrator(predictions).calibration.questions[0].ordinary.temperature
    one, ours = (-sum(np.log(p.outcome.probabilities(t) @ p.shares + 1e-300) for p in predictions) for t in (1, fitted))
    assert ours <= one


def test_a_threshold_belongs_to_the_weights_the_wording_and_the_options(caplog):
    predictions = simulate(800)
    fitted = calibrator(predictions)
    assert accepts(fitted) and accepts(fitted, name="renamed")
    assert accepts(fitted, CHOICE | {"criteria": dict(reversed(CHOICE["criteria"].items()))})
    assert reason(fitted, margin=0.5) == reason(fitted, none=[200.0]) == "below_threshold"
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert reason(fitted, CHOICE | {"instructions": "Which one?"}) == "unknown_question"
            assert reason(fitted, {"type": "noul", "instructions": "Which?"}) == "unknown_question"
            assert reason(fitted, CHOICE | {"criteria": {"a": None, "d": None}}) == "unknown_option"
            assert reason(fitted, CHOICE | {"criteria": {"a": None, "b": "Wasp"}}) == "unknown_option"
            assert reason(fitted, CHOICE | {"criteria": {"c": None, "a": None}}) == "unknown_option_list"
        assert reason(calibrator(predictions, weights="other")) == "stale_calibration"
    for word, message in zip(["instructions", "options", "other lists", "weights"], caplog.messages, strict=True):
        assert word in message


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
    states = [{"text": MESSAGE, "after_error": said} for said in (False, True, "false")]  # The last does not say.
    assert [accepts(fitted, state=state, margin=2.0) for state in states] == [True, False, False]
    assert [accepts(fitted, state=state) for state in states] == [True, True, True]
    assert [accepts(calibrator(ordinary + simulate(12, **after)), state=state) for state in states] == [
        True,
        False,
        False,
    ]
    assert [accepts(calibrator(ordinary), state=state) for state in states] == [True, False, True]


def test_too_little_data_accepts_nothing_and_says_what_it_needs():
    predictions = simulate(20, sharpness=500)
    calibration, (line,) = fit(predictions, 0.05, "w")
    assert calibration.questions[0].ordinary.threshold is None
    assert "accepts nothing" in line.text and "at least 59" in line.text
    assert reason(calibrator(predictions)) == "too_few_labels"


@pytest.mark.parametrize(("count", "sharpness"), [(20, 500), (150, 2), (800, 1.2)])
def test_the_least_error_that_is_offered_is_the_least_that_can_be_promised(count, sharpness):
    predictions = simulate(count, sharpness=sharpness)
    (line,) = fit(predictions, 0.01, "w")[1]
    error, coverage = re.search(r"--max-error ([\d.]+) would accept (\d+%)", line.advice).groups()
    assert f"It accepts {coverage}," in fit(predictions, float(error), "w")[1][0].text
    assert fit(predictions, float(error) - 0.001, "w")[0].questions[0].ordinary.threshold is None


def test_accepting_a_case_with_no_right_option_is_an_error():
    assert accepts(calibrator(simulate(600, sharpness=50)))
    assert not accepts(calibrator(simulate(600, sharpness=50, null_share=0.15)))
