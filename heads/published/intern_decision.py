"""InternLM's Intern-Decision: all the questions in one prompt, with a reply that has a marker for each answer."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any

from torch import Tensor

from turnout.heads.bases.base import BaseCheckpoint, BaseRules
from turnout.heads.bases.files import Source
from turnout.heads.bases.temperatures import ShippedTemperature
from turnout.heads.errors import InvalidRequest, LoadError, Problem
from turnout.heads.formats.format import Format, OutputRows, Readout
from turnout.heads.formats.image_layouts import Resolution
from turnout.heads.formats.rows import row_scores
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.images import replace_references
from turnout.heads.published.prompt_images import PromptImages
from turnout.heads.published.reading import control_token, file_holds, single_tokens
from turnout.heads.published.settings import objections_to_two_way
from turnout.heads.questions import Question, Request
from turnout.heads.segments import Passage, Segment, join, last

SYSTEM = (
    "You are a careful decision assistant. Use the state and decision schema in the user message to make the requested "
    "decisions. For every field, choose exactly one answer symbol (e.g. A, B, C, ...) from its listed options and "
    "return one valid JSON object mapping each field name to its chosen symbol. Use the field names and symbols "
    "exactly as given. Do not include explanations, Markdown, or extra text."
)
TASK = "Return one answer for every field using the supplied answer symbols."
SIDES = {
    "false": "The answer is no (negative, or disagree with the claim).",
    "true": "The answer is yes (affirmative, or align with the claim).",
}
MARKER = "<decision>"
SYMBOLS = ascii_uppercase + ascii_lowercase + digits
MAX_QUESTIONS = 16
TOKEN_FILES = ("added_tokens.json", "tokenizer_config.json", "tokenizer.json")  # The smallest comes first.
# A release has no settings file. Its temperature is a constant in its script, which is read as text and never run.
SCRIPT = "inference.py"
TEMPERATURE_LINE = re.compile(r"^DEFAULT_TEMPERATURE *= *(?P<value>\d+(\.\d*)?) *(#.*)?$", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class FieldReadout(Readout):
    """One of the questions of a prompt. They all have the same segment."""

    number: int  # Which of that segment's reads is this question's.


def claim(source: Source) -> str | None:
    if not file_holds(source.path / "config.json", '"qwen3_5'):
        return None
    return next((name for name in TOKEN_FILES if file_holds(source.path / name, f'"{MARKER}"')), None)


def read(source: Source) -> BaseCheckpoint:
    script = source.file(SCRIPT)
    temperature = ShippedTemperature("every question", _temperature_in(script, source))
    return BaseCheckpoint(
        source=source,
        weights=source,
        tokenizer=source.path,
        kind="Intern-Decision",
        format=partial(InternFormat, temperature),
        files=(script,),
        window=8192,
        temperatures=(temperature,),
        objections=objections_to_two_way(source.path / "config.json"),
        tower_source=source,
    )


def _temperature_in(script: Path, source: Source) -> float:
    found = TEMPERATURE_LINE.search(script.read_text("utf-8", "replace")) if script.exists() else None
    if not found or not float(found["value"]):
        raise LoadError(
            f"{source.name} has Intern-Decision's {MARKER} token, but no {SCRIPT} that gives its temperature. Copy "
            f"that file from its release. For a model of your own, write one with the line: DEFAULT_TEMPERATURE = 1.0"
        )
    return float(found["value"])


class InternFormat(Format):
    max_options = len(SYMBOLS)
    max_images = 8
    reads_last_only = False
    questions_interact = True

    def __init__(
        self, temperature: ShippedTemperature, rules: BaseRules, vocabulary: Vocabulary, output_rows: OutputRows
    ) -> None:
        self.vocabulary = vocabulary
        self._temperature = temperature.under(rules)
        self._marker = control_token(vocabulary, MARKER)
        self._rows = output_rows(single_tokens(vocabulary, SYMBOLS))
        self._frame = vocabulary.frame(*vocabulary.chat_frame(SYSTEM))
        self._opening = Segment(self._frame.opening) if self._frame.opening else None
        vocabulary.check_cut("\n## Decision schema", "\nx")
        vocabulary.check_cut("\n\n", "{\n")  # Between the template's empty thought and the reply.
        self.take_images(vocabulary)

    def render(self, request: Request) -> Iterator[Readout]:
        if (count := len(request.questions)) > MAX_QUESTIONS:
            message = f"There are {count:,} questions; this model takes at most {MAX_QUESTIONS} in a request"
            raise InvalidRequest([Problem(("questions",), message, "too_long")])
        pictures, captions = self._pictures(request) if request.has_images else (None, {})
        # Even a string is written as JSON.
        state = json.dumps(replace_references(request.state, captions), ensure_ascii=False, indent=2)
        lead = "" if pictures else self._frame.lead
        text = f"{lead}{TASK}\n\n## State\n{state}\n## Decision schema"
        trunk = Segment(self.vocabulary.text(text), Segment(pictures, self._opening) if pictures else self._opening)

        schema = "".join(_schema_lines(name, question, captions) for name, question in request.questions.items())
        # The chat template strips the end of the user's turn.
        tokens = [*self.vocabulary.phrase(schema.rstrip() + self._frame.trail), *self._frame.closing]
        reads = []
        for number, name in enumerate(request.questions):
            if number:
                tokens.append(self._marker)
            before = '",' if number else "{"
            tokens += self.vocabulary.phrase(f'{before}\n    {json.dumps(name, ensure_ascii=False)}: "')
            reads.append(last(tokens))  # The token before a marker predicts the symbol. What follows cannot sway it.
        segments = [Segment(tokens, trunk, reads)]
        for number, question in enumerate(request.questions.values()):
            yield FieldReadout(question, segments, number=number)

    def logits(self, readout: Readout, vectors: Sequence[Tensor], options: Tensor | None) -> Tensor:
        assert isinstance(readout, FieldReadout)
        own_read = vectors[0][readout.number :]
        return row_scores(self._rows, own_read, readout.question.outcome_count) / self._temperature

    def _pictures(self, request: Request) -> tuple[Passage, dict[str, str]]:
        """The start of the user's turn, which shows each image once under a caption, and each reference's caption."""
        images = PromptImages(request, self.vocabulary, Resolution(), self.max_images)
        parts: list[Sequence[int] | Passage] = []
        for number, passage in enumerate([*images.listed, *images.by_reference.values()], 1):
            lead = "" if parts else self._frame.lead
            parts += [self.vocabulary.phrase(f"{lead}Picture {number}: "), passage]
        numbered = enumerate(images.by_reference, len(images.listed) + 1)
        return join(*parts), {reference: f"Picture {number}" for number, reference in numbered}


def _schema_lines(name: str, question: Question, captions: dict[str, str]) -> str:
    """Its makers print every value as Python does, so a description of null is `None`."""
    asked = "" if question.instructions is None else replace_references(question.instructions, captions)
    options = replace_references(_options(question), captions)
    lines = (f"\n    {symbol} = {key}: {text}" for symbol, (key, text) in zip(SYMBOLS, options.items(), strict=False))
    return f"\n{name}: {asked}{''.join(lines)}"


def _options(question: Question) -> dict[str, Any]:
    if question.type == "noul":
        given: dict[Any, Any] = question.criteria or {}
        sides = SIDES | given
        return {"no": sides["false"], "yes": sides["true"]}
    return question.described_outcomes()
