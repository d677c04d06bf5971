"""The two things that a head learns from labels. Each gives a score for every outcome that it has a column for.

A score is a ridge regression's estimate of the outcome's probability, less the outcome's share of all the labels. So
a state that is like nothing in the cases scores zero everywhere. training/matching/ fits them.

A request's products are `np.vecdot`. A call of torch costs more than most of them, and numpy's `@` would start threads
that compete with the encoder's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from turnout.heads.matching.words import Words, crossed

Vector = NDArray[np.float32]
Keys = NDArray[np.int64]  # An n-gram's block in the upper half, and its hash in the lower.
BLOCK_SHIFT, BLOCKS_PER_TEXT = 32, 3
OVERLAP_STEPS = (0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0)
DIGIT_ZERO, LARGEST_DIGIT = 64, 63
LEAST_STEP = np.float32(1e-20)  # So that a point at the centre is not divided by zero.


@dataclass(frozen=True)
class NGrams:
    """One request's n-grams, in blocks. Each block is scaled to one length, and then by a weight that is learned.

    With `n` texts, there are 3n + 1 blocks:
    - Each text's words and pairs of words.
    - Each text's runs of letters.
    - Each text's words, crossed with the first word of the first text. That word is often a kind, such as the tool
      of a proposed call, and what the other words mean depends on it.
    - How far the first text repeats each of the others, as a proposed call may repeat one that has just failed.
    """

    keys: Keys  # Ascending, and distinct.
    counts: NDArray[np.int64]

    @classmethod
    def of(cls, texts: Sequence[Words], with_letters: bool) -> "NGrams":
        blocks = {number: text.words_and_pairs for number, text in enumerate(texts) if text.text}
        if with_letters:
            blocks |= {len(texts) + number: texts[number].letter_runs for number in blocks}
        if len(texts[0].words):
            others = [number for number in range(1, len(texts)) if texts[number].text]
            blocks |= {2 * len(texts) + number: crossed(texts[0].words[0], texts[number].words) for number in others}
        blocks[BLOCKS_PER_TEXT * len(texts)] = _overlaps(texts)
        keys = [hashes.astype(np.int64) | (block << BLOCK_SHIFT) for block, hashes in blocks.items()]
        return cls(*np.unique(np.concatenate(keys), return_counts=True))

    def values(self, rarities: Vector) -> Vector:
        """TF-IDF, with each block of length 1. `rarities` has the IDF of each key."""
        values, blocks = (1 + np.log(self.counts)) * rarities, self.keys >> BLOCK_SHIFT
        return (values / np.sqrt(np.bincount(blocks, values**2))[blocks]).astype(np.float32)


def _overlaps(texts: Sequence[Words]) -> NDArray[np.uint32]:
    """For each other text, a code for each step that the share of the first text's words in it reaches."""
    others = [(number, text) for number, text in enumerate(texts) if number > 0 and text.text]
    codes = []
    if others and (first := texts[0].distinct_words):
        for number, text in others:
            share = len(first & text.distinct_words) / len(first)
            codes += [number * 16 + step for step, least in enumerate((0, *OVERLAP_STEPS)) if share >= least]
    return np.array(codes, dtype=np.uint32)


@dataclass(frozen=True)
class NGramScorer:
    """A linear model. It holds only n-grams that came in several groups, since the others could spell out a case."""

    keys: Keys  # Ascending. The last is above every real key, so that a search always lands on one.
    rarities: Vector  # [keys]. The last is that of any n-gram that is not held.
    table: NDArray[np.float16]  # [keys, columns], with the blocks' weights in it. The last row is zero.

    def scores(self, ngrams: NGrams) -> Vector:
        places = self.keys.searchsorted(ngrams.keys)
        places[self.keys[places] != ngrams.keys] = -1
        rows = torch.from_numpy(self.table[places]).float()  # numpy converts half floats slowly.
        return (torch.from_numpy(ngrams.values(self.rarities[places])) @ rows).numpy()


@dataclass(frozen=True)
class Space:
    """Where the encoder's vectors for a request's fields become one point. Near points have similar answers."""

    centre: Vector  # [fields x width]
    scales: Vector  # [fields x width], by how much each field matters.
    axes: Vector  # [fields x width, dimensions]: the main directions, if there are too many to keep. Else empty.

    def locate(self, vectors: Vector) -> tuple[Vector, Vector]:
        """From [requests, fields x width]: the points, and half of each one's squared length.

        The length is from before the projection, so what the axes miss still counts as distance from every case.
        """
        points = (vectors - self.centre) * self.scales
        half_squares = np.vecdot(points, points) / 2
        if self.axes.size:
            points = (torch.from_numpy(points) @ torch.from_numpy(self.axes)).numpy()
        return points, half_squares


def nearness(
    points: torch.Tensor, half_squares: torch.Tensor, others: torch.Tensor, other_half_squares: torch.Tensor
) -> torch.Tensor:
    """[points, others]: a Gaussian kernel, which is 1 at no distance and falls towards 0."""
    return (points @ others.T).sub_(half_squares[:, None]).sub_(other_half_squares).exp_()


@dataclass(frozen=True)
class ExampleScorer:
    """Each case votes by how near the request is to it."""

    points: Vector  # [examples, dimensions]
    half_squares: Vector  # [examples]
    votes: Vector  # [examples, columns]

    @cached_property
    def _votes_by_column(self) -> Vector:
        return np.ascontiguousarray(self.votes.T)

    def scores(self, point: Vector, half_square: np.float32) -> Vector:
        """[columns], for one request. The votes are weighed by the kernel of `nearness`."""
        near = np.exp(self._products(point) - half_square - self.half_squares)
        return np.vecdot(self._votes_by_column, near)

    def _products(self, point: Vector) -> Vector:
        return np.vecdot(self.points, point)

    def in_int8(self) -> "Int8ExampleScorer":
        return Int8ExampleScorer(self.points, self.half_squares, self.votes)


class Int8ExampleScorer(ExampleScorer):
    """For a decider in int8. A request must read every example's point, and these are a quarter of the size."""

    def __init__(self, points: Vector, half_squares: Vector, votes: Vector) -> None:
        from turnout.heads.onnx_graph import RUNTIMES_OWN, Graph, start_session

        super().__init__(points, half_squares, votes)
        steps = np.maximum(np.abs(points).max(-1) / 127, LEAST_STEP)
        integers = np.rint(points / steps[:, None]).astype(np.int8)
        graph = Graph()
        digits = graph.input("digits", np.uint8, 2, points.shape[1])
        constants = map(graph.constant, [integers.T, np.float32(1), steps, np.uint8(DIGIT_ZERO)])
        products = graph.apply("MatMulIntegerToFloat", digits, *constants, domain=RUNTIMES_OWN)
        self._session = start_session(graph.serialised(products), threads=1)

    def _products(self, point: Vector) -> Vector:
        """The request's point is written in two digits of 7 bits. Products of 8 bits would saturate on some CPUs."""
        step = max(np.abs(point).max() / LARGEST_DIGIT, LEAST_STEP)
        in_steps = point / step
        coarse = np.rint(in_steps)
        fine = np.rint((in_steps - coarse) * (2 * LARGEST_DIGIT))
        digits = (np.array([coarse, fine]) + DIGIT_ZERO).astype(np.uint8)
        of_coarse, of_fine = self._session.run(None, {"digits": digits})[0]
        return (of_coarse + of_fine / (2 * LARGEST_DIGIT)) * step
