"""transformers' `decision.json`: a template and label tokens, rendered by transformers' own code."""

import threading
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import takewhile
from operator import eq
from string import ascii_uppercase
from typing import Any

from jinja2 import TemplateError
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from turnout.heads.bases.base import BaseCheckpoint, BaseRules
from turnout.heads.bases.files import Source
from turnout.heads.bases.temperatures import Kind, ShippedTemperature, for_each_kind
from turnout.heads.errors import BadRequest, LoadError
from turnout.heads.formats.format import OutputRows, Readout
from turnout.heads.formats.rows import RowsFormat, row_scores
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.published.reading import adapter_in, base_of_adapter, first_present
from turnout.heads.published.settings import Attention, Temperature, read_settings
from turnout.heads.questions import Noul, Question, Request, as_text
from turnout.heads.segments import Segment

NAMES = ("decision.json", "decision_template.jinja")
USUAL_LABELS: dict[Kind, Sequence[str]] = {"noul": ("Yes", "No"), "choice": ascii_uppercase, "score": ascii_uppercase}
PROBE = Noul(type="noul", instructions="\ue000")


class TemplateSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    labels: dict[Kind, list[str]] = {}
    temperature: dict[Kind, Temperature] = {}
    chat_template: str | None = None
    noul_options: list[str] = ["true", "false"]
    sanitize_control_tokens: bool = True
    adapter: str | None = None
    sort_choices: bool = True  # We always do.


def claim(source: Source) -> str | None:
    return first_present(source, *NAMES)


def read(source: Source) -> BaseCheckpoint:
    files = tuple(source.path / name for name in NAMES if (source.path / name).exists())
    if find_spec("transformers.decision") is None:
        raise LoadError(f"{source.name} has a {files[0].name}, which needs a newer transformers, such as 5.27.")
    settings = read_settings(files[0], TemplateSettings) if files[0].suffix == ".json" else TemplateSettings()
    weights, adapter = source, adapter_in(source, settings.adapter) if settings.adapter else None
    if (source.path / "adapter_config.json").exists():
        if adapter:
            raise LoadError(f"{source.name} has two adapters: one at its top, and one in {settings.adapter}.")
        weights, adapter = source if (source.path / "config.json").exists() else base_of_adapter(source), source.path
    two_way = read_settings(weights.path / "config.json", Attention).is_two_way
    temperatures = for_each_kind(settings.temperature)
    return BaseCheckpoint(
        source=source,
        weights=weights,
        tokenizer=source.path if (source.path / "tokenizer_config.json").exists() else weights.path,
        kind="decision.json",
        format=partial(TemplateFormat, source, two_way, temperatures),
        adapter=adapter,
        files=files,
        temperatures=tuple(temperatures.values()),
    )


class TemplateFormat(RowsFormat):
    def __init__(
        self,
        source: Source,
        two_way: bool,
        temperatures: dict[Kind, ShippedTemperature],
        rules: BaseRules,
        vocabulary: Vocabulary,
        output_rows: OutputRows,
    ) -> None:
        from transformers.decision import DecisionConfig, label_token_ids

        self.vocabulary, self.two_way = vocabulary, two_way
        self._lock = threading.Lock()  # transformers changes the tokenizer as it goes.
        self._rows: dict[str, tuple[Tensor, Tensor]] = {}
        try:
            self.config = DecisionConfig.from_pretrained(source.path)
            for kind, usual in USUAL_LABELS.items():
                ids = label_token_ids(vocabulary.tokenizer, tuple(self.config.labels.get(kind) or usual))
                weight, bias = output_rows(ids)
                temperature = temperatures[kind].under(rules)
                self._rows[kind] = weight / temperature, bias / temperature
            self._prompt("x", "q", PROBE)
        except (ValueError, BadRequest) as error:
            raise LoadError(f"Cannot use the decision.json of {source.name}: {error}") from None
        self.max_options = len(self._rows["choice"][0])

    def render(self, request: Request) -> Iterator[Readout]:
        self.vocabulary.refuse_if_huge(as_text(request.state))
        self._refuse_controls(request.model_dump(include={"state", "questions"}))
        # Only the template knows where the state ends, so the trunk is what a prompt shares with a made-up one.
        other = [] if self.two_way else self._prompt(request.state, "q", PROBE)[0]
        for name, question in request.questions.items():
            tokens, read = self._prompt(request.state, name, question)
            shared = sum(takewhile(bool, map(eq, tokens[:read], other)))
            trunk = Segment(tokens[:shared]) if shared else None
            yield Readout(
                question, [Segment(tokens[shared:], trunk, [(read - shared, read - shared + 1)], self.two_way)]
            )

    def scores(self, readout: Readout, vectors: Sequence[Tensor]) -> Tensor:
        question = readout.question
        scores = row_scores(self._rows[question.type], vectors[0], question.outcome_count)
        return scores.flip(0) if question.type == "noul" and self.config.noul_options[0] == "true" else scores

    def _prompt(self, state: Any, name: str, question: Question) -> tuple[list[int], int]:
        """One question's tokens, and the place that is read."""
        asked = question.model_dump()
        self.vocabulary.refuse_if_huge(as_text(asked))
        if question.has_options:
            asked["criteria"] = question.described_outcomes()
        request = {"state": state, "questions": {name: asked}}
        try:
            with self._lock:
                [(inputs, _)] = self.config.prepare_inputs(request, self.vocabulary.tokenizer)
        except (ValueError, TypeError, TemplateError) as error:
            raise BadRequest(f"questions.{name[:80]}: this model's template refuses it: {str(error)[:300]}") from None
        if len(inputs["marks"]) != 1:
            raise BadRequest("The template marks several places for one question, which needs a head of its own.")
        tokens, mark = inputs["input_ids"][0].tolist(), int(inputs["marks"][0])
        return tokens if self.two_way else tokens[:mark], mark - 1

    def _refuse_controls(self, value: Any, is_key: bool = False) -> None:
        """transformers keeps control tokens as text only in values, and only if the checkpoint asks it to."""
        if isinstance(value, dict):
            for key, inner in value.items():
                self._refuse_controls(key, is_key=True)
                self._refuse_controls(inner)
        elif isinstance(value, list):
            for inner in value:
                self._refuse_controls(inner)
        elif isinstance(value, str) and (is_key or not self.config.sanitize_control_tokens):
            self.vocabulary.refuse_if_huge(value)
            if self.vocabulary.has_control(value):
                raise BadRequest(
                    f"{value[:80]!r} holds a control token, which this model's template cannot keep as text."
                )
