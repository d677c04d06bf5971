"""Finding the header of a table, and the wanted columns in it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.training.importing.tables.cells import cell_text, plain

TEXT_NAMES = ("text", "state", "message", "sentence", "input", "query", "utterance", "content", "body")
IMAGE_NAMES = ("image", "image_path", "img", "photo", "picture", "screenshot", "file_name", "filename")
LABEL_NAMES = ("label", "category", "intent", "class", "target")
TITLE_ROWS = 20  # How far down the header is looked for.
MAX_NAMES_SHOWN, MAX_NAME_CHARACTERS = 30, 40

Row = tuple[str, Sequence[Any]]  # Its place in the file, for messages, and its cells.


@dataclass(frozen=True)
class Column:
    """A column that is wanted. Names match whatever their letter case and spacing."""

    names: Sequence[str]  # The first of these that the header has is taken.
    option: str  # What a user names it with.
    required: bool = True

    def position_in(self, header: Sequence[str]) -> int | None:
        spelt = [plain(name) for name in header]
        return next((spelt.index(name) for name in map(plain, self.names) if name in spelt), None)

    def describe(self) -> str:
        first, *others = self.names
        return f"{first!r} (or {', '.join(others)})" if others else repr(first)


@dataclass(frozen=True)
class Columns:
    text: Sequence[Column]
    labels: Sequence[Column] = ()
    group: Column | None = None
    # If it is not required, it is read only where the table lacks the text. Either way, the text is then not required.
    image: Column | None = None
    box: Sequence[Column] = ()

    def __iter__(self) -> Iterator[Column]:
        yield from (*self.text, *self.labels, *self.box)
        yield from filter(None, (self.group, self.image))

    def missing_from(self, header: Sequence[str]) -> list[Column]:
        missing = [column for column in self if column.required and column.position_in(header) is None]
        has_image = self.image and (self.image.required or self.image.position_in(header) is not None)
        if self.text and not has_image and self.text[0] not in missing and self.text[0].position_in(header) is None:
            missing.insert(0, self.text[0])
        return missing

    def header_in(self, rows: Iterable[Row]) -> list[str] | None:
        """Takes `rows` up to the first that names every column. Those above it are a title."""
        return next((names for names in top_rows(rows) if not self.missing_from(names)), None)

    def not_found(self, table: str, candidates: Iterable[list[str]]) -> TurnoutError:
        """The error for a table with no such header. It quotes the candidate that comes nearest to one."""

        def nearness(names: list[str]) -> tuple[int, int]:
            return -len(self.missing_from(names)), sum(map(bool, names))

        nearest = max(candidates, key=nearness, default=[])
        if not any(nearest):
            return TurnoutError(f"{table} has nothing in its first {TITLE_ROWS} rows, where its header should be.")
        missing = self.missing_from(nearest)
        shown = [repr(name[:MAX_NAME_CHARACTERS]) for name in nearest if name][:MAX_NAMES_SHOWN]
        options = dict.fromkeys(column.option for column in missing)
        return TurnoutError(
            f"{table} has no column named {', and none named '.join(column.describe() for column in missing)}. "
            f"Its header seems to be: {', '.join(shown)}. Name the columns with {' and '.join(options)}. "
            f"The header must be in the first {TITLE_ROWS} rows."
        )


def top_rows(rows: Iterable[Row]) -> Iterator[list[str]]:
    """The texts of each row that could be the header."""
    for _, cells in islice(rows, TITLE_ROWS):
        yield [cell_text(cell) for cell in cells]


def text_columns(names: Sequence[str]) -> list[Column]:
    """Those that a user named, or else one with a usual name, which a table of images need not have."""
    return [Column([name], "--text-column") for name in names] or [Column(TEXT_NAMES, "--text-column", required=False)]


def image_column(name: str | None, is_needed: bool = False) -> Column:
    """The one that a user named, or else one with a usual name."""
    return Column([name] if name else IMAGE_NAMES, "--image-column", required=bool(name) or is_needed)
