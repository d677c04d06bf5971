"""Two deciders on the same cases: how they differ, whether by chance, and whether the second may take over."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import permutation_test

from turnout.training.cases.outcome_words import in_words
from turnout.training.cases.seen import unseen
from turnout.training.judging.bounds import RISK, Sample
from turnout.training.judging.breakdown import quoted
from turnout.training.judging.evaluate import Evaluation
from turnout.training.judging.metrics import answers_given
from turnout.training.judging.predictions import Prediction, sample_of

RESAMPLES = 9999
SHOWN_CHANGES = 30
BROKEN, FIXED, STILL_WRONG = "broken", "fixed", "still wrong"


@dataclass(frozen=True)
class Side:
    """One decider's answer. A refusal is wrong, and is not accepted."""

    prediction: Prediction | None = None
    answer: str | None = None

    @property
    def is_right(self) -> bool:
        return self.prediction is not None and self.answer == self.prediction.truth.label

    @property
    def is_accepted(self) -> bool:
        return bool(self.prediction and self.prediction.accept)

    @property
    def in_words(self) -> str:
        return in_words(self.prediction.question, self.answer) if self.prediction else "(refused)"


@dataclass(frozen=True)
class Pair:
    asked: Prediction  # Either side's, for its case, its question and its label.
    first: Side
    second: Side

    @property
    def change(self) -> str | None:
        if self.first.is_right != self.second.is_right:
            return FIXED if self.second.is_right else BROKEN
        return STILL_WRONG if self.first.answer != self.second.answer else None


class Comparison:
    """On the cases that neither decider learned from."""

    def __init__(self, first: Evaluation, second: Evaluation) -> None:
        self._first, self._second = first, second
        sides = [_sides(first.predictions), _sides(second.predictions)]
        asked = {(id(p.case), p.name): p for p in (*first.predictions, *second.predictions)}
        cases = {id(p.case): p.case for p in asked.values()}
        new_ids = set(map(id, unseen(list(cases.values()), first.seen | second.seen)))
        self._learned = len(cases) - len(new_ids)
        self.pairs = [
            Pair(p, sides[0].get(key, Side()), sides[1].get(key, Side()))
            for key, p in asked.items()
            if id(p.case) in new_ids
        ]

    def changes(self) -> list[Pair]:
        """The broken first, and among those, the ones that the second decider accepts."""
        order = [BROKEN, FIXED, STILL_WRONG]
        changed = [pair for pair in self.pairs if pair.change]
        return sorted(changed, key=lambda pair: (order.index(str(pair.change)), not pair.second.is_accepted))

    def figures(self, max_loss: float | None = None) -> dict[str, Any]:
        """With `max_loss`, they say whether the second decider may replace the first."""
        by_title: dict[str, list[Pair]] = {}
        for pair in self.pairs:
            by_title.setdefault(pair.asked.title, []).append(pair)
        questions = {title: _paired_figures(pairs) for title, pairs in by_title.items()}
        figures = {
            "first": self._first.result["model"],
            "learned_from": self._learned,
            "questions": questions,
            "changed": len(self.changes()),
        }
        if max_loss is not None:
            objections = list(_objections(questions, self._second.result, max_loss))
            figures["gate"] = {"max_loss": max_loss, "objections": objections}
        return figures

    def quoted_changes(self) -> list[dict[str, Any]]:
        return list(map(_quoted_change, self.changes()[:SHOWN_CHANGES]))


def _objections(questions: Mapping[str, Any], second: Mapping[str, Any], max_loss: float) -> Iterator[str]:
    """Accuracy must be shown to have held. The rest count only where they are shown to have failed."""
    if not questions:
        yield "Every case was learned by one of the two, so nothing can be shown. Use cases that are new to both."
    for title, figures in questions.items():
        if (loss := -figures["accuracy"]["at_least"]) > max_loss:
            more = " More cases may settle that." if -figures["accuracy"]["change"] < max_loss else ""
            yield f"{title}: it may be up to {_points(loss)} less accurate, and {_points(max_loss)} are allowed.{more}"
        if figures["accepted"] and -figures["accepted"]["at_most"] > max_loss:
            yield f"{title}: it accepts {_points(-figures['accepted']['change'])} less of the cases."
    for title, question in second["questions"].items():
        if question["promise_broken"]:
            yield f"{title}: more of its accepted answers are wrong than it promises."
    if (policy := second.get("policy")) and policy["promise_broken"]:
        yield f"{policy['name']}: more of its actions are wrong than the decider promises."


def _points(share: float) -> str:
    return f"{100 * share:.1f} points"


def difference(gains: Sample, losses: Sample) -> dict[str, Any]:
    """The second's rate less the first's, from the labels on which only the one or only the other succeeded."""
    return {
        "gained": int(gains.events.sum()),
        "lost": int(losses.events.sum()),
        "change": gains.rate - losses.rate,
        "interval": (_least(gains, losses, RISK / 2), -_least(losses, gains, RISK / 2)),
        "at_least": _least(gains, losses, RISK),
        "at_most": -_least(losses, gains, RISK),
        "p_value": _p_value(gains, losses),
    }


def _least(gains: Sample, losses: Sample, risk: float) -> float:
    """A lower bound on the difference, from the bounds on its two parts (Zou and Donner's method).

    A bound from the differences' own spread would be zero wide where no answer changed, however few the cases.
    """
    gain, loss = gains.rate, losses.rate
    below, above = gain - gains.lower_bound(risk), losses.upper_bound(risk) - loss
    # No label is both a gain and a loss, so the two rates vary against each other.
    against = math.sqrt(gain * loss / ((1 - gain) * (1 - loss))) if gain and loss else 0.0
    return gain - loss - math.sqrt(below**2 + above**2 + 2 * against * below * above)


def _p_value(gains: Sample, losses: Sample) -> float:
    """If the deciders are equally good, each group's net gain could as well have had the other sign."""
    by_group = np.bincount(gains.groups, (gains.events.astype(float) - losses.events) * gains.weights)
    changed = by_group[by_group != 0]
    if len(changed) < 2:
        return 1.0
    test = permutation_test(
        [changed], np.sum, permutation_type="samples", n_resamples=RESAMPLES, batch=100, random_state=0
    )
    return float(test.pvalue)


def _sides(predictions: Sequence[Prediction]) -> dict[tuple[int, str], Side]:
    answered = zip(predictions, answers_given(predictions), strict=True)
    return {(id(p.case), p.name): Side(p, answer) for p, answer in answered}


def _paired_figures(pairs: Sequence[Pair]) -> dict[str, Any]:
    asked = [pair.asked for pair in pairs]

    def compared(successes: list[tuple[bool, bool]]) -> dict[str, Any]:
        gains = sample_of(asked, (second and not first for first, second in successes))
        losses = sample_of(asked, (first and not second for first, second in successes))
        return difference(gains, losses)

    accepted = [(pair.first.is_accepted, pair.second.is_accepted) for pair in pairs]
    return {
        "labels": len(pairs),
        "accuracy": compared([(pair.first.is_right, pair.second.is_right) for pair in pairs]),
        "accepted": compared(accepted) if any(map(any, accepted)) else None,
    }


def _quoted_change(pair: Pair) -> dict[str, Any]:
    asked = pair.asked
    return {
        "id": asked.case.id,
        "question": asked.title,
        "change": pair.change,
        "label": in_words(asked.question, asked.truth.label),
        "first": pair.first.in_words,
        "second": pair.second.in_words,
        "state": quoted(asked.case.state),
    }
