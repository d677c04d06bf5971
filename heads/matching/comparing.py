"""How well each option's own text matches a state. This needs no label, so it also serves an option that is new."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from turnout.heads.matching.scorers import Vector
from turnout.heads.matching.words import Words
from turnout.heads.segments import Segment

# These bring each kind of match to where its weight in a blend is about 1.
COSINE_SCALE, OVERLAP_SCALE = 10.0, 3.0
TOKENS_AT_ONCE = 256  # Of the state's, against all the options' tokens. This bounds the memory.
LEAST_LENGTH = np.float32(1e-12)  # So that a vector of zeros is not divided by zero.

Places = NDArray[np.int64]


@dataclass(frozen=True)
class OptionText:
    """One option. What it works out is kept, since the same option comes in many lists."""

    name: str
    whole: str  # The name and the description.
    name_segments: list[Segment]  # Empty if there is no description, since the name is then the whole.
    whole_segments: list[Segment]

    @cached_property
    def segments(self) -> list[Segment]:
        return self.whole_segments + self.name_segments

    @cached_property
    def tokens(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)

    @cached_property
    def rows(self) -> "_OptionRows":
        *first_rows, count = accumulate((len(segment.reads) for segment in self.segments), initial=0)
        whole, name = first_rows[: len(self.whole_segments)], first_rows[len(self.whole_segments) :]
        windows = zip(whole, self.whole_segments, strict=True)
        tokens = [row for first, segment in windows for row in range(first + 1, first + len(segment.reads))]
        return _OptionRows(count, whole, name or whole, tokens or whole)

    @cached_property
    def name_stems(self) -> dict[str, float]:
        return _shares_of_stems(self.name)

    @cached_property
    def whole_stems(self) -> dict[str, float]:
        return _shares_of_stems(self.whole)


@dataclass(frozen=True)
class _OptionRows:
    """Which of an option's reads are what, counted from its first."""

    count: int
    whole: list[int]  # The pooled vector of each window.
    name: list[int]
    tokens: list[int]


@dataclass(frozen=True)
class FieldVectors:
    """What the encoder made of one field. Every vector has length 1."""

    pooled: Vector  # [width]. For a text of several windows, the direction of their mean.
    tokens: Vector  # [tokens, width]. If tokens are not read, or there are none, this is the pooled vector.

    @classmethod
    def of(cls, windows: Sequence[Tensor]) -> "FieldVectors":
        """`windows` has each segment's reads: its pooled vector, and then its tokens' if they were asked for."""
        units = [_unit(reads.numpy()) for reads in windows]
        if len(units) == 1:
            pooled, tokens = units[0][0], units[0][1:]
        else:
            pooled = _unit(np.sum([reads[0] for reads in units], axis=0))
            tokens = np.concatenate([reads[1:] for reads in units])
        return cls(pooled, tokens if len(tokens) else pooled[None])


def _unit(vectors: Vector) -> Vector:
    return vectors / np.maximum(np.sqrt(np.vecdot(vectors, vectors)), LEAST_LENGTH)[..., None]


class _Runs:
    """For each option, some rows of the options' encoding. `rows_by_option` count from each one's `first_rows`."""

    def __init__(self, rows_by_option: Sequence[Sequence[int]], first_rows: Places) -> None:
        self.lengths: Places = np.fromiter(map(len, rows_by_option), np.int64)
        self.starts: Places = self.lengths.cumsum() - self.lengths
        self.rows: Places = np.fromiter(chain.from_iterable(rows_by_option), np.int64) + first_rows.repeat(self.lengths)

    def best(self, by_row: Vector) -> Vector:
        """From [..., all rows] to [..., options]."""
        return np.maximum.reduceat(by_row[..., self.rows], self.starts, axis=-1)

    def mean(self, by_row: Vector) -> Vector:
        return (np.add.reduceat(by_row[self.rows], self.starts) / self.lengths).astype(np.float32)


