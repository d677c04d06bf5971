"""Calibration as `turnout train` and `turnout calibrate` run it."""

import json

import pytest
from running import turnout
from tickets import QUESTIONS, ask, make_cases, recipe, write

from turnout.engine import Decider
from turnout.heads.cases import ImportSettings
from turnout.heads.errors import TurnoutError
from turnout.training.calibrate import calibrate
from turnout.training.fitting.splits import split
from turnout.training.train import train


def test_calibrate_takes_a_stock_model_and_refuses_training_rows(trained, dense, tmp_path):
    run = turnout("calibrate", dense, write(tmp_path / "cases.jsonl", make_cases(80)), "-o", tmp_path / "stock")
    assert "accepts nothing" in run.stdout, run.stderr
    with Decider(tmp_path / "stock") as decider:
        assert ask(decider, make_cases(1)[0])["team"]["x_accept"] is False
    with pytest.raises(TurnoutError, match="trained on all"):
        calibrate(str(trained), split(make_cases(600), 0).training, tmp_path / "again", 0.05, False)
    lines = calibrate(str(trained), make_cases(600) + make_cases(50, seed=1), tmp_path / "again", 0.1, False)
    assert lines[0].startswith("Left out 420 cases")
    with Decider(tmp_path / "again") as decider:
        assert decider.default.calibrator.applies and decider.default.calibrator.calibration.max_error == 0.1


def test_an_overfitted_model_is_calibrated_on_other_rows(dense, tmp_path):
    cases = make_cases(200, questions={"team": QUESTIONS["team"]}, noise=0.7)
    splits = split(cases, 0)
    assert {case.id for case in splits.training}.isdisjoint(case.id for case in splits.calibration)
    train(cases, tmp_path / "out", recipe(dense, frozen=True))
    (fitted,) = json.loads((tmp_path / "out/calibration.json").read_text())["questions"]
    assert fitted["ordinary"]["labels"] == len(splits.calibration)
    assert fitted["ordinary"]["temperature"] > 1.3 and fitted["ordinary"]["threshold"] is None


def test_a_decider_sees_live_secrets_as_it_saw_them_in_its_cases(dense, tmp_path):
    secret = "sk-" + "a1B2c3D4" * 4
    imported = [case.model_copy(update={"imported_with": ImportSettings(mask_secrets=True)}) for case in make_cases(30)]
    question = {"q": {"type": "choice", "criteria": {"sales": None, f"use {secret}": None}}}
    for name, cases in {"masked": imported, "plain": make_cases(30)}.items():
        calibrate(str(dense), cases, tmp_path / name, 0.05, False, dtype="float32")
        with Decider(tmp_path / name, dtype="float32") as decider:
            live, as_imported = (
                decider.decide({"text": "card", "password": value}, question)["answers"]["q"]
                for value in ("hunter22", "[secret]")
            )
        assert list(live["probabilities"]) == list(question["q"]["criteria"])
        assert (live["probabilities"] == pytest.approx(as_imported["probabilities"], abs=1e-6)) == (name == "masked")
