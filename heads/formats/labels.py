"""The `labels` head: the options are listed in the prompt, and the model's next token picks one."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from string import ascii_uppercase, digits

from torch import Tensor

from turnout.heads.errors import LoadError
from turnout.heads.formats.format import OutcomeWordings, OutputRows, Readout, word_outcomes
from turnout.heads.formats.rows import CODES, MAX_OPTIONS, RowsFormat, row_scores
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.questions import Question, Request, Schema, as_text, option_text
from turnout.heads.segments import Segment, last

OUTCOME_WORDINGS: OutcomeWordings = {"choice": option_text, "score": lambda _, level: as_text(level)}


class Wording(Schema):
    """The prompt's fixed text. `benchmarks/prompts.py` compares the defaults with others."""

    # The same in every request, so it is cached and costs next to nothing.
    system: str = "Answer the question about the text. Reply with only the label of the best option, or Yes or No."
    question: str = "Question: "
    option: str = "\n{label}. {text}"
    reply: str = ""  # What the model's turn starts with, ahead of an option's label.
    # A list of at least this many options goes ahead of a state that is shorter than it, where it is cached.
    list_first_options: int | None = 27


class LabelsFormat(RowsFormat):
    def __init__(self, vocabulary: Vocabulary, output_rows: OutputRows, wording: Wording) -> None:
        self.vocabulary = vocabulary
        self.wording = wording
        before, after = vocabulary.chat_frame(wording.system)
        self._opening = Segment(vocabulary.markup(before))
        self._closing: dict[str, list[int]] = {}
        self._labels: dict[str, list[str]] = {}
        self._rows: dict[str, tuple[Tensor, Tensor]] = {}
        for kind, closing, labels, fewest in (
            ("noul", after, ["No", "Yes"], 2),
            ("score", after + wording.reply, digits, len(digits)),
            ("choice", after + wording.reply, CODES, len(ascii_uppercase)),
        ):
            found = ((label, vocabulary.next_token(closing, label)) for label in labels)
            ids = dict(islice(((label, id_) for label, id_ in found if id_ is not None), MAX_OPTIONS))
            if len(set(ids.values())) < max(fewest, len(ids)):
                raise LoadError(
                    f"This tokenizer lacks single tokens for the {kind} labels {', '.join(labels[:fewest])}."
                )
            self._closing[kind] = vocabulary.markup(closing)
            self._labels[kind] = list(ids)
            self._rows[kind] = output_rows(list(ids.values()))
        self.max_options = len(self._labels["choice"])

    def render(self, request: Request) -> Iterator[Readout]:
        text, phrase = self.vocabulary.text, self.vocabulary.phrase
        state = Segment(text(as_text(request.state) + "\n\n"), self._opening)
        for question in request.questions.values():
            asked = self.wording.question + as_text(question.instructions or "")
            options, parent = self._options(question), state
            if self._lists_first(question, options, state):
                listed = Segment(phrase(f"Options:{options}\n\nText:\n"), self._opening)
                options, parent = "", Segment(state.tokens, listed)
            tokens = [*phrase(asked + options), *self._closing[question.type]]
            yield Readout(question, [Segment(tokens, parent, [last(tokens)])])

    def scores(self, readout: Readout, vectors: Sequence[Tensor]) -> Tensor:
        question = readout.question
        return row_scores(self._rows[question.type], vectors[0], question.outcome_count)

    def _lists_first(self, question: Question, options: str, state: Segment) -> bool:
        fewest = self.wording.list_first_options
        if fewest is None or not question.has_options or question.outcome_count < fewest:
            return False
        return len(state.tokens) < len(self.vocabulary.phrase(options))

    def _options(self, question: Question) -> str:
        if not question.lists_outcomes:
            return "".join(f"\n{word}: {_one_line(side)}" for word, side in question.sides.items())
        labelled = zip(self._labels[question.type], word_outcomes(question, OUTCOME_WORDINGS), strict=False)
        return "".join(self.wording.option.format(label=label, text=_one_line(text)) for label, text in labelled)


def _one_line(content: object) -> str:
    """Text with a line break is quoted, so that it cannot pass for further options."""
    text = as_text(content)
    return json.dumps(text, ensure_ascii=False) if "\n" in text or "\r" in text else text
