"""A table of text and label, as CSV, TSV or JSON records."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.heads.textfiles import open_text
from turnout.training.episodes.episode import Skips
from turnout.training.importing.readers.records import records

NAME = "table"
TEXT_NAMES = ("text", "state", "message", "sentence", "input", "query", "utterance", "content", "body")
LABEL_NAMES = ("label", "category", "intent", "class", "target")
SUFFIXES = {".csv", ".tsv", ".txt"}
TITLE_ROWS = 20  # How far down the header is looked for.

csv.field_size_limit(1 << 25)


@dataclass(frozen=True)
class Row:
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
        spelled = {_plain(name): name for name in reversed(header)}
        text, label, group = (
            next((spelled[_plain(name)] for name in ([wanted] if wanted else usual) if _plain(name) in spelled), None)
            for wanted, usual in ((self.text, TEXT_NAMES), (self.label, LABEL_NAMES), (self.group, ("group",)))
        )
        return (text, label, group) if text and label and (group or not self.group) else None


def is_delimited(path: Path) -> bool:
    return bool(SUFFIXES & set(map(str.lower, path.suffixes[-2:])))


def read(path: Path, columns: Columns, skips: Skips) -> Iterator[Row]:
    for place, record in _delimited(path, columns, skips) if is_delimited(path) else records(path, skips):
        if not (names := isinstance(record, dict) and columns.find(list(record))):
            skips.add("records without the text and label fields", place)
            continue
        text, label, group = (None if name is None else record[name] for name in names)
        text, label = (
            text.strip() if isinstance(text, str) else text,
            label.strip() if isinstance(label, str) else label,
        )
        if text in (None, "") or label in (None, "") or isinstance(label, list | dict):
            skips.add("rows without a text and one label", place)
        else:
            text = text if isinstance(text, str | dict | list) else str(text)
            yield Row(place, text, str(label), None if group in (None, "") else str(group).strip())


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
        rows, first = csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=True), rows.line_num + 1
        place = f"{path}:{first}"
        try:
            for row in rows:
                if any(cell.strip() for cell in row[len(header) :]):
                    skips.add("rows with more cells than the header", place)
                elif [*map(_plain, row)] == [*map(_plain, header)]:
                    skips.add("repeats of the header", place)
                elif any(cell.strip() for cell in row):
                    yield place, dict(zip(header, row + [""] * len(header), strict=False))
                place = f"{path}:{first + rows.line_num}"
        except csv.Error as error:  # An open quote would swallow the rows after it.
            raise TurnoutError(f"{place}: a quotation mark is not closed or not doubled ({error}).") from None


def _plain(name: str) -> str:
    return name.strip().casefold()
