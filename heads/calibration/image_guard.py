"""Telling an image that is like the calibration traffic from one that is not, by how near its vector is to theirs.

Any decider can use the vector of `looks_of`, which needs no model. A `patches` head also has one from its tower.
training/calibrating/image_guards.py fits the guard. Stored guards depend on how `looks_of` is worked out.
"""

from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, model_validator

from turnout.heads.images import DecodedImage
from turnout.heads.questions import Schema

Vectors = NDArray[np.float32]
STORED_TYPE = np.dtype("<f2")
NEIGHBOURS = 3  # With only the nearest, one stray image among the cases would let in all that are like it.

THUMBNAIL_SIDE = 128
BOX_FILTER = 4  # Pillow's number for it.
COLOUR_QUANTILES = (0.02, 0.25, 0.5, 0.75, 0.98)
DETAIL_STEPS = (1, 4, 16)  # In the thumbnail's pixels.
DETAIL_FLOOR, DETAIL_WEIGHT = 0.002, 0.25


def looks_of(image: DecodedImage) -> Vectors:
    """Which colours an image has, and how much fine and coarse detail. Nothing in it can be recovered from these."""
    thumbnail = image.pixels.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), BOX_FILTER).convert("YCbCr")
    pixels = np.asarray(thumbnail, np.float32) / 255
    colours = np.quantile(pixels.reshape(-1, 3), COLOUR_QUANTILES, axis=0)
    light = pixels[..., 0]
    details = [
        np.abs(light[step:] - light[:-step]).mean() + np.abs(light[:, step:] - light[:, :-step]).mean()
        for step in DETAIL_STEPS
    ]
    return np.concatenate([colours.ravel(), DETAIL_WEIGHT * np.log(np.add(details, DETAIL_FLOOR))], dtype=np.float32)


def remoteness(distances: Vectors) -> Vectors:
    """The mean of the few least distances along the last axis."""
    return np.sort(distances, -1)[..., :NEIGHBOURS].mean(-1)


class ImageGuard(Schema):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    width: int = Field(gt=0)
    examples: bytes  # The vectors of some of the traffic's images, as STORED_TYPE.
    max_remoteness: float

    @model_validator(mode="after")
    def _has_examples(self) -> Self:
        if not len(self._examples):
            raise ValueError("the guard has no examples")
        return self

    @cached_property
    def _examples(self) -> Vectors:
        return np.frombuffer(self.examples, STORED_TYPE).astype(np.float32).reshape(-1, self.width)

    def __eq__(self, other: object) -> bool:
        """pydantic's own would compare the cached arrays."""
        return isinstance(other, ImageGuard) and self.model_dump() == other.model_dump()

    def is_familiar(self, vector: Vectors) -> bool:
        return bool(remoteness(np.linalg.norm(self._examples - vector, axis=1)) <= self.max_remoteness)
