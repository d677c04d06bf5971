"""The report's plots, as the places of their lines and marks. The page draws them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

LEFT, RIGHT, TOP, BOTTOM = 48, 348, 24, 234  # The edges of the plotted area, in the drawing's own units.
TICKS = 5

Result = Mapping[str, Any]


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    radius: float = 0


@dataclass(frozen=True)
class Rule:
    """A dashed line."""

    start: Point
    end: Point
    label: str = ""
    series: int | None = None  # Whose colour it has.


@dataclass
class Plot:
    """Both axes show shares, from 0. The horizontal one ends at 1."""

    x_label: str
    y_label: str
    y_top: float = 1.0
    lines: dict[int, list[Point]] = field(default_factory=dict)  # By the number of a model.
    rules: list[Rule] = field(default_factory=list)

    def at(self, x: float, y: float, radius: float = 0) -> Point:
        return Point(round(LEFT + (RIGHT - LEFT) * x, 1), round(BOTTOM - (BOTTOM - TOP) * y / self.y_top, 1), radius)

    def mark_threshold(self, x: float, label: str, series: int) -> None:
        """Only the first is named, since the names of several would overlap."""
        is_first = all(rule.series is None for rule in self.rules)
        self.rules.append(Rule(self.at(x, self.y_top), self.at(x, 0), label if is_first else "", series))

    @property
    def ticks(self) -> list[tuple[Point, str, str]]:
        """Where two grid lines cross on the diagonal, and the text on each axis."""
        steps = [step / TICKS for step in range(TICKS + 1)]
        return [(self.at(step, step * self.y_top), f"{step:.0%}", f"{step * self.y_top:.0%}") for step in steps]


def error_plot(results: Sequence[Result], title: str) -> Plot:
    shown = _with_question(results, title)
    errors = [1 - accuracy for _, figures, _ in shown for _, accuracy in figures["coverage"]]
    limits = {question["max_error"] for _, _, question in shown} - {None}
    highest = max([*errors, *(1.2 * limit for limit in limits), 0.01])
    plot = Plot("Share of the answers, surest first", "Wrong among them", min(1, math.ceil(20 * highest) / 20))
    plot.rules += [Rule(plot.at(0, limit), plot.at(1, limit), f"limit {100 * limit:g}%") for limit in sorted(limits)]
    for series, figures, question in shown:
        plot.lines[series] = [plot.at(share, 1 - accuracy) for share, accuracy in figures["coverage"]]
        for threshold, share in question["thresholds"]:
            plot.mark_threshold(share, f"threshold {threshold:.3f}", series)
    return plot


def reliability_plot(results: Sequence[Result], title: str) -> Plot:
    plot = Plot("Probability of the answer", "Right")
    plot.rules.append(Rule(plot.at(0, 0), plot.at(1, 1)))
    for series, figures, question in _with_question(results, title):
        plot.lines[series] = [
            plot.at(probability, accuracy, round(1.5 + 7 * math.sqrt(count / figures["labels"]), 1))
            for probability, accuracy, count in figures["reliability"]
        ]
        for threshold, _ in question["thresholds"]:
            plot.mark_threshold(threshold, f"threshold {threshold:.3f}", series)
    return plot


def _with_question(results: Sequence[Result], title: str) -> list[tuple[int, Result, Result]]:
    """The number of each model that answered it, with its slice's figures and its own."""
    return [
        (number, result["slices"][result["question_slices"][title]], result["questions"][title])
        for number, result in enumerate(results)
        if title in result["questions"]
    ]
