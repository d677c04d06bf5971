"""Laya: an encoder reads one question, its options and the state together, and a head scores a marker at each option.

Its makers cut a question, an option or a state that is too long. Here such a request is refused.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, NonNegativeInt, PositiveInt
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from turnout.heads.bases.base import BaseCheckpoint, BaseRules
from turnout.heads.bases.files import Source
from turnout.heads.errors import LoadError, TooManyTokens
from turnout.heads.formats.encoder_texts import EncoderSettings
from turnout.heads.formats.format import Format, OutcomeWordings, OutputRows, Readout, word_outcomes
from turnout.heads.formats.rows import MAX_OPTIONS
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.published.reading import checked, first_present, name_and_description
from turnout.heads.published.settings import MakersSettings, Temperature, read_settings
from turnout.heads.questions import Question, Request, as_text
from turnout.heads.segments import Segment, every_position

SETTINGS_FILE, WEIGHTS_FILE = "rl_agent_config.json", "model.safetensors"
ENCODER = "encoder"  # The folder of its config.json, and the prefix of its tensors.
UNREAD_TENSORS = (ENCODER, "act_head", "temperature")  # The last two have no part in a probability.
KINDS = ("choice", "score", "noul")  # In the order of the kinds' embeddings, and of their temperatures.
SIDES = {"false": "no, the statement does not hold", "true": "yes, the statement holds"}
WORDINGS: OutcomeWordings = {
    "choice": name_and_description,
    "score": lambda level, description: f"level {level}: {as_text(description)}",
    "noul": lambda side, description: f"{side}: {SIDES[side] if description in (None, '') else as_text(description)}",
}
MAX_OPTION_TOKENS = 48
# How the makers share `head_max_len` between a question's instructions and its options.
TOKENS_KEPT_FOR_INSTRUCTIONS, LEAST_INSTRUCTION_TOKENS, LEAST_OPTION_TOKENS = 16, 8, 4
LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 0.5, 5.0  # The makers' code holds each shipped one within these.
HEAD_WIDTH = 64  # Of each of the attention heads in the head's layers.


class LayaSettings(MakersSettings):
    NO_BEARING = (
        "encoder max_prefixes act_costs cost_wrong_act amp_dtype fine_tuned gradient_checkpointing max_tokens_per_batch"
    )

    head_layers: NonNegativeInt
    max_len: PositiveInt = 512
    head_max_len: PositiveInt = 192
    temperature: tuple[Temperature, Temperature, Temperature] = (1.0, 1.0, 1.0)
    temperature_by_options: dict[str, Temperature] = {}  # noqa: RUF012 (pydantic copies it)
    option_layout: Literal["sequential"] = "sequential"

    def temperature_for(self, question: Question) -> float:
        count = question.outcome_count
        size = "2" if count <= 2 else "3-5" if count <= 5 else "6-10" if count <= 10 else "11+"
        of_kind = self.temperature[KINDS.index(question.type)]
        shipped = self.temperature_by_options.get(f"{question.type}:{size}", of_kind)
        return min(max(shipped, LOWEST_TEMPERATURE), HIGHEST_TEMPERATURE)


class EncoderConfig(BaseModel):
    model_type: Literal["modernbert"]
    hidden_size: PositiveInt
    max_position_embeddings: PositiveInt


def claim(source: Source) -> str | None:
    return first_present(source, SETTINGS_FILE)


def read(source: Source) -> BaseCheckpoint:
    settings_file, config_file = source.path / SETTINGS_FILE, source.inner(ENCODER).path / "config.json"
    settings, config = read_settings(settings_file, LayaSettings), read_settings(config_file, EncoderConfig)
    return BaseCheckpoint(
        source=source,
        weights=source,
        backbone_inside=ENCODER,
        tokenizer=source.inner("tokenizer").path,
        kind="Laya",
        format=partial(LayaFormat, settings, config.hidden_size, source.path / WEIGHTS_FILE),
        files=(settings_file, config_file),
        window=settings.max_len,
        objections=settings.objections(settings_file),
        encoder=EncoderSettings(window=config.max_position_embeddings),
    )


class LayaHead(nn.Module):
    """Its parts have the names of the checkpoint's tensors."""

    def __init__(self, width: int, layer_count: int) -> None:
        super().__init__()
        heads = max(1, width // HEAD_WIDTH)
        layers = [
            nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True, norm_first=True)
            for _ in range(layer_count)
        ]
        self.type_emb = nn.Embedding(len(KINDS), width)
        self.head = nn.ModuleDict({"layers": nn.Sequential(*layers)})
        self.scorer = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, hidden: Tensor, kind: int, markers: list[int]) -> Tensor:
        """From one sequence's hidden states, [tokens, width], to a logit for each marker, in float32."""
        of_kind = self.type_emb.weight[kind]
        mixed = self.head["layers"]((hidden.to(of_kind) + of_kind)[None])[0]
        return self.scorer(mixed[markers].float())[:, 0]


