"""How near each option of a long list is to the state, by a sentence encoder that has no trained head."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, islice

import torch
from cachetools import LRUCache, cached
from torch import Tensor
from torch.nn.functional import cosine_similarity

from turnout.heads.formats.encoder_texts import EncoderTexts
from turnout.heads.formats.format import Readout
from turnout.heads.formats.options import REMEMBERED_TOKENS
from turnout.heads.formats.untrained import LongListReadout, spoken_options
from turnout.heads.questions import Content, Question, as_text, option_text
from turnout.heads.segments import Segment

Windows = list[Segment]  # One text. It takes several segments if it is longer than the encoder's window.


class SimilarityFormat:
    """Safe to share between threads."""

    def __init__(self, texts: EncoderTexts) -> None:
        self.texts = texts
        remembered = LRUCache[object, Windows](
            REMEMBERED_TOKENS, getsizeof=lambda windows: sum(len(window.tokens) for window in windows)
        )
        self._option_windows = cached(remembered, lock=threading.Lock())(lambda text: texts.segments(text, "document"))

    def render(self, state: Content, readouts: Mapping[str, Readout]) -> "Comparison | None":
        """`readouts` is the chat model's, by question. None if none of them is of a long list.

        A question that sees an image is left out, since the encoder would vote on the words beside it alone.
        """
        options_by_question = {
            name: [self._option_windows(text) for text in _option_texts(readout.question)]
            for name, readout in readouts.items()
            if isinstance(readout, LongListReadout) and not readout.segments[0].sees_images
        }
        if not options_by_question:
            return None
        return Comparison(readouts, self.texts.segments(as_text(state), "query"), options_by_question)


@dataclass(frozen=True)
class Comparison:
    """One state against the options of a request's long lists."""

    readouts: Mapping[str, Readout]
    state: Windows
    options_by_question: Mapping[str, Sequence[Windows]]

    @property
    def segments(self) -> list[Segment]:
        texts = chain([self.state], *self.options_by_question.values())
        return [window for windows in texts for window in windows]

    def readouts_with_cosines(self, vectors: Sequence[Tensor]) -> dict[str, Readout]:
        """`vectors` are the reads of `segments`."""
        remaining = iter(vectors)

        def next_text(windows: Windows) -> Tensor:
            """[1, width], of which only the direction counts."""
            return reduce(torch.add, islice(remaining, len(windows)))

        state, readouts = next_text(self.state), dict(self.readouts)
        for name, options in self.options_by_question.items():
            readout = readouts[name]
            assert isinstance(readout, LongListReadout)
            cosines = cosine_similarity(torch.cat([next_text(option) for option in options]), state)
            readouts[name] = replace(readout, cosines=cosines)
        return readouts


def _option_texts(question: Question) -> list[str]:
    return [option_text(name, description) for name, description in spoken_options(question).items()]
