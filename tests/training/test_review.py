"""`turnout review`, and the way back from its table to a better decider."""

import csv
import json
import random

import numpy as np
import pytest
from python_calamine import CalamineWorkbook
from tickets import QUESTIONS, TEAMS, make_cases, recipe, write
from tiny_vision import picture
from typer.testing import CliRunner

from turnout.cli.main import app
from turnout.heads.case_files import read_cases
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import parse
from turnout.training.cases.corrections import CORRECTION, with_corrections
from turnout.training.cases.truth import PICKED, group_key
from turnout.training.deciding.spreadsheets import write_table
from turnout.training.fitting.splits import split
from turnout.training.importing.job import Import
from turnout.training.importing.table_cases import TableOptions
from turnout.training.reviewing.picking import Candidate, choose
from turnout.training.reviewing.sheet import Entry, write_sheet
from turnout.training.train import train

TEAM = {"team": QUESTIONS["team"]}
SPOILT = [3, 40, 77, 101]


def run(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def read_rows(path):
    if path.suffix == ".xlsx":
        header, *rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False).to_python()
        return [dict(zip(header, row, strict=True)) for row in rows]
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream, delimiter="\t" if path.suffix == ".tsv" else ","))


def save_rows(path, rows):
    write_table(path, [list(rows[0]), *(list(row.values()) for row in rows)], None)


def imported(path, **options):
    output = path.with_name("imported.jsonl")
    Import(paths=[path], **options).write(output, overwrite=True)
    return list(read_cases(output))


def team_in(state):
    return state.split()[-1]


def tagged(cases, tag):
    return [case.model_copy(update={"tags": [tag]}) for case in cases]


@pytest.fixture(scope="module")
def router(encoder, tmp_path_factory):
    """A decider that learned from a few wrong labels, and its file of cases."""
    root, cases = tmp_path_factory.mktemp("review"), make_cases(150, questions=TEAM)
    for number in SPOILT:
        wrong = TEAMS[TEAMS.index(cases[number].labels["team"]) - 1]
        cases[number] = cases[number].model_copy(update={"labels": {"team": wrong}})
    train(cases, root / "router", recipe(encoder), files=[write(root / "cases.jsonl", cases)])
    return root / "router", root / "cases.jsonl"


def test_a_review_finds_wrong_labels_that_were_learned_and_training_takes_up_its_table(router, encoder, tmp_path):
    model, cases = router
    pool = tmp_path / "new.csv"
    write_table(pool, [["text"], *([case.state] for case in make_cases(100, seed=5))], None)
    sheet = tmp_path / "review.xlsx"
    assert "learned from 150 of these cases" in run("review", model, cases, pool, "--to-label", 40, "-o", sheet)
    rows = read_rows(sheet)
    assert {row["id"] for row in rows[: len(SPOILT)]} == set(SPOILT)
    picks, drawn = ([row for row in rows if row["why"] == why] for why in ("unsure", "random"))
    assert (len(picks), len(drawn)) == (20, 20)
    assert all(row["answer"] for row in picks) and not any(row["answer"] for row in drawn)

    save_rows(sheet, [row | {"new_label": team_in(row["state"])} for row in rows])
    assert "20 to learn from, which will set no threshold" in run("import", sheet, "-o", tmp_path / "more.jsonl")
    run("train", cases, tmp_path / "more.jsonl", "--base", encoder, "-o", tmp_path / "second")
    figures = json.loads((tmp_path / "second/report.json").read_text())[0]["slices"]["all"]
    assert (figures["labels"], figures["accuracy"]) == (150 + len(drawn), 1)


def test_picks_set_no_threshold_in_calibrate(router, tmp_path):
    fair, picks = make_cases(70, seed=6, questions=TEAM), make_cases(50, seed=7, questions=TEAM, noise=1)
    both = write(tmp_path / "both.jsonl", fair + tagged(picks, PICKED))
    assert "Left out 50 cases" in run("calibrate", router[0], both, "-o", tmp_path / "out")
    [fit] = json.loads((tmp_path / "out/calibration.json").read_text())["questions"]
    assert fit["ordinary"]["labels"] == len(fair)


