"""One table, saved in every way, must give the same cases."""

import csv
import gzip
import io
import json
import random
from contextlib import suppress
from datetime import date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from running import turnout

from turnout.heads.errors import TurnoutError
from turnout.training.cases.truth import read_labelled
from turnout.training.importing.job import Import
from turnout.training.importing.readers.table import FileOptions
from turnout.training.importing.table_cases import TableOptions

HEADER = ["subject", "body", "team", "stars", "urgent"]
ROWS = [
    ["Card", "My card, again; it’s 5 €", "billing", 1, True],  # noqa: RUF001
    ["Login", 'It says "no"\nevery time', "accounts", 3, False],
    ["", "Où est-il ?", "billing", 2, None],
    ["4417", '"Great" is not the word', None, 3, False],
]
COLUMNS = {"text_columns": HEADER[:2], "label_columns": HEADER[2:]}
STATES = [{"subject": row[0], "body": row[1]} for row in ROWS]
LABELS = [
    {"team": "billing", "stars": 0, "urgent": True},
    {"team": "accounts", "stars": 2, "urgent": False},
    {"team": "billing", "stars": 1},
    {"stars": 2, "urgent": False},
]


def delimited(rows=(HEADER, *ROWS), separator=",", newline="\n"):
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator, lineterminator=newline).writerows(rows)
    return stream.getvalue()


