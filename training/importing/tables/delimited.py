"""CSV and TSV, as spreadsheets and programs save them."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.heads.textfiles import UTF_8, WrongEncoding, open_bytes, open_text
from turnout.training.importing.tables.columns import Columns, Row, top_rows
from turnout.training.importing.tables.grid import Grid

# Of those that give equally many columns, the first is taken. So commas are text in a table of one column.
SEPARATORS = "\t,;|"
WORD_BEYOND_ASCII = re.compile(r"[!-~]{0,15}[^\x00-\x7f]\S{0,15}")
WORDS_SHOWN = 5
LINE_END = re.compile(r"[\r\n]")

csv.field_size_limit(1 << 25)


class BadQuotes(TurnoutError):
    """The text breaks CSV's rules for quotation marks."""


@dataclass(frozen=True)
class _Text:
    """One way to read a file."""

    path: Path
    encoding: str
    separator: str
    quoted: bool = True  # If not, a quotation mark is a character like any other.

    def rows(self, title_rows: int | None = None) -> Iterator[Row]:
        """Below the first `title_rows` rows, quotation marks must be in order: an open one would swallow other rows."""
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        with open_text(self.path, self.encoding) as stream:
            reader = csv.reader(stream, delimiter=self.separator, skipinitialspace=True, quoting=quoting)
            lines_above, first_line = 0, 1
            try:
                if title_rows is not None:
                    list(islice(reader, title_rows))
                    lines_above = reader.line_num
                    first_line = lines_above + 1
                    reader = csv.reader(stream, reader.dialect, strict=True)
                for cells in reader:
                    yield f"{self.path}:{first_line}", cells
                    first_line = lines_above + reader.line_num + 1
            except csv.Error as error:
                raise BadQuotes(
                    f"{self.path}:{first_line}: a quotation mark is not closed or not doubled ({error}). "
                    'A cell that begins with " must end with one, and have "" for each that is inside it.'
                ) from None


def read_delimited(path: Path, columns: Columns, encoding: str | None) -> Grid:
    notes = []
    if encoding is None:
        encoding = _encoding_of(path)
        if encoding == "cp1252":
            notes.append(_describe_guess(path, encoding))
    text, header, title_rows = _find_header(path, encoding, columns)
    if text.separator == "\t":
        text, remarks = _settle_quoting(text, len(header), title_rows)
        notes += remarks
    return Grid(str(path), header, lambda: text.rows(title_rows), notes, text.separator)


def _encoding_of(path: Path) -> str:
    """One of the three that Excel writes. UTF-8 is never left to a guess, and is checked without holding the file."""
    with suppress(WrongEncoding), open_text(path) as stream:
        while stream.read(1 << 20):
            pass
        return UTF_8
    from charset_normalizer import from_bytes

    with open_bytes(path) as raw:
        match = from_bytes(raw.read(), cp_isolation=["utf_16", "cp1252"], preemptive_behaviour=False).best()
    if match is None:
        raise TurnoutError(
            f"{path} does not read as UTF-8, UTF-16 or Windows-1252 text. Name its encoding with --encoding "
            "(such as cp1251 for Cyrillic, gbk for Chinese, or cp932 for Japanese), or save it as CSV UTF-8 or xlsx."
        )
    return match.encoding


def _describe_guess(path: Path, encoding: str) -> str:
    """Nothing in a file tells one Windows code page from another, but its owner can tell at a glance."""
    words: dict[str, None] = {}
    with open_text(path, encoding) as stream:
        for line in stream:
            if not line.isascii():
                words |= dict.fromkeys(WORD_BEYOND_ASCII.findall(line))
            if len(words) >= WORDS_SHOWN:
                break
    return (
        f"{path} is not UTF-8, so it was read as Windows-1252, which gives: "
        f"{', '.join(map(repr, islice(words, WORDS_SHOWN)))}. If that is garbled, name the encoding with --encoding."
    )


def _find_header(path: Path, encoding: str, columns: Columns) -> tuple[_Text, list[str], int]:
    """The separator is the one that makes a row near the top into the header. Also returns how many rows end there."""
    found, candidates = [], []
    for separator in SEPARATORS:
        text = _Text(path, encoding, separator)
        with suppress(BadQuotes):  # With a wrong separator, one cell may run past the size limit.
            for count, names in enumerate(top_rows(text.rows()), 1):
                candidates.append(names)
                if not columns.missing_from(names):
                    found.append((text, names, count))
                    break
    if any("\0" in name for names in candidates for name in names) and not found:
        raise TurnoutError(f"{path} has zero bytes, so it is no text, or it is UTF-16: try --encoding utf-16-le.")
    if not found:
        raise columns.not_found(str(path), candidates)
    return max(found, key=lambda option: len(option[1]))


def _settle_quoting(text: _Text, width: int, title_rows: int) -> tuple[_Text, list[str]]:
    """How to read a TSV file, and what to tell the user of that.

    Spreadsheets quote cells in TSV as in CSV. Most programs do not, and then a text may well begin with a quotation
    mark. Read as quoted, such a file is either malformed, or has one cell that holds several rows.
    """
    remarks: list[str] = []
    with suppress(BadQuotes):
        for place, cells in text.rows(title_rows):
            if any("\t" in cell and LINE_END.search(cell) for cell in cells):
                remarks = remarks or [f"The cell at {place} has tabs and line ends. See that it is not several rows."]
                first, *_, last = LINE_END.split("\t".join(cells))
                if min(first.count("\t"), last.count("\t")) + 1 >= width:  # Each of them is a whole row.
                    break
        else:
            return text, remarks
    unquoted = replace(text, quoted=False)
    if stray := _first_stray_quote(unquoted.rows(title_rows), width):
        remark = f"Took the quotation marks in {text.path} as text, since the one at {stray} encloses no cell."
        return unquoted, [remark]
    return text, remarks


def _first_stray_quote(unquoted_rows: Iterator[Row], width: int) -> str | None:
    """None also if some line is part of a quoted cell of several lines, which shows that the file does use quoting."""
    first = None
    for place, cells in unquoted_rows:
        if len(cells) < width and any(cell.startswith('"') or cell.endswith('"') for cell in cells):
            return None
        if first is None and any(cell.startswith('"') and not _is_quoted(cell) for cell in cells):
            first = place
    return first


def _is_quoted(cell: str) -> bool:
    return len(cell) > 1 and cell.endswith('"') and '"' not in cell[1:-1].replace('""', "")