def test_picks_are_all_in_the_training_split():
    fair, picks = make_cases(60), tagged(make_cases(60, seed=1), PICKED)
    splits = split(fair + picks, seed=0)
    assert [case for case in splits.training if case.tags] == picks
    assert splits.calibration == split(fair, seed=0).calibration
    with pytest.raises(TurnoutError, match="3 groups besides those that `turnout review` picked"):
        split(fair[:3] + picks, seed=0)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_any_state_comes_back_exactly(suffix, tmp_path):
    questions = QUESTIONS | {"=odd": {"type": "choice", "criteria": {"-minus": None, "007": None}}}
    labels = {"team": "sales", "billing": False, "rank": 0, "=odd": "007"}
    states = [
        ' =1+1\t"é"\r\n\U0001f642 ',
        {"subject": "007", "body": "@all"},
        {"task": "fix it", "steps": [{"call": {"path": 1.50}, "ok": False}], "after_error": True},
        random.Random(0).randbytes(40_000).hex(),  # Too long for one cell, even when packed.
    ]
    cases = [
        parse(Case, {"id": n, "state": state, "questions": questions, "labels": labels, "group": "g", "tags": ["vip"]})
        for n, state in enumerate(states)
    ]
    sheet = tmp_path / f"review{suffix}"
    write_sheet([Entry("mistake", case, name, {}) for case in cases for name in questions], sheet)
    typed = {"team": "(none)", "billing": "Yes", "rank": "broken", "=odd": "-minus"}
    save_rows(sheet, [row | {"new_label": typed[row["question"].lstrip("'")]} for row in read_rows(sheet)][::-1])

    # The options that the original table needed must not turn this into an ordinary one.
    corrections = imported(sheet, tables=TableOptions(text_columns=["state"], label_columns=["new_label"]))
    assert all(case.tags == ["vip", CORRECTION] for case in corrections)
    corrected = with_corrections(cases + corrections)
    assert [(case.state, case.group) for case in corrected] == [(state, "g") for state in states]
    assert all(case.labels == {"team": None, "billing": True, "rank": 2, "=odd": "-minus"} for case in corrected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"new_label": "shiping"}, r"review.csv:2: 'shiping' is no answer to 'team'. Write one such as 'shipping'"),
        ({"new_label": "sales", "turnout_case": "v1:eJz"}, "review.csv:2: the cell in turnout_case is empty or was"),
        ({"new_label": ""}, "Skipped rows with no new_label: 1"),
    ],
)
def test_a_slip_in_the_table_is_named(change, message, tmp_path):
    sheet = tmp_path / "review.csv"
    write_sheet([Entry("mistake", make_cases(1)[0], "team", {})], sheet)
    save_rows(sheet, [row | change for row in read_rows(sheet)])
    with pytest.raises(TurnoutError, match=message):
        imported(sheet)


def test_a_correction_keeps_the_questions_that_refer_to_its_images(tmp_path):
    picture(0).save(tmp_path / "logo.png")
    fields = {
        "id": 1,
        "state": {f"field {number}": "text" for number in range(20)},  # Too many for a column each.
        "questions": TEAM | {"ours": {"type": "noul", "instructions": "Is <image 1> our logo?"}},
        "labels": {"team": "sales", "ours": True},
        "assets": {"<image 1>": {"path": "logo.png"}},
    }
    case, sheet = parse(Case, fields, tmp_path), tmp_path / "review.csv"
    write_sheet([Entry("mistake", case, "team", {})], sheet)
    (row,) = read_rows(sheet)
    save_rows(sheet, [row | {"new_label": "billing"}])
    (corrected,) = with_corrections([case, *imported(sheet)])
    assert corrected.labels == {"team": "billing", "ours": True}
    assert row["image"] == str(tmp_path / "logo.png")


def test_a_correction_relabels_each_copy_and_the_later_one_counts():
    case, other = make_cases(2)
    first, second = (
        Case(
            id=0, state=case.state, questions={"team": case.questions["team"]}, labels={"team": team}, tags=[CORRECTION]
        )
        for team in ("sales", "billing")
    )
    corrected = with_corrections([first, case, case, other, second])
    assert [each.labels for each in corrected] == [case.labels | {"team": "billing"}] * 2 + [other.labels]
    assert with_corrections(corrected) == corrected
    assert with_corrections([first, other, second]) == [other, second]


def test_the_random_sample_is_the_same_whatever_the_decider_says_or_has_picked():
    rng, groups = np.random.default_rng(0), [group_key(case) for case in make_cases(400)]
    one, other = ([Candidate(key, key, {"q": rng.dirichlet([1, 1, 1])}) for key in groups] for _ in range(2))
    picks, sample = choose(one, 100)
    left = [candidate for place, candidate in enumerate(other) if place not in picks]
    assert [left[place].group for place in choose(left, 100)[1]] == [groups[place] for place in sample]
    margins = [np.diff(np.sort(one[place].probabilities["q"])[-2:])[0] for place in picks]
    assert margins == sorted(margins) and len(picks) == 50
