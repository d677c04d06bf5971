"""Telling traces from tables, and one format of traces from another, by a file's first records."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from turnout.heads.errors import TurnoutError
from turnout.training.episodes import shapes
from turnout.training.episodes.chat import MALFORMED
from turnout.training.episodes.values import Json, first_filled
from turnout.training.importing.readers import TRACE_READERS, TraceReader, table
from turnout.training.importing.readers.json_records import read_records
from turnout.training.importing.summary import Skips

RECORDS_TO_RECOGNISE_BY = 200
ROWS_TO_RECOGNISE_BY = 5
FIELDS_OF_TRACES_ONLY = {"messages", "request"}  # These outweigh fields that a table has by their usual names.

HasColumns = Callable[[Sequence[str]], bool]


class UnknownFormat(TurnoutError):
    """The file is empty, or it is sound and holds nothing that Turnout imports."""


def trace_reader_of(path: Path, has_columns: HasColumns, columns_were_named: bool) -> TraceReader | None:
    """None for a table. `has_columns` says whether some fields include a table's texts and labels."""
    if table.has_table_suffix(path):
        return None if columns_were_named else _reader_of_rows(path, has_columns)
    first_fields: list[str] = []
    for record in _objects_in(path, RECORDS_TO_RECOGNISE_BY):
        is_table = has_columns(list(record))
        if is_table and (columns_were_named or not _is_of_traces_only(record, path)):
            return None
        if reader := _reader_of(record):
            return reader
        if is_table:
            return None
        first_fields = first_fields or list(record)
    if not first_fields:
        raise UnknownFormat(f"{path} holds no JSON object. A table needs a name ending in .csv or .tsv.")
    raise UnknownFormat(
        f"{path} is not in a format that Turnout imports: no list of messages, no request to a model and no span "
        f"was found in it. Its first record has the fields: {', '.join(first_fields[:12])}.\n"
        "If it is a table of texts and labels, name those two fields with --text-column and --label-column.\n"
        f"An agent's traces must be one of: {'; '.join(reader.NAME for reader in TRACE_READERS)}."
    )


def _reader_of_rows(path: Path, has_columns: HasColumns) -> TraceReader | None:
    with suppress(TurnoutError):  # A table may be in any encoding, and its own reader names what is wrong with it.
        for row in _objects_in(path, ROWS_TO_RECOGNISE_BY):
            if (shapes.is_message(row) or has_columns(list(row))) and not _is_of_traces_only(row, path):
                return None
            if reader := _reader_of(row):
                return reader
    return None


def _is_of_traces_only(record: Json, path: Path) -> bool:
    """Messages with labels are a table, unless some of them call tools."""
    if FIELDS_OF_TRACES_ONLY & record.keys():
        return True
    others = _objects_in(path, RECORDS_TO_RECOGNISE_BY)
    return shapes.is_message(record) and any(first_filled(other, shapes.CALLS_FIELDS) for other in others)


def _reader_of(record: Json) -> TraceReader | None:
    for reader in TRACE_READERS:
        with suppress(*MALFORMED):
            if reader.recognises(record):
                return reader
    return None


def _objects_in(path: Path, most: int) -> Iterator[Json]:
    return (record for _, record in islice(read_records(path, Skips()), most) if isinstance(record, dict))
