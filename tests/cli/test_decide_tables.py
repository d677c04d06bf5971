"""`turnout decide` on a table."""

import csv
import json
import zipfile
from datetime import date, datetime

import pytest
import xlsxwriter
from faults import poison_with_huge_allocation
from python_calamine import CalamineWorkbook
from tickets import QUESTIONS, make_cases, recipe

from turnout.cli.main import app
from turnout.engine import Decider
from turnout.heads.checkpoint import folder
from turnout.heads.errors import TurnoutError
from turnout.training.cases.table_settings import with_table_settings
from turnout.training.cases.truth import read_labelled
from turnout.training.deciding.answer_columns import AnsweredTable
from turnout.training.deciding.asking import Training, UnansweredTable
from turnout.training.fitting.learned import repertoire_of
from turnout.training.importing.readers.table import FileOptions
from turnout.training.train import train

FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@SUM(A1)", " =1", "\t=1", "\uff1d1"]
NOT_FORMULAS = ["-2.5", "a;=1", "{=1}", "http://localhost/", "<r><f>1</f></r>", "<r>&</r>"]


def run(*arguments):
    app([*map(str, arguments)], standalone_mode=False)


def write_csv(path, rows, separator=","):
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=separator).writerows(rows)
    return path


def read_table(path, separator=","):
    if path.suffix == ".xlsx":
        header, *rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False).to_python()
        return [dict(zip(header, row, strict=True)) for row in rows]
    with path.open(newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream, delimiter=separator))


@pytest.fixture
def answer(decider, tmp_path):
    """Answers a table with the shared decider, as the command does with one that it loads."""

    def write(table, output, questions=QUESTIONS, overwrite=False, by=decider):
        (tmp_path / "questions.json").write_text(json.dumps(questions))
        asked = UnansweredTable(table, None, (), tmp_path / "questions.json", FileOptions())
        return AnsweredTable(asked, output, overwrite).write(by)

    return write


@pytest.fixture(scope="module")
def from_table(dense, tmp_path_factory):
    """A decider that was trained on a table with two text columns."""
    place = tmp_path_factory.mktemp("from_table")
    rows = [(f"about {case.id}", case.state, case.labels["team"], case.labels["billing"]) for case in make_cases(90)]
    table = write_csv(place / "old.csv", [("Subject", "Body", "Team", "Money"), *rows])
    columns = ["--text-column", "subject", "--text-column", "body", "--label-column", "team", "--label-column", "money"]
    run("import", table, *columns, "-o", place / "cases.jsonl")
    train(read_labelled([place / "cases.jsonl"]), place / "mine", recipe(dense, head="labels", epochs=0.2))
    return place / "mine"


def test_a_trained_decider_needs_only_the_table(from_table, tmp_path):
    questions = json.loads((from_table.parent / "cases.questions.json").read_text())
    with Decider(from_table, dtype="float32") as decider:
        team = decider.decide({"subject": "card", "body": "billing billing"}, questions)["answers"]["team"]
    options = ["--model", from_table, "--dtype", "float32"]
    table = write_csv(tmp_path / "new.csv", [("id", "BODY", "Subject"), (7, "billing billing", "card")], ";")
    run("decide", table, "-o", tmp_path / "out.csv", *options)
    [row] = read_table(tmp_path / "out.csv", ";")
    assert (row["id"], row["team_answer"], row["team_reason"]) == ("7", team["choice"], team.get("x_reason", ""))
    assert float(row["team_probability"]) == pytest.approx(team["probabilities"][team["choice"]], abs=1e-4)
    assert row["team_accept"] == str(team["x_accept"]).upper() and row["money_answer"] in ("yes", "no")

    (tmp_path / "new.jsonl").write_text('{"title": "", "body": ""}\n{"title": "card", "body": "billing billing"}\n')
    renamed = ["--text-column", "body", "--text-column", "title"]
    run("decide", tmp_path / "new.jsonl", "-o", tmp_path / "out.jsonl", *renamed, *options)
    reply = json.loads((tmp_path / "out.jsonl").read_text())
    assert reply["id"] == 2
    assert reply["answers"]["team"]["probabilities"] == pytest.approx(team["probabilities"], abs=1e-5)
    with pytest.raises(TurnoutError, match="trained on the text in 'subject', 'body'"):
        run("decide", table, "-o", tmp_path / "other.csv", "--text-column", "body", *options)


