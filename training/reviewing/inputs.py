"""The cases to review, from files of cases and from tables that have no labels."""

from collections.abc import Sequence
from pathlib import Path

from turnout.heads.case_files import read_cases
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.training.deciding.asking import UnansweredTable
from turnout.training.deciding.files import holds_cases
from turnout.training.importing.readers.table import FileOptions


def read_for_review(
    paths: Sequence[Path],
    model: str,
    text_columns: Sequence[str],
    questions: Path | None,
    files: FileOptions,
    image_column: str | None = None,
) -> tuple[list[Case], list[str]]:
    """The cases, and lines that say how each table was read."""
    cases: list[Case] = []
    lines = []
    for path in paths:
        if holds_cases(path):
            cases += read_cases(path)
        else:
            table = UnansweredTable(path, model, text_columns, questions, files, image_column)
            cases += (case.model_copy(update={"id": f"{path.name}:{case.id}"}) for case in table.cases())
            lines += [f"Took {path} as unlabelled. To review a table's labels, import it first.", *table.describe()]
    if not cases:
        raise TurnoutError("There are no cases in these files.")
    return cases, lines
