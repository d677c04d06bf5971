"""What a calibration found, in words for the person who ran it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from turnout.heads.calibration.calibrator import ThresholdFit
from turnout.training.judging.report import printable
from turnout.training.judging.verdicts import baseline_words

ACT_ON_ACCEPTED = "Act on the answers whose x_accept is true, and send the rest to a stronger model or a person."
CHECK_THE_CASES = "Check that the labels are right, and that the state holds what the answer depends on."


@dataclass(frozen=True)
class Outlook:
    """A guess at what more labels would buy, if the decider stays as good as it is."""

    more_labels: int
    coverage: float | None  # What it would then accept. None if the labels are too few for a guess.


@dataclass(frozen=True)
class ThresholdFacts:
    """The figures behind a finding about one threshold."""

    fit: ThresholdFit  # As stored: the threshold, its `max_error`, `coverage` and `labels`, and its `misses`.
    # The share that would be accepted at other values of --max-error, lowest first. The limits on misses stay.
    coverage_by_max_error: Mapping[float, float]
    outlook: Outlook | None  # None if more labels to calibrate on would hardly help.


class Finding(NamedTuple):
    title: str  # Of the question. Empty for a finding about the cases as a whole.
    text: str  # Whole sentences.
    where: str = ""  # Which of the question's cases it is about, such as "after an error". Empty for all.
    advice: str = ""  # What would make it accept something, or more than one outcome. Empty if it does.
    facts: ThresholdFacts | None = None  # Only on a finding that says what a threshold accepts.

    def __str__(self) -> str:
        subject = ", ".join(filter(None, [self.title, self.where]))
        sentences = " ".join(filter(None, [self.text, self.advice]))
        return printable(f"{subject}: {sentences}" if subject else sentences)


def summary(findings: Sequence[Finding], evaluation: Mapping[str, Any]) -> list[str]:
    """A few lines for each question: how good the decider is on the test split, what it accepts, and what to do."""
    lines = [str(finding) for finding in findings if not finding.title]
    cases = "held-out cases" if evaluation["cross_fitted"] else "test cases"
    for title, slice_title in evaluation["question_slices"].items():
        figures = evaluation["slices"][slice_title]
        own = [finding for finding in findings if finding.title == title]
        quality = _quality(figures, evaluation["opinions_only"], cases)
        said = [quality, *map(_placed, own), *_on_the_test_split(figures, cases), *_next_steps(own, figures)]
        lines += ["", printable(title), *(f"  {printable(line)}" for line in said)]
    untested = [finding for finding in findings if finding.title not in ("", *evaluation["question_slices"])]
    return [*lines, "", *map(str, untested)] if untested else lines


def _quality(figures: Mapping[str, Any], opinions_only: bool, cases: str) -> str:
    least, most = figures["accuracy_interval"]
    by_words = "" if figures["ngrams"] is None else f", and a linear model on the words {figures['ngrams']:.1%}"
    constant, overlap = baseline_words(figures)
    verb = "Agrees with the upstream" if opinions_only else "Right"
    return (
        f"{verb} on {figures['accuracy']:.1%} of {figures['labels']:,} {cases} (likely {least:.0%} to {most:.0%}). "
        f"Always giving {constant} would get {figures['majority']:.1%}{by_words}.{overlap}"
    )


def _placed(finding: Finding) -> str:
    where = finding.where
    return f"{where[0].upper()}{where[1:]}: {finding.text}" if where else finding.text


def _on_the_test_split(figures: Mapping[str, Any], cases: str) -> Iterable[str]:
    if figures["accepted"]:
        accepted, error = figures["accepted"], figures["accepted_error"]
        yield f"It accepted {accepted:.0%} of the {cases}, and erred on {error:.1%} of those."


def _next_steps(findings: Sequence[Finding], figures: Mapping[str, Any]) -> Iterable[str]:
    if figures["accepted"]:
        yield f"Next: {ACT_ON_ACCEPTED}"
    if not figures["beats_majority"]:
        yield f"Next: It is not clearly better than giving {baseline_words(figures)[0]}. {CHECK_THE_CASES}"
    for finding in findings:
        if finding.advice:
            yield f"Next, {finding.where}: {finding.advice}" if finding.where else f"Next: {finding.advice}"
