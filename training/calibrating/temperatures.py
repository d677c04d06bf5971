"""Fitting a temperature."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize_scalar

from turnout.training.judging.predictions import Prediction, grouped

ENOUGH_OUTCOMES = 200  # With this many, the upstream's opinions would add more bias than precision.


def temperature(predictions: Sequence[Prediction]) -> float:
    """Minimises the log loss, with a pull towards 1 that is worth about one label. So it never does worse than 1."""
    outcomes = [p for p in predictions if not p.is_opinion]
    labelled = outcomes if len(outcomes) >= ENOUGH_OUTCOMES else predictions
    answerable = grouped((p for p in labelled if p.truth.label is not None), lambda p: len(p.shares))
    batches = [
        (np.stack([p.outcome.logits for p in same]), np.stack([p.shares for p in same]), [p.weight for p in same])
        for same in answerable.values()
    ]

    def cost(log_temperature: float) -> float:
        total = log_temperature**2 / 2
        for logits, shares, weights in batches:
            scaled = (logits - logits.max(-1, keepdims=True)) / math.exp(log_temperature)
            total += (np.log(np.exp(scaled).sum(-1)) - (scaled * shares).sum(-1)) @ weights
        return total

    best = minimize_scalar(cost, bounds=(-5, 5), method="bounded", options={"xatol": 1e-3})
    return math.exp(best.x) if best.fun < cost(0) else 1.0
