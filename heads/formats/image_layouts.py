"""How each family of vision models resizes an image, cuts it into views, and writes it in a prompt.

The sizes and the pixels are those of transformers' Pillow-based processors, and the tests hold them to that. They are
worked out here so that a prompt needs only an image's size, and so that pixels stay bytes until they are on the device.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from turnout.heads.errors import BadRequest
from turnout.heads.images import DecodedImage
from turnout.heads.questions import Schema
from turnout.heads.segments import Passage, Region, View, join

Pixels = NDArray[np.uint8]  # [height, width, 3]
Markup = Callable[[str], Sequence[int]]  # From text in which control tokens count, to tokens.


class Resolution(Schema):
    """Bounds on the pixels that an image is resized to. None leaves a bound to the model's own processor."""

    max_pixels: PositiveInt | None = None
    min_pixels: PositiveInt | None = None


# A screenshot of 1920 by 1080 keeps at least four fifths of its width, so its small text stays legible.
DEFAULT_RESOLUTION = Resolution(max_pixels=1_638_400)


class Size(NamedTuple):
    """In pixels, in Pillow's order."""

    width: int
    height: int


@dataclass(frozen=True, kw_only=True)
class ImageLayout(ABC):
    """The fields are a model's processor settings."""

    resample: int  # One of Pillow's filters.
    # A tower takes `(pixel * rescale_factor - mean) / std`, with a mean and a deviation for each colour.
    rescale_factor: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    patch_side: int  # In pixels. A patch is one of the tower's own tokens.
    merged_side: int  # In patches: the side of the square that becomes one of the language model's tokens.

    @property
    def cell_side(self) -> int:
        """In pixels, for one of the language model's tokens."""
        return self.patch_side * self.merged_side

    @property
    @abstractmethod
    def control_tokens(self) -> tuple[str, ...]:
        """Those that a tokenizer must have."""

    @abstractmethod
    def passage(self, image: DecodedImage, resolution: Resolution, markup: Markup) -> Passage:
        """The image's tokens, with the markers around them. It reads only the image's size and digest."""

    def _image_key(self, image: DecodedImage, sizes: Sequence[Size]) -> bytes:
        return blake2b(image.digest + repr((self, sizes)).encode(), digest_size=16).digest()


@dataclass(frozen=True, kw_only=True)
class QwenLayout(ImageLayout):
    """Qwen3.5 takes an image as one view of about its own shape."""

    START, CELL, END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
    MAX_ASPECT_RATIO = 200

    min_pixels: int
    max_pixels: int

    @property
    def control_tokens(self) -> tuple[str, ...]:
        return self.START, self.CELL, self.END

    def passage(self, image: DecodedImage, resolution: Resolution, markup: Markup) -> Passage:
        size = self._resized(Size(*image.pixels.size), resolution)
        view = View(
            image_key=self._image_key(image, [size]),
            number=0,
            offset=0,
            rows=size.height // self.cell_side,
            columns=size.width // self.cell_side,
            has_grid_positions=True,
            cut_image=partial(self._cut, image, size),
        )
        return join(markup(self.START), _cells(view, markup(self.CELL)), markup(self.END))

    def _resized(self, size: Size, resolution: Resolution) -> Size:
        """Whole cells on each side: the nearest number, unless the area would then be out of bounds."""
        if max(size) > self.MAX_ASPECT_RATIO * min(size):
            raise BadRequest(
                f"An image is {size.width:,} by {size.height:,} pixels. This model takes none that is more than "
                f"{self.MAX_ASPECT_RATIO} times as long as it is wide. Crop it."
            )
        most, least = resolution.max_pixels or self.max_pixels, resolution.min_pixels or self.min_pixels
        cell, area = self.cell_side, size.width * size.height
        cells = [round(side / cell) for side in size]
        if math.prod(cells) * cell**2 > most:
            shrink = math.sqrt(area / most)
            cells = [max(1, math.floor(side / shrink / cell)) for side in size]
        elif math.prod(cells) * cell**2 < least:
            grow = math.sqrt(least / area)
            cells = [math.ceil(side * grow / cell) for side in size]
        # A side under half a cell rounds to none, and is then grown above, since `least` is positive.
        return Size(*(count * cell for count in cells))

    def _cut(self, image: DecodedImage, size: Size) -> list[Pixels]:
        return [np.array(image.pixels.resize(size, self.resample))]


