"""Mapika's decider: an ordinary language model that is read at a letter after `Answer: (`."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, FiniteFloat
from torch import Tensor

from turnout.heads.bases.base import BaseCheckpoint, BaseRules
from turnout.heads.bases.files import Source
from turnout.heads.bases.temperatures import Kind, ShippedTemperature, for_each_kind
from turnout.heads.errors import LoadError
from turnout.heads.formats.format import OutcomeWordings, OutputRows, Readout, word_outcomes
from turnout.heads.formats.image_layouts import Resolution
from turnout.heads.formats.rows import MAX_OPTIONS, RowsFormat, row_scores
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.images import replace_references
from turnout.heads.published.prompt_images import MovedImages, PromptImages
from turnout.heads.published.reading import first_present, name_and_description, option_codes
from turnout.heads.published.settings import MakersSettings, Temperature, objections_to_two_way, read_settings
from turnout.heads.questions import Question, Request, as_text
from turnout.heads.segments import Segment, join, last

log = logging.getLogger(__name__)

NARROW = 10  # Up to here a list is tokenised as one text. Past it, each label is put in as its own token.
LONG_ARRAY = 8
LEVEL_NUMBER = re.compile(r"^\s*-?\d+\s*:\s*")  # As in "2: urgent".
RESOLUTION = Resolution(max_pixels=768 * 768)
UNASKED = "Which answer fits the context?"
OUTCOME_WORDINGS: OutcomeWordings = {
    "noul": lambda outcome, side: name_and_description("yes" if outcome == "true" else "no", side),
    "choice": name_and_description,
    "score": lambda level, text: f"{level}: {as_text(text)}",
}

# These releases ship a noul temperature of 0.05 beside their fitted choice and score temperatures, and their model
# cards give all three. Their `version` was not raised, so they are known by the two that they ship.
FITTED: dict[str, dict[Kind, float]] = {
    "decider-4b v3": {"choice": 2.098, "score": 3.152, "noul": 2.795},
    "decider-2b v12": {"choice": 2.465, "score": 2.833, "noul": 3.185},
}


class ByOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    a: FiniteFloat
    b: FiniteFloat
    min: Temperature = 0.05

    def at(self, count: int) -> ShippedTemperature:
        return ShippedTemperature(f"{count} options", max(self.min, self.a + self.b * math.log(max(count, 2))))


class DeciderSettings(MakersSettings):
    # decider-ai 1.10 uses the `schema_first` ones only for that layout, and reads neither limit.
    NO_BEARING = (
        "version base base_model requires max_options max_state_tokens vllm_attention quantization "
        "schema_first_trained temperature_schema_first temperature_schema_first_by_type"
    )

    temperature: Temperature = 1.0
    temperature_by_type: dict[Kind, Temperature] | None = None
    temperature_by_options: ByOptions | None = None
    isolated_levels: bool = False
    neutralize_none: bool = True
    layout: Literal["plain", "chat"] | None = None
    chat_template: bool = False
    schema_first: Literal[False] = False
    images: bool = False  # Whether it has a vision tower, which is in a folder of its own.

    def by_kind(self) -> dict[Kind, ShippedTemperature]:
        own = self.temperature_by_type or {}
        same_release = (
            fitted
            for fitted in FITTED.values()
            if (fitted["choice"], fitted["score"]) == (own.get("choice"), own.get("score"))
        )
        return for_each_kind(own, self.temperature, next(same_release, None))


def claim(source: Source) -> str | None:
    return first_present(source, "decider_config.json")


def read(source: Source) -> BaseCheckpoint:
    path = source.path / "decider_config.json"
    settings = read_settings(path, DeciderSettings)
    if settings.temperature_by_options and settings.temperature_by_type:
        raise LoadError(f"{path} sets both temperature_by_options and temperature_by_type.")
    if settings.layout == "plain" and settings.chat_template:
        raise LoadError(f"{path} sets both the plain layout and chat_template.")
    curve = settings.temperature_by_options  # It rises or falls throughout, so it is lowest at one of its ends.
    return BaseCheckpoint(
        source=source,
        weights=source,
        tokenizer=source.path,
        kind="decider",
        format=partial(DeciderFormat, settings),
        files=(path,),
        temperatures=(curve.at(2), curve.at(MAX_OPTIONS)) if curve else tuple(settings.by_kind().values()),
        objections=settings.objections(path) + objections_to_two_way(source.path / "config.json"),
        tower_source=_vision_folder(source) if settings.images else None,
    )


def _vision_folder(source: Source) -> Source | None:
    """With no network, a cache that has only the text model must still start."""
    try:
        return source.inner("vision")
    except LoadError:
        log.warning("%s will refuse images, since its vision/ folder is not cached and cannot be fetched.", source.name)
        return None


class DeciderFormat(RowsFormat):
    max_images = 4

    def __init__(
        self, settings: DeciderSettings, rules: BaseRules, vocabulary: Vocabulary, output_rows: OutputRows
    ) -> None:
        self.settings, self.rules, self.vocabulary = settings, rules, vocabulary
        self._temperatures = {str(kind): shipped for kind, shipped in settings.by_kind().items()}
        self._labels = option_codes(vocabulary)
        self._rows, self.max_options = output_rows(list(self._labels.values())), len(self._labels)
        self.take_images(vocabulary)
        self._chat_opening: list[int] = []
        self._chat_closing: list[int] = []
        if settings.layout == "chat" or settings.chat_template:
            if vocabulary.tokenizer.chat_template is None:
                raise LoadError("decider_config.json has the chat layout, but the tokenizer has no chat template.")
            before, after = vocabulary.chat_frame(None)
            if after.endswith(("<think>", "<think>\n")):
                after += "</think>\n\n"
            self._chat_opening = vocabulary.markup(before)
            self._chat_closing = vocabulary.markup(after) + vocabulary.text("Answer: (")

    def render(self, request: Request) -> Iterator[Readout]:
        front, text, labels = self._state(request)
        opening = join(*front, self._chat_opening)  # Images go ahead even of a chat template's opening.
        state = Segment(self.vocabulary.text(f"Context:\n{text}"), Segment(opening) if opening else None)
        for given in request.questions.values():
            question = _with_labels(given, labels) if labels else given
            asked = UNASKED if question.instructions in (None, "") else as_text(question.instructions)
            if self._asks_each_level(question):
                levels = (LEVEL_NUMBER.sub("", as_text(level)) for level in question.described_outcomes().values())
                each = (f"{asked}\nProposed answer: {level}\nDoes the proposed answer fit?" for level in levels)
                branches = [self._tokens(text, ["no", "yes"]) for text in each]
            else:
                branches = [self._tokens(asked, word_outcomes(question, OUTCOME_WORDINGS))]
            yield Readout(given, [Segment(tokens, state, [last(tokens)]) for tokens in branches])

    def scores(self, readout: Readout, vectors: Sequence[Tensor]) -> Tensor:
        question = readout.question
        if self._asks_each_level(question):
            return torch.stack([self._read(question, read, 2).log_softmax(0)[1] for read in vectors])
        return self._read(question, vectors[0], question.outcome_count)

    def _state(self, request: Request) -> MovedImages:
        if not request.has_images:
            return MovedImages([], as_text(_indexed(request.state)), {})
        images = PromptImages(request, self.vocabulary, RESOLUTION, self.max_images)
        moved = images.moved_to_front(_indexed(request.state), _image_label)
        images.refuse_in_questions(labelled=moved.labels)
        return moved

    def _asks_each_level(self, question: Question) -> bool:
        """Whether a score is asked as one yes/no question for each level."""
        return question.type == "score" and self.settings.isolated_levels

    def _read(self, question: Question, read: Tensor, count: int) -> Tensor:
        curve = self.settings.temperature_by_options
        temperature = curve.at(count) if curve else self._temperatures[question.type]
        return row_scores(self._rows, read, count) / temperature.under(self.rules)

    def _tokens(self, asked: str, options: list[str]) -> list[int]:
        phrase, heading = self.vocabulary.phrase, f"\n\nQuestion: {asked}\nOptions:"
        if self.settings.neutralize_none:
            options = ["not listed here" if _means_none(text) else text for text in options]
        if len(options) > NARROW:
            labelled = zip(self._labels.values(), options, strict=False)
            listed = [id_ for label, text in labelled for id_ in (*phrase("\n("), label, *phrase(f") {text}"))]
            return [*phrase(heading), *listed, *(self._chat_closing or phrase("\nAnswer: ("))]
        lines = "".join(f"\n({label}) {text}" for label, text in zip(self._labels, options, strict=False))
        if self._chat_closing:
            return [*phrase(heading), *phrase(lines), *self._chat_closing]
        return list(phrase(f"{heading}{lines}\nAnswer: ("))


def _with_labels(question: Question, labels: dict[str, str]) -> Question:
    """A question names one of the state's images as the state does."""
    wording = {"instructions": question.instructions, "criteria": question.criteria}
    return question.model_copy(update=replace_references(wording, labels))


def _image_label(number: int, count: int) -> str:
    return "the image" if count == 1 else f"image {number}"


def _means_none(option: str) -> bool:
    """Early deciders learned these words as a sign to abstain, so their makers reword them."""
    text = option.strip().lower()
    return text.startswith("none of the above") or text in ("none", "n/a", "none of these")


def _indexed(value: Any) -> Any:
    """Each element of a long array says where it stands, so that the model need not count."""
    if isinstance(value, dict):
        return {key: _indexed(inner) for key, inner in value.items()}
    if not isinstance(value, list):
        return value
    items = [_indexed(inner) for inner in value]
    if len(items) < LONG_ARRAY:
        return items
    return [{"_index": n} | (item if isinstance(item, dict) else {"value": item}) for n, item in enumerate(items)]
