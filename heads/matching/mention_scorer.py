"""The scorer that goes by how a state mentions each option: a few small networks, each with one hidden layer.

A feature has a row of weights in each network. An option's rows and the state's are added up, so the hidden layer can
learn that two things must hold together, such as "the recipe lists it" and "it is not in the bag".
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from turnout.heads.calibration.guard import Hashes
from turnout.heads.matching.mentions import Features
from turnout.heads.matching.scorers import Vector

HIDDEN_UNITS = 32
# From a network's sums to its logit. The first sum counts as it is, and the others only where they are positive.
OUTPUT_WEIGHTS = np.resize(np.array([-1, 1], np.float32), HIDDEN_UNITS) / np.float32(HIDDEN_UNITS**0.5)
STATE_SCALE = 0.3  # The state has many more features than an option, and they must not drown its own.

Rows = NDArray[np.int32]


@dataclass(frozen=True)
class FeatureRows:
    """`Features`, as rows of a table. Those that have no row are left out."""

    of_state: Rows
    of_options: Rows
    counts: NDArray[np.int64]  # [options]

    @classmethod
    def of(cls, features: Features, keys: Hashes) -> "FeatureRows":
        """`keys` has each row's feature, in ascending order."""

        def look_up(hashes: Hashes) -> tuple[Rows, NDArray[np.bool_]]:
            rows = keys.searchsorted(hashes).clip(max=len(keys) - 1)
            found = keys[rows] == hashes
            return rows[found].astype(np.int32), found

        of_options, found = look_up(features.of_options)
        counts = np.add.reduceat(found, features.counts.cumsum() - features.counts, dtype=np.int64)
        return cls(look_up(features.of_state)[0], of_options, counts)

    def sums(self, table: Vector) -> Vector:
        """[options, the table's width]"""
        of_state = STATE_SCALE * table[self.of_state].sum(0)
        return add_rows(table, self.of_options, self.counts) + of_state


def add_rows(table: Vector, rows: Rows, counts: NDArray[np.int64]) -> Vector:
    """The sum of the first `counts[0]` of these rows, then that of the next `counts[1]`, and so on."""
    starts = (counts.cumsum() - counts).astype(np.int32)
    return F.embedding_bag(
        torch.from_numpy(rows), torch.from_numpy(table), torch.from_numpy(starts), mode="sum"
    ).numpy()


def network_logits(sums: Vector) -> Vector:
    """From [..., 1 + HIDDEN_UNITS] to [...]."""
    return sums[..., 0] + np.maximum(sums[..., 1:], 0) @ OUTPUT_WEIGHTS


@dataclass(frozen=True)
class MentionScorer:
    keys: Hashes  # [features], ascending.
    weights: NDArray[np.float16]  # [features, networks, 1 + HIDDEN_UNITS]

    @cached_property
    def _table(self) -> Vector:
        return self.weights.reshape(len(self.keys), -1).astype(np.float32)

    def scores(self, features: Features) -> Vector:
        """A logit for each option. Probabilities are averaged, so networks that disagree leave the answer in doubt."""
        sums = FeatureRows.of(features, self.keys).sums(self._table)
        logits = network_logits(sums.reshape(len(sums), -1, 1 + HIDDEN_UNITS))  # [options, networks]
        totals = np.logaddexp.reduce(logits, axis=0)
        mean_log_probabilities = np.logaddexp.reduce(logits - totals, axis=1) - np.float32(np.log(len(totals)))
        return mean_log_probabilities + totals.mean()  # The totals show whether any option is a good one.
