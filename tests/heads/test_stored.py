"""What a released Turnout wrote still opens, and gives the answers that it gave then.

stored/v1 was written by 0.1.0, stored/v2 by 0.2.0, and so on. Each `answers.json` has that release's own answers to
the cases beside it. stored/calibration-v2.json is a calibration alone, written by 0.3.0.
"""

import json

import pytest
from releases import STORED
from simulated import served, simulate
from tickets import QUESTIONS, ask, make_cases

from turnout.engine import Decider
from turnout.heads.calibration.calibrator import Calibration, Calibrator
from turnout.heads.case_files import read_cases
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.errors import BadRequest
from turnout.training.calibrate import calibrate

ON_CPU = {"dtype": "float32", "device": "cpu"}


def assert_same_answers(decider, model, cases, answers_then):
    assert decider.served[model].calibrator.applies
    answers_now = [decision.answers for decision in decider.outcomes(read_cases(cases), model)]
    for now, then in zip(answers_now, answers_then, strict=True):
        for name, answer in then.items():
            of_a_box = {"box", "confidence"} if "box" in answer else set()
            for field in answer.keys() & {"probabilities", "noul", "x_none", "x_accept", *of_a_box}:
                assert now[name][field] == pytest.approx(answer[field], abs=1e-4), (name, field)


def test_a_version_1_decider_and_its_cases():
    folder = STORED / "v1"
    with Decider(folder / "base", adapters={"old": folder / "decider"}, **ON_CPU) as decider:
        assert_same_answers(decider, "old", folder / "cases.jsonl", json.loads((folder / "answers.json").read_text()))


@pytest.mark.parametrize("name", ["trained", "calibrated", "continued"])
def test_the_deciders_of_0_2_0(stored, name):
    """`trained` has a set head on a stock model. The others are on `published`, which ships a temperature of 0.05."""
    answers = json.loads((stored / "v2/answers.json").read_text())[name]
    with Decider(stored / "v2" / name, **ON_CPU) as decider:
        assert_same_answers(decider, name, stored / "v2/cases.jsonl", answers)


def test_a_calibration_of_0_3_0_keeps_its_answers_and_the_text_that_fingerprints_are_made_of():
    text = (STORED / "calibration-v2.json").read_text()
    calibration = Calibration.model_validate_json(text)
    assert calibration.model_dump_json() == text and calibration.limits.of("q").max_error == 0.05
    assert served(Calibrator(calibration, "w"), simulate(200, seed=9))[0] == 0.77


def test_an_old_decider_says_that_it_keeps_a_low_temperature(stored, caplog):
    recognise(stored / "v2/continued")
    assert "0.05 for noul" in caplog.text and "keeps that temperature" in caplog.text


def test_deciders_of_0_2_0_keep_their_answers_as_adapters_on_their_base(stored):
    folder = stored / "v2"
    answers = json.loads((folder / "answers.json").read_text())
    adapters = {name: folder / name for name in ("calibrated", "continued")}
    with Decider(folder / "published", adapters=adapters, **ON_CPU) as decider:
        for name in adapters:
            assert_same_answers(decider, name, folder / "cases.jsonl", answers[name])
        # The base itself is read under today's rules. At a temperature of 0.05, these are all above 0.9.
        for decision in decider.outcomes(read_cases(folder / "cases.jsonl")):
            assert 0.4 < decision.answers["billing"]["noul"] < 0.7


def test_calibrate_is_the_upgrade_step_and_the_start_up_says_so(stored, tmp_path, caplog):
    old, cases = stored / "v2/trained", make_cases(300, seed=7)
    unlearned = {"q": {"type": "noul", "instructions": "written in French"}}
    with Decider(old, **ON_CPU) as decider, pytest.raises(BadRequest, match="It knows 'team'"):
        decider.decide("card", unlearned)
    assert f"turnout calibrate {old} CASES" in caplog.text

    calibrate(str(old), cases, tmp_path / "new", 0.3, False, **ON_CPU)
    caplog.clear()
    with Decider(tmp_path / "new", **ON_CPU) as decider:
        assert "turnout calibrate" not in caplog.text
        assert decider.default.known_questions() == cases[0].questions
        assert any(ask(decider, case)["team"]["x_accept"] for case in cases[:10])
        assert decider.decide("xqzv wlrk", QUESTIONS)["answers"]["team"]["x_reason"] == "unfamiliar_state"
        with pytest.raises(BadRequest, match="not trained on this question"):
            decider.decide("card", unlearned)


@pytest.mark.parametrize("version", ["v3", "v4"])
def test_the_deciders_of_0_3_0_and_0_4_0(stored, version):
    """The first has a labels head with an adapter. The second has a match head, whose hashed words must stay."""
    with Decider(stored / version / "trained", **ON_CPU) as decider:
        answers = json.loads((stored / version / "answers.json").read_text())
        assert_same_answers(decider, "trained", stored / version / "cases.jsonl", answers)


@pytest.mark.parametrize("name", ["patches", "mentions"])
def test_the_deciders_of_0_5_0(stored, name):
    """The first places boxes and sorts images. The second goes by mentions alone, under a trial's joint thresholds."""
    folder = stored / "v5"
    with Decider(folder / name, **ON_CPU) as decider:
        answers = json.loads((folder / "answers.json").read_text())[name]
        assert_same_answers(decider, name, folder / f"{name}.jsonl", answers)
