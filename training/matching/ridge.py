"""Kernel ridge regression from lessons to their outcomes' shares: once without each fold, and once with them all.

It is solved exactly, so there is no learning rate, no stopping point, and nothing left to chance.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from turnout.heads.matching.scorers import Vector
from turnout.training.matching.lessons import Indices, Lessons
from turnout.training.matching.rows import NO_FOLD

Kernel = Callable[[Indices], Tensor]  # From some lessons to how alike each pair of them is, from about 0 to 1.

# A solution takes the cube of the lessons in time, and their square in memory: 1.5 GB here. More lessons are dealt
# into shards whose solutions are averaged, so the cost then grows in a line.
SHARD_LESSONS = 11_000
PENALTY_RANGE = (0.03, 30.0)
LEAST_DIAGONAL = 0.01  # With less, float32 cannot factor a kernel that has many equal lessons.
# A kernel's few settings are tuned on a sample, in so many folds and steps.
TUNING_LESSONS, TUNING_FOLDS, TUNING_STEPS = 1200, 4, 12
TUNING_REACH = 4.0  # The logarithm of a setting moves no further than this, and is pulled back as by a unit normal.


def votes_by_fold(lessons: Lessons, kernel: Kernel, penalty: float, used: Indices) -> Vector:
    """[folds + 1, len(used), columns]. A request's scores are its kernel with the lessons `used`, times their votes.

    Those of a fold's own lessons are zero for that fold.
    """
    votes = np.zeros((lessons.fold_count + 1, len(used), lessons.targets.shape[1]), np.float32)
    shard_count = math.ceil(len(used) / SHARD_LESSONS)
    # A group's lessons are alike, and a shard that has them all does not mistake that for evidence.
    shard_of = lessons.groups[used] % shard_count
    if np.bincount(shard_of).max() > 1.2 * SHARD_LESSONS:
        shard_of = np.arange(len(used)) % shard_count
    for shard in np.unique(shard_of):
        places = np.flatnonzero(shard_of == shard)
        members = used[places]
        gram = kernel(members)
        gram.diagonal().add_(torch.from_numpy(penalty / lessons.weights[members]).clamp(min=LEAST_DIAGONAL))
        for fold in range(lessons.fold_count + 1):
            kept = np.flatnonzero(lessons.folds[members] != fold)
            targets = torch.from_numpy(lessons.targets[members[kept]] - lessons.shares_without(fold))
            solved = torch.cholesky_solve(targets, torch.linalg.cholesky(_among(gram, kept, kept)))
            votes[fold, places[kept]] = solved.numpy() * len(places) / len(used)
    return votes


def tuning_sample(lessons: Lessons, seed: int, without_groups: frozenset[str] = frozenset()) -> Indices:
    is_usable = lessons.weights > 0
    is_usable[: len(lessons.rows)] &= [row.group not in without_groups for row in lessons.rows]
    learned = np.flatnonzero(is_usable)
    return np.sort(np.random.default_rng(seed).permutation(learned)[:TUNING_LESSONS])


def tune(
    lessons: Lessons, sample: Indices, kernel: Callable[[Tensor], Tensor], settings: Vector, penalty: float
) -> tuple[Vector, float]:
    """The positive settings and the penalty, near those given, with the least squared error on held-out lessons.

    `kernel` gives the sample's [lessons, lessons] for any settings, with a gradient.
    """
    folds = np.where(lessons.folds[sample] == NO_FOLD, NO_FOLD, lessons.folds[sample] % TUNING_FOLDS)
    splits = [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(TUNING_FOLDS)]
    splits = [(kept, held_out) for kept, held_out in splits if len(kept) and len(held_out)]
    if not splits:
        return settings, penalty
    occurring = lessons.targets[sample][:, lessons.targets[sample].any(0)]
    targets, weights = torch.from_numpy(occurring - occurring.mean(0)), torch.from_numpy(lessons.weights[sample])
    start = np.log(np.append(settings, penalty).astype(np.float64))
    groups = len(np.unique(lessons.groups[sample]))
    evidence = math.sqrt(groups * len(sample))  # Between the groups and the lessons, which are not independent.

    def cost(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(logarithms, dtype=torch.float32, requires_grad=True)
        gram = kernel(point[:-1].exp()) + torch.diag((point[-1].exp() / weights).clamp(min=LEAST_DIAGONAL))
        error, slope = _held_out_error(gram.detach(), targets, weights, splits)
        gram.backward(slope * evidence / error)
        assert point.grad is not None
        moved = logarithms - start
        return evidence * math.log(error) + moved @ moved / 2, point.grad.numpy() + moved

    bounds = [(value - TUNING_REACH, value + TUNING_REACH) for value in start[:-1]] + [tuple(np.log(PENALTY_RANGE))]
    options = {"maxfun": TUNING_STEPS, "maxls": 4, "ftol": 1e-4}
    best = np.exp(minimize(cost, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x)
    return best[:-1].astype(np.float32), float(best[-1])


def _held_out_error(
    gram: Tensor, targets: Tensor, weights: Tensor, splits: list[tuple[Indices, Indices]]
) -> tuple[float, Tensor]:
    """The weighted squared error, and its gradient by `gram`. Autograd through a factoring is several times slower."""
    error = 1e-3 * float(weights.sum())  # Keeps a task with no error from making much of a rounding.
    pulls, votes = [], []
    for kept, held_out in splits:
        factor, across = torch.linalg.cholesky(_among(gram, kept, kept)), _among(gram, held_out, kept)
        own_votes, pull = torch.zeros_like(targets), torch.zeros_like(targets)
        own_votes[kept] = torch.cholesky_solve(targets[kept], factor)
        miss = across @ own_votes[kept] - targets[held_out]
        error += float(miss.square().sum(-1) @ weights[held_out])
        pull[held_out] = 2 * miss * weights[held_out, None]
        pull[kept] = -torch.cholesky_solve(across.T @ pull[held_out], factor)
        pulls.append(pull)
        votes.append(own_votes)
    return error, torch.cat(pulls, dim=1) @ torch.cat(votes, dim=1).T


def _among(gram: Tensor, rows: Indices, columns: Indices) -> Tensor:
    if len(rows) == len(columns) == len(gram):
        return gram
    return torch.from_numpy(gram.numpy()[np.ix_(rows, columns)])
