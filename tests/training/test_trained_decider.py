"""What a trained decider answers, accepts and refuses."""

import logging

import pytest
import tiny
from tickets import QUESTIONS, TEAMS, ask, make_cases, recipe

from turnout.engine import Decider
from turnout.heads.cases import Case
from turnout.heads.errors import BadRequest, InvalidRequest
from turnout.heads.formats.format import render
from turnout.heads.questions import parse
from turnout.training.fitting.splits import split
from turnout.training.train import train


def test_the_folder_serves_accepts_and_knows_when_no_option_is_right(trained, dense):
    case = next(case for case in make_cases(9, seed=5) if case.labels["team"] == "sales")
    absent = {"q": QUESTIONS["team"] | {"criteria": {"billing": None, "shipping": None}}}
    with Decider(trained, dtype="float32") as alone, Decider(dense, adapters={"a": trained}, dtype="float32") as shared:
        answers = ask(alone, case)
        assert answers["team"]["choice"] == "sales" and answers["team"]["x_none"] < 0.2
        assert any(ask(alone, other)["team"]["x_accept"] for other in make_cases(5, seed=5))
        without = alone.decide(case.state, absent)["answers"]["q"]
        assert without["x_none"] > 0.8 and not without["x_accept"]
        assert sum(without["probabilities"].values()) == pytest.approx(1)
        assert ask(shared, case, "a")["rank"]["probabilities"] == pytest.approx(
            answers["rank"]["probabilities"], abs=1e-4
        )
        assert "x_accept" not in ask(shared, case)["rank"]
    assert "Calibration" in (trained / "README.md").read_text()


def test_a_set_head_refuses_questions_that_it_never_learned(trained):
    unknown = [
        {"type": "noul", "instructions": "not billing"},
        QUESTIONS["billing"] | {"criteria": {"true": "written in French"}},
        QUESTIONS["team"] | {"criteria": {"cats": None, "dogs": None}},
        QUESTIONS["rank"] | {"criteria": ["broken", "urgent", "late"]},
    ]
    with Decider(trained, dtype="float32") as decider:
        for question in unknown:
            with pytest.raises(
                BadRequest, match=r"questions\.new: .*It knows 'team' \(choice: 'which team'\), 'billing'"
            ):
                decider.decide("card", QUESTIONS | {"new": question})
        described = QUESTIONS["team"] | {"criteria": dict.fromkeys([*TEAMS, "legal"], "a team")}
        assert decider.decide("card", {"renamed": described})["answers"]["renamed"]["x_reason"] == "unknown_option"
        assert decider.default.known_questions() == make_cases(1)[0].questions


def test_a_set_head_that_learned_varied_wordings_answers_new_ones_and_stores_none(dense, tmp_path, short_head_fits):
    def asked(n):
        return {"billing": {"type": "noul", "instructions": f"private {n}"}, "team": QUESTIONS["team"]}

    train([make_cases(1, n, asked(n))[0] for n in range(80)], tmp_path / "out", recipe(dense, frozen=True))
    with Decider(tmp_path / "out") as decider:
        assert decider.decide("card", asked(999))["answers"]["billing"]["x_reason"] == "unknown_question"
        with pytest.raises(BadRequest, match="any noul question"):
            decider.decide("card", {"rank": QUESTIONS["rank"]})
    assert not any(b"private" in path.read_bytes() for path in (tmp_path / "out").iterdir())


def test_a_trained_decider_does_not_accept_foreign_states(trained):
    with Decider(trained, dtype="float32") as decider:
        assert sum(ask(decider, case)["team"]["x_accept"] for case in make_cases(700)[600:]) >= 85
        for state in ["", "xqzv wlrk", "What is the tallest mountain?", {"task": "billing"}]:
            assert decider.decide(state, QUESTIONS)["answers"]["team"]["x_reason"] == "unfamiliar_state"


def test_a_new_option_with_ten_examples_is_learned_accepted_and_named(dense, tmp_path, caplog):
    old, new = {"team": QUESTIONS["team"]}, {"team": QUESTIONS["team"] | {"criteria": dict.fromkeys([*TEAMS, "late"])}}
    examples = [
        parse(Case, {"id": n, "state": f"7 {n} the order late late late", "questions": new, "labels": {"team": "late"}})
        for n in range(10)
    ]
    cases = make_cases(700, questions=old) + examples
    assert all("late" in {case.labels["team"] for case in part} for part in list(vars(split(cases, 0)).values())[:4])
    with caplog.at_level(logging.INFO):
        train(cases, tmp_path / "out", recipe(dense, frozen=True))
    assert "cases list 'late'" in caplog.text
    with Decider(tmp_path / "out", dtype="float32") as decider:
        for questions in (old, new):
            assert sum(ask(decider, case)["team"]["x_accept"] for case in make_cases(740, 0, questions)[700:]) > 30
        assert ask(decider, examples[0])["team"]["choice"] == "late"


def test_options_are_encoded_once_and_up_to_4096(trained):
    def choice(count, start=0):
        return {"q": {"type": "choice", "criteria": dict.fromkeys(map(str, range(start, start + count)))}}

    with Decider(trained, dtype="float32", calibrated=False) as decider:
        cold, before = decider.decide("card", choice(4096)), decider.engine.statistics().tokens
        assert decider.decide("card", choice(4096)) == cold
        decider.decide("order", choice(4096, start=1))
        assert decider.engine.statistics().tokens - before < 20
        with pytest.raises(InvalidRequest, match="4,096"):
            decider.decide("card", choice(4097))


def test_the_set_layout_that_stored_deciders_depend_on(trained):
    with Decider(trained) as decider:
        readouts, _ = render(decider.default.format, make_cases(1)[0].model_copy(update={"state": "card"}), 9999)

    def texts(segments):
        return [tiny.tokenizer().decode(list(segment.path())) for segment in segments]

    assert texts(readouts[0].segments) == ["Text:\ncard\n", "Text:\ncard\n\nwhich team\n"]
    firsts = [texts(readout.options.segments)[0] for readout in readouts]
    assert firsts == ["Option:\nbilling\n", "Option:\nno\n", "Option:\nlevel 1 of 3: late\n"]
