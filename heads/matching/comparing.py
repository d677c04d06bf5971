"""How well each option's own text matches a state. This needs no label, so it also serves an option that is new."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from turnout.heads.matching.scorers import Vector
from turnout.heads.matching.words import Words
from turnout.heads.segments import Segment

# These bring each kind of match to where its weight in a blend is about 1.
COSINE_SCALE, OVERLAP_SCALE = 10.0, 3.0
TOKENS_AT_ONCE = 256  # Of the state's, against all the options' tokens. This bounds the memory.

Places = NDArray[np.int64]


@dataclass(frozen=True)
class OptionText:
    name: str
    whole: str  # The name and the description.
    name_segments: list[Segment]  # Empty if there is no description, since the name is then the whole.
    whole_segments: list[Segment]


@dataclass(frozen=True)
class FieldVectors:
    """What the encoder made of one field. Every vector has length 1."""

    pooled: Tensor  # [width]. For a text of several windows, the direction of their mean.
    tokens: Tensor  # [tokens, width]. If tokens are not read, or there are none, this is the pooled vector.

    @classmethod
    def of(cls, windows: Sequence[Tensor]) -> "FieldVectors":
        """`windows` has each segment's reads: its pooled vector, and then its tokens' if they were asked for."""
        if len(windows) == 1:
            unit = F.normalize(windows[0], dim=-1)
            return cls(unit[0], unit[1:] if len(unit) > 1 else unit)
        pooled = F.normalize(F.normalize(torch.stack([reads[0] for reads in windows]), dim=-1).sum(0), dim=0)
        tokens = F.normalize(torch.cat([reads[1:] for reads in windows]), dim=-1)
        return cls(pooled, tokens if len(tokens) else pooled[None])


class _Runs:
    """For each option, some rows of the options' encoding."""

    def __init__(self, rows_by_option: Sequence[Sequence[int]]) -> None:
        self.rows: Places = np.concatenate([np.array(rows, dtype=np.int64) for rows in rows_by_option])
        self.lengths: Places = np.array([len(rows) for rows in rows_by_option])
        self.starts: Places = self.lengths.cumsum() - self.lengths

    def best(self, by_row: Vector) -> Vector:
        """From [..., all rows] to [..., options]."""
        return np.maximum.reduceat(by_row[..., self.rows], self.starts, axis=-1)

    def mean(self, by_row: Vector) -> Vector:
        return (np.add.reduceat(by_row[self.rows], self.starts) / self.lengths).astype(np.float32)


class _StemIndex:
    """Finds the share of each option's words that a text has. Longer words count for more, as they are rarer."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._count = len(texts)
        owners: dict[str, list[int]] = defaultdict(list)
        shares: dict[str, list[float]] = defaultdict(list)
        for option, text in enumerate(texts):
            stems = Words(text).stems
            total = sum(len(stem) ** 2 for stem in stems)
            for stem in stems:
                owners[stem].append(option)
                shares[stem].append(len(stem) ** 2 / total)
        self._by_stem = {stem: (np.array(owners[stem]), np.array(shares[stem], np.float32)) for stem in owners}

    def shares_in(self, text: Words) -> Vector:
        shares = np.zeros(self._count, np.float32)
        for stem in sorted(text.stems & self._by_stem.keys()):  # In order, so that every process adds up the same.
            options, weights = self._by_stem[stem]
            shares[options] += weights
        return shares


class OptionIndex:
    """One list of options, made ready to be compared with any state. The encoding has a row for each of their reads."""

    def __init__(self, options: Sequence[OptionText]) -> None:
        self.segments = [segment for option in options for segment in option.whole_segments + option.name_segments]
        first_rows = iter(accumulate((len(segment.reads) for segment in self.segments), initial=0))
        wholes, names, tokens = [], [], []
        for option in options:
            whole_rows = [next(first_rows) for _ in option.whole_segments]
            wholes.append(whole_rows)
            names.append([next(first_rows) for _ in option.name_segments] or whole_rows)
            windows = zip(whole_rows, option.whole_segments, strict=True)
            token_rows = [row for first, segment in windows for row in range(first + 1, first + len(segment.reads))]
            tokens.append(token_rows or whole_rows)
        self._wholes, self._names, self._tokens = _Runs(wholes), _Runs(names), _Runs(tokens)
        self._name_stems = _StemIndex([option.name for option in options])
        has_descriptions = any(option.name_segments for option in options)
        self._whole_stems = _StemIndex([option.whole for option in options]) if has_descriptions else self._name_stems

    def matches(
        self, encoding: Tensor, encoded: Sequence[FieldVectors], texts: Sequence[Words], by_token: bool
    ) -> Vector:
        """[options, kinds of match], with the kinds in the order of `usual_weights`. `encoding` has unit rows."""
        cosines = []
        for field in encoded:
            by_row = (encoding @ field.pooled).numpy()
            cosines += [self._wholes.best(by_row), self._names.best(by_row)]
            if by_token:
                cosines += self._token_matches(encoding, field.tokens)
        overlaps = []
        for text in texts:
            of_names = self._name_stems.shares_in(text)
            same = self._whole_stems is self._name_stems
            overlaps += [of_names if same else self._whole_stems.shares_in(text), of_names]
        return np.concatenate([np.array(cosines, np.float32) * COSINE_SCALE, np.array(overlaps) * OVERLAP_SCALE]).T

    def _token_matches(self, encoding: Tensor, tokens: Tensor) -> list[Vector]:
        """Late interaction: each token of the state finds its best match in the option, and the other way round."""
        total = np.zeros(len(self._tokens.lengths), np.float32)
        best_by_row = np.full(len(encoding), -math.inf, np.float32)
        for some in tokens.split(TOKENS_AT_ONCE):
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
