"""What the reader of each file format returns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from turnout.training.importing.tables.columns import Row


@dataclass(frozen=True)
class Grid:
    """A header and the rows under it."""

    name: str  # The file, and the sheet if it has sheets.
    header: list[str]
    rows: Callable[[], Iterator[Row]]  # Each call starts again at the top. Rows may differ in length.
    notes: Sequence[str] = ()  # What the user should know of how the file was read.
    separator: str | None = None  # Of a text file.
