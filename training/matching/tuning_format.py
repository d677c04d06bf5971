"""Requests as the encoder's tuning needs them: the fields that the head encodes, and a text for each outcome."""

from collections.abc import Iterator, Mapping

from turnout.heads.formats.encoder_texts import EncoderTexts
from turnout.heads.formats.format import Readout, Renderer
from turnout.heads.formats.match import asked_text, option_words
from turnout.heads.formats.options import MAX_OPTIONS, OptionLists
from turnout.heads.matching.fields import arrange, texts_by_field
from turnout.heads.matching.head import Layout, question_keys
from turnout.heads.questions import Question, Request
from turnout.heads.segments import Segment


class TuningFormat(Renderer):
    max_options = MAX_OPTIONS

    def __init__(self, encoder: EncoderTexts, layouts: Mapping[str, Layout]) -> None:
        self._encoder, self._layouts = encoder, layouts
        self._lists = OptionLists(encoder.vocabulary.max_tokens)

    def render(self, request: Request) -> Iterator[Readout]:
        state = texts_by_field(request.state)
        for question in request.questions.values():
            layout = next(self._layouts[key] for key in question_keys(question) if key in self._layouts)
            texts = arrange(state, asked_text(question, layout.key), layout.fields)
            encoded = layout.texts_to_encode(texts)
            segments = [segment for text in encoded for segment in self._encoder.segments(text, "query")]
            listed = question.criteria if question.lists_outcomes else None
            yield Readout(question, segments, self._lists.get(listed, self._outcomes(question)))

    def _outcomes(self, question: Question) -> Iterator[Segment]:
        """One segment stands for an outcome, so a long text is represented by its first window."""
        for outcome, description in question.described_outcomes().items():
            text = option_words(outcome, description if question.lists_outcomes else None)
            yield self._encoder.segments(text, "document")[0]
