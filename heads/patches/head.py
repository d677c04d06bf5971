"""A `patches` head's weights, and its file. One part places all its boxes, and each other question has its own."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from turnout.heads.calibration.image_guard import ImageGuard
from turnout.heads.calibration.keys import digest
from turnout.heads.errors import LoadError
from turnout.heads.matching.head import question_keys
from turnout.heads.patches.locator import SIGN_COUNT, SUPPORT, Locator, settle
from turnout.heads.patches.projection import ImageVectors, Projection
from turnout.heads.patches.scorer import Scorer
from turnout.heads.patches.wordlist import RequestWords, Wordlist
from turnout.heads.questions import Question, Schema, box_logits

LAYOUT_KEY = "layout"  # In the file's metadata.
BOXES = "box"  # The key of the part for boxes. It is among the `question_keys` of every box.


class PartLayout(Schema):
    key: str  # One of `question_keys`.
    words: Wordlist
    columns: tuple[str, ...] = ()  # Digests of the outcomes that the cases listed.
    has_none: bool = False  # Whether one more column is for "no option is right".

    @property
    def column_count(self) -> int:
        return len(self.columns) + self.has_none

    def columns_of(self, question: Question) -> list[int] | None:
        """In the order of its logits. None if it has an outcome that no case listed."""
        place_of = {outcome: place for place, outcome in enumerate(self.columns)}
        places = [place_of.get(digest(outcome), -1) for outcome in question.outcomes]
        return None if -1 in places else places + [len(self.columns)] * self.has_none


class HeadLayout(Schema):
    image_size: PositiveInt  # Every image is stretched to a square with a side of this many pixels.
    width: PositiveInt  # Of a patch's vector, once it is shortened.
    guard: ImageGuard  # On `ImageVectors.overall`.
    parts: list[PartLayout]


class PartAnswer(NamedTuple):
    logits: Tensor
    is_unusual: bool  # If so, too few cases were like this one to say how often the part is right on it.


class BoxPart(nn.Module):
    """Its cases all had their target, so its confidence knows nothing of one that is absent.

    The vote is then split among other things, though, and so an answer with less than `least_support` is unusual.
    """

    least_support: Tensor

    def __init__(self, layout: PartLayout, width: int) -> None:
        super().__init__()
        self.layout = layout
        self.locator = Locator(layout.words.width, width)
        self.confidence = nn.Linear(SIGN_COUNT + 1, 1)  # The last sign is whether the question has a new word.
        self.register_buffer("least_support", torch.zeros(()))

    def can_answer(self, question: Question) -> bool:
        return True

    def answer(self, question: Question, image: ImageVectors, words: RequestWords) -> PartAnswer:
        edges, signs = settle(self.locator(image.patches[None], self.layout.words.vector(words)[None]))
        return self.answer_from(edges[0], self.all_signs(signs[0], words), words)

    def all_signs(self, signs: Tensor, words: RequestWords) -> Tensor:
        return torch.cat([signs, signs.new_tensor([self.layout.words.has_new_words(words)])])

    def answer_from(self, edges: Tensor, all_signs: Tensor, words: RequestWords) -> PartAnswer:
        confidence = float(self.confidence(all_signs).double().sigmoid())
        is_unusual = bool(all_signs[SUPPORT] < self.least_support) or self.layout.words.is_surprised_by(words)
        return PartAnswer(torch.tensor(box_logits(edges.tolist(), confidence)), is_unusual)


class OutcomesPart(nn.Module):
    """It blends a scorer of the image as a whole with one of its patches."""

    blend: Tensor

    def __init__(self, layout: PartLayout, width: int, tower_width: int) -> None:
        super().__init__()
        self.layout = layout
        self.of_whole = Scorer(layout.words.width, layout.column_count, tower_width)
        self.of_patches = Scorer(layout.words.width, layout.column_count, width)
        self.register_buffer("blend", torch.zeros(2))

    def can_answer(self, question: Question) -> bool:
        return self.layout.columns_of(question) is not None

    def answer(self, question: Question, image: ImageVectors, words: RequestWords) -> PartAnswer:
        vector = self.layout.words.vector(words)[None]
        scores = self.blend[0] * self.of_whole(image.overall[None, None], vector)
        if self.blend[1]:
            scores += self.blend[1] * self.of_patches(image.patches.flatten(0, 1)[None], vector)
        return PartAnswer(scores[0, 0, self.layout.columns_of(question)], self.layout.words.is_surprised_by(words))


Part = BoxPart | OutcomesPart


class PatchesHead(nn.Module):
    def __init__(self, image_size: int, projection: Projection, guard: ImageGuard, parts: Sequence[Part]) -> None:
        super().__init__()
        self.image_size = image_size
        self.projection = projection
        self.guard = guard
        self.parts = nn.ModuleList(parts)
        self._by_key = {part.layout.key: part for part in parts}

    def part_for(self, question: Question) -> Part | None:
        parts = (self._by_key.get(key) for key in question_keys(question))
        return next((part for part in parts if part and part.can_answer(question)), None)

    def write(self, path: Path) -> None:
        layout = HeadLayout(
            image_size=self.image_size,
            width=self.projection.directions.shape[1],
            guard=self.guard,
            parts=[part.layout for part in self._by_key.values()],
        )
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()}
        save_file(tensors, path, {LAYOUT_KEY: layout.model_dump_json()})

    @classmethod
    def read(cls, path: Path, tower_width: int) -> "PatchesHead":
        layout = read_layout(path)
        parts = [
            BoxPart(part, layout.width) if part.key == BOXES else OutcomesPart(part, layout.width, tower_width)
            for part in layout.parts
        ]
        head = cls(layout.image_size, Projection(tower_width, layout.width), layout.guard, parts)
        try:
            head.load_state_dict(load_file(path))
        except (RuntimeError, SafetensorError) as error:
            raise LoadError(f"Cannot load {path}: {error}") from None
        return head.eval().requires_grad_(False)


def read_layout(path: Path) -> HeadLayout:
    try:
        with safe_open(path, "pt") as file:
            return HeadLayout.model_validate_json((file.metadata() or {})[LAYOUT_KEY])
    except (KeyError, SafetensorError, ValidationError) as error:
        raise LoadError(f"Cannot load {path}: {error}") from None
