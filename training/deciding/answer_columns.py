"""A table with its answers beside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from turnout.engine.answer_file import Contents, answer_cases
from turnout.engine.decider import Decider
from turnout.heads.errors import TurnoutError
from turnout.heads.outputs import only_writer_of
from turnout.heads.questions import Answer, Edges, Question, Score
from turnout.heads.textfiles import json_lines
from turnout.training.cases.outcome_words import in_words
from turnout.training.deciding.asking import UnansweredTable
from turnout.training.deciding.spreadsheets import check_fits, write_table
from turnout.training.importing.readers.table import TableRow
from turnout.training.importing.tables.cells import cell_text, plain

PROBLEM_COLUMN = "not_answered"
DECIMALS = 4


class AnsweredTable:
    """The output of `turnout decide` as CSV, TSV or xlsx. Making one checks that it can be written.

    A workbook cannot be appended to, so replies first go to a file of answers, which survives a kill. The table is
    written from that, whole. The file of answers stays only while it has failures that may pass.
    """

    def __init__(self, asked: UnansweredTable, output: Path, overwrite: bool) -> None:
        self._asked, self._output, self._overwrite = asked, output, overwrite
        self._replies = output.with_name(f"{output.name}.answers")
        if output.exists() and not overwrite and not self._replies.exists():
            raise TurnoutError(f"{output} exists. Choose another output, or pass --overwrite.")
        header, added = asked.table.grid.header, self._added_columns(calibrated=True)
        if taken := set(map(plain, added)) & set(map(plain, header)):
            raise TurnoutError(f"{asked.path} has a column {min(taken)!r}, where an answer would go. Rename it.")
        check_fits(output, asked.table.rows(), len(added))

    def write(self, decider: Decider) -> Contents:
        asked, output = self._asked, self._output
        with only_writer_of(output):
            replies = answer_cases(decider, asked.cases, self._replies, total=asked.total, overwrite=self._overwrite)
            calibrated = decider.default.calibrator.calibration is not None
            write_table(output, self._rows(calibrated), asked.table.grid.separator)
            if not replies.to_retry:
                self._replies.unlink()
        return replies

    def _added_columns(self, calibrated: bool) -> list[str]:
        questions = self._asked.questions.items()
        names = [f"{name}_{part}" for name, question in questions for part in _parts(question, calibrated)]
        return [*names, PROBLEM_COLUMN]

    def _rows(self, calibrated: bool) -> Iterator[list[Any]]:
        header, added = self._asked.table.grid.header, self._added_columns(calibrated)
        yield [*header, *added]
        replies = (reply for _, reply in json_lines(self._replies))
        last_number = 0
        for row in self._asked.table.rows():
            # Blank rows stay, so that a column of answers can be pasted beside the original.
            yield from ([] for _ in range(last_number + 1, row.number))
            last_number = row.number
            skipped = {"id": row.number, "error": f"Skipped, as are all {row.problem}."}
            reply: dict[str, Any] = skipped if row.problem else next(replies, {})
            if reply.get("id") != row.number:
                raise TurnoutError(f"{self._asked.path} changed while it was being answered. Start again.")
            if "error" in reply:
                answers = [*[None] * (len(added) - 1), reply["error"]]
            else:
                answers = [*self._answer_cells(reply["answers"], calibrated), None]
            yield [*row.cells[: len(header)], *answers, *_cells_beyond(row, len(header))]

    def _answer_cells(self, answers: dict[str, Answer], calibrated: bool) -> Iterator[Any]:
        for name, question in self._asked.questions.items():
            answer = answers[name]
            outcome = question.top_in(answer)
            cells = {
                "answer": in_words(question, outcome),
                "probability": round(question.probability_in(answer), DECIMALS),
                "score": round(answer.get("score", 0), DECIMALS),
                "accept": answer.get("x_accept"),
                "reason": answer.get("x_reason"),
            }
            cells |= {side: round(edge, DECIMALS) for side, edge in answer.get("box", {}).items()}
            yield from (cells[part] for part in _parts(question, calibrated))


def _parts(question: Question, calibrated: bool) -> list[str]:
    """How the names of a question's columns end."""
    score = ["score"] if isinstance(question, Score) else []
    answer = ["answer"] if question.labels_are_outcomes else Edges._fields
    return [*answer, "probability", *score, *(["accept", "reason"] if calibrated else [])]


def _cells_beyond(row: TableRow, width: int) -> list[Any]:
    """Those past the header's end go after the answers, so that nothing is lost and no column shifts."""
    beyond = list(row.cells[width:])
    return beyond if any(map(cell_text, beyond)) else []
