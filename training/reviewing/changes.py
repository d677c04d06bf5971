"""The cases that two deciders answer differently, as rows of a review."""

from typing import Any

from turnout.training.judging.paired import Comparison, Pair, Side
from turnout.training.reviewing.sheet import Entry


def changed_entries(comparison: Comparison) -> list[Entry]:
    return [
        Entry(str(pair.change), pair.asked.case, pair.asked.name, _answer_cells(pair)) for pair in comparison.changes()
    ]


def _answer_cells(pair: Pair) -> dict[str, Any]:
    sides: dict[str, Side] = {"first": pair.first, "second": pair.second}
    cells: dict[str, Any] = {}
    for name, side in sides.items():
        cells[f"{name}_answer"] = side.in_words
        cells[f"{name}_accept"] = side.prediction.accept if side.prediction else None
    return cells
