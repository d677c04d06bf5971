"""The sentence encoder that gives an untrained chat model a second opinion on long lists of options."""

import weakref
from collections.abc import Mapping
from concurrent.futures import Future

import torch

from turnout.engine.encoder.setup import start_encoder
from turnout.engine.interface import Variant
from turnout.engine.models import weights
from turnout.engine.settings import Settings
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.formats.encoder_texts import EncoderTexts
from turnout.heads.formats.format import MAX_REQUEST_TOKENS, Readout
from turnout.heads.formats.similarity import SimilarityFormat
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.questions import Content

# A request has passed the chat model's limits by now. This tokenizer may cut the same text more finely.
MAX_TEXT_TOKENS = 4 * MAX_REQUEST_TOKENS


class ListEncoder:
    """It has an engine of its own, which stops with `close` or once nothing refers to this.

    That engine runs on the CPU, so that a GPU stays with the one thread or process that owns it.
    """

    def __init__(self, base: BaseCheckpoint, settings: Settings) -> None:
        assert base.encoder
        vocabulary = Vocabulary(weights.load_tokenizer(base), MAX_TEXT_TOKENS)
        self.format = SimilarityFormat(EncoderTexts(vocabulary, base.encoder))
        own_settings = Settings(max_queue=settings.max_queue, cache_gib=1 / 16)
        self.engine = start_encoder(base, {Variant(): None}, torch.device("cpu"), torch.float32, own_settings)
        self.close = weakref.finalize(self, self.engine.close)

    def compare(self, state: Content, readouts: Mapping[str, Readout]) -> Future[dict[str, Readout]] | None:
        """The same readouts, with cosines in those of long lists. None if there is no long list among them."""
        comparison = self.format.render(state, readouts)
        if comparison is None:
            return None
        return self.engine.submit(Variant(), comparison.segments, comparison.readouts_with_cosines)
