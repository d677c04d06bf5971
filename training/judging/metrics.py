"""The figures for one slice of predictions."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from turnout.heads.cases import Case
from turnout.heads.matching.fields import flat_text
from turnout.heads.questions import QUESTION_TYPES, Edges
from turnout.heads.questions.base import auroc
from turnout.training.judging.bounds import Sample
from turnout.training.judging.predictions import Prediction, grouped, sample_of
from turnout.training.judging.thresholds import falling_thresholds

BINS = 15
FLOOR = 1e-6  # On a probability in the log loss: servers that round report zeros.
Z_95 = 1.96

# A simpler model's answer to a case's question of this name. None is "no option is right".
Baseline = Callable[[Case, str], str | None]


def measure(predictions: Sequence[Prediction], ngrams: Baseline | None = None) -> dict[str, Any]:
    """A figure that does not apply is None. A label counts for as many requests as it was sampled from."""
    has_nulls = {p.title for p in predictions if p.truth.label is None}
    said = answers_given(predictions)
    right = sample_of(predictions, (answer == p.truth.label for answer, p in zip(said, predictions, strict=True)))
    boxes, others = [p for p in predictions if p.edges], [p for p in predictions if not p.edges]
    usual_boxes = _usual_boxes(boxes)
    constant = _commonest(others) | {title: edges.as_text() for title, edges in usual_boxes.items()}
    baseline = sample_of(predictions, (p.question.agree(p.truth.label, constant[p.title]) for p in predictions))
    answerable = [p for p in predictions if p.truth.label is not None]
    reliability, ece = _reliability(answerable)
    return {
        "labels": len(predictions),
        "groups": int(right.groups.max()) + 1,
        "accuracy": right.rate,
        "accuracy_interval": right.interval(),
        "majority": baseline.rate,
        "beats_majority": _is_better(right, baseline),
        "ngrams": _accuracy_of_words(predictions, ngrams),
        "mean_iou": weighted_mean(boxes, lambda p: p.edges and p.edges.overlap(p.true_edges)),
        "usual_box_iou": weighted_mean(boxes, lambda p: usual_boxes[p.title].overlap(p.true_edges)),
        "brier": weighted_mean(answerable, lambda p: p.question.brier(p.probabilities, p.shares)),
        "log_loss": weighted_mean(answerable, lambda p: -p.shares @ np.log(p.probabilities.clip(FLOOR))),
        "ece": ece,
        **_figures_by_type(predictions),
        "none_auroc": _none_auroc([p for p in predictions if p.title in has_nulls]),
        "accepted": weighted_mean([p for p in predictions if p.accept is not None], lambda p: p.accept),
        "accepted_error": weighted_mean([p for p in predictions if p.accept], lambda p: p.top != p.truth.label),
        "reliability": reliability,
        "coverage": _coverage(predictions),
    }


def answers_given(predictions: Sequence[Prediction]) -> list[str | None]:
    """Where "no option" is among a question's labels, an x_none above a half is taken as that answer, which is None."""
    has_nulls = {p.title for p in predictions if p.truth.label is None}
    return [None if p.title in has_nulls and (p.none or 0) > 0.5 else p.top for p in predictions]


def _commonest(predictions: Sequence[Prediction]) -> dict[str, str | None]:
    weights: dict[str, dict[str | None, float]] = defaultdict(lambda: defaultdict(float))
    for p in predictions:
        weights[p.title][p.truth.label] += p.weight
    return {title: max(labels, key=labels.__getitem__) for title, labels in weights.items()}


def _accuracy_of_words(predictions: Sequence[Prediction], ngrams: Baseline | None) -> float | None:
    """Words cannot place a box, and an image with no text beside it gives them nothing to go by."""
    has_text = (not p.case.has_images or flat_text(p.case.without_references(p.case.state)) for p in predictions)
    if ngrams is None or any(p.edges for p in predictions) or not any(has_text):
        return None
    return weighted_mean(predictions, lambda p: ngrams(p.case, p.name) == p.truth.label)


def _usual_boxes(predictions: Sequence[Prediction]) -> dict[str, Edges]:
    """By title, the median of each true edge. It is to a box what the commonest answer is to a choice."""
    return {
        title: Edges(*np.median([p.true_edges for p in alike], axis=0).tolist())
        for title, alike in grouped(predictions, lambda p: p.title).items()
    }


def _is_better(right: Sample, baseline: Sample) -> bool:
    """A paired test over groups."""
    gains = np.bincount(right.groups, (right.events.astype(float) - baseline.events) * right.weights)
    sizes = np.bincount(right.groups, right.weights)
    if len(gains) < 2:
        return False
    variance = np.square(gains - gains.sum() * sizes / sizes.sum()).sum() * len(gains) / (len(gains) - 1)
    return bool(gains.sum() > Z_95 * np.sqrt(variance))


def _reliability(predictions: Sequence[Prediction]) -> tuple[list[tuple[float, float, int]], float | None]:
    """Each occupied bin's mean confidence, accuracy and size; and the expected calibration error."""
    confidence = np.array([p.confidence for p in predictions])
    right = sample_of(predictions, (p.top == p.truth.label for p in predictions))
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    points, error = [], 0.0
    for inside in (bins == n for n in np.unique(bins)):
        some = right.where(inside)
        mean_confidence = float(np.average(confidence[inside], weights=some.weights))
        points.append((mean_confidence, some.rate, len(some)))
        error += abs(mean_confidence - some.rate) * float(some.weights.sum() / right.weights.sum())
    return points, error if predictions else None


def _coverage(predictions: Sequence[Prediction]) -> list[tuple[float, float]]:
    """The share accepted and its accuracy, as the threshold falls."""
    certainty = np.array([p.outcome.certainty() for p in predictions])
    right = sample_of(predictions, (p.top == p.truth.label for p in predictions))
    accepted = (right.where(certainty >= threshold) for threshold in falling_thresholds(certainty, 50))
    return [(float(some.weights.sum() / right.weights.sum()), some.rate) for some in accepted]


def _figures_by_type(predictions: Sequence[Prediction]) -> dict[str, float | None]:
    figures: dict[str, float | None] = {name: None for kind in QUESTION_TYPES.values() for name in kind.figure_names}
    for kind, alike in grouped(predictions, lambda p: p.question.type).items():
        probabilities, truths = [p.probabilities for p in alike], [p.truth.label for p in alike]
        figures |= QUESTION_TYPES[kind].figures(probabilities, truths, np.array([p.weight for p in alike]))
    return figures


def _none_auroc(predictions: Sequence[Prediction]) -> float | None:
    """A decider with no x_none is judged by how low its top probability is."""
    scores = np.array([1 - p.probabilities.max() if p.none is None else p.none for p in predictions])
    none = sample_of(predictions, (p.truth.label is None for p in predictions))
    return auroc(scores, none.events, none.weights)


def weighted_mean(predictions: Sequence[Prediction], value: Callable[[Prediction], Any]) -> float | None:
    if not predictions:
        return None
    return float(np.average([value(p) for p in predictions], weights=[p.weight for p in predictions]))
