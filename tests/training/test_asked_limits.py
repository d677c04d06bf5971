"""`--max-error` and `--max-miss`, from the command line to the decider's folder."""

import json

import pytest
from tickets import make_cases, recipe, write
from typer.testing import CliRunner

from turnout.cli.main import app
from turnout.heads.calibration.limits import Limits
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import parse
from turnout.training.calibrating.asked_limits import AskedLimits
from turnout.training.train import train

CASES = make_cases(3)


def limits(errors=(), misses=(), cases=CASES, earlier=None):
    return AskedLimits.parse(errors, misses).on(cases, earlier)


def test_limits_name_questions_and_outcomes_as_the_cases_do():
    found, lines = limits(["0.1", "team=0.02"], ["billing:Yes=0.01", "rank:2=0.2", "team:sales=0.03"])
    assert found == Limits(
        0.1, {"team": 0.02}, {"billing": {"true": 0.01}, "rank": {"2": 0.2}, "team": {"sales": 0.03}}
    )
    assert (found.of("team").max_error, found.of("rank").max_error, lines) == (0.02, 0.1, [])
    odd = parse(Case, {"id": 0, "state": "", "questions": {"a:b": {"type": "choice", "criteria": {"c:d=e": None}}}})
    assert limits(misses=["a:b:c:d=e=0.1"], cases=[odd])[0].max_miss == {"a:b": {"c:d=e": 0.1}}


@pytest.mark.parametrize(
    ("errors", "misses", "complaint"),
    [
        (["taem=0.1"], [], "no question 'taem'. Did you mean 'team'"),
        (["5"], [], "a share between 0 and 1"),
        (["nan"], [], "a share between 0 and 1"),
        (["5%"], [], "write RATE or QUESTION=RATE"),
        (["0.1", "0.2"], [], "given twice"),
        ([], ["0.02"], "needs a question and an outcome"),
        ([], ["billing=0.02"], "as in billing:OUTCOME"),
        ([], ["billing:true"], "write QUESTION:OUTCOME=RATE"),
        ([], ["billing:true=0"], "a share between 0 and 1"),
        ([], ["refund:true=0.02"], "no question 'refund'. There are 'team', 'billing', 'rank'"),
        ([], ["team:Sales=0.02"], "no outcome 'Sales'. Did you mean 'sales'"),
        ([], ["rank:broken=0.02"], "There are '0', '1', '2'"),
    ],
)
def test_a_limit_that_cannot_be_kept_is_refused(errors, misses, complaint):
    with pytest.raises(TurnoutError, match=complaint):
        limits(errors, misses)


def test_a_new_limit_replaces_only_its_own_earlier_one():
    earlier = Limits(0.2, {"team": 0.1}, {"billing": {"true": 0.02}, "gone": {"true": 0.1}})
    assert limits(earlier=earlier)[0] == earlier
    found, lines = limits(["0.3"], ["gone:true=1"], earlier=earlier)
    assert found == Limits(0.3, {"team": 0.1}, {"billing": {"true": 0.02}})
    assert lines == ["Keeping the decider's limits: --max-error team=0.1 --max-miss billing:true=0.02."]


def test_a_misspelt_limit_is_refused_before_the_base_is_looked_for(tmp_path):
    with pytest.raises(TurnoutError, match="no outcome 'maybe'"):
        train(CASES, tmp_path / "out", recipe(tmp_path / "no base", max_miss={"billing:maybe": 0.1}))


def test_limits_are_stored_and_go_on_with_the_decider(encoder, tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"], catch_exceptions=False)
        stored = json.loads((arguments[arguments.index("-o") + 1] / "calibration.json").read_text())
        return result.output, {fit["name"]: fit["ordinary"] for fit in stored["questions"]}

    cases, fresh = (write(tmp_path / f"{seed}.jsonl", make_cases(120, seed)) for seed in (0, 1))
    options = ["--max-error", "0.2", "--max-error", "team=0.1", "--max-miss", "billing:true=0.15"]
    said, first = run("train", cases, "-o", tmp_path / "first", "--base", encoder, "--frozen", *options)
    assert "at most 15% of the cases whose truth is 'true'" in said
    assert first["billing"]["coverage"] > 0.5 and first["billing"]["labels"] == 120
    _, second = run("train", "--from", tmp_path / "first", "-o", tmp_path / "second", "--frozen")
    said, third = run("calibrate", tmp_path / "second", fresh, "-o", tmp_path / "third")
    assert "Keeping the decider's limits: --max-error 0.2 --max-error team=0.1 --max-miss billing:true=0.15." in said
    for fits in (first, second, third):
        assert {name: fit["max_error"] for name, fit in fits.items()} == {"team": 0.1, "billing": 0.2, "rank": 0.2}
        assert fits["billing"]["misses"][0]["max_miss"] == 0.15 and "misses" not in fits["team"]
