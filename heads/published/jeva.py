"""Jeva: the request and each option are encoded apart, and a small stack lets the request attend to the options."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from turnout.heads.bases.base import BaseCheckpoint, BaseRules
from turnout.heads.bases.files import Source, locate
from turnout.heads.errors import LoadError
from turnout.heads.formats.format import Format, OutcomeWordings, OutputRows, Readout, word_outcomes
from turnout.heads.formats.options import MAX_OPTIONS, OptionLists
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.published.reading import adapter_in, checked, name_and_description, read_tensors
from turnout.heads.published.settings import MakersSettings, read_settings
from turnout.heads.questions import Question, Request, as_text
from turnout.heads.segments import Segment, last

OUTCOME_WORDINGS: OutcomeWordings = {
    "noul": name_and_description,
    "choice": name_and_description,
    "score": lambda _, level: as_text(level),
}


class ModelSettings(MakersSettings):
    NO_BEARING = (
        "trust_remote_code local_files_only decision_dropout decision_zero_init_ffn gradient_checkpointing torch_dtype "
        "tau_set_init tau_dec_init tau_cov_init alpha_over_tau_init coverage_bias_init head_path lora"
    )

    backbone: str = "Qwen/Qwen3.5-4B"
    tokenizer_path: str | None = None
    adapter_path: str | None = None
    tune_mode: Literal["lora", "frozen", "full"] = "lora"
    pooling: Literal["last"] = "last"
    decision_arch: Literal["matrix_stack"] = "matrix_stack"
    projection_dim: PositiveInt = 768
    decision_depth: PositiveInt = 1
    decision_num_heads: PositiveInt = 8
    decision_ffn_ratio: float = 4.0
    decision_final_norm: bool = False
    normalize_state: bool = False
    min_temperature: float = 1e-4


class DataSettings(BaseModel):
    """Its other keys describe training, and its makers' loader drops them."""

    max_state_length: PositiveInt = 9000
    max_option_length: PositiveInt = 8192


class JevaSettings(MakersSettings):
    NO_BEARING = "output_dir run_name seed"

    model: ModelSettings
    data: DataSettings = DataSettings()

    def unknown_keys(self) -> Iterator[str]:
        """The file is a training run's too. Its makers' loader drops every section but `model` and `data`."""
        other_sections = {key for key, value in (self.model_extra or {}).items() if isinstance(value, dict)}
        return (key for key in super().unknown_keys() if key not in other_sections)


def claim(source: Source) -> str | None:
    """config.yaml is a common name, so it counts only beside the head, or with the head's settings in it."""
    path = source.path / "config.yaml"
    if path.exists() and ((source.path / "head.pt").exists() or b"decision_" in path.read_bytes()):
        return path.name
    return None


def read(source: Source) -> BaseCheckpoint:
    settings_file, head_file = source.path / "config.yaml", source.path / "head.pt"
    settings = read_settings(settings_file, JevaSettings)
    model, adapter = settings.model, None
    if any(model.unknown_keys()):  # Under any rules, and before a backbone is fetched.
        raise LoadError(*settings.objections(settings_file))
    weights = source.inner("backbone_full")
    if not weights.path.is_dir():
        inside = not Path(model.backbone).is_absolute() and source.inner(model.backbone).path.is_dir()
        weights = source.inner(model.backbone) if inside else locate(model.backbone)
        if source.inner("backbone_adapter").path.is_dir():
            adapter = adapter_in(source, "backbone_adapter")
        elif model.tune_mode == "lora":
            adapter = adapter_in(source, model.adapter_path or "backbone_adapter")
    tokenizer = source.inner("tokenizer").path
    if not tokenizer.is_dir():
        tokenizer = source.inner(model.tokenizer_path).path if model.tokenizer_path else weights.path
    return BaseCheckpoint(
        source=source,
        weights=weights,
        tokenizer=tokenizer,
        kind="Jeva",
        format=partial(JevaFormat, settings, head_file),
        adapter=adapter,
        files=(settings_file, head_file),
        has_lm_head=False,
        window=settings.data.max_state_length,
        objections=settings.objections(settings_file),
    )


