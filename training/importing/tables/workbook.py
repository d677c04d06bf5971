"""The sheets of a workbook: xlsx, or the older xls. A formula gives the value that was saved with it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetVisibleEnum

from turnout.heads.errors import TurnoutError
from turnout.training.importing.tables.cells import plain
from turnout.training.importing.tables.columns import Columns, Row, top_rows
from turnout.training.importing.tables.grid import Grid


def read_workbook(path: Path, columns: Columns, wanted_sheets: Sequence[str]) -> list[Grid]:
    """The sheets that are named, or else the one visible sheet that has the columns."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            visible = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            names = [_spelt_as_in(book.sheet_names, name, path) for name in wanted_sheets] or visible
            sheets = {f"{path}[{name}]": book.get_sheet_by_name(name, load_merged_cells=True) for name in names}
    except (CalamineError, OSError) as error:
        raise TurnoutError(f"{path} cannot be read as a workbook: {error}") from None
    headers = {name: columns.header_in(_rows(name, sheet)) for name, sheet in sheets.items()}
    tables = {name: header for name, header in headers.items() if header}
    others = [name for name in sheets if name not in tables]
    if wanted_sheets and others:
        raise columns.not_found(others[0], top_rows(_rows(others[0], sheets[others[0]])))
    if not tables:
        raise columns.not_found(str(path), (row for name in others for row in top_rows(_rows(name, sheets[name]))))
    if len(tables) > 1 and not wanted_sheets:
        # They may be months to add up, or a raw and a corrected copy of the same rows.
        listed = ", ".join(repr(sheets[name].name) for name in tables)
        raise TurnoutError(f"{path} has these columns on several sheets: {listed}. Choose with --sheet.")
    unread = ", ".join(repr(sheets[name].name) for name in others if sheets[name].height)
    notes = [f"Left out the sheets of {path} that lack these columns: {unread}."] if unread else []
    return [Grid(name, header, partial(_body, name, sheets[name], columns), notes) for name, header in tables.items()]


def _spelt_as_in(names: Sequence[str], wanted: str, path: Path) -> str:
    for name in names:
        if plain(name) == plain(wanted):
            return name
    raise TurnoutError(f"{path} has no sheet named {wanted!r}. It has {', '.join(map(repr, names))}.")


def _body(name: str, sheet: CalamineSheet, columns: Columns) -> Iterator[Row]:
    rows = _rows(name, sheet)
    columns.header_in(rows)
    return rows


def _rows(name: str, sheet: CalamineSheet) -> Iterator[Row]:
    """A cell that is merged downwards, such as one label for several texts, counts in each of its rows."""
    if sheet.start is None:
        return
    first_column = sheet.start[1]  # Rows start at the top of the sheet, but columns at the first that is used.
    merged_from: dict[int, list[tuple[int, int]]] = defaultdict(list)  # By row: each one's position and last row.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if bottom > top and 0 <= left - first_column < sheet.width:
            merged_from[top].append((left - first_column, bottom))
    carried: dict[int, tuple[Any, int]] = {}  # By position: a value, and the last row that it covers.
    for index, row in enumerate(sheet.iter_rows(preserve_errors=True, empty_as_none=True)):
        cells = [cell.value if isinstance(cell, CellError) else cell for cell in row]
        # A row that holds nothing of its own is only the lower part of the row above.
        if carried and any(cell is not None for cell in cells):
            for position, (value, last_row) in carried.items():
                if index <= last_row:
                    cells[position] = value
        for position, last_row in merged_from.get(index, ()):
            carried[position] = (cells[position], last_row)
        yield f"{name}:{index + 1}", cells
