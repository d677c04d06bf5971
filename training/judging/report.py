"""Evaluation results as terminal text and as one HTML page."""

import io
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Result = dict[str, Any]
COLUMNS = {
    "majority": "Majority",
    "ngrams": "N-grams",
    "brier": "Brier",
    "log_loss": "Log loss",
    "ece": "ECE",
    "recall": "Recall",
    "false_alarms": "False alarms",
    "auroc": "AUROC",
    "none_auroc": "None AUROC",
    "accepted": "Accepted",
    "accepted_error": "Their error",
}


def as_lines(results: Sequence[Result]) -> list[str]:
    header, rows = _table(results)
    table = Table(*header, box=box.MARKDOWN, show_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(file=(text := io.StringIO()), width=1000, force_terminal=False).print(table)
    notes = [printable(note) for result in results for note in _notes(result)]
    return [*(line.rstrip() for line in text.getvalue().splitlines()), "", *notes]


def as_html(results: Sequence[Result]) -> str:
    header, rows = _table(results)
    template = Environment(autoescape=True).from_string(
        (files("turnout.training.judging") / "report.html").read_text("utf-8")
    )
    plotted = [title for title in _titles(results) if not title.startswith("states of")]
    notes = [note for result in results for note in _notes(result)]
    return template.render(results=results, header=header, rows=rows, notes=notes, plotted=plotted)


def _titles(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(title for result in results for title in result["slices"]))


def _table(results: Sequence[Result]) -> tuple[list[str], list[list[str]]]:
    """The header, and a row for each slice and model. A figure that no row has is left out."""
    all_figures = [figures for result in results for figures in result["slices"].values()]
    shown = [key for key in COLUMNS if any(figures[key] is not None for figures in all_figures)]
    header = ["Slice", "Model", "Labels", "Accuracy (95%)", *(COLUMNS[key] for key in shown)]
    rows = [
        [title, result["model"], *_cells(result["slices"][title], shown)]
        for title in _titles(results)
        for result in results
        if title in result["slices"]
    ]
    if len(results) == 1:
        for row in (header, *rows):
            del row[1]  # The model's name.
    return header, rows


def _cells(figures: dict[str, Any], shown: Sequence[str]) -> list[str]:
    least, most = figures["accuracy_interval"]
    accuracy = f"{figures['accuracy']:.3f} ({least:.3f} to {most:.3f})"
    return [
        f"{figures['labels']:,}",
        accuracy,
        *("" if figures[key] is None else f"{figures[key]:.3f}" for key in shown),
    ]


def _notes(result: Result) -> list[str]:
    model, latency = result["model"], result["latency_ms"]
    notes = [f"{model}: median {latency['median']:.0f} ms and p95 {latency['p95']:.0f} ms, one case at a time."]
    if result["flips"] is not None:
        notes.append(f"{model} changes {result['flips']:.1%} of its choices when the options are numbered in reverse.")
    if result["score_flips"] is not None:
        notes.append(
            f"{model} changes {result['score_flips']:.1%} of its scores when the levels are listed in reverse."
        )
    for title, figures in result["slices"].items():
        if not figures["beats_majority"] and not title.startswith("states of"):
            doubt = ", which could be chance" if figures["accuracy"] > figures["majority"] else ""
            notes.append(
                f"{model} did not beat the majority baseline on {title}: "
                f"{figures['accuracy']:.3f} against {figures['majority']:.3f}{doubt}."
            )
    if result["cross_fitted"]:
        notes.append(
            f"{model} learned from these cases, so each was answered by a head that lacked its fold. The same answers "
            "set the thresholds. For figures that are independent of both, pass --test."
        )
    if result["opinions_only"]:
        notes.append(f"These cases have no true outcomes, so the figures for {model} are agreement with the upstream.")
    if result["refused"]:
        notes.append(
            f"{model} refused {result['refused']:,} of {result['cases']:,} cases, which its figures leave out. "
            f"The first was {result['first_refusal']}"
        )
    if result["trained_on"]:
        notes.append(
            f"{model} was trained on the state or group of {result['trained_on']:,} of these cases, which flatters it."
        )
    return notes


def printable(text: str) -> str:
    """A question's name must not move the terminal's cursor."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
