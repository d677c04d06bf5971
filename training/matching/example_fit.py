"""Fitting the scorer that goes by how near a state's vectors are to those of the cases."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from turnout.heads.matching.scorers import ExampleScorer, Space, Vector, nearness
from turnout.training.matching import ridge
from turnout.training.matching.lessons import Indices, Lessons

# Each request is compared with every example, so these two bound its cost, and the file's size.
MAX_EXAMPLES, MAX_DIMENSIONS = 2 * ridge.SHARD_LESSONS, 384
USUAL_SHARPNESS = 1.5  # Two random lessons then have a nearness of about exp(-1.5).
USUAL_PENALTY = 0.1
ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class ExampleSettings:
    sharpness: Vector  # [encoded fields]: how fast nearness falls as each one differs.
    penalty: float


@dataclass(frozen=True)
class ExampleFit:
    space: Space
    scorer: ExampleScorer
    held_out: Vector  # [rows, columns]: each row's scores from the head of its own fold.
    votes_by_fold: Vector  # [folds + 1, examples, columns]


def tune_examples(lessons: Lessons, vectors: Tensor, sample: Indices) -> ExampleSettings:
    """`vectors` is [lessons, encoded fields, width]."""
    by_field = (vectors[sample] / _spreads(vectors)[:, None]).transpose(0, 1)
    half_square_distances = torch.cdist(by_field, by_field).square() / 2
    start = np.full(len(by_field), USUAL_SHARPNESS / len(by_field), np.float32)

    def kernel(sharpness: Tensor) -> Tensor:
        return torch.tensordot(-sharpness, half_square_distances, 1).exp()

    return ExampleSettings(*ridge.tune(lessons, sample, kernel, start, USUAL_PENALTY))


def fit_examples(lessons: Lessons, vectors: Tensor, settings: ExampleSettings, seed: int) -> ExampleFit:
    learned = np.flatnonzero(lessons.weights > 0)
    used = np.sort(np.random.default_rng(seed).permutation(learned)[:MAX_EXAMPLES])
    space = _space(vectors[used], settings.sharpness)
    points, half_squares = map(torch.from_numpy, space.locate(vectors.flatten(1).numpy()))

    def near(some: Indices, others: Indices) -> Tensor:
        return nearness(points[some], half_squares[some], points[others], half_squares[others])

    votes = ridge.votes_by_fold(lessons, lambda members: near(members, members), settings.penalty, used)
    held_out = np.zeros((len(lessons.rows), votes.shape[-1]), np.float32)
    for fold in range(lessons.fold_count):
        rows = np.flatnonzero(lessons.folds == fold)
        for some in np.split(rows, range(ROWS_AT_ONCE, len(rows), ROWS_AT_ONCE)):
            held_out[some] = (near(some, used) @ torch.from_numpy(votes[fold])).numpy()
    scorer = ExampleScorer(points[used].numpy(), half_squares[used].numpy(), votes[-1].copy())
    return ExampleFit(space, scorer, held_out, votes)


def _spreads(vectors: Tensor) -> Tensor:
    """[encoded fields]: each one's typical distance from its mean. Encoders differ tenfold in this."""
    return vectors.var(0, correction=0).sum(-1).sqrt().clamp(min=0.05)


def _space(vectors: Tensor, sharpness: Vector) -> Space:
    centre = vectors.mean(0).flatten()
    scales = (torch.from_numpy(sharpness).sqrt() / _spreads(vectors)).repeat_interleave(vectors.shape[-1])
    axes = torch.zeros(len(centre), 0)
    if len(centre) > MAX_DIMENSIONS:
        points = (vectors.flatten(1) - centre) * scales
        axes = torch.linalg.eigh((points.T @ points).double()).eigenvectors[:, -MAX_DIMENSIONS:].float()
    return Space(centre.numpy(), scales.numpy(), axes.contiguous().numpy())