class JevaFormat(Format):
    """Its taus are no shipped temperatures: they are trained with the head, and scale products of unit vectors."""

    max_options = MAX_OPTIONS

    def __init__(
        self, settings: JevaSettings, head_file: Path, rules: BaseRules, vocabulary: Vocabulary, output_rows: OutputRows
    ) -> None:
        self.vocabulary, self.model = vocabulary, settings.model
        vocabulary.check_cut("\nState", ":\nx")
        self._frame = vocabulary.own_frame()
        self._lists = OptionLists(min(settings.data.max_option_length, vocabulary.max_tokens))
        tensors = read_tensors(head_file)
        if (architecture := tensors.pop("decision_arch", "matrix_stack")) != "matrix_stack":
            raise LoadError(f"{head_file} has the decision_arch {architecture!r}, which is not implemented.")
        self._tensors = checked(head_file, tensors, head_shapes(self.model, output_rows([0])[0].shape[1]))

    def render(self, request: Request) -> Iterator[Readout]:
        state = request.state
        text = state if isinstance(state, str) else json.dumps(state, ensure_ascii=False, sort_keys=True)
        tokens = self.vocabulary.text(f":\n{text}") + self._frame.closing
        for question in request.questions.values():
            # The question comes first, so it is cached across requests, and each question reads the state again.
            asked = f"Decision type: {question.type}\nQuestion: {as_text(question.instructions or '')}\nState"
            trunk = Segment([*self._frame.opening, *self.vocabulary.phrase(asked)])
            options = self._lists.get([question.type, question.criteria], self._option_segments(question))
            yield Readout(question, [Segment(tokens, trunk, [last(tokens)])], options)

    def encode_options(self, vectors: Tensor) -> Tensor:
        """[1 + 2 * blocks, options, width]: the unit vectors, then each block's keys and values."""
        units = F.normalize(self._linear("option_proj", vectors), dim=-1)
        parts = [units]
        for block in self._blocks():
            parts += [self._unit_heads(self._linear(f"{block}.k_proj", units)).flatten(-2)]
            parts += [self._linear(f"{block}.v_proj", units)]
        return torch.stack(parts)

    def logits(self, readout: Readout, vectors: Sequence[Tensor], options: Tensor | None) -> Tensor:
        assert options is not None
        model, share = self.model, 1 / math.sqrt(self.model.decision_depth)
        state = self._linear("context_proj", vectors[0][0])
        state = F.normalize(state, dim=-1) if model.normalize_state else state
        by_head = options[1:].unflatten(-1, (model.decision_num_heads, -1))
        for block, keys, values in zip(self._blocks(), by_head[::2], by_head[1::2], strict=True):
            tau, query = self._tau(f"{block}.tau_set"), self._unit_heads(self._linear(f"{block}.q_proj", state))
            weights = ((keys * query).sum(-1, keepdim=True) / tau).softmax(0)
            message = self._linear(f"{block}.o_proj", (weights * values).sum(0).flatten())
            state = state + share * tau * self._tensors[f"{block}.gamma"].sigmoid() * message
            if model.decision_ffn_ratio > 0:
                normed = self._norm(f"{block}.ffn_norm", state)
                gate, up = (self._linear(f"{block}.ffn.{name}_proj", normed) for name in ("gate", "up"))
                state = state + share * self._linear(f"{block}.ffn.down_proj", F.silu(gate) * up)
        scores = options[0] @ (self._norm("core.final_norm", state) if model.decision_final_norm else state)
        logits = scores / self._tau("core.tau_dec")
        if not readout.question.has_options:
            return logits
        # Against all the options together, this logit has the odds of Jeva's null output.
        coverage = (scores.max() - self._tensors["core.coverage_bias"]) / self._tau("core.tau_cov")
        return torch.cat([logits, (logits.logsumexp(0) - coverage)[None]])

    def _option_segments(self, question: Question) -> Iterator[Segment]:
        for text in word_outcomes(question, OUTCOME_WORDINGS):
            words = self.vocabulary.text(f"Option for {question.type}: {text}")
            tokens = self._frame.opening + words + self._frame.closing
            yield Segment(tokens, None, [last(tokens)])

    def _blocks(self) -> list[str]:
        return [f"core.blocks.{n}" for n in range(self.model.decision_depth)]

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self._tensors[f"{name}.weight"])

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape, self._tensors[f"{name}.weight"], 1e-6)

    def _tau(self, name: str) -> Tensor:
        return self.model.min_temperature + F.softplus(self._tensors[f"{name}.raw"])

    def _unit_heads(self, x: Tensor) -> Tensor:
        return F.normalize(x.unflatten(-1, (self.model.decision_num_heads, -1)), dim=-1)


def head_shapes(model: ModelSettings, width: int) -> dict[str, tuple[int, ...]]:
    size, inner = model.projection_dim, round(model.projection_dim * model.decision_ffn_ratio)
    block: dict[str, tuple[int, ...]] = {f"{name}_proj.weight": (size, size) for name in "qkvo"}
    block |= {"tau_set.raw": (), "gamma": ()}
    if model.decision_ffn_ratio > 0:
        block |= {"ffn.gate_proj.weight": (inner, size), "ffn.up_proj.weight": (inner, size)}
        block |= {"ffn.down_proj.weight": (size, inner), "ffn_norm.weight": (size,)}
    return {
        "context_proj.weight": (size, width),
        "option_proj.weight": (size, width),
        **{f"core.{name}": () for name in ("tau_dec.raw", "tau_cov.raw", "coverage_bias")},
        **({"core.final_norm.weight": (size,)} if model.decision_final_norm else {}),
        **{f"core.blocks.{n}.{name}": shape for n in range(model.decision_depth) for name, shape in block.items()},
    }
