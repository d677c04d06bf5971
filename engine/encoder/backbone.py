"""An encoder as something that turns segments into vectors. Serving and training both go through it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from turnout.engine.encoder.batch import lay_out
from turnout.engine.encoder.fused import FusedStack, fuse
from turnout.engine.encoder.int8 import Int8Stack
from turnout.engine.encoder.products import ProductMaker
from turnout.engine.encoder.stock import Stack, StockStack
from turnout.engine.tree.closeness import QUANTISED_TOLERANCE, differences, tolerance
from turnout.heads.errors import LoadError
from turnout.heads.segments import Segment, every_position

log = logging.getLogger(__name__)

# Enough rows to keep the device busy, and no more: a new request waits for the pass that is running, and on a CPU the
# activations of a larger pass no longer fit in the processor's cache.
CPU_BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 16384
TRIAL_LENGTHS = (9, 7, 7, 2)  # For the check at start-up. Some of them are padded.

AnyStack = Stack | Int8Stack


class EncoderBackbone:
    """The facts about a loaded encoder, and how to run a `Stack` of its layers. It does not keep the model alive."""

    def __init__(self, model: Any, window: int) -> None:
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.width: int = model.config.hidden_size
        self.layer_count: int = model.config.num_hidden_layers
        self.window = window
        self.batch_tokens = CPU_BATCH_TOKENS if self.device.type == "cpu" else GPU_BATCH_TOKENS
        self._padding_token: int = model.config.pad_token_id or 0
        self._vocabulary_size: int = model.config.vocab_size

    def check(self, segments: Sequence[Segment]) -> None:
        """Raises for a segment that `EncoderTexts` would never make."""
        for segment in segments:
            if segment.parent or not segment.reads:
                raise ValueError("An encoder takes only segments that have no parent, and at least one read.")
            if len(segment.tokens) > self.window:
                raise ValueError(f"A segment has {len(segment.tokens):,} tokens; the window is {self.window:,}.")

    def run_pass(
        self,
        stack: AnyStack,
        segments: Sequence[Segment],
        depths: Sequence[int],
        note_progress: Callable[[], None] = lambda: None,
    ) -> list[Tensor]:
        """For each depth, all the segments' reads in order: [reads, width], in float32 on the device."""
        if isinstance(stack, Int8Stack):
            assert list(depths) == [self.layer_count]
            return [stack.means(segments, note_progress)]
        batch = lay_out(segments, self._padding_token, self.device, stack.takes_padding)
        return [batch.means(hidden) for hidden in stack.hidden(batch, depths, note_progress)]

    def vectors(self, stack: AnyStack, segments: Sequence[Segment], depths: Sequence[int]) -> list[Tensor]:
        """Each segment's [depths, reads, width], however many segments there are. Equal ones are computed once."""
        self.check(segments)
        distinct = {(segment.key, segment.reads): segment for segment in segments}
        found = {}
        for some in self._passes(sorted(distinct.values(), key=lambda segment: len(segment.tokens))):
            means = torch.stack(self.run_pass(stack, some, depths))
            for segment, own in zip(some, means.split([len(segment.reads) for segment in some], dim=1), strict=True):
                found[segment.key, segment.reads] = own
        return [found[segment.key, segment.reads] for segment in segments]

    @torch.no_grad()
    def checked_fused_stack(
        self, model: Any, make_product: ProductMaker, stock: Stack, depth: int
    ) -> FusedStack | None:
        """The model's first `depth` layers, fused. None for an unknown architecture, or if they differ from `stock`."""
        fused = fuse(model, make_product, self.window, depth)
        if fused is None:
            return None
        error = self.difference(fused, stock, depth)
        if error < tolerance(self.dtype):
            return fused
        log.warning(
            "On a test input, this encoder's fused layers differ from transformers' by %.1f%%. "
            "It runs on transformers' layers, which are slower.",
            100 * error,
        )
        return None

    @torch.no_grad()
    def checked_int8_stack(self, model: Any) -> Int8Stack:
        """All the layers of `model`, which is in float32 on the CPU, and to which `obstacle_to_int8` finds none."""
        stack = Int8Stack(model, self.window)
        error = self.difference(stack, StockStack(model), self.layer_count)
        if error > QUANTISED_TOLERANCE:
            raise LoadError(
                f"Cannot serve this encoder in int8: on a test input its results differ from transformers' by "
                f"{error:.1%}. Pass --quantize none."
            )
        return stack

    def difference(self, stack: AnyStack, reference: Stack, depth: int) -> float:
        """How far apart the two stacks' hidden states are on a test input, as a share of their length."""
        # From the middle of the vocabulary, since special tokens lie at its ends.
        tokens = iter(range(self._vocabulary_size // 2, self._vocabulary_size))
        lengths = [min(length, self.window) for length in TRIAL_LENGTHS]
        segments = [Segment([next(tokens) for _ in range(n)], None, every_position(0, n)) for n in lengths]
        (found,), (expected,) = (self.run_pass(one, segments, [depth]) for one in (stack, reference))
        return float(differences(found, expected).mean())

    def _passes(self, segments: Sequence[Segment]) -> Iterator[list[Segment]]:
        some: list[Segment] = []
        tokens = 0
        for segment in segments:
            if some and tokens + len(segment.tokens) > self.batch_tokens:
                yield some
                some, tokens = [], 0
            some.append(segment)
            tokens += len(segment.tokens)
        if some:
            yield some
