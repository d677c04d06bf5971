"""`turnout decide`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from turnout.cli.options import (
    SERVER_ONLY,
    Encoding,
    ImageColumn,
    Overwrite,
    QuestionsFile,
    Sheets,
    TextColumns,
    engine_options,
)
from turnout.heads.errors import TurnoutError

if TYPE_CHECKING:
    from turnout.training.deciding.asking import UnansweredTable


@engine_options(without=SERVER_ONLY)
def decide(
    source: Annotated[
        Path,
        Argument(
            metavar="FILE", help="Cases as JSON Lines, a table (CSV, TSV, xlsx, Parquet, JSON), or a folder of images."
        ),
    ],
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            help="JSON Lines of replies, in order. A name in .csv, .tsv or .xlsx gets the table with its answers.",
        ),
    ],
    model: Annotated[str | None, Option(envvar="TURNOUT_MODEL", help="A Hub id or a folder.")] = None,
    text_columns: TextColumns = None,
    image_column: ImageColumn = None,
    questions: QuestionsFile = None,
    sheets: Sheets = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    **engine_settings: Any,
) -> None:
    """Answer a file of cases, or a table. Run it again to go on after an interruption, or to retry passing failures."""
    from turnout.training.deciding.files import check_output, holds_cases, is_spreadsheet
    from turnout.training.importing.readers.table import FileOptions

    check_output(source, output)
    if holds_cases(source):
        if text_columns or image_column or questions or sheets or encoding or is_spreadsheet(output):
            raise TurnoutError(
                f"{source} holds cases, which have their own states and questions. --text-column, --image-column, "
                "--questions, --sheet, --encoding and an output in .csv, .tsv or .xlsx are for tables."
            )
        _answer_cases(source, output, overwrite, model, engine_settings)
        return

    from turnout.training.deciding.asking import UnansweredTable

    files = FileOptions(encoding=encoding, sheets=sheets or ())
    table = UnansweredTable(source, model, text_columns or (), questions, files, image_column)
    print(*table.describe(), sep="\n", flush=True)
    answer = _answer_in_columns if is_spreadsheet(output) else _answer_in_lines
    answer(table, output, overwrite, model, engine_settings)


def _answer_cases(cases: Path, output: Path, overwrite: bool, model: str | None, settings: dict[str, Any]) -> None:
    from turnout.heads.case_files import read_cases

    total = sum(1 for _ in read_cases(cases))  # A bad line shows before the model is loaded.

    from turnout.engine import Decider
    from turnout.engine.answer_file import answer_file

    with Decider(model, **settings) as decider:
        refused = answer_file(decider, cases, output, total=total, overwrite=overwrite)
    _report_lines(output, refused, total, "cases")


def _answer_in_lines(
    table: "UnansweredTable", output: Path, overwrite: bool, model: str | None, settings: dict[str, Any]
) -> None:
    from turnout.engine import Decider
    from turnout.engine.answer_file import answer_cases

    with Decider(model, **settings) as decider:
        refused = answer_cases(decider, table.cases, output, total=table.total, overwrite=overwrite).errors
    _report_lines(output, refused, table.total, "rows")


def _answer_in_columns(
    table: "UnansweredTable", output: Path, overwrite: bool, model: str | None, settings: dict[str, Any]
) -> None:
    from turnout.engine import Decider
    from turnout.training.deciding.answer_columns import PROBLEM_COLUMN, AnsweredTable
    from turnout.training.importing.summary import counted

    answered = AnsweredTable(table, output, overwrite)
    with Decider(model, **settings) as decider:
        replies = answered.write(decider)
    if replies.errors:
        advice = " Some failures may pass: run the same command to try those again." if replies.to_retry else ""
        raise TurnoutError(
            f"{replies.errors} of {table.total} rows got no answer. The column {PROBLEM_COLUMN} of {output} says why."
            + advice
        )
    print(f"{output} holds the table, with the answers to {counted(table.total, 'row')}.")


def _report_lines(output: Path, refused: int, total: int, things: str) -> None:
    if refused:
        raise TurnoutError(
            f"{refused} of {total} {things} got no answer. Their lines in {output} have an `error`. "
            f"Where `x_retry` is true, the failure may pass: run the same command to try those {things} again."
        )
    print(f"{output} holds the answers to {total} {things}.")
