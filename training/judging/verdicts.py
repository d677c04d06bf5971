"""Whether to trust a decider with a question, in plain words."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from turnout.training.judging.bounds import RISK
from turnout.training.judging.breakdown import SURE

LEAST_SURE_MISTAKES, SURE_MISTAKES_SHARE = 3, 0.01  # With fewer, a review of the labels would change little.

Result = Mapping[str, Any]
Level = Literal["good", "unproven", "bad"]


@dataclass(frozen=True)
class Verdict:
    level: Level
    headline: str
    paragraphs: list[str]


def percent(share: float) -> str:
    """Never rounded to all or nothing, unless it is."""
    text = f"{100 * share:.1f}".removesuffix(".0")
    return "<0.1%" if text == "0" and share > 0 else ">99.9%" if text == "100" and share < 1 else f"{text}%"


def verdict(result: Result, title: str) -> Verdict:
    question, figures = result["questions"][title], result["slices"][result["question_slices"][title]]
    level, headline = _headline(question, figures, result["opinions_only"])
    if result["trained_on"] and level == "good":
        level, headline = "unproven", f"{headline} But it learned from {result['trained_on']:,} of these cases."
    paragraphs = [
        _quality(figures, result["opinions_only"]),
        *map(_promise, question["promises"]),
        *filter(None, [question.get("joint_promise")]),
        *warnings_of_misses(question),
        *question.get("remarks", ()),
    ]
    if question["sure_mistakes"] >= max(LEAST_SURE_MISTAKES, SURE_MISTAKES_SHARE * figures["labels"]):
        paragraphs.append(
            f"It was at least {percent(SURE)} certain of {question['sure_mistakes']:,} of its mistakes. Such cases are "
            "often mislabelled, and they hold the threshold up. The command turnout review lists them."
        )
    return Verdict(level, headline, paragraphs)


def _headline(question: Result, figures: Result, opinions_only: bool) -> tuple[Level, str]:
    if figures["accepted"] is None:
        return "unproven", "It is not calibrated, so it does not say which answers to trust."
    if not figures["accepted"]:
        return "unproven", "It accepts none of its answers, so every case still needs a person or a stronger model."
    share, error = percent(figures["accepted"]), percent(figures["accepted_error"])
    were_wrong = "differed from the upstream's" if opinions_only else "were wrong"
    if question["promise_broken"]:
        return "bad", (
            f"Its promise does not hold on these cases: {error} of the answers that it accepts {were_wrong}, "
            f"against a limit of {percent(question['max_error'])}."
        )
    headline = f"It can answer {share} of the cases alone, and {error} of those answers {were_wrong}."
    is_sound = question["promises"] and figures["beats_majority"] and not any(warnings_of_misses(question))
    return "good" if is_sound else "unproven", headline


def _quality(figures: Result, opinions_only: bool) -> str:
    least, most = map(percent, figures["accuracy_interval"])
    verb = "agrees with the upstream" if opinions_only else "is right"
    by_words = "" if figures["ngrams"] is None else f", and a linear model on the words {percent(figures['ngrams'])}"
    constant, overlap = baseline_words(figures)
    doubt = "" if figures["beats_majority"] else f" It is not clearly better than {constant}."
    return (
        f"Counting every answer, it {verb} on {percent(figures['accuracy'])} of {figures['labels']:,} labels (likely "
        f"{least} to {most}). Always giving {constant} gets {percent(figures['majority'])}{by_words}.{overlap}{doubt}"
    )


def baseline_words(figures: Result) -> tuple[str, str]:
    """What the majority baseline always gives, and for boxes, a sentence on their overlap, with a space before it."""
    if figures["mean_iou"] is None:
        return "the commonest answer", ""
    ours, usual = figures["mean_iou"], figures["usual_box_iou"]
    return "the usual box", f" Its mean IoU is {ours:.2f}, and the usual box's is {usual:.2f}."


def _promise(promise: Result) -> str:
    fault = "differ from the upstream's" if promise["judged_by"] == "opinions" else "are wrong"
    claim = f"at most {percent(promise['max_error'])} of the accepted answers {fault}"
    if promise["threshold"] is None:
        text = f"it has no threshold, since its {promise['labels']:,} labels could not show that {claim}."
    else:
        text = (
            f"it accepts an answer whose certainty is at least {promise['threshold']:.3f}, if the state is like those "
            f"that it knows. The promise, from {promise['labels']:,} labels and with 95% confidence, is that {claim}."
        )
        for outcome, rate in promise["max_miss"].items():
            text += f" Of the cases that are {outcome!r}, at most {percent(rate)} are accepted with another answer."
    text = ", ".join(filter(None, [promise["where"], text]))
    return " ".join([text[0].upper() + text[1:], *promise.get("advice", ())]).strip()


def warnings_of_misses(question: Result) -> Iterator[str]:
    """A limit on all the accepted answers says nothing of a rare outcome, which may be missed far more often."""
    limit = question["max_error"]
    missed = [row for row in question["outcomes"] if limit and (row["missed_at_least"] or 0) > 2 * limit]
    if missed:
        worst = max(missed, key=lambda row: row["missed_at_least"])
        others = (
            f" In all, {len(missed)} outcomes are missed over twice as often as the limit." if len(missed) > 1 else ""
        )
        yield (
            f"Of the {worst['labels']:,} cases that are {worst['outcome']!r}, {percent(worst['missed'])} were accepted "
            f"with another answer.{others} If that matters, set a limit with --max-miss."
        )


def comparison_lines(result: Result) -> Iterator[str]:
    """How the decider with this result differs from the first one, and what the gate made of that."""
    comparison = result["comparison"]
    if learned := comparison["learned_from"]:
        yield f"{learned:,} cases are left out, since one of the two learned from them."
    for title, figures in comparison["questions"].items():
        accuracy, accepted = figures["accuracy"], figures["accepted"]
        least, most = (f"{100 * end:+.1f}" for end in accuracy["interval"])
        line = (
            f"{title}: {_better_or_worse(accuracy)}. Of {figures['labels']:,} answers it fixed {accuracy['gained']:,} "
            f"and broke {accuracy['lost']:,}, so accuracy moved by {100 * accuracy['change']:+.1f} points "
            f"(likely {least} to {most}; p = {accuracy['p_value']:.2g})."
        )
        yield line + (
            f" The share that is accepted moved by {100 * accepted['change']:+.1f} points." if accepted else ""
        )
    if gate := comparison.get("gate"):
        yield from (f"It fails the gate. {objection}" for objection in gate["objections"])
        if not gate["objections"]:
            yield f"It passes the gate: with 95% confidence, no question lost over {100 * gate['max_loss']:g} points."


def _better_or_worse(accuracy: Result) -> str:
    """With few changes the interval is more cautious than the test, so the two may disagree."""
    if accuracy["p_value"] >= RISK:
        return "Not clearly different"
    least, most = accuracy["interval"]
    word = "better" if accuracy["change"] > 0 else "worse"
    return f"Probably {word}" if least <= 0 <= most else word.capitalize()
