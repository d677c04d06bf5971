"""The plain path: a second load of the weights, run by stock transformers, one whole sequence at a time."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from turnout.engine.models import weights
from turnout.engine.models.adapters import attach_adapters, merge
from turnout.engine.tree.attention import KERNELS
from turnout.engine.tree.backbone import Backbone
from turnout.engine.tree.internals.of_transformers import experts_running_on, without_kernel
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.segments import Segment


class PlainPath(Protocol):
    """What the comparisons need. `encoders.py` has the one for encoders."""

    device: torch.device
    dtype: torch.dtype
    has_experts: bool

    def hidden(self, segment: Segment) -> Tensor:
        """[tokens, width] in fp32, for the whole of the segment's path."""

    def stock_code(self) -> AbstractContextManager[None]:
        """Keeps it off the kernels that the fast path or training use, whose faults it would otherwise share."""

    def in_float32(self) -> AbstractContextManager[None]:
        """For passes without gradients."""

    def norm_weights(self) -> list[Tensor]:
        """The weights of the norms in its layers."""

    def training_vectors(self, segments: Sequence[Segment]) -> list[Tensor]:
        """Each segment's reads, by training's own pass over the same weights. `hidden` is of no use afterwards."""


class PlainModel:
    """A `PlainPath` for a causal model."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.model = weights.load_base(checkpoint.base, device, dtype)
        self.decoder = self.model.get_decoder()
        self.decoder.layers = self.decoder.layers[: checkpoint.depth]
        if checkpoint.adapter:
            self.model = merge(attach_adapters(self.model, {"checked": checkpoint.adapter}))
        self.has_experts = any("experts" in name for name, _ in self.decoder.named_modules())

    def hidden(self, segment: Segment) -> Tensor:
        tokens = torch.tensor([list(segment.path())], device=self.device)
        with self.stock_code():
            output = self.decoder(tokens, attention_mask=self._mask(segment), use_cache=False)
        return output.last_hidden_state[0].float()

    @torch.no_grad()
    def next_token_probabilities(self, tokens: Sequence[int]) -> Tensor:
        with self.stock_code():
            logits = self.model(torch.tensor([list(tokens)], device=self.device), use_cache=False).logits
        return logits[0, -1].float().softmax(0).cpu()

    @contextmanager
    def stock_code(self) -> Iterator[None]:
        with ExitStack() as undo, without_kernel(self.model), sdpa_kernel(KERNELS):
            if self.has_experts:
                undo.enter_context(experts_running_on(self.model, "eager"))
            yield

    @contextmanager
    def in_float32(self) -> Iterator[None]:
        """One layer is widened at a time, so it needs next to no more memory."""
        narrow: dict[nn.Parameter, Tensor] = {}

        def widen(layer: nn.Module, _: Any) -> None:
            for weight in layer.parameters():
                narrow[weight], weight.data = weight.data, weight.data.float()

        def restore(*_: Any) -> None:
            while narrow:
                weight, data = narrow.popitem()
                weight.data = data

        embeddings = self.decoder.get_input_embeddings()
        others = [child for child in self.decoder.children() if child not in (embeddings, self.decoder.layers)]
        with ExitStack() as undo:
            undo.callback(restore)
            undo.enter_context(embeddings.register_forward_hook(lambda _, __, output: output.float()))
            for module in (*self.decoder.layers, *others):
                undo.enter_context(module.register_forward_pre_hook(widen))
                undo.enter_context(module.register_forward_hook(restore))
            yield

    def norm_weights(self) -> list[Tensor]:
        return [weight for name, weight in self.decoder.layers.named_parameters() if "norm" in name]

    def training_vectors(self, segments: Sequence[Segment]) -> list[Tensor]:
        return self._training_backbone.vectors(segments)

    @cached_property
    def _training_backbone(self) -> Backbone:
        """It takes the model over."""
        backbone = Backbone(self.model, trains=True)
        backbone.checkpoint_layers()
        return backbone

    def _mask(self, segment: Segment) -> Any:
        """None, which means causal, unless some of the path attends both ways."""
        two_way = [part for part in _lineage(segment) if part.two_way]
        if not two_way:
            return None
        seen = torch.ones(1, 1, segment.end, segment.end, dtype=torch.bool, device=self.device).tril()
        for part in two_way:
            seen[..., part.start : part.end, part.start : part.end] = True
        has_kinds = getattr(self.decoder.config, "layer_types", None)
        return {"full_attention": seen, "linear_attention": None} if has_kinds else seen


def _lineage(segment: Segment) -> list[Segment]:
    return [*_lineage(segment.parent), segment] if segment.parent else [segment]


def reads_of(segment: Segment, hidden: Tensor) -> Tensor:
    """[reads, width], from hidden states that start with the segment's path."""
    return torch.stack([hidden[segment.start + start : segment.start + stop].mean(0) for start, stop in segment.reads])
