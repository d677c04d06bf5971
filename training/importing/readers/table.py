"""A table of text and label, as CSV, TSV or JSON records."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.heads.textfiles import open_text
from turnout.training.importing.readers.json_records import read_records
from turnout.training.importing.summary import Skips

NAME = "table"
TEXT_NAMES = ("text", "state", "message", "sentence", "input", "query", "utterance", "content", "body")
LABEL_NAMES = ("label", "category", "intent", "class", "target")
SUFFIXES = {".csv", ".tsv", ".txt"}
TITLE_ROWS = 20  # How far down the header is looked for.

csv.field_size_limit(1 << 25)


@dataclass(frozen=True)
class TableRow:
    place: str
    text: Any
    label: str
    group: str | None


@dataclass(frozen=True)
class Columns:
    """Names match whatever their letter case. None tries the usual ones."""

    text: str | None = None
    label: str | None = None
    group: str | None = None

    def find(self, header: Sequence[str]) -> tuple[str, str, str | None] | None:
        """The text, label and group columns as `header` spells them, or None if one that is needed is missing."""
        spelled = {_plain(name): name for name in reversed(header)}

        def column(wanted: str | None, usual: Sequence[str]) -> str | None:
            names = [_plain(wanted)] if wanted else usual
            return next((spelled[name] for name in names if name in spelled), None)

        text = column(self.text, TEXT_NAMES)
        label = column(self.label, LABEL_NAMES)
        group = column(self.group, ["group"])
        if not text or not label or (self.group and not group):
            return None
        return text, label, group


def is_delimited(path: Path) -> bool:
    return bool(SUFFIXES & set(map(str.lower, path.suffixes[-2:])))


def read(path: Path, columns: Columns, skips: Skips) -> Iterator[TableRow]:
    records = _delimited(path, columns, skips) if is_delimited(path) else read_records(path, skips)
    for place, record in records:
        found = columns.find(list(record)) if isinstance(record, dict) else None
        if not found:
            skips.add("records without the text and label fields", place)
            continue
        text_column, label_column, group_column = found
        text, label = _stripped(record[text_column]), _stripped(record[label_column])
        if text in (None, "") or label in (None, "") or isinstance(label, list | dict):
            skips.add("rows with no text, or without exactly one label", place)
            continue
        if not isinstance(text, str | dict | list):
            text = str(text)
        group = record[group_column] if group_column else None
        yield TableRow(place, text, str(label), None if group in (None, "") else str(group).strip())


def _stripped(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _delimited(path: Path, columns: Columns, skips: Skips) -> Iterator[tuple[str, dict[str, str]]]:
    with open_text(path) as stream:
        # The separator is whichever one makes a row near the top into the header.
        for separator in ",;\t|":
            stream.seek(0)
            rows = csv.reader(stream, delimiter=separator, skipinitialspace=True)
            if header := next((row for row in islice(rows, TITLE_ROWS) if columns.find(row)), None):
                break
        else:
            wanted = [columns.text or "/".join(TEXT_NAMES), columns.label or "/".join(LABEL_NAMES), columns.group]
            raise TurnoutError(
                f"{path} has no header with the columns {' and '.join(filter(None, wanted))} in its first "
                f"{TITLE_ROWS} rows. Name yours with --text-column and --label-column."
            )
        first_line = rows.line_num + 1
        rows = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True)
        place = f"{path}:{first_line}"
        try:
            for row in rows:
                if any(cell.strip() for cell in row[len(header) :]):
                    skips.add("rows with more cells than the header", place)
                elif [*map(_plain, row)] == [*map(_plain, header)]:
                    skips.add("repeats of the header", place)
                elif any(cell.strip() for cell in row):
                    yield place, dict(zip(header, row + [""] * len(header), strict=False))
                place = f"{path}:{first_line + rows.line_num}"
        except csv.Error as error:  # An open quote would swallow the rows after it.
            raise TurnoutError(f"{place}: a quotation mark is not closed or not doubled ({error}).") from None


def _plain(name: str) -> str:
    return name.strip().casefold()
