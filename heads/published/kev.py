"""Jared Palmer's Kev: a pointer head, on a prompt whose parts are set off by five of Qwen's spare control tokens."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt
from torch import Tensor

from turnout.heads.bases.base import BaseCheckpoint, BaseRules
from turnout.heads.bases.files import Source, locate
from turnout.heads.bases.temperatures import ShippedTemperature
from turnout.heads.errors import LoadError
from turnout.heads.formats.format import Format, OutcomeWordings, OutputRows, Readout, word_outcomes
from turnout.heads.formats.rows import MAX_OPTIONS
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.published.pointer import pointer_logits, pointer_shapes
from turnout.heads.published.reading import checked, control_token, first_present, read_tensors
from turnout.heads.published.settings import Temperature, validated
from turnout.heads.questions import Request
from turnout.heads.segments import Segment, last

HEAD_FILE = "head.pt"  # It holds the settings too.
CONTROL_TOKEN_NAME = re.compile(r"<\|([A-Za-z0-9_]+)\|>")
BROKEN_BAR = "\u00a6"


class KevSettings(BaseModel):
    """The file's other keys record how it was trained, and its makers' loader reads none of them."""

    base: str
    base_revision: str | None = None
    weights: Literal["lora", "full"] = "lora"
    head_dim: PositiveInt = 256
    temperature: Temperature = 1.0
    option_isolation: Literal[False] = False
    special_embeddings: Literal[False] = False

    @property
    def shipped_temperature(self) -> ShippedTemperature:
        return ShippedTemperature("every question", self.temperature)


def claim(source: Source) -> str | None:
    """Other deciders have a head.pt too, so this goes by what is in it. Jeva's lies beside a config.yaml."""
    if not first_present(source, HEAD_FILE) or first_present(source, "config.yaml"):
        return None
    return HEAD_FILE if "base" in read_tensors(source.path / HEAD_FILE) else None


def read(source: Source) -> BaseCheckpoint:
    path = source.path / HEAD_FILE
    settings = validated(path, KevSettings, read_tensors(path))
    is_adapter = settings.weights == "lora"
    needed = "adapter_config.json" if is_adapter else "config.json"
    if not first_present(source, needed):
        raise LoadError(f"{path} says that the weights are {settings.weights!r}, but there is no {needed} beside it.")
    base = locate(settings.base, settings.base_revision)
    return BaseCheckpoint(
        source=source,
        weights=base if is_adapter else source,
        tokenizer=base.path,
        kind="Kev",
        format=partial(KevFormat, settings, path),
        adapter=source.path if is_adapter else None,
        files=(path,),
        has_lm_head=False,
        temperatures=(settings.shipped_temperature,),
    )


class KevFormat(Format):
    max_options = MAX_OPTIONS
    reads_last_only = False

    def __init__(
        self, settings: KevSettings, head_file: Path, rules: BaseRules, vocabulary: Vocabulary, output_rows: OutputRows
    ) -> None:
        self.vocabulary = vocabulary
        self._temperature = settings.shipped_temperature.under(rules)
        self._state_start = control_token(vocabulary, "<|fim_prefix|>")
        self._question_start = control_token(vocabulary, "<|fim_middle|>")
        self._option_start = control_token(vocabulary, "<|box_start|>")
        self._option_end = control_token(vocabulary, "<|box_end|>")
        self._question_end = control_token(vocabulary, "<|fim_suffix|>")
        stored = read_tensors(head_file)
        head = {name.removeprefix("head."): value for name, value in stored.items() if name.startswith("head.")}
        self._head = checked(head_file, head, pointer_shapes(settings.head_dim, output_rows([0])[0].shape[1]))

    def render(self, request: Request) -> Iterator[Readout]:
        state = Segment([self._state_start, *self.vocabulary.text(_defused(_flattened(request.state)))])
        for question in request.questions.values():
            tokens = [self._question_start, *self.vocabulary.phrase(_defused(_flattened(question.instructions)))]
            reads = []
            for text in word_outcomes(question, OUTCOME_WORDINGS):
                tokens += [self._option_start, *self.vocabulary.phrase(_defused(text)), self._option_end]
                reads.append(last(tokens))
            tokens.append(self._question_end)
            yield Readout(question, [Segment(tokens, state, [*reads, last(tokens)])])

    def logits(self, readout: Readout, vectors: Sequence[Tensor], options: Tensor | None) -> Tensor:
        return pointer_logits(self._head, vectors[0], self._temperature)


def _defused(text: str) -> str:
    """Spells a control token's name as its makers do, and so as it was in training. It would stay text in any case."""
    return CONTROL_TOKEN_NAME.sub(rf"<{BROKEN_BAR}\1{BROKEN_BAR}>", text)


def _flattened(value: Any, depth: int = 0) -> str:
    """JSON as an outline, with a line for each key or item. Null is nothing, and other scalars print as in Python."""
    margin = "  " * depth
    if isinstance(value, dict):
        lines = []
        for key, inner in value.items():
            separator = "\n" if isinstance(inner, dict | list | tuple) else " "
            lines.append(f"{margin}{key}:{separator}{_flattened(inner, depth + 1)}")
        return "\n".join(lines)
    if isinstance(value, list | tuple):
        return "\n".join(f"{margin}- {_flattened(item, depth + 1).lstrip()}" for item in value)
    return "" if value is None else str(value)


def _described(name: str, description: Any) -> str:
    return name if description in (None, "") else f"{name}: {_flattened(description)}"


OUTCOME_WORDINGS: OutcomeWordings = {
    "noul": lambda outcome, side: _described("yes" if outcome == "true" else "no", side),
    "choice": _described,
    "score": lambda _, level: _flattened(level),
}
