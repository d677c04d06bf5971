"""A table in any of its formats, as rows with a state and the texts of their labels."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from turnout.heads.errors import TurnoutError
from turnout.heads.images import Asset
from turnout.heads.questions import Content
from turnout.heads.textfiles import check_is_file
from turnout.training.importing.readers.json_records import read_records
from turnout.training.importing.summary import Skips
from turnout.training.importing.tables.cells import SPREADSHEET_ERROR, cell_text, plain
from turnout.training.importing.tables.columns import Column, Columns, Row
from turnout.training.importing.tables.delimited import read_delimited
from turnout.training.importing.tables.grid import Grid
from turnout.training.importing.tables.image_cells import image_in
from turnout.training.importing.tables.image_folder import read_image_folder
from turnout.training.importing.tables.labels import some_of

NAME = "table"
DELIMITED_SUFFIXES = {".csv", ".tsv", ".tab", ".txt"}
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls"}
MAX_JSON_FIELDS = 16_384  # As many columns as a spreadsheet has.

TOTAL = re.compile(r"((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|gesamt|gesamtergebnis) ?:?", re.IGNORECASE)
FIGURE = re.compile(r"\W{0,3}\d[\d.,:'\s]*\W{0,2}")  # As in $1,200.50 and 12%.

# Why a row gives no case, in the words of an import's summary.
TOO_MANY_CELLS = "rows with more cells than the header"
REPEATED_HEADER = "repeats of the header"
TOTALS = "rows of totals"
NO_TEXT = "rows with no text"
NO_IMAGE = "rows with no image"


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """How to read the files themselves."""

    encoding: str | None = None  # Of CSV and TSV. None is whichever Excel would have written.
    sheets: Sequence[str] = ()


@dataclass(frozen=True)
class TableRow:
    place: str
    number: int  # From 1 under the header. Blank rows count.
    cells: Sequence[Any]  # As the file has them, and at least as many as the header has.
    texts: list[Content]  # In the order of `Columns.text`.
    problem: str | None  # Why it is not a row of data.

    def state(self, field_names: Sequence[str]) -> Content:
        """One text is the state itself. Several make an object. A row of only an image has an empty state."""
        if not self.texts:
            return ""
        return self.texts[0] if len(self.texts) == 1 else dict(zip(field_names, self.texts, strict=True))


class Table:
    """A grid in which the wanted columns have been found."""

    def __init__(self, grid: Grid, columns: Columns, folder: Path) -> None:
        self.grid = grid
        self.folder = folder  # Where the paths of its images start.
        self.header = list(grid.header)
        while not self.header[-1]:  # Spreadsheets pad every row to the width of the widest.
            self.header.pop()
        self._plain_header = [plain(name) for name in self.header]
        self.text_positions = [self._position_of(column) for column in columns.text if self._has(column)]
        self.image_position = self.unread_image_position = None
        if columns.image and self._has(columns.image):
            if columns.image.required or not self.text_positions:
                self.image_position = self._position_of(columns.image)
            else:
                self.unread_image_position = columns.image.position_in(self.header)
        self.box_positions = [self._position_of(column) for column in columns.box]
        self.label_positions = [self._position_of(column) for column in columns.labels]
        self.group_position = columns.group.position_in(self.header) if columns.group else None
        if columns.group and not columns.group.required and self.group_position in self.label_positions:
            self.group_position = None  # A label that is only named `group`. Splits would hold out whole labels.
        used = self.text_positions + self.label_positions + self.box_positions
        used += [] if self.image_position is None else [self.image_position]
        for position in used:
            if used.count(position) > 1:
                raise TurnoutError(
                    f"The column {self.header[position]!r} of {grid.name} would be read twice. "
                    "Name each column once, with either --text-column or --label-column."
                )

    def rows(self) -> Iterator[TableRow]:
        """Every row under the header that is not blank."""
        width = len(self.grid.header)
        for number, (place, cells) in enumerate(self.grid.rows(), 1):
            first = next(filter(None, map(cell_text, cells)), None)
            if first is None:
                continue
            if len(cells) < width:
                cells = [*cells, *[None] * (width - len(cells))]
            texts = [_as_state(cells[position]) for position in self.text_positions]
            yield TableRow(place, number, cells, texts, self._problem_with(cells, first, texts))

    def image_of(self, row: TableRow) -> Asset | None:
        """None if the table has no images. It raises `BadRequest` for a cell that can be no image, such as a URL."""
        return None if self.image_position is None else image_in(row.cells[self.image_position], self.folder)

    def describe_state(self) -> str:
        """As in "the image in 'photo' and the text in 'caption'"."""
        parts = [] if self.image_position is None else [f"the image in {self.header[self.image_position]!r}"]
        if self.text_positions:
            parts.append(f"the text in {some_of(self.header[position] for position in self.text_positions)}")
        return " and ".join(parts)

    def notes(self) -> list[str]:
        if self.unread_image_position is None:
            return list(self.grid.notes)
        name = self.header[self.unread_image_position]
        return [*self.grid.notes, f"The column {name!r} was not read. If it has images, name it with --image-column."]

    def _has(self, column: Column) -> bool:
        return column.position_in(self.header) is not None

    def _position_of(self, column: Column) -> int:
        position = column.position_in(self.header)
        assert position is not None
        if self._plain_header.count(self._plain_header[position]) > 1:
            raise TurnoutError(f"{self.grid.name} has several columns named {self.header[position]!r}. Rename one.")
        return position

    def _problem_with(self, cells: Sequence[Any], first_text: str, texts: list[Content]) -> str | None:
        # In a text file, a cell past the header's end may mean that a separator in a text has shifted the others.
        if self.grid.separator and any(map(cell_text, cells[len(self.grid.header) :])):
            return TOO_MANY_CELLS
        pairs = zip(cells, self._plain_header, strict=False)
        if len(self.header) > 1 and all(_could_be(cell, name) for cell, name in pairs):
            return REPEATED_HEADER
        if TOTAL.fullmatch(first_text) and len(self.header) > 1:
            _, *others = filter(None, map(cell_text, cells))
            if all(FIGURE.fullmatch(text) or SPREADSHEET_ERROR.fullmatch(text) for text in others):
                return TOTALS
        if self.image_position is not None:
            return NO_IMAGE if cells[self.image_position] in (None, "") else None
        return None if any(texts) else NO_TEXT


def has_table_suffix(path: Path) -> bool:
    """A table may also be JSON records, which only their fields tell from other JSON."""
    return _suffix_of(path) in {*DELIMITED_SUFFIXES, *WORKBOOK_SUFFIXES, ".parquet"}


def open_tables(
    path: Path, columns: Columns, options: FileOptions, skips: Skips, every_column: bool = False
) -> list[Table]:
    """A workbook may give several. Without `every_column`, the columns that are not wanted may be left out."""
    if path.is_dir() and columns.image:
        return [Table(read_image_folder(path, columns, skips), columns, path)]
    check_is_file(path)
    suffix = _suffix_of(path)
    # The libraries for workbooks and Parquet are imported only when they are needed.
    if suffix in DELIMITED_SUFFIXES:
        grids = [read_delimited(path, columns, options.encoding)]
    elif suffix in WORKBOOK_SUFFIXES:
        from turnout.training.importing.tables.workbook import read_workbook

        grids = read_workbook(path, columns, options.sheets)
    elif suffix == ".parquet":
        from turnout.training.importing.tables.parquet import read_parquet

        grids = [read_parquet(path, columns, every_column)]
    else:
        grids = [_read_json_records(path, columns, skips)]
    return [Table(grid, columns, path.parent) for grid in grids]


def _suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_json_records(path: Path, columns: Columns, skips: Skips) -> Grid:
    """The header is every field that some record has."""
    header: list[str] = []
    position_by_field: dict[str, int] = {}
    position_by_plain_name: dict[str, int] = {}
    for place, record in read_records(path, skips):
        if not isinstance(record, dict):
            skips.add("records that are not JSON objects", place)
            continue
        for field in record:
            if field not in position_by_field:
                position_by_field[field] = position_by_plain_name.setdefault(plain(field), len(header))
                if position_by_field[field] == len(header):
                    header.append(field)
        if len(header) > MAX_JSON_FIELDS:
            raise TurnoutError(f"{place}: the records have over {MAX_JSON_FIELDS:,} different fields, so are no table.")
    if columns.missing_from(header):
        raise columns.not_found(str(path), [header])

    def rows() -> Iterator[Row]:
        for place, record in read_records(path, Skips()):
            if isinstance(record, dict):
                cells: list[Any] = [None] * len(header)
                for field, value in reversed(record.items()):  # Of two that differ only in case, the first counts.
                    cells[position_by_field[field]] = value
                yield place, cells

    return Grid(str(path), header, rows)


def _as_state(cell: Any) -> Content:
    text = cell_text(cell)
    if isinstance(cell, dict | list):
        try:
            return from_json(text)  # Only JSON values are left in it.
        except ValueError:  # It is nested too deeply for that.
            return text
    return "" if SPREADSHEET_ERROR.fullmatch(text) else text


def _could_be(cell: Any, plain_name: str) -> bool:
    text = cell_text(cell)
    return len(text) <= 2 * len(plain_name) + 8 and plain(text) == plain_name  # The length spares most rows the work.
