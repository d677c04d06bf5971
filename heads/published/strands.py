"""strands-decider: a pointer head, which scores the end of each option's line against the prompt's last token."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch.nn.functional as F
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor

from turnout.heads.bases.base import BaseCheckpoint, BaseRules
from turnout.heads.bases.files import Source, locate
from turnout.heads.bases.temperatures import Kind, ShippedTemperature, for_each_kind
from turnout.heads.errors import LoadError
from turnout.heads.formats.format import Format, OutputRows, Readout
from turnout.heads.formats.rows import MAX_OPTIONS
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.published.pointer import pointer_logits, pointer_shapes
from turnout.heads.published.reading import adapter_in, checked, first_present, read_tensors
from turnout.heads.published.settings import MakersSettings, Temperature, read_settings
from turnout.heads.questions import Question, Request
from turnout.heads.segments import Segment, last

HEADERS = {
    "noul": "Decide whether the statement is true of the state.",
    "choice": "Select exactly one option.",
    "score": "Rate the state against the ordered levels below (lowest first).",
}
SIDES = {"false": "the statement does not hold for this state", "true": "the statement holds for this state"}
SETTINGS_FILES = ("strands_decider_config.json", "hobson_config.json")  # The second is its older name.


class StrandsSettings(MakersSettings):
    NO_BEARING = (
        "num_slots head_hidden head_dropout torch_dtype head_init kl_frozen_weight ordinal_smoothing lora_r lora_alpha "
        "lora_dropout lora_targets host_embeddings"
    )

    base_model: str
    base_revision: str | None = None
    head_type: Literal["pointer"]
    pointer_dim: PositiveInt = 256
    max_length: PositiveInt = 3072
    temperature: Temperature = 1.0
    temperature_by_kind: dict[Kind, Temperature] | None = None
    use_lora: bool = True
    force_bos: bool = False
    full_weight_targets: list[str] = Field([], max_length=0)

    def by_kind(self) -> dict[Kind, ShippedTemperature]:
        return for_each_kind(self.temperature_by_kind, self.temperature)


class Provenance(BaseModel):
    base_model: str | None = None
    base_model_revision: str | None = None


def claim(source: Source) -> str | None:
    return first_present(source, *SETTINGS_FILES)


def read(source: Source) -> BaseCheckpoint:
    def present(*names: str) -> list[Path]:
        return [source.path / name for name in names if (source.path / name).exists()]

    settings_file = present(*SETTINGS_FILES)[0]
    settings = read_settings(settings_file, StrandsSettings)
    if objections := settings.objections(settings_file):  # Under any rules, and before a backbone is fetched.
        raise LoadError(*objections)
    if len(heads := present("head.safetensors", "slot_head.pt")) != 1:
        raise LoadError(f"{source.name} must have exactly one of head.safetensors and slot_head.pt.")
    origins = (read_settings(path, Provenance) for path in present("provenance.json"))
    revision = next(
        (origin.base_model_revision for origin in origins if origin.base_model == settings.base_model), None
    )
    return BaseCheckpoint(
        source=source,
        weights=locate(settings.base_model, settings.base_revision or revision),
        tokenizer=source.path,
        kind="strands-decider",
        format=partial(StrandsFormat, settings, heads[0]),
        adapter=adapter_in(source, "lora") if settings.use_lora else None,
        files=(settings_file, heads[0]),
        has_lm_head=False,
        window=settings.max_length,
        temperatures=tuple(settings.by_kind().values()),
    )


class StrandsFormat(Format):
    max_options = MAX_OPTIONS
    reads_last_only = False

    def __init__(
        self,
        settings: StrandsSettings,
        head_file: Path,
        rules: BaseRules,
        vocabulary: Vocabulary,
        output_rows: OutputRows,
    ) -> None:
        self.vocabulary = vocabulary
        self._temperatures: dict[str, float] = {
            kind: shipped.under(rules) for kind, shipped in settings.by_kind().items()
        }
        frame, start = vocabulary.own_frame(), vocabulary.tokenizer.bos_token_id
        forced = settings.force_bos and start is not None and frame.opening[:1] != [start]
        self._opening, self._closing = ([start], []) if forced else (frame.opening, frame.closing)
        width = output_rows([0])[0].shape[1]
        shapes = pointer_shapes(settings.pointer_dim, width) | {"norm.weight": (width,), "norm.bias": (width,)}
        self._head = checked(head_file, read_tensors(head_file), shapes)

    def render(self, request: Request) -> Iterator[Readout]:
        words = self.vocabulary.text(f"<state>\n{_text(request.state)}\n</state>\n")
        state = Segment(self._opening + words + self._closing)
        for question in request.questions.values():
            text = f'<question type="{question.type}">\n{HEADERS[question.type]}\n'
            text += f"{_text(question.instructions)}\n<options>\n"
            line_ends = []
            for number, (name, description) in enumerate(_options(question), 1):
                described = " ".join(_text(description).split())
                text += f"{number}. {name} — {described}\n" if described else f"{number}. {name}\n"
                line_ends.append(len(text) - 1)
            tokens, spans = self.vocabulary.text_with_spans(f"{text}</options>\n</question>\n<answer>")
            # An option is read at the last token that lies wholly inside its line.
            covering = [n for n, (start, stop) in enumerate(spans) if start < stop]
            reads = [covering[bisect_right(covering, end, key=lambda n: spans[n][1]) - 1] for end in line_ends]
            yield Readout(question, [Segment(tokens, state, [*((n, n + 1) for n in reads), last(tokens)])])

    def logits(self, readout: Readout, vectors: Sequence[Tensor], options: Tensor | None) -> Tensor:
        head = self._head
        normed = F.layer_norm(vectors[0], vectors[0].shape[1:], head["norm.weight"], head["norm.bias"])
        return pointer_logits(head, normed, self._temperatures[readout.question.type])


def _options(question: Question) -> list[tuple[str, Any]]:
    if question.type == "noul":  # A side that is given as null replaces its default too.
        given: dict[Any, Any] = question.criteria or {}
        return list((SIDES | given).items())
    return list(question.described_outcomes().items())


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return (content or "").strip()
    return json.dumps(content, indent=2, ensure_ascii=False)