def workbook(sheets, edit=lambda book: None):
    stream = io.BytesIO()
    with xlsxwriter.Workbook(stream, {"in_memory": True, "default_date_format": "dd/mm/yyyy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
        edit(book)
    return stream.getvalue()


def parquet(columns, metadata=None):
    stream = io.BytesIO()
    pq.write_table(pa.table(columns, metadata=metadata), stream)
    return stream.getvalue()


def changed(**cells):
    """The table with other cells in some columns."""
    by_name = dict(zip(HEADER, zip(*ROWS, strict=True), strict=True)) | cells
    return [HEADER, *zip(*by_name.values(), strict=True)]


@pytest.fixture
def load(tmp_path):
    """Imports a file with this content, and returns its cases and the summary."""

    def run(content, name="in.csv", questions=None, encoding=None, sheets=(), group_by=None, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        if questions is not None:
            options["questions"] = tmp_path / "given.json"
            options["questions"].write_text(questions if isinstance(questions, str) else json.dumps(questions))
        tables = TableOptions(files=FileOptions(encoding=encoding, sheets=sheets), **options)
        job = Import(paths=[tmp_path / name], tables=tables, group_by=group_by)
        summary = job.write(tmp_path / "out.jsonl", overwrite=True)
        return read_labelled([tmp_path / "out.jsonl"]), "\n".join(summary).replace(f"{tmp_path}/", "")

    return run


def one_column(*labels):
    return delimited([("text", "label"), *((f"text {n}", label) for n, label in enumerate(labels))])


SAVED = {
    **{f"separator {n}.csv": delimited(separator=separator) for n, separator in enumerate(",;\t|")},
    "excel.CSV": "\ufeff" + delimited(newline="\r\n"),
    "windows.csv": delimited(separator=";", newline="\r\n").encode("cp1252"),
    "unicode.txt": delimited(separator="\t", newline="\r\n").encode("utf-16"),
    "big-endian.tsv": ("\ufeff" + delimited(separator="\t")).encode("utf-16-be"),
    "zipped.csv.gz": gzip.compress(delimited().encode("cp1252")),
    "title.csv": 'sep=;\n"Tickets", March\n\n' + delimited(separator=";") + ";;\n\n",
    "header.csv": delimited([[f" {name.upper()} " for name in HEADER], *ROWS]),
    "reordered.csv": delimited([["x", *reversed(row), ""] for row in [HEADER, *ROWS]]),
    "joined.csv": delimited([HEADER, *ROWS[:2]]) + "\ufeff" + delimited([HEADER, *ROWS[2:]]),
    "totals.csv": delimited([HEADER, *ROWS, [], ["Total", "", 3, "9.0", "25%"]]),
    "spellings.csv": delimited(changed(team=["billing", "accounts", " Billing. ", ""], urgent=["Y", "no", "", "0"])),
    "floats.csv": delimited(changed(stars=["1.0", "3", "2,0", "3.00"], urgent=["1.0", "0.0", "NaN", "FALSCH"])),
    "errors.csv": delimited(changed(team=["billing", "accounts", "billing", "#N/A"], urgent=[1, 0, "#DIV/0!", 0])),
    "records.jsonl": "".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n" for row in ROWS),
    "book.xlsx": workbook({"About": [["Exported in March"]], "Data": [["Tickets"], [], HEADER, *ROWS]}),
    "numbers.xlsx": workbook({"Data": [[None, *row] for row in changed(subject=["Card", "Login", None, 4417])]}),
    "table.parquet": parquet(dict(zip(HEADER, zip(*ROWS, strict=True), strict=True))),
}


@pytest.mark.parametrize("name", SAVED)
def test_tables_as_people_save_them(load, name):
    cases, _ = load(SAVED[name], name, **COLUMNS)
    assert [case.state for case in cases] == STATES
    assert [case.labels for case in cases] == LABELS == [{n: case.labels[n] for n in case.questions} for case in cases]
    team, stars, urgent = cases[0].questions.values()
    assert (team.outcomes, stars.criteria, urgent.type) == (["accounts", "billing"], ["1", "2", "3"], "noul")
    assert cases[0].imported_with.text_columns == ["subject", "body"]


def test_one_label_column_asks_what_released_deciders_know(load):
    for options in ({}, {"text_columns": ["body"], "label_columns": ["category"]}):
        cases, _ = load("Body,Category\nhi,b\nho,a\n", **options)
        asked = {"type": "choice", "instructions": "Which label fits this text?", "criteria": {"a": None, "b": None}}
        assert cases[0].model_dump(include={"id", "state", "questions", "labels"}) == {
            "id": "row1",
            "state": "hi",
            "questions": {"label": asked},
            "labels": {"label": "b"},
        }


@pytest.mark.parametrize(
    ("cells", "kind", "outcomes", "labels"),
    [
        (["5", "1", "2", "4"], "score", ["1", "2", "3", "4", "5"], [4, 0, 1, 3]),
        (["it's", "It\u2019s", "b"], "choice", ["b", "it's"], ["it's", "it's", "b"]),
        (["-1", "0.00E+00", "+1"], "score", ["-1", "0", "1"], [0, 1, 2]),
        (["1", "2", "1.0"], "choice", ["1", "2"], ["1", "2", "1"]),
        (["404", "401.0", "403"], "choice", ["401", "403", "404"], ["404", "401", "403"]),
        (["0", "5", "10"], "choice", ["0", "5", "10"], ["0", "5", "10"]),
        (["1.1", "1.10", "07", "7"], "choice", ["07", "1.1", "1.10", "7"], ["1.1", "1.10", "07", "7"]),
        (["None", "NA", "#tag"], "choice", ["#tag", "NA", "None"], ["None", "NA", "#tag"]),
        (["yes", "no", "maybe"], "choice", ["maybe", "no", "yes"], ["yes", "no", "maybe"]),
        (["T", "F", "N"], "choice", ["F", "N", "T"], ["T", "F", "N"]),
        (["N", "0"], "choice", ["0", "N"], ["N", "0"]),
        (["Oui", "NON"], "noul", [], [True, False]),
    ],
)
def test_types_are_inferred(load, cells, kind, outcomes, labels):
    cases, _ = load(one_column(*cells))
    question = cases[0].questions["label"]
    assert (question.type, list(question.criteria or ())) == (kind, outcomes)
    assert [case.labels["label"] for case in cases] == labels


def test_what_is_left_out_is_named(load):
    cases, summary = load(
        "body,spam\nhi,No\nbuy,YES\na,b,no\nunlabelled,\n#NAME?,no\nodd,NaN\nTotal,2\n", label_columns=["spam"]
    )
    assert [case.labels["label"] for case in cases] == [False, True]
    assert [line for line in summary.splitlines() if line.startswith("Skipped")] == [
        "Skipped rows with more cells than the header: 1, in in.csv:4",
        "Skipped rows with no label: 2, in in.csv:5, in.csv:7",
        "Skipped rows with no text: 1, in in.csv:6",
        "Skipped cells that are not one answer to 'label': 1, in in.csv:7",
        "Skipped rows of totals: 1, in in.csv:8",
    ]
    assert "'NaN'" in summary
    assert "may be mistakes: 'biling'" in load(one_column(*["billing", "sales"] * 10, "biling"))[1]
    assert "but for these labels: 'about 2'" in load(one_column(*[1, 2, 3] * 4, "about 2"))[1]
    assert "last named column, in 1 row" in load("label,text,\na,hello, you\nb,bye,\n")[1]


def test_an_empty_column_costs_only_its_own_question(load):
    cases, summary = load(delimited(changed(subject=[""] * 4, team=["", "NaN", "", ""])), **COLUMNS)
    assert [case.labels for case in cases] == [{n: row[n] for n in row if n != "team"} for row in LABELS]
    assert "Left out the question 'team'" in summary and "has no text in 'subject'" in summary


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("Report\na;b\n1;2\n", {}, r"no column named 'text' .* seems to be: 'a', 'b'.* --label-column"),
        ("text,label\na,b\n", {"group_by": "user"}, "no column named 'user'.*--group-by"),
        ("", {}, "has nothing in"),
        ('text,label\na,b\n"open,b\nc,d\n', {}, r"in\.csv:3: a quotation mark"),
        ('text\tlabel\n"two\nlines"\ta\n"cut', {}, r"in\.csv:4: a quotation mark"),
        ("text,label,Label\na,b,c\n", {}, "several columns named 'label'"),
        ("text,label\na,b\n", {"text_columns": ["text", "label"]}, "'label' .* read twice"),
        ("text,label\na,\n", {}, "No row has both.*turnout decide"),
        ("text,label\na,b,c\n", {}, "more cells than the header: 1"),
        (one_column(*range(4097)), {}, "4,097 different values"),
        ("text,label\na,b\n".encode("utf-16-le"), {}, "--encoding utf-16-le"),
        ("text,label\na,b\n", {"encoding": "klingon"}, "no text encoding named 'klingon'"),
        ("text,label\né,b\n", {"encoding": "ascii"}, "is not ascii text"),
        ("text,label\n", {"name": "in.xlsx"}, "cannot be read as a workbook"),
        ("text,label\n", {"name": "in.parquet"}, "cannot be read as Parquet"),
        (delimited(), COLUMNS | {"instructions": "Which?"}, "only question"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_faults_are_named(load, content, options, message):
    with pytest.raises(TurnoutError, match=message):
        load(content, **options)


def test_another_encoding_is_never_garbled_in_silence(load):
    russian, polish = "Где мой заказ, пожалуйста", "Gdzie jest przesyłka"
    tables = {
        name: delimited([("text", "label"), (text, "a")]).encode(name)
        for name, text in {"cp1251": russian, "cp1250": polish}.items()
    }
    with pytest.raises(TurnoutError, match="--encoding"):
        load(tables["cp1251"])
    assert "Windows-1252, which gives: 'przesy³ka" in load(tables["cp1250"])[1]
    assert [load(table, encoding=name)[0][0].state for name, table in tables.items()] == [russian, polish]


@pytest.mark.parametrize(
    "texts", [['"Small screen', "fine", 'It is 15"'], ['"Great" is not the word', "fine"], ['"Never closed', "fine"]]
)
@pytest.mark.parametrize("order", [1, -1])
def test_quotation_marks_are_text_in_a_tsv_that_has_no_quoting(load, texts, order):
    rows = [("text", "label"), *zip(texts, "abc", strict=False)]
    cases, summary = load("".join("\t".join(row[::order]) + "\n" for row in rows), "in.tsv")
    assert [(case.state, case.labels["label"]) for case in cases] == rows[1:]
    assert "quotation marks in in.tsv as text, since the one at in.tsv:2" in summary


def test_a_quoted_cell_may_hold_tabs_and_line_ends(load):
    rows = [("text", "label"), ('Log:\n\tat "main"\nend', "a"), ('"Great" it is not', "b")]
    cases, summary = load(delimited(rows, "\t"), "in.tsv")
    assert [case.state for case in cases] == [rows[1][0], rows[2][0]]
    assert "in.tsv:2 has tabs and line ends" in summary


def test_a_short_row_between_two_stray_quotation_marks_does_not_hide_them(load):
    cases, _ = load('text\tlabel\n"Small\ta\nunlabelled\nIt is 15"\tb\n', "in.tsv")
    assert [(case.state, case.labels["label"]) for case in cases] == [('"Small', "a"), ('It is 15"', "b")]


def test_a_folders_tables_share_their_questions(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\none,x\n")
    (tmp_path / "b.xlsx").write_bytes(workbook({"S": [("Label", "Body"), ("Y", "two")]}))
    (tmp_path / "~$b.xlsx").write_text("Excel has it open")
    (tmp_path / "q.json").write_text('{"label": {"type": "choice", "criteria": {"x": null, "y": null}}}')
    cases = Import(paths=[tmp_path], tables=TableOptions(questions=tmp_path / "q.json")).cases()
    assert [(case["id"], case["state"], case["labels"]["label"]) for case in cases] == [
        ("row1", "one", "x"),
        ("row2", "two", "y"),
    ]


def test_several_sheets_with_the_columns_need_a_choice(load):
    sheets = {name: [("text", "label"), (name, "a")] for name in ["March", "April", "Old"]}
    book = workbook(sheets | {"Notes": [["hi"]]}, lambda book: book.get_worksheet_by_name("Old").hide())
    with pytest.raises(TurnoutError, match=r"sheets: 'March', 'April'\. Choose with --sheet"):
        load(book, "in.xlsx")
    assert [case.state for case in load(book, "in.xlsx", sheets=["april", "Old"])[0]] == ["April", "Old"]
    for sheet, message in [("May", "no sheet named 'May'"), ("Notes", r"in\.xlsx\[Notes\] has no column")]:
        with pytest.raises(TurnoutError, match=message):
            load(book, "in.xlsx", sheets=["March", sheet])


def test_dates_formulas_and_merged_cells(load):
    def edit(book):
        [sheet] = book.worksheets()
        sheet.write_formula(1, 1, '=LOWER("A")', None, "a")
        sheet.write_formula(2, 1, "=1/0", None, "#DIV/0!")
        sheet.merge_range(3, 1, 4, 1, "b")

    texts = [date(2026, 2, 1), "failed", datetime(2026, 2, 1, 9, 30), 0.1 + 0.2, "after"]
    cases, summary = load(workbook({"S": [("text", "label"), *([text] for text in texts)]}, edit), "in.xlsx")
    found = [(case.state, case.labels["label"]) for case in cases]
    assert found == [("2026-02-01", "a"), ("2026-02-01 09:30:00", "b"), ("0.3", "b")]
    assert "'#DIV/0!'" in summary and "no label: 2, in in.xlsx[S]:3, in.xlsx[S]:6" in summary


def test_parquets_class_numbers_get_their_names_and_its_objects_stay_objects(load):
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["sport", "world", "tech"]}}}}
    columns = {"text": [{"on": date(2026, 2, 1)}] * 4, "label": [2, 0, -1, 1]}
    cases, _ = load(parquet(columns, {"huggingface": json.dumps(features)}), "in.parquet")
    assert [case.labels["label"] for case in cases] == ["tech", "sport", "world"]
    assert cases[0].state == {"on": "2026-02-01"}


def test_a_column_of_labels_that_is_named_group_does_not_group_the_rows(tmp_path):
    """Whole groups are held out, so some labels would never be learned."""
    (path := tmp_path / "tickets.csv").write_text("text,Group\nMy card,billing\nMy login,accounts\n")
    for group_by, groups in ((None, [None, None]), ("group", ["billing", "accounts"])):
        job = Import(paths=[path], group_by=group_by, tables=TableOptions(label_columns=["Group"]))
        assert [case.get("group") for case in job.cases()] == groups


def test_secrets_are_masked_and_groups_kept(load):
    key = "sk-" + "a1B2" * 10
    cases, _ = load(f"text,label,user\nuse {key},{key},7.5\nhi,b,\n", group_by="user")
    assert [(case.state, case.labels["label"], case.group) for case in cases] == [
        ("use [secret]", "[secret]", "7.5"),
        ("hi", "b", None),
    ]


def test_inferred_questions_are_written_for_editing_and_edits_are_kept(load, tmp_path):
    inferred, summary = load(delimited(), **COLUMNS)
    path = tmp_path / "out.questions.json"
    assert "--questions out.questions.json" in summary
    assert load(delimited(), questions=path.read_text(), text_columns=HEADER[:2])[0] == inferred
    edited = path.read_text().replace("Which team fits this text?", "Who takes it?")
    path.write_text(edited)
    for _ in range(2):
        cases, summary = load(delimited(), **COLUMNS)
        assert cases == inferred and "out.questions.json has other questions, and was neither used nor" in summary
    assert path.read_text() == edited
    assert sorted(path.name for path in tmp_path.glob("out.q*")) == ["out.questions-2.json", "out.questions.json"]
    assert load(delimited(), questions=edited, **COLUMNS)[0][0].questions["team"].instructions == "Who takes it?"


@pytest.mark.parametrize(
    ("kind", "criteria", "cells", "labels"),
    [
        ("score", ["Low", "Mid", "High"], ["high", "low", "odd"], [2, 0]),
        ("score", ["low", "mid", "high"], ["3", "1"], [2, 0]),
        ("score", ["low", "mid", "high"], ["2", "0", "n/a"], [2, 0]),
        ("score", ["3: low", "2: mid", "1: high"], ["1", "2.0"], [2, 1]),
        ("choice", {"A": None, "a": "small", "N/A": None, "unused": None}, ["a", "A", "n/a", "z"], ["a", "A", "N/A"]),
        ("choice", {"0": "sport", "1": "world"}, ["1.0", "0"], ["1", "0"]),
        ("noul", {"true": "spam"}, ["Yes", "perhaps", "0"], [True, False]),
    ],
)
def test_given_questions_settle_types_and_order(load, kind, criteria, cells, labels):
    question = {"type": kind, "instructions": "How?", "criteria": criteria}
    request = {"state": "", "questions": {"mine": question}}
    cases, _ = load(one_column(*cells), questions=request, label_columns=["label"])
    assert [case.labels["mine"] for case in cases] == labels
    assert cases[0].questions["mine"].model_dump() == question


@pytest.mark.parametrize(
    ("questions", "message"),
    [
        ({"label": {"type": "score", "criteria": ["a", "b", "c"]}}, "not clear which is which"),
        ({"label": {"type": "choice", "criteria": {"a": None}}}, "only '1', '2'"),
        ({"label": {"type": "choice", "criteria": {"1": None}, "instruction": "?"}}, "a field 'instruction'"),
        ({"team": {"type": "noul", "instructions": "?"}}, "no column named 'team'"),
        ({"label": {"type": "choice"}}, r"given\.json: .*criteria: Field required"),
        ('{"label": {}, "label": {}}', "'label' is used twice"),
        ('{"label": {},}', "not a JSON object of questions: .*line 1"),
    ],
)
def test_faults_in_given_questions_are_named(load, questions, message):
    with pytest.raises(TurnoutError, match=message):
        load(one_column(1, 2), questions=questions)


def test_the_command_takes_repeated_columns_and_keeps_a_long_list_short(tmp_path):
    rows = [(f"s{n}", f"b{n}", f"topic {n % 300}", n % 2) for n in range(900)]
    (tmp_path / "in.csv").write_text(delimited([("a", "b", "c", "d"), *rows]))
    columns = ["--text-column", "a", "--text-column", "b", "--label-column", "c", "--label-column", "d"]
    run = turnout("import", tmp_path / "in.csv", *columns, "-o", tmp_path / "out.jsonl")
    assert run.returncode == 0, run.stderr
    last = read_labelled([tmp_path / "out.jsonl"])[-1]
    assert (last.state, last.labels) == ({"a": "s899", "b": "b899"}, {"c": "topic 299", "d": True})
    assert (tmp_path / "out.jsonl").stat().st_size < 400 * 900


@pytest.mark.parametrize("name", ["excel.CSV", "unicode.txt", "records.jsonl", "book.xlsx", "table.parquet"])
def test_a_damaged_file_gives_cases_or_a_message(load, name):
    rng, good, imported = random.Random(0), SAVED[name], 0
    for _ in range(40):
        content = bytearray(good.encode() if isinstance(good, str) else good)
        content[rng.randrange(len(content))] = rng.choice([*b'"\t\n,\0', rng.randrange(256)])
        with suppress(TurnoutError):
            imported += bool(load(bytes(content), name, **COLUMNS)[0])
    assert 0 < imported < 40
