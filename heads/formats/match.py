"""The `match` head's format: an encoder reads a state's fields and each option apart, and the head compares them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from turnout.heads.errors import BadRequest, TooManyTokens
from turnout.heads.formats.encoder_texts import EncoderTexts
from turnout.heads.formats.format import MAX_REQUEST_TOKENS, Format, Options, Readout
from turnout.heads.formats.options import MAX_OPTIONS, RememberedLists
from turnout.heads.matching.blend import Evidence
from turnout.heads.matching.comparing import FieldVectors, OptionIndex, OptionText
from turnout.heads.matching.fields import arrange, flat_text, question_text, texts_by_field
from turnout.heads.matching.head import Layout, QuestionHead, question_keys
from turnout.heads.matching.mentions import Features
from turnout.heads.matching.scorers import NGrams, Vector
from turnout.heads.matching.words import Words, spelt_out
from turnout.heads.questions import Question, Request, as_text
from turnout.heads.segments import Segment

# An ordinary option takes about 3 kB to remember, and the longest about 40 kB.
REMEMBERED_OPTIONS, REMEMBERED_OPTION_CHARACTERS = 4096, 400


@dataclass(frozen=True)
class MatchOptions(Options):
    index: OptionIndex
    columns: NDArray[np.int64]  # Each option's, in the head's scorers.


@dataclass(frozen=True, kw_only=True)
class MatchReadout(Readout):
    """Its segments are the windows of the encoded fields, one field after another."""

    layout: Layout
    columns: NDArray[np.int64]  # Each outcome's, in the head's scorers.
    windows: list[int]  # How many each encoded field has.
    texts: list[Words]  # As `arrange` gives them.
    ngrams: NGrams | None = None
    mentions: Features | None = None

    def encoded(self, vectors: Sequence[Tensor]) -> list[FieldVectors]:
        remaining = iter(vectors)
        return [FieldVectors.of(list(islice(remaining, count))) for count in self.windows]

    def matches(self, encoded: Sequence[FieldVectors], options: Tensor | None) -> Vector:
        if not isinstance(self.options, MatchOptions) or options is None:
            return np.zeros((self.question.outcome_count, 0), np.float32)
        return self.options.index.matches(options, encoded, self.texts[:-1], self.layout.by_token)


@dataclass(frozen=True, kw_only=True)
class MentionsReadout(Readout):
    """For a part of the head that goes by mentions alone."""

    part: QuestionHead
    features: Features


class MatchReader:
    """Turns a request's texts into what the encoder is to read. Training and serving both go through it."""

    def __init__(self, encoder: EncoderTexts) -> None:
        self._encoder = encoder
        self._lists = RememberedLists[MatchOptions]()
        self._remembered_option = lru_cache(REMEMBERED_OPTIONS)(self._read_option)

    def field_segments(self, text: str, by_token: bool) -> list[Segment]:
        return self._encoder.segments(text, "query", by_token)

    def options(self, question: Question, layout: Layout) -> MatchOptions | None:
        """The same list comes again and again, so it is tokenised and indexed once."""
        if not question.has_options:
            return None

        def draw(key: bytes) -> MatchOptions:
            texts, tokens = [], 0
            for outcome, description in question.described_outcomes().items():
                texts.append(self._option_text(outcome, _described(outcome, description), layout.by_token))
                tokens += texts[-1].tokens
                if tokens > MAX_REQUEST_TOKENS:
                    raise TooManyTokens(
                        f"criteria: the options come to at least {tokens:,} tokens; "
                        f"the limit is {MAX_REQUEST_TOKENS:,}."
                    )
            index = OptionIndex(texts)
            return MatchOptions(key, index.segments, tokens, index, layout.columns_of(question.outcomes))

        return self._lists.get([layout.key, layout.by_token, question.criteria], draw)

    def _option_text(self, outcome: str, description: str | None, by_token: bool) -> OptionText:
        """A list that is new is often made of options that are not, so each is also remembered by itself."""
        key = (outcome, description, by_token)
        if len(outcome) + len(description or "") <= REMEMBERED_OPTION_CHARACTERS:
            return self._remembered_option(*key)
        return self._read_option(*key)

    def _read_option(self, outcome: str, description: str | None, by_token: bool) -> OptionText:
        name = spelt_out(outcome)
        whole = _joined(name, description)
        name_segments = self._encoder.segments(name, "document") if whole != name else []
        return OptionText(name, whole, name_segments, self._encoder.segments(whole, "document", by_token))


