"""Telling a state that is like the calibration traffic from one that is not.

A model is often surest of text that is unlike anything it has seen, so its own certainty cannot tell. The guard goes
by the words. Each word and each pair of neighbours has a weight, which is high if it marks this traffic and zero if
the traffic never had it. A field's score is the mean weight. A state is familiar if no field is under its floor.

It holds 32-bit hashes, and no text. training/calibrating/guards.py fits it.
Stored guards depend on how words are split and hashed.
"""

import json
import re
import string
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import not_
from typing import Any, Self
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, model_validator
from pydantic_core import from_json

from turnout.heads.calibration.image_guard import ImageGuard, Vectors
from turnout.heads.questions import Floats, Schema

Hashes = NDArray[np.uint32]

OTHER_FIELDS = 1  # Stands for every field that is too rare to have a floor of its own.
HASH_TYPE, WEIGHT_TYPE = np.dtype("<u4"), np.dtype("<f2")

# Punctuation parts words, and every number becomes 0, since ids and times never come again.
_SEPARATORS = string.punctuation.encode()
_PLAIN_BYTES = bytes.maketrans(_SEPARATORS + string.digits.encode(), b" " * len(_SEPARATORS) + b"0" * 10)
_NUMBER = re.compile(b"00+")
_WIDE_PUNCTUATION = re.compile("[\u00a0-\u00bf\u2000-\u206f\u3000-\u303f\uff01-\uff0f\uff1a-\uff20]")
# Symbols, and the scripts that are written without spaces: Thai, Lao, Myanmar, Khmer, kana and Chinese characters.
ONE_CHARACTER_WORDS = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2190-\u2bff\u3040-\u30ff\u3400-\u9fff\U0001f000-\U0003ffff"
)
_WORDS_OF_ONE_CHARACTER = re.compile(f"([{ONE_CHARACTER_WORDS}])")
_MIXER = np.uint32(0x9E3779B1)  # Odd, so that a product with it loses no bits.


def split_words(text: str) -> list[bytes]:
    if not text.isascii():
        text = " ".join(_WORDS_OF_ONE_CHARACTER.split(_WIDE_PUNCTUATION.sub(" ", text)))
    return _NUMBER.sub(b"0", text.casefold().encode(errors="replace").translate(_PLAIN_BYTES)).split()


def as_structure(state: Any) -> Any:
    """An object and its JSON text are read alike."""
    if isinstance(state, str) and state.startswith(("{", "[")):
        with suppress(ValueError):
            return from_json(state)
    return state


def words_by_field(state: Any) -> dict[int, list[int]]:
    """The hashed words of each field that has any. A field is a path of keys, so the items of an array share theirs."""
    texts: dict[int, list[str]] = defaultdict(list)
    _collect_texts(as_structure(state), 0, texts)
    hashed = {field: list(map(crc32, split_words(" ".join(parts)))) for field, parts in texts.items()}
    return {field: words for field, words in hashed.items() if words}


def _collect_texts(value: Any, field: int, texts: dict[int, list[str]]) -> None:
    if isinstance(value, str):
        texts[field].append(value)
    elif isinstance(value, dict):
        for key, inner in value.items():
            _collect_texts(inner, crc32(f"/{key}".encode(errors="replace"), field), texts)
    elif isinstance(value, list | tuple):
        for inner in value:
            _collect_texts(inner, field, texts)
    elif value is not None:
        texts[field].append(json.dumps(value))


@dataclass(frozen=True)
class WordFeatures:
    """A state's words, with one field after another."""

    fields: list[int]
    lengths: NDArray[np.int64]  # [fields], the words in each.
    words: Hashes  # [words], the same in any field.
    keys: Hashes  # [2, words]: of each word in its field, and of the word with the one before it.

    @classmethod
    def of(cls, words_in: Mapping[int, list[int]], own_fields: Mapping[int, object]) -> "WordFeatures":
        """Fields that are not among `own_fields` are joined into one. There must be at least one word."""
        joined: dict[int, list[int]] = defaultdict(list)
        for field, hashed in words_in.items():
            joined[field if field in own_fields else OTHER_FIELDS] += hashed
        words: list[int] = []
        before: list[int] = []
        for hashed in joined.values():
            words += hashed
            before += [1, *hashed[:-1]]
        lengths = np.array([len(hashed) for hashed in joined.values()])
        hashes = np.array([words, before], dtype=np.uint32)
        in_field = hashes[0] * _MIXER + np.array(list(joined), dtype=np.uint32).repeat(lengths)
        return cls(list(joined), lengths, hashes[0], np.array([in_field, in_field * _MIXER + hashes[1]]))

    def scores(self, weights: NDArray[np.floating]) -> Floats:
        """Each field's mean weight. `weights` has the shape of `keys`."""
        starts = self.lengths.cumsum() - self.lengths
        return np.add.reduceat(weights.sum(0, dtype=np.float64), starts) / self.lengths


class Guard(Schema):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    floors: dict[int, float]  # By field.
    required_fields: list[int]  # Those that the traffic hardly ever left empty.
    empty_is_familiar: bool  # Some traffic has all its content in the questions.
    keys: bytes  # Ascending, as HASH_TYPE.
    weights: bytes  # One for each key, as WEIGHT_TYPE.
    # From format 4, and only where the traffic had images.
    images: ImageGuard | None = Field(default=None, exclude_if=not_)
    requires_image: bool = Field(default=False, exclude_if=not_)

    @model_validator(mode="after")
    def _has_a_weight_for_each_key(self) -> Self:
        keys, weights = self._table
        if len(keys) != len(weights):
            raise ValueError(f"the guard has {len(keys)} keys and {len(weights)} weights")
        return self

    def __eq__(self, other: object) -> bool:
        """pydantic's own would compare the cached arrays too, and fail on them."""
        return isinstance(other, Guard) and self.model_dump() == other.model_dump()

    @cached_property
    def _table(self) -> tuple[Hashes, NDArray[np.float32]]:
        return np.frombuffer(self.keys, HASH_TYPE), np.frombuffer(self.weights, WEIGHT_TYPE).astype(np.float32)

    def is_familiar(self, words_in: Mapping[int, list[int]]) -> bool:
        """`words_in` is from `words_by_field`."""
        if not words_in or not self.keys:
            return not words_in and self.empty_is_familiar
        features, (keys, weights) = WordFeatures.of(words_in, self.floors), self._table
        places = keys.searchsorted(features.keys)
        found = keys.take(places, mode="clip") == features.keys
        return self.admits(features, features.scores(weights.take(places, mode="clip") * found))

    def knows_images(self, looks: Sequence[Vectors]) -> bool:
        """`looks` has `looks_of` each of a request's images."""
        if not looks:
            return not self.requires_image
        return self.images is not None and all(map(self.images.is_familiar, looks))

    def admits(self, features: WordFeatures, scores: Floats) -> bool:
        if not set(self.required_fields).issubset(features.fields):
            return False
        for field, score, length in zip(features.fields, scores.tolist(), features.lengths.tolist(), strict=True):
            if field in self.floors:
                if score < self.floors[field]:
                    return False
            elif 2 * length > len(features.words):  # One more field, such as a time, is no cause for alarm.
                return False
        return True
