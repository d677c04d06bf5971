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

from turnout.training.judging.plots import error_plot, reliability_plot
from turnout.training.judging.policy_figures import policy_tables, policy_verdict
from turnout.training.judging.verdicts import comparison_lines, percent, verdict, warnings_of_misses

Result = dict[str, Any]
COLUMNS = {
    "majority": "Majority",
    "ngrams": "N-grams",
    "mean_iou": "Mean IoU",
    "usual_box_iou": "Usual box",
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
MEANINGS = {
    "Slice": "Which labels the row is about.",
    "Model": "The decider that answered.",
    "Labels": "How many answers were checked. A case has one for each question that it has a label for.",
    "Accuracy (95%)": "The share of all answers that were right, and the range in which the true share likely lies. "
    "A box is right if its IoU is 0.5 or more.",
    "Majority": "The accuracy of always giving the commonest answer or the usual box. A decider should be far higher.",
    "N-grams": "The accuracy of a linear model on the words alone, which needs no pretrained model. In training, it "
    "is fitted on the training cases. In an evaluation, it is cross-validated on the cases that were given.",
    "Mean IoU": "For boxes: the area that the answer shares with the true box, over the area that either covers.",
    "Usual box": "The mean IoU of always giving the same box, whose edges are the medians of the true ones.",
    "Brier": "The mean squared error of the probabilities. 0 is perfect.",
    "Log loss": "The mean of -ln(the label's probability). 0 is perfect, and a sure mistake costs most.",
    "ECE": "Expected calibration error: how far an answer's probability is, on average, from how often such answers "
    "are right. 0 is perfect.",
    "Recall": "For yes/no questions: of the cases labelled yes, the share that got yes.",
    "False alarms": "For yes/no questions: of the cases labelled no, the share that got yes.",
    "AUROC": "For yes/no questions: the chance that a yes gets a higher probability than a no. 0.5 is guessing.",
    "None AUROC": "The same, for telling the cases in which no option is right from the others.",
    "Accepted": "The share of the answers whose x_accept is true, which a caller acts on.",
    "Their error": "The share of the accepted answers that were wrong. This is what --max-error limits.",
}


def as_lines(results: Sequence[Result]) -> list[str]:
    notes = [printable(note) for result in results for note in _notes(result)]
    return [*_table_lines(*_table(results)), "", *notes]


def policy_lines(results: Sequence[Result]) -> list[str]:
    """For the terminal: what the policy does with each decider's answers. Empty if none was judged."""
    lines = []
    for result in results:
        if figures := result.get("policy"):
            said = policy_verdict(figures)
            lines += ["", f"{figures['name']}, on the answers of {result['model']}"]
            lines += [f"  {sentence}" for sentence in (said.headline, *said.paragraphs)]
            for header, rows in policy_tables(figures):
                lines += ["", *_table_lines(header, rows)]
    return list(map(printable, lines))


def _table_lines(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    table = Table(*header, box=box.MARKDOWN, show_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(file=(text := io.StringIO()), width=1000, force_terminal=False).print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]


def as_html(results: Sequence[Result]) -> str:
    header, rows = _table(results)
    template = Environment(autoescape=True).from_string(
        (files("turnout.training.judging") / "report.html").read_text("utf-8")
    )
    return template.render(
        results=results,
        questions=list(dict.fromkeys(title for result in results for title in result["questions"])),
        header=header,
        rows=rows,
        meanings=MEANINGS,
        notes=[note for result in results for note in _notes(result)],
        percent=percent,
        verdict=verdict,
        comparison_lines=comparison_lines,
        policy_verdict=policy_verdict,
        policy_tables=policy_tables,
        error_plot=error_plot,
        reliability_plot=reliability_plot,
    )


def verdict_lines(results: Sequence[Result]) -> list[str]:
    """For the terminal: each question's headline, and how each later decider differs from the first."""
    lines = []
    for result in results:
        lines += ["", result["model"]]
        for title, question in result["questions"].items():
            lines.append(" ".join([f"  {title}: {verdict(result, title).headline}", *warnings_of_misses(question)]))
    for result in results:
        if comparison := result.get("comparison"):
            lines += ["", f"{result['model']} against {comparison['first']}"]
            lines += [f"  {line}" for line in comparison_lines(result)]
    return list(map(printable, lines))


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
    if result["slices"]["all"]["mean_iou"] is not None:
        notes.append("A box is right at an IoU of 0.5 or more. Its baselines always give the median of the true boxes.")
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
    if result["picked"]:
        notes.append(f"{result['picked']:,} cases that were picked for being hard are left out.")
    if result["corrected"]:
        notes.append(
            f"{result['corrected']:,} of these cases had a label corrected in a review. That looks only where a "
            "decider disagrees, so a mistake that the label shares with it still counts as right."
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
