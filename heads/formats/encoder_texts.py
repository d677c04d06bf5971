"""Texts as an encoder reads them: each alone, between its special tokens, in windows that the encoder can hold."""

from dataclasses import dataclass
from itertools import pairwise, takewhile
from math import ceil
from typing import Literal

from turnout.heads.errors import LoadError, TooManyTokens
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.segments import Segment, Span, every_position

Pooling = Literal["mean", "cls", "lasttoken"]  # As sentence-transformers names them.
Role = Literal["query", "document"]


@dataclass(frozen=True, kw_only=True)
class EncoderSettings:
    """How an encoder's makers turn a text into one vector. `heads/bases/encoder.py` reads this from its folder."""

    pooling: Pooling = "mean"
    query_prompt: str = ""
    document_prompt: str = ""
    window: int  # The most tokens in one sequence, counting the special tokens and the prompt.
    pools_prompt: bool = True  # If False, pooling starts after the prompt.
    lower_case: bool = False  # Whether texts are put in lower case before the tokenizer sees them.


@dataclass(frozen=True)
class _Prompt:
    text: str
    tokens: list[int]  # When it is tokenised alone. Its last may merge with the start of a text.


class EncoderTexts:
    """Safe to share between threads."""

    def __init__(self, vocabulary: Vocabulary, settings: EncoderSettings) -> None:
        self.vocabulary = vocabulary
        self.settings = settings
        frame = vocabulary.own_frame()
        self._opening, self._closing = frame.opening, frame.closing
        self._room = settings.window - len(frame.opening) - len(frame.closing)  # For a prompt and a text.
        self._prompts = {
            "query": self._read_prompt(settings.query_prompt),
            "document": self._read_prompt(settings.document_prompt),
        }

    def segments(self, text: str, role: Role, tokens_too: bool = False) -> list[Segment]:
        """One segment, or for a text that is longer than the window, several of about equal length.

        Each segment's first read is its pooled vector, not normalised. With `tokens_too`, a read follows for each token
        of the text itself, so none for the prompt or the special tokens, and none at all for an empty text.
        """
        prompt = self._prompts[role]
        # Together, since a tokenizer may join a prompt's last space to the first word.
        tokens = self._tokenise(prompt.text + text)
        if len(tokens) > self.vocabulary.max_tokens:
            raise TooManyTokens(f"A text is {len(tokens):,} tokens long; the limit is {self.vocabulary.max_tokens:,}.")
        prompt_length = _shared_length(prompt.tokens, tokens)
        lead, own_tokens = self._opening + tokens[:prompt_length], tokens[prompt_length:]

        windows = max(1, ceil(len(own_tokens) / (self._room - prompt_length)))
        cuts = [len(own_tokens) * number // windows for number in range(windows + 1)]
        segments = []
        for start, stop in pairwise(cuts):
            sequence = lead + own_tokens[start:stop] + self._closing
            if not sequence:  # An empty text, for a tokenizer that adds no special token.
                sequence = self._tokenise(".")
            reads = [self._pooled_span(len(sequence), prompt)]
            if tokens_too and stop > start:
                reads += every_position(len(lead), len(lead) + stop - start)
            segments.append(Segment(sequence, None, reads, two_way=True))
        return segments

    def _pooled_span(self, length: int, prompt: _Prompt) -> Span:
        if self.settings.pooling == "lasttoken":
            return length - 1, length
        first = 0
        if prompt.text and not self.settings.pools_prompt:
            first = min(len(self._opening) + len(prompt.tokens), length - 1)
        return (first, first + 1) if self.settings.pooling == "cls" else (first, length)

    def _tokenise(self, text: str) -> list[int]:
        return self.vocabulary.text(text.lower() if self.settings.lower_case else text)

    def _read_prompt(self, text: str) -> _Prompt:
        tokens = self._tokenise(text)
        if self.vocabulary.markup(text) != self.vocabulary.text(text):
            raise LoadError(f"The encoder's prompt {text[:80]!r} holds a control token, which is not implemented.")
        if len(tokens) >= self._room:
            raise LoadError(
                f"The encoder's window of {self.settings.window:,} tokens has no room for a text "
                f"beside its special tokens and the prompt {text[:80]!r}."
            )
        return _Prompt(text, tokens)


def _shared_length(one: list[int], other: list[int]) -> int:
    """How many tokens the two have in common at their start."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