@dataclass(frozen=True, kw_only=True)
class TiledLayout(ImageLayout):
    """SmolVLM and Idefics3 take square tiles, row by row, and then the whole image squeezed into one more.

    An image that fills only one tile has just that last view. Their own processor enlarges every image to the most
    tiles. Here an image gets no more than it needs, unless `Resolution.min_pixels` asks for more.
    """

    EDGE, CELL, WHOLE = "<fake_token_around_image>", "<image>", "<global-img>"
    LEAST_SCALE = 3 / 4  # An image is shrunk this far before it gets another tile along its longer side.

    tile_side: int  # In pixels.
    most_tiles_along: int  # Along an image's longer side.

    @property
    def control_tokens(self) -> tuple[str, ...]:
        return self.EDGE, self.CELL

    def passage(self, image: DecodedImage, resolution: Resolution, markup: Markup) -> Passage:
        size = Size(*image.pixels.size)
        scaled, tiled = self._sizes(size, self.tiles_along(size, resolution))
        tile_rows, tile_columns = tiled.height // self.tile_side, tiled.width // self.tile_side
        cells_along = self.tile_side // self.cell_side
        new_view = partial(
            View,
            image_key=self._image_key(image, [scaled, tiled]),
            offset=0,
            rows=cells_along,
            columns=cells_along,
            cut_image=partial(self._cut, image, scaled, tiled),
        )
        cell = markup(self.CELL)
        parts: list[Sequence[int] | Passage] = []
        tile_count = tile_rows * tile_columns if tile_rows * tile_columns > 1 else 0
        for number in range(tile_count):
            row, column = divmod(number, tile_columns)
            line_break = "\n" if row and not column else ""
            region = Region(row / tile_rows, (row + 1) / tile_rows, column / tile_columns, (column + 1) / tile_columns)
            parts.append(markup(f"{line_break}{self.EDGE}<row_{row + 1}_col_{column + 1}>"))
            parts.append(_cells(new_view(number=number, region=region), cell))
        blank_line = "\n\n" if tile_count else ""
        parts += [markup(blank_line + self.EDGE + self.WHOLE), _cells(new_view(number=tile_count), cell)]
        return join(*parts, markup(self.EDGE))

    def tiles_along(self, size: Size, resolution: Resolution) -> int:
        """How many tiles the image's longer side gets. One is allowed whatever the bounds."""

        def area(tiles_along: int) -> int:
            return math.prod(self._sizes(size, tiles_along)[1])

        chosen = min(math.ceil(self.LEAST_SCALE * max(size) / self.tile_side), self.most_tiles_along)
        while resolution.min_pixels and chosen < self.most_tiles_along and area(chosen) < resolution.min_pixels:
            chosen += 1
        while resolution.max_pixels and chosen > 1 and area(chosen) > resolution.max_pixels:
            chosen -= 1
        return chosen

    def _sizes(self, size: Size, tiles_along: int) -> tuple[Size, Size]:
        """It is resized twice: in its own shape, to an even shorter side, and then stretched to whole tiles."""
        longer = tiles_along * self.tile_side
        shorter = _shorter_side(size, longer)
        shorter = max(1, shorter + shorter % 2)
        is_wide = size.width >= size.height
        scaled = Size(longer, shorter) if is_wide else Size(shorter, longer)
        stretched = math.ceil(max(1, _shorter_side(scaled, longer)) / self.tile_side) * self.tile_side
        return scaled, Size(longer, stretched) if is_wide else Size(stretched, longer)

    def _cut(self, image: DecodedImage, scaled: Size, tiled: Size) -> list[Pixels]:
        side = self.tile_side
        stretched = image.pixels.resize(scaled, self.resample).resize(tiled, self.resample)
        whole = np.array(stretched.resize((side, side), self.resample))
        if tiled == (side, side):
            return [whole]
        pixels = np.array(stretched)
        corners = [(top, left) for top in range(0, tiled.height, side) for left in range(0, tiled.width, side)]
        return [*(pixels[top : top + side, left : left + side] for top, left in corners), whole]


def _shorter_side(size: Size, longer_side: int) -> int:
    """Of an image of this shape whose longer side is given. The order of operations decides how it rounds."""
    aspect_ratio = size.width / size.height
    return int(longer_side / aspect_ratio if size.width >= size.height else longer_side * aspect_ratio)


def _cells(view: View, cell_token: Sequence[int]) -> Passage:
    return Passage(list(cell_token) * view.token_count, (view,))