@dataclass(frozen=True, kw_only=True)
class LayaReadout(Readout):
    markers: list[int]  # The position of each outcome's mask token.


class LayaFormat(Format):
    max_options = MAX_OPTIONS
    reads_last_only = False
    two_way = True

    def __init__(
        self,
        settings: LayaSettings,
        width: int,
        weights_file: Path,
        rules: BaseRules,
        vocabulary: Vocabulary,
        output_rows: OutputRows,
    ) -> None:
        self.settings, self.vocabulary = settings, vocabulary
        tokenizer = vocabulary.tokenizer
        self._start, self._separator, self._mask = (
            tokenizer.cls_token_id,
            tokenizer.sep_token_id,
            tokenizer.mask_token_id,
        )
        if None in (self._start, self._separator, self._mask):
            raise LoadError("A Laya model's tokenizer must name its cls_token, its sep_token and its mask_token.")
        self._head = _read_head(weights_file, width, settings.head_layers)

    def move_to(self, device: torch.device, dtype: torch.dtype) -> None:
        self._head.to(device)
        self._head.type_emb.to(dtype)
        self._head.head.to(dtype)

    def render(self, request: Request) -> Iterator[Readout]:
        state = self.vocabulary.text(as_text(request.state))
        for name, question in request.questions.items():
            asked = "" if question.instructions is None else as_text(question.instructions)
            instructions = self.vocabulary.phrase(f"{question.type} question: {asked}")
            options = [[self._mask, *self.vocabulary.phrase(f" {text}")] for text in word_outcomes(question, WORDINGS)]
            self._refuse_if_cut(f"questions.{name[:80]}", len(instructions), [len(option) for option in options])
            tokens, markers = [self._start, *instructions, self._separator], []
            for option in options:
                markers.append(len(tokens))
                tokens += option
            tokens += [self._separator, *state, self._separator]
            segment = Segment(tokens, None, every_position(0, len(tokens)), two_way=True)
            yield LayaReadout(question, [segment], markers=markers)

    def logits(self, readout: Readout, vectors: Sequence[Tensor], options: Tensor | None) -> Tensor:
        assert isinstance(readout, LayaReadout)
        scores = self._head(vectors[0], KINDS.index(readout.question.type), readout.markers)
        return scores.cpu() / self.settings.temperature_for(readout.question)

    def _refuse_if_cut(self, place: str, instruction_tokens: int, option_tokens: list[int]) -> None:
        """`option_tokens` count each option's marker."""
        room, longest = self.settings.head_max_len, max(option_tokens)
        if longest - 1 > MAX_OPTION_TOKENS:
            raise TooManyTokens(
                f"{place}: an option is {longest - 1:,} tokens long, with its name; "
                f"this model reads at most {MAX_OPTION_TOKENS}. Shorten it."
            )
        left = room - sum(option_tokens)
        share = max(LEAST_OPTION_TOKENS, (room - TOKENS_KEPT_FOR_INSTRUCTIONS) // len(option_tokens))
        if left < TOKENS_KEPT_FOR_INSTRUCTIONS and longest > share:
            raise TooManyTokens(
                f"{place}: the options come to {sum(option_tokens):,} tokens; this model reads at most "
                f"{room - TOKENS_KEPT_FOR_INSTRUCTIONS:,}. Send fewer options, or shorter ones."
            )
        if instruction_tokens > max(LEAST_INSTRUCTION_TOKENS, left):
            raise TooManyTokens(
                f"{place}: the instructions and the options come to {instruction_tokens + sum(option_tokens):,} "
                f"tokens; this model reads at most {room:,}. Shorten them."
            )


def _read_head(path: Path, width: int, layer_count: int) -> LayaHead:
    try:
        with safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.split(".")[0] not in UNREAD_TENSORS]  # noqa: SIM118
            tensors = {name: file.get_tensor(name).clone() for name in names}  # Copies, so that the file is let go.
    except (OSError, SafetensorError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from None
    with torch.device("meta"):
        head = LayaHead(width, layer_count)
    shapes = {name: tuple(tensor.shape) for name, tensor in head.state_dict().items()}
    head.load_state_dict(checked(path, tensors, shapes), assign=True)
    return head.eval().requires_grad_(False)
