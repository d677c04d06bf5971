"""The table that a person fills in. training/importing/readers/review.py reads it back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.outputs import check_folder_of, only_writer_of
from turnout.heads.questions import Question, as_text
from turnout.training.cases.outcome_words import in_words
from turnout.training.cases.truth import truths
from turnout.training.deciding.files import is_spreadsheet
from turnout.training.deciding.spreadsheets import write_table
from turnout.training.importing.readers.review import CELL_CHARACTERS, NEW_LABEL, pack, packed_columns

MAX_STATE_COLUMNS = 12


@dataclass(frozen=True)
class Entry:
    """One row: one question of one case."""

    why: str
    case: Case
    name: str
    answers: Mapping[str, Any]  # What the deciders said, by column.


def check_sheet(output: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    check_folder_of(output)
    if output.resolve() in [path.resolve() for path in inputs]:
        raise TurnoutError(f"{output} is one of the files to read. Choose another name for the table.")
    if not is_spreadsheet(output):
        raise TurnoutError(f"{output} is to be a table, so its name must end in .xlsx, .csv or .tsv.")
    if output.exists() and not overwrite:
        raise TurnoutError(f"{output} exists, and may hold someone's work. Choose another name, or pass --overwrite.")


def write_sheet(entries: Sequence[Entry], output: Path) -> None:
    with only_writer_of(output):
        write_table(output, _rows(entries), separator_read=None)


def _rows(entries: Sequence[Entry]) -> Iterator[list[Any]]:
    states = [_state_cells(entry.case) for entry in entries]
    if len(_columns_of(states)) > MAX_STATE_COLUMNS:
        states = [{"state": as_text(entry.case.state)} for entry in entries]
    states = [_image_cells(entry.case) | state for entry, state in zip(entries, states, strict=True)]
    state_columns = _columns_of(states)
    answer_columns = _columns_of(entry.answers for entry in entries)
    packed = [pack(entry.case, entry.name) for entry in entries]
    shown_columns = [
        "why",
        *state_columns,
        "question",
        "old_label",
        NEW_LABEL,
        *answer_columns,
        "asked",
        "options",
        "id",
    ]
    yield shown_columns + packed_columns(max(map(len, packed), default=1))
    for entry, state, packed_cells in zip(entries, states, packed, strict=True):
        question, truth = entry.case.questions[entry.name], truths(entry.case).get(entry.name)
        cells = {
            "why": entry.why,
            "question": entry.name,
            "old_label": in_words(question, truth.label) if truth else None,
            "asked": _asked(question),
            "options": _options(question),
            "id": entry.case.id,
            **state,
            **entry.answers,
        }
        yield [_fitting_a_cell(cells.get(column)) for column in shown_columns] + packed_cells


def _columns_of(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(column for cells in rows for column in cells))


def _state_cells(case: Case) -> dict[str, str]:
    if isinstance(case.state, dict):
        return {f"state.{field[:100]}": as_text(value) for field, value in case.state.items()}
    return {"state": as_text(case.state)}


def _image_cells(case: Case) -> dict[str, str]:
    """An image is shown by its path, for whoever labels it to open."""
    places = [str(image.source) if isinstance(image.source, Path) else "(in the case)" for image in case.all_assets]
    return {"image": "\n".join(places)} if places else {}


def _options(question: Question) -> str:
    if not question.labels_are_outcomes:
        return question.describe_labels()
    return " | ".join(in_words(question, outcome) for outcome in question.outcomes)


def _asked(question: Question) -> str:
    sides = [f"{word}: {as_text(side)}" for word, side in question.sides.items()]
    return "\n".join([as_text(question.instructions or ""), *sides]).strip()


def _fitting_a_cell(cell: Any) -> Any:
    """These cells are only for reading. The packed case is whole."""
    if not isinstance(cell, str) or len(cell) <= CELL_CHARACTERS:
        return cell
    half = CELL_CHARACTERS // 2
    return f"{cell[:half]}\n[{len(cell) - 2 * half:,} characters do not fit in a cell]\n{cell[-half:]}"