def test_a_set_head_of_the_last_release_knows_its_fixed_questions(from_table, tmp_path):
    cases = make_cases(40)
    for case in cases:  # Options that are made for each case must not be asked of a table.
        options = dict.fromkeys([case.labels["team"], f"other {case.id}"])
        case.questions["team"] = case.questions["team"].model_copy(update={"criteria": options})
    manifest = json.loads((from_table / "turnout.json").read_text())
    del manifest["questions"], manifest["text_columns"]
    manifest |= {"format_version": 3, "repertoire": repertoire_of(cases).model_dump(mode="json")}
    (tmp_path / "turnout.json").write_text(json.dumps(manifest))
    assert Training.of(str(tmp_path)).questions == {name: cases[0].questions[name] for name in ["billing", "rank"]}


def test_a_decider_keeps_only_the_questions_that_suit_its_table(from_table):
    earlier = folder.read_json(from_table / folder.MANIFEST, folder.Manifest)
    from_its_table = read_labelled([from_table.parent / "cases.jsonl"])
    only_plain = {"rank": QUESTIONS["rank"]}
    kept = with_table_settings(earlier, from_its_table + make_cases(20, questions=only_plain))
    assert (list(kept.questions), kept.text_columns) == (["team", "money"], ["subject", "body"])
    assert with_table_settings(earlier, make_cases(9)).questions is None  # So few may quote a user.
    assert with_table_settings(earlier, make_cases(9), earlier) == earlier


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.xlsx"])
def test_every_row_comes_back_beside_its_own_answers(answer, decider, tmp_path, name):
    rows = [("text", "n"), ("the card", 1), ("", 2), ("7" * 32_760, 3), ("late, order\nplease", 4), ("Total", 10)]
    assert answer(write_csv(tmp_path / "in.csv", rows), tmp_path / name).errors == 1
    written = read_table(tmp_path / name, "\t" if name.endswith(".tsv") else ",")
    assert [(row["text"], int(row["n"])) for row in written] == rows[1:]
    assert [bool(row["not_answered"]) for row in written] == [False, True, True, False, True]
    for row in (written[0], written[3]):
        team, billing, rank = decider.decide(row["text"], QUESTIONS)["answers"].values()
        level = max(rank["probabilities"], key=rank["probabilities"].get)
        assert (row["team_answer"], row["rank_answer"]) == (team["choice"], rank["legend"][level])
        assert row["billing_answer"] == ("yes" if billing["noul"] > 0.5 else "no")
        assert float(row["billing_probability"]) == pytest.approx(max(billing["noul"], 1 - billing["noul"]), abs=1e-4)
        assert float(row["rank_score"]) == pytest.approx(rank["score"], abs=1e-4)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", name, "questions.json"]


def test_blank_rows_keep_their_places(answer, tmp_path):
    (tmp_path / "in.csv").write_text("Tickets\ntext\nhello, you\n\n\nbye\n\n")
    answer(tmp_path / "in.csv", tmp_path / "out.xlsx")
    written = [(row["text"], bool(row["team_answer"])) for row in read_table(tmp_path / "out.xlsx")]
    assert written == [("hello, you", True), ("", False), ("", False), ("bye", True)]


