"""Writing rows as CSV, TSV or xlsx, so that a spreadsheet takes no text for a formula."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.heads.outputs import whole_or_not_at_all
from turnout.training.importing.readers.table import TableRow
from turnout.training.importing.tables.cells import cell_text

XLSX_ROWS, XLSX_COLUMNS, XLSX_CHARACTERS = 1_048_576, 16_384, 32_767
XLSX_EXACT_INTEGERS = 10**15
XLSX_FIRST_YEAR = 1900

# East Asian spreadsheets take the full-width signs as well.
FORMULA_START = re.compile(r"[\s\x00\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
SIGNED_NUMBER = re.compile(r"[+-][0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


def check_fits(path: Path, rows: Iterable[TableRow], added_columns: int) -> None:
    """Refuses what a workbook would cut short."""
    if path.suffix.lower() != ".xlsx":
        return
    for row in rows:
        longest = max(len(_text_of(cell)) for cell in row.cells)
        if row.number >= XLSX_ROWS or len(row.cells) + added_columns > XLSX_COLUMNS or longest > XLSX_CHARACTERS:
            raise TurnoutError(
                f"{row.place} does not fit in xlsx, which holds {XLSX_ROWS:,} rows, {XLSX_COLUMNS:,} columns and "
                f"{XLSX_CHARACTERS:,} characters in a cell. Choose an output that ends in .csv."
            )


def write_table(path: Path, rows: Iterable[Sequence[Any]], separator_read: str | None) -> None:
    """A CSV file keeps the semicolons that its user's spreadsheet expects."""
    with whole_or_not_at_all(path) as unfinished:
        match path.suffix.lower():
            case ".xlsx":
                _write_workbook(unfinished, rows)
            case ".tsv":
                _write_delimited(unfinished, rows, "\t")
            case _:
                _write_delimited(unfinished, rows, ";" if separator_read == ";" else ",")


def _text_of(cell: Any) -> str:
    return cell if isinstance(cell, str) else cell_text(cell)


def _write_delimited(path: Path, rows: Iterable[Sequence[Any]], separator: str) -> None:
    # Excel needs the byte-order mark to read UTF-8. Every cell is quoted, since LibreOffice splits at commas,
    # semicolons and tabs alike, and what follows one could be a formula.
    with path.open("w", encoding="utf-8-sig", newline="") as stream:
        writer = csv.writer(stream, delimiter=separator, quoting=csv.QUOTE_ALL)
        writer.writerows([_never_a_formula(_text_of(cell)) for cell in row] for row in rows)


def _never_a_formula(text: str) -> str:
    """CSV cannot say that a cell is text, but after an apostrophe a spreadsheet takes it so."""
    return f"'{text}" if FORMULA_START.match(text) and not SIGNED_NUMBER.fullmatch(text) else text


def _write_workbook(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import XlsxFileError

    try:
        with Workbook(path, {"constant_memory": True, "use_zip64": True}) as book:
            sheet = book.add_worksheet("Answers")
            sheet.freeze_panes(1, 0)
            day = book.add_format({"num_format": "yyyy-mm-dd"})
            moment = book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})
            for row, cells in enumerate(rows):
                # Each kind is written by its own method, since `write` would make formulas and links of texts.
                for column, cell in enumerate(cells):
                    if isinstance(cell, bool):
                        sheet.write_boolean(row, column, cell)
                    elif _is_exact_number(cell):
                        sheet.write_number(row, column, cell)
                    elif _is_local_date(cell):
                        has_time = isinstance(cell, datetime) and cell.time() != time()
                        sheet.write_datetime(row, column, cell, moment if has_time else day)
                    elif text := _text_of(cell):
                        _write_text(sheet, row, column, text)
    except XlsxFileError as error:
        raise TurnoutError(f"Cannot write {path}: {error}") from None


def _write_text(sheet: Any, row: int, column: int, text: str) -> None:
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter takes such a string for its own markup, and would copy it into the file unescaped.
        sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    else:
        sheet.write_string(row, column, text)


def _is_exact_number(cell: Any) -> bool:
    return math.isfinite(cell) if isinstance(cell, float) else isinstance(cell, int) and abs(cell) < XLSX_EXACT_INTEGERS


def _is_local_date(cell: Any) -> bool:
    """A workbook has no time zones."""
    return isinstance(cell, date) and cell.year >= XLSX_FIRST_YEAR and not (isinstance(cell, datetime) and cell.tzinfo)