def _shares_of_stems(text: str) -> dict[str, float]:
    """Longer words count for more, as they are rarer."""
    stems = Words(text).stems
    total = sum(len(stem) ** 2 for stem in stems)
    return {stem: len(stem) ** 2 / total for stem in stems}


class _StemIndex:
    """Finds the share of each option's words that a text has."""

    def __init__(self, shares_by_option: Sequence[dict[str, float]]) -> None:
        self._count = len(shares_by_option)
        self._owners: dict[str, list[int]] = defaultdict(list)
        self._shares: dict[str, list[float]] = defaultdict(list)
        for option, shares in enumerate(shares_by_option):
            for stem, share in shares.items():
                self._owners[stem].append(option)
                self._shares[stem].append(share)

    def shares_in(self, text: Words) -> Vector:
        owners: list[int] = []
        shares: list[float] = []
        for stem in sorted(text.stems & self._owners.keys()):  # In order, so that every process adds up the same.
            owners += self._owners[stem]
            shares += self._shares[stem]
        return np.bincount(np.array(owners, np.int64), shares, self._count).astype(np.float32)


class OptionIndex:
    """One list of options, made ready to be compared with any state. The encoding has a row for each of their reads."""

    def __init__(self, options: Sequence[OptionText]) -> None:
        self.segments = [segment for option in options for segment in option.segments]
        rows = [option.rows for option in options]
        counts = np.array([own.count for own in rows])
        first_rows = counts.cumsum() - counts
        self._wholes = self._names = _Runs([own.whole for own in rows], first_rows)
        self._tokens = _Runs([own.tokens for own in rows], first_rows)
        self._whole_stems = self._name_stems = _StemIndex([option.name_stems for option in options])
        if any(option.name_segments for option in options):
            self._names = _Runs([own.name for own in rows], first_rows)
            self._whole_stems = _StemIndex([option.whole_stems for option in options])

    def matches(
        self, encoding: Tensor, encoded: Sequence[FieldVectors], texts: Sequence[Words], by_token: bool
    ) -> Vector:
        """[options, kinds of match], with the kinds in the order of `usual_weights`. `encoding` has unit rows."""
        cosines = []
        for field in encoded:
            by_row = np.vecdot(encoding.numpy(), field.pooled)
            cosines += [self._wholes.best(by_row), self._names.best(by_row)]
            if by_token:
                cosines += self._token_matches(encoding, field.tokens)
        overlaps = []
        for text in texts:
            of_names = self._name_stems.shares_in(text)
            same = self._whole_stems is self._name_stems
            overlaps += [of_names if same else self._whole_stems.shares_in(text), of_names]
        return np.concatenate([np.array(cosines, np.float32) * COSINE_SCALE, np.array(overlaps) * OVERLAP_SCALE]).T

    def _token_matches(self, encoding: Tensor, tokens: Vector) -> list[Vector]:
        """Late interaction: each token of the state finds its best match in the option, and the other way round."""
        total = np.zeros(len(self._tokens.lengths), np.float32)
        best_by_row = np.full(len(encoding), -math.inf, np.float32)
        for some in torch.from_numpy(tokens).split(TOKENS_AT_ONCE):
            cosines = (some @ encoding.T).numpy()
            total += self._tokens.best(cosines).sum(0)
            best_by_row = np.maximum(best_by_row, cosines.max(0))
        return [total / np.float32(len(tokens)), self._tokens.mean(best_by_row)]


def usual_weights(encoded_fields: int, texts: int, by_token: bool) -> Vector:
    """What each kind of match is worth before any label says otherwise. Only the first field counts."""
    # The whole option's vector, its name's vector, and then the two directions of the tokens' matches.
    cosines = [0.8, 0.4, 0.8, 0.5] if by_token else [1.2, 0.7]
    overlaps = [0.2, 0.1]  # Of the whole option's words, and of its name's.
    weights = cosines + [0.0] * len(cosines) * (encoded_fields - 1) + overlaps + [0.0] * len(overlaps) * (texts - 1)
    return np.array(weights, np.float32)
