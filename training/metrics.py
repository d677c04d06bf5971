"""The figures for one slice of predictions."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnout.heads.answers import Floats
from turnout.heads.questions import Noul
from turnout.training.bounds import by_group, interval
from turnout.training.calibrate import group_numbers
from turnout.training.predictions import Prediction
from turnout.training.thresholds import falling_thresholds

BINS = 15
FLOOR = 1e-6  # On a probability in the log loss: servers that round report zeros.
Z_95 = 1.96


def measure(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """A figure that does not apply is None."""
    groups = group_numbers(predictions)
    has_nulls = {p.name for p in predictions if p.truth.label is None}
    # Where "no option" is among the labels, an x_none above a half is taken as that answer.
    said = [None if p.name in has_nulls and (p.none or 0) > 0.5 else p.top for p in predictions]
    right = np.array([answer == p.truth.label for answer, p in zip(said, predictions, strict=True)])
    commonest = _commonest(predictions)
    baseline = np.array([p.truth.label == commonest[p.name] for p in predictions])
    answerable = [p for p in predictions if p.truth.label is not None]
    confidence = np.array([p.probabilities.max() for p in answerable])
    top_right = np.array([p.top == p.truth.label for p in answerable], dtype=bool)
    reliability = _reliability(confidence, top_right)
    return {
        "labels": len(predictions),
        "groups": int(groups.max()) + 1,
        "accuracy": float(right.mean()),
        "accuracy_interval": interval(*by_group(groups, right)),
        "majority": float(baseline.mean()),
        "beats_majority": _is_better(right, baseline, groups),
        "brier": _mean(
            [np.square(p.probabilities - p.shares).sum() / (1 + isinstance(p.question, Noul)) for p in answerable]
        ),
        "log_loss": _mean([-p.shares @ np.log(p.probabilities.clip(FLOOR)) for p in answerable]),
        "ece": sum(n * abs(c - a) for c, a, n in reliability) / len(answerable) if answerable else None,
        **_yes_no([p for p in predictions if isinstance(p.question, Noul)]),
        "none_auroc": _none_auroc([p for p in predictions if p.name in has_nulls]),
        **_accepted(predictions),
        "reliability": reliability,
        "coverage": _coverage(predictions),
    }


def auroc(scores: Floats, positive: NDArray[np.bool_]) -> float | None:
    """The chance that a positive scores above a negative, with ties as a half."""
    if positive.all() or not positive.any():
        return None
    negatives = np.sort(scores[~positive])
    below = sum(np.searchsorted(negatives, scores[positive], side).mean() for side in ("left", "right"))
    return float(below / 2 / len(negatives))


def _commonest(predictions: Sequence[Prediction]) -> dict[str, str | None]:
    counts: dict[str, Counter[str | None]] = defaultdict(Counter)
    for p in predictions:
        counts[p.name][p.truth.label] += 1
    return {name: labels.most_common(1)[0][0] for name, labels in counts.items()}


def _is_better(right: NDArray[np.bool_], baseline: NDArray[np.bool_], groups: NDArray[np.int64]) -> bool:
    """A paired test over groups."""
    gains, sizes = np.bincount(groups, right.astype(float) - baseline), np.bincount(groups)
    if len(gains) < 2:
        return False
    variance = np.square(gains - gains.sum() * sizes / sizes.sum()).sum() * len(gains) / (len(gains) - 1)
    return bool(gains.sum() > Z_95 * np.sqrt(variance))


def _reliability(confidence: Floats, right: NDArray[np.bool_]) -> list[tuple[float, float, int]]:
    """Each occupied bin's mean confidence, accuracy and size."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    chosen = (bins == n for n in np.unique(bins))
    return [(float(confidence[inside].mean()), float(right[inside].mean()), int(inside.sum())) for inside in chosen]


def _coverage(predictions: Sequence[Prediction]) -> list[tuple[float, float]]:
    """The share accepted and its accuracy, as the threshold falls."""
    certainty = np.array([p.outcome.certainty() for p in predictions])
    right = np.array([p.top == p.truth.label for p in predictions])
    thresholds = falling_thresholds(certainty, 50)
    return [(float((certainty >= t).mean()), float(right[certainty >= t].mean())) for t in thresholds]


def _yes_no(predictions: Sequence[Prediction]) -> dict[str, float | None]:
    yes = np.array([p.truth.label == "true" for p in predictions], dtype=bool)
    return {
        "recall": _mean([p.top == "true" for p in predictions if p.truth.label == "true"]),
        "false_alarms": _mean([p.top == "true" for p in predictions if p.truth.label == "false"]),
        "auroc": auroc(np.array([p.probabilities[1] for p in predictions]), yes),
    }


def _none_auroc(predictions: Sequence[Prediction]) -> float | None:
    """A decider with no x_none is judged by how low its top probability is."""
    scores = np.array([1 - p.probabilities.max() if p.none is None else p.none for p in predictions])
    return auroc(scores, np.array([p.truth.label is None for p in predictions], dtype=bool))


def _accepted(predictions: Sequence[Prediction]) -> dict[str, float | None]:
    return {
        "accepted": _mean([p.accept for p in predictions if p.accept is not None]),
        "accepted_error": _mean([p.top != p.truth.label for p in predictions if p.accept]),
    }


def _mean(values: Sequence[Any]) -> float | None:
    return float(np.mean(values)) if values else None
