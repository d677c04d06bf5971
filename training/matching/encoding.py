"""Running an encoder over one question's lessons, by the same steps as a server's."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from turnout.engine.models import weights
from turnout.engine.models.room import token_limit
from turnout.engine.results import ResultCache, result_key
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.errors import TurnoutError
from turnout.heads.formats.encoder_texts import EncoderTexts
from turnout.heads.formats.match import MatchOptions, MatchReader, encode_options
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.matching.comparing import FieldVectors
from turnout.heads.matching.head import Layout
from turnout.heads.matching.scorers import Vector
from turnout.heads.matching.words import Words
from turnout.heads.questions import as_text
from turnout.heads.segments import Segment
from turnout.training.fitting.encoder import load_encoder_model
from turnout.training.fitting.trainable import TrainableModel, mixed_precision
from turnout.training.matching.lessons import Lessons
from turnout.training.matching.ngram_fit import REMEMBERED_TEXTS

CACHE_BYTES = 1 << 30
TOKENS_AT_ONCE = 32_768  # The model sorts so many by length, which leaves it little padding.


@dataclass(frozen=True)
class Encoded:
    vectors: Tensor  # [lessons, encoded fields, width]
    matches: dict[int, Vector]  # By the number of each row, [outcomes, kinds of match].


@dataclass(frozen=True)
class _Reading:
    """What the encoder is to read for one lesson."""

    lesson: int
    fields: list[list[Segment]]
    options: MatchOptions | None


class Encoder:
    """A base whose weights stay as they are. Texts that come again, in any question, are computed once."""

    def __init__(self, model: TrainableModel, texts: EncoderTexts) -> None:
        self.model, self.texts = model, texts
        self._reader = MatchReader(texts)
        self._cache = ResultCache(CACHE_BYTES)

    def encode(self, lessons: Lessons, layout: Layout, only: Collection[int] | None = None) -> Encoded:
        """With `only`, the vectors of all but those lessons are left at zero."""
        numbers = range(len(lessons.texts)) if only is None else only
        vectors = torch.zeros(len(lessons.texts), len(layout.encoded_fields), self.model.width)
        matches = {}
        words_of = lru_cache(REMEMBERED_TEXTS)(Words)
        title = f"Reading the cases of {lessons.rows[0].name[:40]!r}"
        with tqdm(desc=title, total=len(numbers), unit="case", delay=2) as progress:
            for batch in self._batches(lessons, layout, numbers):
                lists = {each.options.key: each.options for each in batch if each.options}
                segments = [segment for each in batch for windows in each.fields for segment in windows]
                reads = self.read(segments + [segment for each in lists.values() for segment in each.segments])
                encodings = {
                    key: encode_options(torch.cat([reads[segment] for segment in options.segments]))
                    for key, options in lists.items()
                }
                for each in batch:
                    encoded = [FieldVectors.of([reads[segment] for segment in windows]) for windows in each.fields]
                    vectors[each.lesson] = torch.from_numpy(np.array([field.pooled for field in encoded]))
                    if each.options:
                        words = [words_of(text) for text in lessons.texts[each.lesson][:-1]]
                        encoding = encodings[each.options.key]
                        matches[each.lesson] = each.options.index.matches(encoding, encoded, words, layout.by_token)
                    elif each.lesson < len(lessons.rows):
                        matches[each.lesson] = np.zeros((len(lessons.columns[each.lesson]), 0), np.float32)
                progress.update(len(batch))
        if not vectors.isfinite().all():
            raise TurnoutError("The encoder produced NaN or infinity. Run it again with --dtype float32.")
        return Encoded(vectors, matches)

    def _batches(self, lessons: Lessons, layout: Layout, numbers: Collection[int]) -> Iterator[list[_Reading]]:
        segments_of = lru_cache(REMEMBERED_TEXTS)(self._reader.field_segments)
        batch: list[_Reading] = []
        tokens, lists = 0, set()
        for lesson in numbers:
            texts = lessons.texts[lesson]
            row = lessons.rows[lesson] if lesson < len(lessons.rows) else None
            try:
                self.texts.vocabulary.refuse_if_huge(as_text(row.case.state) if row else "")
                fields = [segments_of(text, layout.by_token) for text in layout.texts_to_encode(texts)]
                options = self._reader.options(row.question, layout) if row else None
            except TurnoutError as error:
                raise TurnoutError(f"Case {row.case.id!r}: {error}" if row else str(error)) from None
            batch.append(_Reading(lesson, fields, options))
            tokens += sum(len(segment.tokens) for windows in fields for segment in windows)
            if options and options.key not in lists:
                lists.add(options.key)
                tokens += options.tokens
            if tokens >= TOKENS_AT_ONCE:
                yield batch
                batch, tokens, lists = [], 0, set()
        if batch:
            yield batch

    def read(self, segments: Sequence[Segment]) -> dict[Segment, Tensor]:
        """Each segment's [reads, width], on the CPU."""
        keys = {segment: result_key(None, segment) for segment in segments}
        found = {key: reads for key in set(keys.values()) if (reads := self._cache.get(key)) is not None}
        missing = {key: segment for segment, key in keys.items() if key not in found}
        if missing:
            with torch.no_grad(), mixed_precision(self.model):
                computed = self.model.vectors(list(missing.values()))
            for key, reads in zip(missing, computed, strict=True):
                found[key] = reads.to("cpu", copy=True)  # A copy, so that it does not keep its whole pass alive.
                self._cache.put(key, found[key])
        return {segment: found[key] for segment, key in keys.items()}


def load_encoder(
    base: BaseCheckpoint, device: torch.device, dtype: torch.dtype, adapter: Path | None = None, int8: bool = False
) -> Encoder:
    assert base.encoder is not None
    model = load_encoder_model(base, device, dtype, adapter)
    if int8:
        model.use_int8()
    vocabulary = Vocabulary(weights.load_tokenizer(base), token_limit(base, model.max_positions))
    return Encoder(model, EncoderTexts(vocabulary, base.encoder))
