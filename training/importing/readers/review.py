"""A table from `turnout review`, after someone has filled in its new labels.

Each row carries its whole case, packed into cells that a spreadsheet leaves alone. So a state of any kind comes back
exactly, whatever the table was saved as, and the table needs no other file.
"""

import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from turnout.heads.cases import Case, Label
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Question, parse
from turnout.training.cases.corrections import CORRECTED, CORRECTION, only_labels_for
from turnout.training.cases.outcome_words import NO_OPTION, in_words
from turnout.training.cases.truth import truths
from turnout.training.importing.readers.table import FileOptions, Table, has_table_suffix, open_tables
from turnout.training.importing.summary import Skips, Summary
from turnout.training.importing.tables import labels
from turnout.training.importing.tables.cells import cell_text, plain
from turnout.training.importing.tables.columns import Column, Columns

NAME = "a table from turnout review"
NEW_LABEL, PACKED_CASE = "new_label", "turnout_case"
CELL_CHARACTERS = 32_000  # A spreadsheet cuts a cell short soon after this, even one from a CSV file.
PACKING = "v1:"  # Begins each cell, so that none is taken for a number or a formula.
MAX_CASE_BYTES = 1 << 27

_PACKED_CASE = Column([PACKED_CASE], "the names that `turnout review` gave them")


def packed_columns(count: int) -> list[str]:
    return [PACKED_CASE, *(f"{PACKED_CASE}_{number}" for number in range(2, count + 1))]


def pack(case: Case, name: str) -> list[str]:
    """The cells of the row for this question of the case."""
    content = to_json({"question": name, "case": case.model_dump(exclude_unset=True)})
    text = urlsafe_b64encode(zlib.compress(content)).decode()
    return [PACKING + text[start : start + CELL_CHARACTERS] for start in range(0, len(text), CELL_CHARACTERS)]


def is_review(path: Path, files: FileOptions) -> bool:
    try:
        return has_table_suffix(path) and bool(open_tables(path, Columns([_PACKED_CASE]), files, Skips()))
    except TurnoutError:  # If it is no sound table at all, the reader of ordinary tables says why.
        return False


def cases(path: Path, files: FileOptions, summary: Summary) -> Iterator[dict[str, Any]]:
    """One for each case that got a new label. Its state is as it was listed, so it is not masked again."""
    new_labels: dict[str, dict[str, Label]] = {}  # By the case, as JSON.
    columns = Columns([_PACKED_CASE], [Column([NEW_LABEL], _PACKED_CASE.option)])
    for table in open_tables(path, columns, files, summary.skips, every_column=True):
        for place, packed, cell in _filled_rows(table, summary.skips):
            case, name = _unpack(place, packed, path.parent)
            question, old = case.questions[name], truths(case).get(name)
            label = _label(place, name, question, cell)
            if old and old.label == question.outcome_of(label):
                summary.skips.add(f"rows whose {NEW_LABEL} is the old label", place)
            elif new_labels.setdefault(case.model_dump_json(exclude_unset=True), {}).setdefault(name, label) != label:
                raise TurnoutError(f"{place}: an earlier row gives the same case another {NEW_LABEL} for {name!r}.")
    for written, given in new_labels.items():
        case = parse(Case, from_json(written), path.parent)
        tags = [tag for tag in case.tags if tag not in (CORRECTED, CORRECTION)]
        if truths(case):
            tags.append(CORRECTION)
        fields = only_labels_for(case, given).model_dump(exclude_unset=True, exclude={"soft_labels"})
        yield fields | {"labels": given, "tags": tags}


def _filled_rows(table: Table, skips: Skips) -> Iterator[tuple[str, list[str], str]]:
    """The place, the packed case and the new label of each row that has one."""
    header = [plain(name) for name in table.header]
    positions = [header.index(name) for name in packed_columns(len(header)) if name in header]
    for row in table.rows():
        if cell := cell_text(row.cells[table.label_positions[0]]):
            yield row.place, [cell_text(row.cells[position]) for position in positions], cell
        else:
            skips.add(f"rows with no {NEW_LABEL}", row.place)


def _unpack(place: str, cells: Sequence[str], folder: Path) -> tuple[Case, str]:
    try:
        compressed = urlsafe_b64decode("".join(cell.removeprefix(PACKING) for cell in cells))
        content = from_json(zlib.decompressobj().decompress(compressed, MAX_CASE_BYTES))
        case, name = parse(Case, content["case"], folder), content["question"]
        if name in case.questions:
            return case, name
    except (zlib.error, ValueError, KeyError, TypeError, TurnoutError):
        pass
    raise TurnoutError(
        f"{place}: the cell in {PACKED_CASE} is empty or was changed, so this row's case is lost. Copy that cell from "
        "the table that `turnout review` wrote, or delete the row."
    )


def _label(place: str, name: str, question: Question, cell: str) -> Label:
    allowed = [in_words(question, outcome) for outcome in question.outcomes]
    # In a CSV file, an answer that could pass for a formula was written with an apostrophe in front.
    for spelling in (cell, cell.removeprefix("'")):
        # With every level beside it, a lone number is never taken for a place on some other scale.
        found = labels.match(name, question, [spelling, *allowed]).label_by_cell
        if spelling in found:
            return found[spelling]
    if question.has_options and plain(cell) == NO_OPTION:
        return None
    if not question.labels_are_outcomes:
        raise TurnoutError(f"{place}: {labels.some_of([cell])} is not {question.describe_labels()}.")
    nearest = labels.some_of(get_close_matches(cell, allowed) or allowed)
    or_none = f", or {NO_OPTION} if no option is right" if question.has_options else ""
    raise TurnoutError(
        f"{place}: {labels.some_of([cell])} is no answer to {name!r}. Write one such as {nearest}{or_none}."
    )