def option_words(outcome: str, description: object) -> str:
    """An option as the encoder reads it."""
    return _joined(spelt_out(outcome), _described(outcome, description))


def _described(outcome: str, description: object) -> str | None:
    return None if description in (None, "", outcome) else flat_text(description)


def _joined(name: str, description: str | None) -> str:
    return name if description is None else f"{name}: {description}"


def option_texts(question: Question) -> list[str]:
    """For the mention scorer. Outcomes that are not options get names that no state mentions."""
    if not question.has_options:
        return [f"outcome{number}" for number in range(question.outcome_count)]
    return [option_words(outcome, description) for outcome, description in question.described_outcomes().items()]


def encode_options(vectors: Tensor) -> Tensor:
    return F.normalize(vectors, dim=-1)


def asked_text(question: Question, key: str) -> str:
    """The part of a question that the head with this key must read, since it does not know it already."""
    return question_text(question, with_instructions=key == question.type)


class MatchFormat(Format):
    max_options = MAX_OPTIONS
    reads_last_only = False
    two_way = True

    def __init__(self, encoder: EncoderTexts, parts: Sequence[QuestionHead]) -> None:
        self.vocabulary = encoder.vocabulary
        self.parts = {part.layout.key: part for part in parts}
        self._reader = MatchReader(encoder)

    def render(self, request: Request) -> Iterator[Readout]:
        self.vocabulary.refuse_if_huge(as_text(request.state))
        state = texts_by_field(request.state)
        words_of, segments_of = cache(Words), cache(self._reader.field_segments)  # Shared by this request's questions.
        for name, question in request.questions.items():
            part, options, columns = self._part_for(name, question)
            layout, asked = part.layout, asked_text(question, part.layout.key)
            self.vocabulary.refuse_if_huge(asked)
            arranged = arrange(state, asked, layout.fields)
            if layout.mentions_only:
                # An engine needs some segment. The empty text's is in its cache after the first request.
                features = Features.of(arranged, option_texts(question))
                yield MentionsReadout(question, segments_of("", False), part=part, features=features)
                continue
            texts = [words_of(text) for text in arranged]
            windows = [segments_of(text, layout.by_token) for text in layout.texts_to_encode(arranged)]
            yield MatchReadout(
                question,
                [segment for segments in windows for segment in segments],
                options,
                layout=layout,
                columns=columns,
                windows=[len(segments) for segments in windows],
                texts=texts,
                ngrams=NGrams.of(texts, layout.with_letters) if part.scorers else None,
                mentions=Features.of(arranged, option_texts(question)) if part.mentions else None,
            )

    def encode_options(self, vectors: Tensor) -> Tensor:
        return encode_options(vectors)

    def logits(self, readout: Readout, vectors: Sequence[Tensor], options: Tensor | None) -> Tensor:
        if isinstance(readout, MentionsReadout):
            assert readout.part.mentions is not None
            evidence = Evidence.of_mentions(readout.part.mentions.scores(readout.features))
            return torch.from_numpy(readout.part.blend.logits(evidence))
        assert isinstance(readout, MatchReadout)
        encoded = readout.encoded(vectors)
        part, matches = self.parts[readout.layout.key], readout.matches(encoded, options)
        if part.mentions and readout.mentions:
            matches = np.column_stack([matches, part.mentions.scores(readout.mentions)])
        return torch.from_numpy(part.logits(readout.question, readout.columns, matches, readout.ngrams, encoded))

    def _part_for(self, name: str, question: Question) -> tuple[QuestionHead, MatchOptions | None, NDArray[np.int64]]:
        """The part of the head that answers it, its options if it has any, and each outcome's column in that part."""
        for part in filter(None, map(self.parts.get, question_keys(question))):
            options = self._reader.options(question, part.layout)
            columns = options.columns if options else part.layout.columns_of(question.outcomes)
            # A new option can be matched by its text. A new level of a score cannot.
            if options or columns.min() >= 0:
                return part, options, columns
        if any(part.scorers or part.mentions for part in self.parts.values()):
            raise BadRequest(f"questions.{name[:80]}: this decider was not trained on this question.")
        raise BadRequest(
            f"questions.{name[:80]}: an untrained encoder can only match a choice's options against the state. "
            f"To answer a {question.type} question, train it with `turnout train`."
        )
