"""The rows of a CSV or TSV file of traces. Every cell is text, and a nested value is JSON inside that."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from turnout.heads.errors import TurnoutError
from turnout.heads.textfiles import open_text
from turnout.training.episodes.values import Json
from turnout.training.importing.summary import Skips
from turnout.training.importing.tables.columns import top_rows
from turnout.training.importing.tables.delimited import SEPARATORS

ABOVE_HEADER = "rows above the header"
# The readers know these in this spelling, so a header's `TRACE_ID` or `Trace ID` is respelt.
USUAL_COLUMNS = (
    "id name type kind run_type span_type span_kind span_name trace_id span_id parent_id parent_span_id parent_run_id "
    "parent_observation_id start_time end_time started_at ended_at timestamp created_at input inputs output outputs "
    "request response request_body response_body prompt completion messages tools model attributes span_attributes "
    "events metadata extra status status_code status_message level error role content tool_calls tool_call_id "
    "tool_name is_error session_id conversation_id thread_id run_id task_id reward success"
).split()
COLUMN_BY_LETTERS = {name.replace("_", ""): name for name in USUAL_COLUMNS}
# In these columns, a cell that spells null or a boolean stands for that value. Elsewhere it may be a message's text.
FLAG_COLUMNS = {"is_error", "isError", "error"}
NULLABLE_COLUMNS = {*FLAG_COLUMNS, "tool_calls", "toolCalls", "tool_call_id", "toolCallId", "tool_name", "toolName"}
NULL_SPELLINGS = {"null", "none", "nan", "\\n", "[]", "{}"}  # In lower case. Databases write \N.
FLAG_BY_SPELLING = dict.fromkeys(("true", "t", "1", "1.0"), True) | dict.fromkeys(("false", "f", "0", "0.0"), False)
COLUMN_NAME = re.compile(r"[^\W\d][\w .-]{0,80}")
CAMEL_CASE = re.compile(r"[a-z][A-Z]")  # A tracer's own spelling, which the readers know too.


class _Header(NamedTuple):
    separator: str
    rows_above: int
    names: list[str]


def trace_rows(path: Path, skips: Skips) -> Iterator[tuple[str, Json]]:
    """Each with its place, and without its empty cells."""
    header = _find_header(path)
    names = [_usual_spelling(name) for name in header.names]
    for number, (place, cells) in enumerate(_rows(path, header.separator)):
        if number > header.rows_above:
            if row := _values_by_column(names, cells):
                yield place, row
        elif number < header.rows_above and any(cells):
            skips.add(ABOVE_HEADER, place)


def _values_by_column(names: list[str], cells: list[str]) -> Json:
    row: Json = {}
    for name, cell in zip(names, cells, strict=False):
        if not cell or (name in NULLABLE_COLUMNS and cell.lower() in NULL_SPELLINGS):
            continue
        row[name] = FLAG_BY_SPELLING.get(cell.lower(), cell) if name in FLAG_COLUMNS else cell
    return row


def _rows(path: Path, separator: str) -> Iterator[tuple[str, list[str]]]:
    with open_text(path) as stream:
        reader = csv.reader(stream, delimiter=separator)
        line = 1
        try:
            for cells in reader:
                yield f"{path}:{line}", cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise TurnoutError(f"{path} cannot be read as CSV: {error}.") from None


def _find_header(path: Path) -> _Header:
    """Of the rows near the top, split in every way, the first that looks most like one."""
    candidates = []
    for separator in SEPARATORS:
        with suppress(TurnoutError):  # The separator may be wrong. If the file is, reading its rows will say so.
            for rows_above, names in enumerate(top_rows(_rows(path, separator))):
                candidates.append(_Header(separator, rows_above, names))
    return max(candidates, key=_likeness_to_a_header, default=_Header(",", 0, []))


def _likeness_to_a_header(candidate: _Header) -> int:
    """How many different names it has, less its other cells. A title has few cells, and data has JSON and numbers."""
    cells = set(filter(None, candidate.names))
    return sum(1 if COLUMN_NAME.fullmatch(cell) else -1 for cell in cells)


def _usual_spelling(name: str) -> str:
    if CAMEL_CASE.search(name):
        return name
    return COLUMN_BY_LETTERS.get(re.sub(r"[ _-]", "", name).lower(), name)
