"""The records of a trace file: JSON Lines, JSON documents one after another, or the rows of a CSV or Parquet file."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from turnout.heads.errors import TurnoutError
from turnout.heads.textfiles import check_is_file, lines, open_text
from turnout.training.episodes import chat, shapes
from turnout.training.importing.readers.trace_rows import trace_rows
from turnout.training.importing.summary import Skips

Record = tuple[str, Any]  # Its place in the file, for messages, and its value.

START_OF_DOCUMENT = re.compile(r"^\{|^\[\s{0,80}[{\[]|(?<=^\})\{", re.MULTILINE)


def read_records(path: Path, skips: Skips) -> Iterator[Record]:
    suffixes = set(map(str.lower, path.suffixes[-2:]))
    if suffixes & {".csv", ".tsv"}:
        return trace_rows(path, skips)
    if ".parquet" in suffixes:
        from turnout.training.importing.tables.parquet import parquet_records  # pyarrow is slow to import.

        check_is_file(path)
        return parquet_records(path)
    return _documents(path, skips) if _starts_with_multiline_value(path) else _json_lines(path, skips)


@contextmanager
def skip_if_malformed(place: str, skips: Skips) -> Iterator[None]:
    """A record of the wrong shape is reported, and the rest of the file is still read."""
    try:
        yield
    except chat.MALFORMED as error:
        skips.add(f"records that cannot be read ({chat.why_unreadable(error)})", place)


def _json_lines(path: Path, skips: Skips) -> Iterator[Record]:
    for place, line in lines(path):
        try:
            value = from_json(line)
        except ValueError:
            skips.add("lines that are not JSON", place)
        else:
            yield from _records_in(place, value)


def _documents(path: Path, skips: Skips) -> Iterator[Record]:
    with open_text(path) as stream:
        text = stream.read()
    try:
        whole = from_json(text)
    except ValueError as error:
        problem = f"{path} is not JSON: {error}. A table needs a name ending in .csv or .tsv."
    else:
        yield from _records_in(str(path), whole)
        return
    documents = _printed_documents(path, text, skips)
    opening = next(documents, None)
    if opening is None or text.lstrip().startswith(("[\n", "[\r")):  # Then it is one list, which is broken.
        raise TurnoutError(problem)
    yield opening
    yield from documents


def _printed_documents(path: Path, text: str, skips: Skips) -> Iterator[Record]:
    """As a console exporter prints them: each starts a line, and the program's own output may lie between."""
    position, line = 0, 1
    while True:
        found = START_OF_DOCUMENT.search(text, position)
        start = found.start() if found else len(text)
        if text[position:start].strip():
            skips.add("stretches of text between JSON documents", f"{path}:{line}")
        if not found:
            return
        line += text.count("\n", position, start)
        following = START_OF_DOCUMENT.search(text, start + 1)
        try:  # Only up to the next start, so that many broken documents cost no more than good ones.
            value, length = json.JSONDecoder().raw_decode(text[start : following.start() if following else None])
            value = from_json(text[start : start + length])  # It refuses the same input as it does elsewhere.
        except (ValueError, RecursionError):
            position = following.start() if following else len(text)
            skips.add("documents that are not JSON", f"{path}:{line}")
        else:
            position = start + length
            yield from _records_in(f"{path}:{line}", value)
        line += text.count("\n", start, position)


def _starts_with_multiline_value(path: Path) -> bool:
    _, first = next(lines(path), ("", "{}"))
    first = first.strip()
    if {".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes)):
        return first in ("[", "{")  # Any other first line that is not JSON is just a bad line.
    try:
        from_json(first)
    except ValueError:
        return True
    return False


def _records_in(place: str, value: Any) -> Iterator[Record]:
    """A list holds several records, unless it is the messages of one conversation."""
    if not isinstance(value, list):
        yield place, value
    elif shapes.is_conversation(value) and not any(isinstance(item.get("message"), dict) for item in value):
        yield place, {"messages": value}  # Events that wrap messages stay apart, for their own reader.
    else:
        for index, item in enumerate(value):
            yield from _records_in(f"{place}[{index}]", item)
