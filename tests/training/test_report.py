"""The verdicts, the errors by outcome, and the comparison of two deciders."""

import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from scipy.stats import binomtest
from tickets import QUESTIONS, TEAMS, make_cases, recipe, write
from typer.testing import CliRunner
from upstreams import scripted

from turnout.cli.main import app
from turnout.heads.cases import Case
from turnout.heads.questions import parse
from turnout.training.cases.truth import PICKED
from turnout.training.importing.job import Import
from turnout.training.judging.bounds import Sample
from turnout.training.judging.evaluate import evaluate
from turnout.training.judging.paired import difference
from turnout.training.judging.report import as_html
from turnout.training.judging.verdicts import verdict
from turnout.training.train import train

TEAM = {"team": QUESTIONS["team"]}
PRIVATE = "<img src=x onerror=alert(1)> zebra"


def run_eval(*args):
    return CliRunner().invoke(app, ["eval", *map(str, args)], catch_exceptions=False)


def with_private_text(cases):
    return [case.model_copy(update={"state": f"{PRIVATE} {case.state}"}) for case in cases]


@pytest.fixture(scope="module")
def router(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "router"
    train(with_private_text(make_cases(250, questions=TEAM, noise=0.02)), folder, recipe(encoder))
    return folder


def test_a_deciders_report_has_a_verdict_and_its_folder_no_text_of_a_case(router):
    [result] = json.loads((router / "report.json").read_text())
    [fit] = json.loads((router / "calibration.json").read_text())["questions"]
    page, question = (router / "report.html").read_text(), result["questions"]["team"]
    assert f"certainty is at least {fit['ordinary']['threshold']:.3f}" in page
    assert "at most 5% of the accepted answers are wrong" in page and "labels to calibrate on" in page
    assert page.count(f"threshold {fit['ordinary']['threshold']:.3f}</text>") == 2  # Once in each plot.
    assert question["mistakes"] and all(f"Case {mistake['id']}<" in page for mistake in question["mistakes"])
    assert not any(b"zebra" in path.read_bytes() for path in router.iterdir())


def test_eval_quotes_cases_as_text_and_says_when_a_promise_breaks(router, tmp_path):
    cases = with_private_text(make_cases(60, seed=4, questions=TEAM, noise=0.6))
    cases += [case.model_copy(update={"tags": [PICKED]}) for case in make_cases(5, seed=5, questions=TEAM)]
    outputs = ["--html", tmp_path / "r.html", "--json", tmp_path / "r.json"]
    printed = run_eval(router, "--cases", write(tmp_path / "c.jsonl", cases), *outputs).stdout
    assert "team: Its promise does not hold on these cases" in printed and "5 cases that were picked" in printed
    page = (tmp_path / "r.html").read_text()
    assert "&lt;img src=x onerror=alert(1)&gt; zebra" in page and "<img" not in page
    assert "zebra" not in (tmp_path / "r.json").read_text()


class Scripted:
    """Answers each case with the option that its state begins with, and accepts those that say "sure"."""

    name = "scripted"

    def answer(self, cases):
        for case in cases:
            [(name, question)] = case.questions.items()
            said = case.state.split()[0]
            shares = np.array([option.endswith(said) + 0.1 for option in question.outcomes])
            yield {name: question.answer(shares / shares.sum()) | {"x_accept": "sure" in case.state}}


def test_errors_by_outcome_are_counted_as_by_hand():
    rows = (
        [("billing sure", "billing")] * 6
        + [("billing sure", "sales")] * 2
        + [("shipping", "sales"), ("sales", "sales")]
    )
    cases = [
        parse(Case, {"id": n, "state": f"{state} {n}", "questions": TEAM, "labels": {"team": label}})
        for n, (state, label) in enumerate(rows)
    ]
    result = evaluate(Scripted(), cases)
    question = result["questions"]["team"]
    columns = ("outcome", "labels", "recall", "precision", "accepted", "missed")
    assert [[row[column] for column in columns] for row in question["outcomes"]] == [
        ["sales", 4, 0.25, 1, 0.5, 0.5],
        ["billing", 6, 1, 0.75, 1, 0],
    ]
    assert question["confusions"][0] == {"label": "sales", "answer": "billing", "count": 2, "accepted": 2}
    assert [mistake["id"] for mistake in question["mistakes"]] == [6, 7, 8]
    assert (
        verdict(result, "team").headline == "It can answer 80% of the cases alone, and 25% of those answers were wrong."
    )


def test_options_that_were_written_for_one_case_stay_out_of_a_report():
    def case(number):
        question = {"type": "choice", "criteria": {"other": None, f"zebra{number}": None}}
        return parse(
            Case,
            {"id": number, "state": f"other {number}", "questions": {"q": question}, "labels": {"q": f"zebra{number}"}},
        )

    result = evaluate(Scripted(), [case(number) for number in range(20)])
    assert "zebra" not in json.dumps(result) + as_html([result])
    assert result["questions"]["q"]["confusions"] == [
        {"label": "(a rare outcome)", "answer": "other", "count": 20, "accepted": 0}
    ]


def right_but_for(wrong_numbers):
    def reply(asked):
        options = asked["questions"]["team"]["criteria"]
        _, number, *_, team = asked["state"].split()
        team = TEAMS[TEAMS.index(team) - (int(number) in wrong_numbers)]
        shares = {option: float(option.endswith(team)) for option in options}
        return {"answers": {"team": {"type": "choice", "choice": max(shares, key=shares.get), "probabilities": shares}}}

    return reply


def test_two_deciders_get_a_paired_test_a_table_of_changes_and_a_gate(tmp_path, monkeypatch):
    monkeypatch.setattr("socketserver.TCPServer.request_queue_size", 16)  # Or some connections wait for a second.
    cases = ["--cases", write(tmp_path / "c.jsonl", make_cases(80, questions=TEAM)), "--max-loss", 0.02]
    with scripted(200, right_but_for(range(12))) as (old, _), scripted(200, right_but_for({0, 50})) as (new, _):
        promoted = run_eval(old, new, *cases, "--changes", tmp_path / "changes.csv", "--json", tmp_path / "r.json")
        demoted = run_eval(new, old, *cases)
        assert run_eval(old, *cases).exit_code == 2
    assert (promoted.exit_code, demoted.exit_code) == (0, 3)
    assert "team: Better. Of 80 answers it fixed 11 and broke 1" in promoted.stdout and "team: Worse" in demoted.stdout
    accuracy = json.loads((tmp_path / "r.json").read_text())[1]["comparison"]["questions"]["team"]["accuracy"]
    assert accuracy["p_value"] == pytest.approx(
        binomtest(1, 12).pvalue
    )  # McNemar's exact test, as no case has a group.
    _, broken, *fixed = (tmp_path / "changes.csv").read_text().splitlines()
    assert broken.startswith('"broken","0 50 ') and len(fixed) == 11
    assert "Skipped rows with no new_label: 12" in "".join(Import(paths=[tmp_path / "changes.csv"]).describe())


def test_cases_that_a_decider_learned_from_pass_no_gate(router, tmp_path):
    learned = write(tmp_path / "c.jsonl", with_private_text(make_cases(250, questions=TEAM, noise=0.02))[:20])
    gated = run_eval(router, router, "--cases", learned, "--max-loss", 0.5)
    assert gated.exit_code == 3 and "Every case was learned by one of the two" in gated.stdout


def test_the_paired_bounds_hold_when_whole_groups_change_together():
    rng, groups = np.random.default_rng(0), np.arange(40).repeat(8)
    overstated = significant = 0
    for _ in range(100):
        draw = rng.random(40)[groups]
        found = difference(*(Sample(events, groups, np.ones(len(groups))) for events in (draw < 0.12, draw > 0.88)))
        overstated += found["at_least"] > 0
        significant += found["p_value"] < 0.05
    assert overstated <= 7 and significant <= 7
    unchanged = Sample(np.zeros(20, bool), np.arange(20), np.ones(20))
    assert difference(unchanged, unchanged)["at_least"] < -0.1  # Twenty equal answers prove little.


@pytest.mark.browser
def test_the_report_fits_a_phone_and_explains_every_column(router):
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 390, "height": 800}, offline=True
        )
        page.goto((router / "report.html").as_uri())
        expect(page.locator(".verdict strong")).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.locator("table.wide th").all_inner_texts() == page.locator("dt").all_inner_texts()
