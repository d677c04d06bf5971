"""The labels that a decider disputes, and which of them are likelier to be wrong than it is."""

from collections.abc import Iterable

from turnout.training.judging.predictions import Prediction

DOUBTFUL = 0.02  # A label with less probability than this is listed as probably wrong.


def label_probability(p: Prediction) -> float:
    if p.edges:  # A box that misses leaves the label only the chance that it gave itself of missing.
        return float(p.probabilities @ p.shares)
    none = p.none or 0.0
    if p.truth.label is None:
        return 1 - float(p.probabilities.max()) if p.none is None else none
    # Not times the chance that any option is right: that is low for every odd text, however it is labelled.
    return float(p.probabilities[p.question.outcomes.index(p.truth.label)])


def disputed(predictions: Iterable[Prediction]) -> list[Prediction]:
    """Those whose answer is not the label, with the least probable label first."""
    wrong = [p for p in predictions if p.top != p.truth.label and label_probability(p) <= 0.5]
    return sorted(wrong, key=label_probability)
