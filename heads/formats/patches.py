"""The `patches` head's format: a vision tower reads the image alone, and the head reads its patches and the words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from turnout.heads.errors import BadRequest, TurnoutError
from turnout.heads.formats.format import Format, Readout
from turnout.heads.formats.image_layouts import ImageLayout, Pixels, TiledLayout
from turnout.heads.formats.options import MAX_OPTIONS
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.images import Asset
from turnout.heads.patches.head import Part, PartAnswer, PatchesHead
from turnout.heads.patches.projection import ImageVectors
from turnout.heads.patches.wordlist import RequestWords
from turnout.heads.questions import QUESTION_TYPES, Question, Request, as_text
from turnout.heads.segments import Passage, Segment, View, every_position

USUAL_PATCHES_ALONG = 32  # For a tower that takes any size.
MAX_PATCHES_ALONG = 128


class SquareImages:
    """Stretches every image to one square, so that all have the same grid of patches. Training and serving share it.

    A tower that takes only tiles of one size gets the square in several, row by row.
    """

    def __init__(self, layout: ImageLayout, size: int | None = None) -> None:
        tile_side = layout.tile_side if isinstance(layout, TiledLayout) else None
        self.size = size or tile_side or USUAL_PATCHES_ALONG * layout.patch_side
        step, largest = tile_side or layout.cell_side, MAX_PATCHES_ALONG * layout.patch_side
        if self.size % step or not 0 < self.size <= largest:
            raise TurnoutError(
                f"--image-size is {self.size}; for this base it must be a multiple of {step}, up to {largest}."
            )
        self.patches_along = self.size // layout.patch_side
        self._layout = layout
        self._view_side = tile_side or self.size
        self._views_along = self.size // self._view_side
        self._reads = every_position(0, (self._view_side // layout.patch_side) ** 2)

    def segments(self, image: Asset) -> list[Segment]:
        """One for each view, with a token for each patch. They keep no pixels, so that many can wait in a queue."""
        along = self._view_side // self._layout.patch_side
        view = partial(
            View,
            image_key=blake2b(image.digest + f"square of {self.size}".encode(), digest_size=16).digest(),
            offset=0,
            rows=along,
            columns=along,
            cut_image=partial(self._cut, image),
        )
        passages = [Passage([0] * along**2, (view(number=number),)) for number in range(self._views_along**2)]
        return [Segment(passage, reads=self._reads) for passage in passages]

    def joined(self, vectors: Sequence[Tensor]) -> Tensor:
        """From the vectors of an image's segments, to [rows, columns, width] for the whole of it."""
        views, along = self._views_along, self.patches_along // self._views_along
        tiled = torch.stack(list(vectors)).view(views, views, along, along, -1)
        return tiled.transpose(1, 2).reshape(self.patches_along, self.patches_along, -1)

    def _cut(self, image: Asset) -> list[Pixels]:
        square = np.array(image.decode().pixels.resize((self.size, self.size), self._layout.resample))
        return [tile for row in np.vsplit(square, self._views_along) for tile in np.hsplit(row, self._views_along)]


def only_image(request: Request, name: str, question: Question) -> Asset:
    images = request.assets_seen_by(question)
    if len(images) != 1:
        raise BadRequest(
            f"questions.{name[:80]}: a decider that is trained on images reads exactly one for each question, and this "
            f"question has {len(images) or 'none'}."
        )
    return images[0]


@dataclass
class _ShownImage:
    """The questions about one image share this, so that it is projected once."""

    segments: list[Segment]
    vectors: ImageVectors | None = None


@dataclass
class _Asked:
    """One question, whose answer is worked out once for both `logits` and `knows_image`."""

    image: _ShownImage
    part: Part
    words: RequestWords
    answer: PartAnswer | None = None


@dataclass(frozen=True, kw_only=True)
class PatchesReadout(Readout):
    asked: _Asked


class PatchesFormat(Format):
    max_options = MAX_OPTIONS
    question_types = tuple(QUESTION_TYPES)
    reads_last_only = False

    def __init__(self, vocabulary: Vocabulary, head: PatchesHead) -> None:
        self.take_images(vocabulary)
        if not isinstance(vocabulary.images, ImageLayout):
            raise vocabulary.images.refusal()
        self.vocabulary = vocabulary
        self.head = head
        self.squares = SquareImages(vocabulary.images, head.image_size)

    def render(self, request: Request) -> Iterator[Readout]:
        self.vocabulary.refuse_if_huge(as_text(request.state))
        shown = cache(lambda image: _ShownImage(self.squares.segments(image)))
        stated = None
        for name, question in request.questions.items():
            if not (part := self.head.part_for(question)):
                raise BadRequest(
                    f"questions.{name[:80]}: this decider was not trained on this question, or on one of its options."
                )
            self.vocabulary.refuse_if_huge(as_text([question.instructions, question.sides]))
            image = shown(only_image(request, name, question))
            words = RequestWords.of(request, question, stated)
            stated = words.stated
            yield PatchesReadout(question, image.segments, asked=_Asked(image, part, words))

    def logits(self, readout: Readout, vectors: Sequence[Tensor], options: Tensor | None) -> Tensor:
        return self._answered(readout, vectors)[0].logits

    def knows_image(self, readout: Readout, vectors: Sequence[Tensor]) -> bool:
        answer, image = self._answered(readout, vectors)
        return not answer.is_unusual and self.head.guard.is_familiar(image.overall.numpy())

    def _answered(self, readout: Readout, vectors: Sequence[Tensor]) -> tuple[PartAnswer, ImageVectors]:
        assert isinstance(readout, PatchesReadout)
        asked, image = readout.asked, readout.asked.image
        image.vectors = image.vectors or self.head.projection(self.squares.joined(vectors))
        asked.answer = asked.answer or asked.part.answer(readout.question, image.vectors, asked.words)
        return asked.answer, image.vectors
