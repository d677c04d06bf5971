"""The `labels` head: the options are listed in the prompt, and the model's next token picks one."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from string import ascii_uppercase, digits

from torch import Tensor

from turnout.heads.errors import LoadError
from turnout.heads.formats.format import OutcomeWordings, OutputRows, Readout, word_outcomes
from turnout.heads.formats.numbered_images import NumberedImages
from turnout.heads.formats.rows import CODES, MAX_OPTIONS, RowsFormat, row_scores
from turnout.heads.formats.vocabulary import MADE_FOR_TEXT, Vocabulary
from turnout.heads.formats.wording import Wording
from turnout.heads.questions import Content, Question, Request, as_text, option_text
from turnout.heads.segments import Segment, join, last

OUTCOME_WORDINGS: OutcomeWordings = {"choice": option_text, "score": lambda _, level: as_text(level)}


class LabelsFormat(RowsFormat):
    def __init__(self, vocabulary: Vocabulary, output_rows: OutputRows, wording: Wording) -> None:
        self.vocabulary = vocabulary
        self.wording = wording
        before, after = vocabulary.chat_frame(wording.system)
        self._turn_change_text = after
        self._opening = Segment(vocabulary.markup(before))
        self._closing: dict[str, list[int]] = {}
        self._labels: dict[str, list[str]] = {}
        self._rows: dict[str, tuple[Tensor, Tensor]] = {}
        for kind, closing, labels, fewest in (
            ("noul", after, ["No", "Yes"], 2),
            ("score", wording.label_lead(after), digits, len(digits)),
            ("choice", wording.label_lead(after), CODES, len(ascii_uppercase)),
        ):
            gap = wording.gap_after(closing)
            if kind == "score":  # A word's token includes the space ahead of it, and a digit's does not.
                closing, gap = closing + gap, ""
            found = ((label, vocabulary.next_token(closing, gap + label)) for label in labels)
            ids = dict(islice(((label, id_) for label, id_ in found if id_ is not None), MAX_OPTIONS))
            if len(set(ids.values())) < max(fewest, len(ids)):
                raise LoadError(
                    f"This tokenizer lacks single tokens for the {kind} labels {', '.join(labels[:fewest])}."
                )
            self._closing[kind] = vocabulary.markup(closing)
            self._labels[kind] = list(ids)
            self._rows[kind] = output_rows(list(ids.values()))
        self.max_options = len(self._labels["choice"])
        self.take_images(vocabulary)
        if self.reads_images and wording.images is None:
            self.no_images = MADE_FOR_TEXT
        elif wording.images:
            # SmolVLM's template has a space after "User:" only where text follows.
            self._opening_for_images = vocabulary.markup(vocabulary.chat_frame(wording.images.system)[0].rstrip(" "))

    def render(self, request: Request) -> Iterator[Readout]:
        if request.has_images:
            yield from self._render_with_images(request)
            return
        state = self._state(request.state, self._opening)
        for question in request.questions.values():
            yield self._readout(question, state)

    def scores(self, readout: Readout, vectors: Sequence[Tensor]) -> Tensor:
        question = readout.question
        return row_scores(self._rows[question.type], vectors[0], question.outcome_count)

    def _render_with_images(self, request: Request) -> Iterator[Readout]:
        """The shared images go ahead of the state, so that they stay cached when it changes."""
        assert self.wording.images
        images = NumberedImages(request, self.vocabulary, self.wording.images)
        opening = self._opening
        if images.shared_passage:
            opening = Segment(join(self._opening_for_images, images.shared_passage))
        state = self._state(images.state, opening)
        for question in request.questions.values():
            own_images, reworded = images.for_question(question)
            # Beside an image, an empty state adds no tokens. A question that sees no image keeps the prompt for text.
            sees_images = opening.sees_images or bool(own_images)
            trunk = opening if sees_images and images.state == "" else state
            readout = self._readout(reworded, Segment(own_images, trunk) if own_images else trunk)
            yield replace(readout, question=question)

    def _state(self, state: Content, opening: Segment) -> Segment:
        return Segment(self.vocabulary.text(as_text(state) + "\n\n"), opening)

    def _readout(self, question: Question, state: Segment) -> Readout:
        options = self._options(question)
        asked, parent = self._ask(question.instructions, options, state, self._lists_first(question, options, state))
        tokens = [*asked, *self._closing[question.type]]
        return Readout(question, [Segment(tokens, parent, [last(tokens)])])

    def _ask(
        self, instructions: Content | None, options: str, state: Segment, list_first: bool
    ) -> tuple[Sequence[int], Segment]:
        """The tokens that end the user's message, and the segment that they continue."""
        asked = self.wording.question + as_text(instructions or "")
        if not list_first or state.sees_images:  # An image costs more than any list, so it keeps the first place.
            return self.vocabulary.phrase(asked + options), state
        listed = Segment(self.vocabulary.phrase(f"Options:{options}\n\nText:\n"), self._opening)
        return self.vocabulary.phrase(asked), Segment(state.tokens, listed)

    def _lists_first(self, question: Question, options: str, state: Segment) -> bool:
        fewest = self.wording.list_first_options
        if fewest is None or not question.has_options or question.outcome_count < fewest:
            return False
        return len(state.tokens) < len(self.vocabulary.phrase(options))

    def _options(self, question: Question) -> str:
        if not question.lists_outcomes:
            return "".join(f"\n{word}: {one_line(side)}" for word, side in question.sides.items())
        labelled = zip(self._labels[question.type], word_outcomes(question, OUTCOME_WORDINGS), strict=False)
        lines = "".join(self.wording.option.format(label=label, text=one_line(text)) for label, text in labelled)
        return self.wording.choice_list(lines, self._turn_change_text) if question.has_options else lines


def one_line(content: object) -> str:
    """Text with a line break is quoted, so that it cannot pass for further options."""
    text = as_text(content)
    return json.dumps(text, ensure_ascii=False) if "\n" in text or "\r" in text else text
