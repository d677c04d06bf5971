"""Fitting the guard against unfamiliar images. Like that of the words, it needs no labels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from turnout.heads.calibration.image_guard import NEIGHBOURS, STORED_TYPE, ImageGuard, Vectors, remoteness

MAX_EXAMPLES = 400
# The limit is this multiple of the remoteness that this share of the traffic stays within.
KEPT_SHARE, MARGIN = 0.97, 1.15
LEAST_LIMIT = 0.02  # Where all the images look the same, a change as small as saving one again must still pass.


def fit_image_guard(vectors: Vectors, groups: Sequence[str]) -> tuple[ImageGuard, NDArray[np.bool_]]:
    """The guard, and whether each image would pass it as new traffic: that is, with its own group left out."""
    numbers = np.unique(groups, return_inverse=True)[1]
    chosen = np.sort(np.random.default_rng(0).permutation(len(vectors))[:MAX_EXAMPLES])
    examples = vectors[chosen].astype(STORED_TYPE)
    distances = cdist(vectors, examples.astype(np.float32)).astype(np.float32)  # [images, examples]
    is_own = numbers[:, None] == numbers[chosen]
    has_others = (~is_own).sum(1) >= NEIGHBOURS
    held_out = remoteness(np.where(is_own, np.inf, distances))
    usual = float(np.quantile(held_out[has_others], KEPT_SHARE)) if has_others.any() else 0.0
    limit = max(MARGIN * usual, LEAST_LIMIT)
    guard = ImageGuard(width=vectors.shape[1], examples=examples.tobytes(), max_remoteness=limit)
    return guard, held_out <= limit
