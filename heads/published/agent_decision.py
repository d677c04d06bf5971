"""JevAgentHarness's AgentDecision: a LoRA that is read at one of 52 letters, with a knockout for longer lists."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from turnout.heads.bases.base import BaseCheckpoint, BaseRules
from turnout.heads.bases.files import Source
from turnout.heads.bases.temperatures import ShippedTemperature
from turnout.heads.formats.format import OutcomeWordings, OutputRows, Readout, word_outcomes
from turnout.heads.formats.rows import MAX_OPTIONS, RowsFormat, row_scores
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.published.reading import base_of_adapter, file_holds, first_present, single_tokens
from turnout.heads.published.rounds import Round
from turnout.heads.published.settings import MakersSettings, Temperature, read_settings
from turnout.heads.questions import Question, Request, as_text
from turnout.heads.segments import Segment, last

SYSTEM = (
    "You are a fast decision module inside an AI agent. "
    "Read the state and answer the question with exactly one token: the label of your answer."
)
LETTERS = ascii_uppercase + ascii_lowercase
BUCKETS = {2: "2", 5: "3-5", 16: "6-16", 52: "17-52"}
BUCKET_KEY = re.compile(f"((noul|choice|score):)?({'|'.join(BUCKETS.values())})")
SURVIVORS = 2


class BucketTemperatures(MakersSettings):
    overall: Temperature = Field(1.0, alias="global")
    buckets: dict[str, Temperature] = Field(default_factory=dict)

    def unknown_keys(self) -> Iterator[str]:
        yield from super().unknown_keys()
        yield from (f"buckets.{key}" for key in self.buckets if not BUCKET_KEY.fullmatch(key))

    def by_key(self) -> dict[str, ShippedTemperature]:
        shipped = {
            key: ShippedTemperature(f"the bucket {key}", value, general=self.overall)
            for key, value in self.buckets.items()
        }
        return shipped | {"global": ShippedTemperature("questions in general", self.overall)}


def claim(source: Source) -> str | None:
    """Its files have names that any project might use, so none of them claims a folder alone."""
    if not first_present(source, "adapter_config.json"):
        return None
    calibration, has_thresholds = source.path / "calibration.json", first_present(source, "thresholds.json")
    if calibration.exists():
        return calibration.name if has_thresholds or file_holds(calibration, '"buckets"') else None
    # A copy that has lost its temperatures must not pass for a plain adapter.
    says_so = "AgentDecision" in source.short_name or file_holds(source.path / "README.md", "AgentDecision")
    return has_thresholds if says_so else None


def read(source: Source) -> BaseCheckpoint:
    path = source.path / "calibration.json"
    settings = read_settings(path, BucketTemperatures)
    temperatures = settings.by_key()
    weights = base_of_adapter(source)
    return BaseCheckpoint(
        source=source,
        weights=weights,
        tokenizer=source.path if (source.path / "tokenizer_config.json").exists() else weights.path,
        kind="AgentDecision",
        format=partial(AgentDecisionFormat, temperatures),
        adapter=source.path,
        files=(path,),
        window=4096,
        known_licence="cc-by-nc-4.0",
        temperatures=tuple(temperatures.values()),
        objections=settings.objections(path),
    )


class AgentDecisionFormat(RowsFormat):
    max_options = MAX_OPTIONS

    def __init__(
        self, shipped: dict[str, ShippedTemperature], rules: BaseRules, vocabulary: Vocabulary, output_rows: OutputRows
    ) -> None:
        self.vocabulary = vocabulary
        self._temperatures = {key: temperature.under(rules) for key, temperature in shipped.items()}
        vocabulary.check_cut("\n\nQUESTION", ": x")
        self._frame = vocabulary.frame(*vocabulary.chat_frame(SYSTEM))
        self._opening = Segment(self._frame.opening) if self._frame.opening else None
        self._rows = output_rows(single_tokens(vocabulary, LETTERS))

    def render(self, request: Request) -> Iterator[Readout]:
        text = f"{self._frame.lead}STATE:\n{as_text(request.state)}\n\nQUESTION"
        state = Segment(self.vocabulary.text(text), self._opening)
        for question in request.questions.values():
            everyone = list(range(len(question.outcomes)))
            heats = [everyone[start : start + len(LETTERS)] for start in range(0, len(everyone), len(LETTERS))]
            yield Round(question, self._ask(question, heats, state), heats=heats)

    def scores(self, readout: Readout, vectors: Sequence[Tensor]) -> Tensor | Readout:
        assert isinstance(readout, Round)
        question = readout.question
        logits = [self._read(question, read, len(heat)) for heat, read in zip(readout.heats, vectors, strict=True)]
        if len(logits) > 1:
            earlier = [(heat, some.log_softmax(0)) for heat, some in zip(readout.heats, logits, strict=True)]
            final = [[heat[n] for heat, log_p in earlier for n in _best(log_p)]]
            return Round(question, self._ask(question, final, readout.segments[0].parent), heats=final, earlier=earlier)
        if not readout.earlier:
            return logits[0].flip(0) if question.type == "noul" else logits[0]
        # An option that went out keeps the odds that it had against its heat's survivors.
        finalists, scores = readout.heats[0], torch.empty(len(question.outcomes))
        for heat, log_p in readout.earlier:
            in_final = logits[0][[finalists.index(heat[n]) for n in _best(log_p)]]
            scores[heat] = log_p + in_final.logsumexp(0) - log_p[_best(log_p)].logsumexp(0)
        scores[finalists] = logits[0]
        return scores

    def _ask(self, question: Question, heats: list[list[int]], state: Segment | None) -> list[Segment]:
        texts, segments = _option_texts(question), []
        for heat in heats:
            options = "\n".join(f"{letter}. {texts[n]}" for letter, n in zip(LETTERS, heat, strict=False))
            asked = f": {_text(question.instructions or '')}\nOPTIONS:\n{options}\n\nAnswer with the option label only."
            tokens = [*self.vocabulary.phrase(asked + self._frame.trail), *self._frame.closing]
            segments.append(Segment(tokens, state, [last(tokens)]))
        return segments

    def _read(self, question: Question, read: Tensor, count: int) -> Tensor:
        bucket = next(name for most, name in BUCKETS.items() if count <= most)
        key = next(key for key in (f"{question.type}:{bucket}", bucket, "global") if key in self._temperatures)
        return row_scores(self._rows, read, count) / self._temperatures[key]


def _best(log_p: Tensor) -> list[int]:
    return log_p.argsort(descending=True, stable=True)[:SURVIVORS].tolist()


def _option_texts(question: Question) -> list[str]:
    """In the prompt's order, which for a noul has yes first."""
    wordings: OutcomeWordings = {
        # Its makers print a structured side as Python does.
        "noul": lambda outcome, side: _described("yes" if outcome == "true" else "no", str(side or "")),
        "choice": lambda name, description: _described(name, _text(description or "")),
        "score": lambda level, text: f"level {level}: {_text(text)}",
    }
    texts = word_outcomes(question, wordings)
    return texts[::-1] if question.type == "noul" else texts


def _described(name: str, description: str) -> str:
    return f"{name} -- {description}" if description else name


def _text(content: Any) -> str:
    return content if isinstance(content, str) else json.dumps(content)