def test_text_never_becomes_a_formula(answer, tmp_path):
    questions = {"=q": {"type": "choice", "criteria": {"=A1": None}}}
    texts = FORMULAS + NOT_FORMULAS
    table = tmp_path / "in.jsonl"
    table.write_text("".join(json.dumps({"text": text, "=note": text}) + "\n" for text in texts))
    answer(table, tmp_path / "out.csv", questions)
    written = read_table(tmp_path / "out.csv")
    assert [row["'=note"] for row in written] == [f"'{text}" for text in FORMULAS] + NOT_FORMULAS
    assert {row["'=q_answer"] for row in written} == {"'=A1"}
    answer(table, tmp_path / "out.xlsx", questions)
    assert [(row["=note"], row["=q_answer"]) for row in read_table(tmp_path / "out.xlsx")] == [
        (t, "=A1") for t in texts
    ]
    with zipfile.ZipFile(tmp_path / "out.xlsx") as book:
        sheet = book.read("xl/worksheets/sheet1.xml")
    assert b"<f>" not in sheet and b"<f " not in sheet and b"hyperlink" not in sheet


def test_a_workbooks_numbers_and_dates_keep_their_types(answer, tmp_path):
    cells = {"text": "hi", "n": 2.5, "ok": True, "day": date(2026, 2, 1), "at": datetime(2026, 2, 1, 9), "zip": "007"}
    with xlsxwriter.Workbook(tmp_path / "in.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, cells)
        sheet.write_row(1, 0, cells.values())
    answer(tmp_path / "in.xlsx", tmp_path / "out.xlsx")
    assert read_table(tmp_path / "out.xlsx")[0].items() >= cells.items()


def test_passing_failures_are_tried_again_and_the_rest_is_kept(answer, dense, tmp_path):
    table, output = write_csv(tmp_path / "in.csv", [["text"], ["the card"], ["the broken"]]), tmp_path / "out.xlsx"
    questions = {"billing": QUESTIONS["billing"]}
    with Decider(dense, dtype="float32", device="cpu") as decider:
        [token] = decider.default.format.vocabulary.text(" broken")
        with decider.engine.backbone.decoder.embed_tokens.register_forward_hook(poison_with_huge_allocation(token)):
            assert answer(table, output, questions, by=decider).to_retry == {1}
        replies = tmp_path / "out.xlsx.answers"
        first, second = map(json.loads, replies.read_text().splitlines())
        first["answers"]["billing"]["noul"] = 0.9876  # A mark, to show that it is not asked again.
        replies.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in (first, second)))
        assert answer(table, output, questions, by=decider).errors == 0
    kept, retried = read_table(output)
    assert kept["billing_probability"] == 0.9876 and retried["billing_answer"] and not replies.exists()
    with pytest.raises(TurnoutError, match="--overwrite"):
        answer(table, output, questions)


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("text\nhi\n", "in.csv -o out.csv", "no fixed ones. Give them with --questions"),
        ("text\nhi\n", "in.csv -o in.csv --overwrite --questions q.json", "itself"),
        ("text\nhi\n", "in.csv -o out.parquet --questions q.json", "cannot be written as .parquet"),
        ("text\n\n", "in.csv -o out.csv --questions q.json", "no rows to answer"),
        ("note\nhi\n", "in.csv -o out.csv --questions q.json", "no column named 'text'.*--text-column"),
        ("text,Team_Answer\nhi,x\n", "in.csv -o out.csv --questions q.json", "has a column 'team_answer'"),
        pytest.param(
            "text\n" + "a" * 32_768, "in.csv -o o.xlsx --questions q.json", "in.csv:2 does not fit", id="long"
        ),
        (json.dumps({"state": "hi", "questions": QUESTIONS}), "in.txt -o out.csv", "holds cases"),
    ],
)
def test_mistakes_show_before_a_model_is_loaded(tmp_path, monkeypatch, content, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
    (tmp_path / "no-model").mkdir()
    (tmp_path / arguments.split()[0]).write_text(content)
    with pytest.raises(TurnoutError, match=message):
        run("decide", *arguments.split(), "--model", tmp_path / "no-model")
