"""A `match` head's weights, and its file. It has a separate part for each question that it learned."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from operator import not_
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from turnout.heads.calibration.keys import digest, listed_texts, question_key
from turnout.heads.errors import LoadError
from turnout.heads.matching.blend import Blend, Evidence
from turnout.heads.matching.comparing import FieldVectors, usual_weights
from turnout.heads.matching.fields import STATE
from turnout.heads.matching.mention_scorer import MentionScorer
from turnout.heads.matching.scorers import ExampleScorer, NGrams, NGramScorer, Space, Vector
from turnout.heads.questions import Question, Schema

T = TypeVar("T")
LAYOUTS_KEY = "layouts"  # In the file's metadata.


def question_keys(question: Question) -> list[str]:
    """The keys under which a head may have a part for this question, the most particular first.

    They stand for its wording with a noul's criteria, for its wording, and for any question of its type.
    """
    wording = question_key(question)
    with_criteria = [] if question.lists_outcomes else [digest(wording + listed_texts(question)[0])]
    return [*with_criteria, wording, question.type]


class Layout(Schema):
    """How one question's requests are read."""

    key: str  # One of `question_keys`.
    fields: list[str]  # Their words are read apart. The likeliest to matter come first.
    with_letters: bool  # Whether runs of letters are read too.
    encoded_fields: list[str]  # Those that the encoder reads, the most telling first.
    by_token: bool  # Whether options are also compared with the state token by token.
    columns: list[str]  # Digests of the outcomes that the cases listed. One more column is for "none is right".
    # From folder version 5. Such a part has no `Scorers`, and the encoder reads nothing for it.
    mentions_only: bool = Field(default=False, exclude_if=not_)

    @cached_property
    def _column_of(self) -> dict[str, int]:
        return {outcome: column for column, outcome in enumerate(self.columns)}

    def texts_to_encode(self, texts: Sequence[str]) -> list[str]:
        """Of those that `arrange` gives. A state with none of the encoded fields has its likeliest other one read."""
        chosen = [texts[self.fields.index(name)] for name in self.encoded_fields]
        if not any(chosen):
            chosen[0] = next(filter(None, texts), "")
        return chosen

    def columns_of(self, outcomes: Sequence[str]) -> NDArray[np.int64]:
        """-1 for an outcome that has none."""
        return np.array([self._column_of.get(digest(outcome), -1) for outcome in outcomes])


@dataclass(frozen=True)
class Scorers:
    shares: Vector  # [columns]: each one's share of the labels.
    ngrams: NGramScorer
    space: Space
    examples: ExampleScorer

    def estimates(self, ngrams: NGrams, encoded: Sequence[FieldVectors]) -> Vector:
        """[scorers, columns]"""
        (point,), (half_square,) = self.space.locate(np.concatenate([field.pooled for field in encoded])[None])
        return np.array([self.ngrams.scores(ngrams), self.examples.scores(point, half_square)]) + self.shares


@dataclass(frozen=True)
class QuestionHead:
    layout: Layout
    blend: Blend
    scorers: Scorers | None  # None if it has seen no label, or goes by mentions alone.
    mentions: MentionScorer | None = None  # If it has one, its scores are the last kind of match.

    def logits(
        self,
        question: Question,
        columns: NDArray[np.int64],
        matches: Vector,
        ngrams: NGrams | None,
        encoded: Sequence[FieldVectors],
    ) -> Vector:
        if self.scorers is None or ngrams is None:
            return matches @ self.blend.for_new
        estimates = self.scorers.estimates(ngrams, encoded)
        return self.blend.logits(Evidence.of(question, matches, estimates, self.scorers.shares, columns))


def in_int8(part: QuestionHead) -> QuestionHead:
    if part.scorers is None:
        return part
    return replace(part, scorers=replace(part.scorers, examples=part.scorers.examples.in_int8()))


def untrained_head() -> list[QuestionHead]:
    """It answers any choice by how well the options match the state."""
    layout = Layout(key="choice", fields=[STATE], with_letters=False, encoded_fields=[STATE], by_token=True, columns=[])
    nothing = np.zeros(0, np.float32)
    return [QuestionHead(layout, Blend(usual_weights(1, 1, by_token=True), nothing, nothing), None)]


def write_head(parts: Sequence[QuestionHead], path: Path) -> None:
    arrays = {}
    for number, part in enumerate(parts):
        groups: dict[str, Any] = {"blend": part.blend}
        if scorers := part.scorers:
            arrays[f"{number}.shares"] = scorers.shares
            groups |= {"ngrams": scorers.ngrams, "space": scorers.space, "examples": scorers.examples}
        if part.mentions:
            groups["mentions"] = part.mentions
        for name, group in groups.items():
            arrays |= {f"{number}.{name}.{field.name}": getattr(group, field.name) for field in fields(group)}
    layouts = TypeAdapter(list[Layout]).dump_json([part.layout for part in parts]).decode()
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path, {LAYOUTS_KEY: layouts})


def read_head(path: Path) -> list[QuestionHead]:
    try:
        with safe_open(path, "numpy") as file:
            layouts = TypeAdapter(list[Layout]).validate_json((file.metadata() or {})[LAYOUTS_KEY])
            return [_read_part(file, number, layout) for number, layout in enumerate(layouts)]
    except (KeyError, SafetensorError, ValidationError) as error:
        raise LoadError(f"Cannot load {path}: {error}") from None


def _read_part(file: Any, number: int, layout: Layout) -> QuestionHead:
    def group(kind: type[T], name: str) -> T:
        return kind(*(file.get_tensor(f"{number}.{name}.{field.name}") for field in fields(kind)))  # type: ignore[arg-type]

    if layout.mentions_only:
        return QuestionHead(layout, group(Blend, "blend"), None, group(MentionScorer, "mentions"))
    shares = file.get_tensor(f"{number}.shares")
    scorers = Scorers(shares, group(NGramScorer, "ngrams"), group(Space, "space"), group(ExampleScorer, "examples"))
    has_mentions = f"{number}.mentions.keys" in file.keys()  # noqa: SIM118 (it is not a dict)
    return QuestionHead(
        layout, group(Blend, "blend"), scorers, group(MentionScorer, "mentions") if has_mentions else None
    )
