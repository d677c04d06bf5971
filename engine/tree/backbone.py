"""A transformers model that runs token trees. transformers keeps the weights and the layer maths."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.utils import logging

from turnout.engine.batching.passes import Pass
from turnout.engine.batching.plan import whole_pass
from turnout.engine.interface import Variant
from turnout.engine.tree import attention, recurrent
from turnout.engine.tree.closeness import check_close
from turnout.engine.tree.internals.of_transformers import without_kernel
from turnout.engine.tree.last_layer import only_at
from turnout.engine.tree.layer_inputs import Tree
from turnout.engine.tree.pools import Footprint, Pools
from turnout.heads.errors import LoadError
from turnout.heads.segments import Segment, last

LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}
# transformers gives each family a copy of the same norms and MLPs under its own name.
LLAMA_LIKE = ("Llama", "Mistral", "Granite", "GraniteMoe", "Qwen2", "Qwen3", "Qwen3Moe")
QWEN_3_5 = ("Qwen3_5", "Qwen3_5Moe")


class Backbone:
    """Takes over a causal language model, or refuses it if a tree would change its answers.

    `adapters` is the peft model that wraps it, if there is one. One that `trains` on a GPU in bfloat16 runs its
    recurrent layers on flash-linear-attention's kernel, if that is installed.
    """

    def __init__(self, model: Any, adapters: Any = None, trains: bool = False) -> None:
        self.model = model
        self.adapters = adapters
        self.decoder = model.get_decoder()
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.footprint = Footprint()
        self._variant: Variant | None = None
        try:
            self._take_over(trains)
        except LoadError as error:
            raise LoadError(f"Cannot serve this {model.config.model_type} model exactly: {error}.") from None

    @property
    def max_positions(self) -> int:
        config = self.decoder.config
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # Past this, one long request would move its neighbours' positions.
            return int(rope["original_max_position_embeddings"])
        return int(config.max_position_embeddings)

    def output_rows(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The vocabulary matrix's weight and bias for `ids`, as fp32 on the host, with the model's own scaling."""
        head, scale = self.model.get_output_embeddings(), self._logit_scale
        bias = torch.zeros(len(ids)) if head.bias is None else head.bias.detach()[list(ids)]
        return head.weight.detach()[list(ids)].float().cpu() * scale, bias.float().cpu() * scale

    def select(self, variant: Variant) -> None:
        if variant == self._variant:
            return
        self.decoder.layers = self.layers[: variant.depth]
        if self.adapters is not None:
            self.adapters.base_model.set_adapter([variant.adapter] if variant.adapter else [], inference_mode=True)
        self._variant = variant

    def checkpoint_layers(self) -> None:
        """For training: keep only each layer's input, and run the layer again in the backward pass."""
        for layer in self.layers:
            override_forward(layer, _checkpointed)

    def hidden(self, batch: Pass, pools: Pools | None = None, footprint: Footprint | None = None) -> Tensor:
        """[rows, width] after the final norm. Only the rows that are read hold their true values."""
        tree = Tree(batch, self.device, len(self.decoder.layers) - 1, pools, footprint)
        skips = self._skips_rows and not torch.is_grad_enabled()  # A checkpointed layer would later run on all rows.
        last_layer = self.decoder.layers[-1]
        with only_at(last_layer.mlp, tree.batch.read_rows, len(batch.tokens)) if skips else nullcontext():
            output = self.decoder(
                input_ids=tree.batch.tokens[None], position_ids=tree.batch.positions[None], use_cache=False, tree=tree
            )
        return output.last_hidden_state[0]

    def vectors(self, segments: Sequence[Segment], footprint: Footprint | None = None) -> list[Tensor]:
        """Each segment's [reads, width] from one pass with no cache. Gradients flow through it."""
        batch = whole_pass(segments, self.recurrent)
        vectors = means(self.hidden(batch, footprint=footprint), batch, segments)
        return list(vectors.split([len(segment.reads) for segment in segments]))

    def ordinary_tokens(self, count: int) -> list[int]:
        """For test inputs. The untrained tokens at the ends of a vocabulary would magnify rounding."""
        size = self.decoder.config.vocab_size
        return [(size // 32 + n) % size for n in range(count)]

    def _trial_segments(self) -> list[Segment]:
        """Two branches of a trunk, each read at its last token.

        The second comes after the first in the pass, so any leak between branches reaches it. The pass has 65 rows,
        which leaves its last row alone in a kernel's block of 32 or 64, and kernels have gone wrong there.
        """
        ids = self.ordinary_tokens(65)
        trunk = Segment(ids[:8])
        return [Segment(tokens, trunk, [last(tokens)]) for tokens in (ids[8:61], ids[61:])]

    @torch.no_grad()
    def _take_over(self, trains: bool) -> None:
        config = self.decoder.config
        nets = recurrent.delta_nets(self.decoder)
        if unknown := set(getattr(config, "layer_types", None) or ()) - LAYER_TYPES:
            raise LoadError(f"the tree engine cannot fork layers of type {', '.join(sorted(unknown))}")
        if sum(isinstance(module, nn.Conv1d) for module in self.decoder.modules()) != len(nets):
            raise LoadError("it has convolutions over the sequence that the tree engine cannot fork")
        self._logit_scale = logit_scale(config)
        if not hasattr(self.decoder, "layers") or not self.model._can_set_attn_implementation():
            raise LoadError("its layers do not take an attention function from outside")
        self.layers: nn.ModuleList = self.decoder.layers
        self.recurrent = bool(nets)
        self._skips_rows = all(type(getattr(layer, "mlp", None)).__name__.endswith("MLP") for layer in self.layers)

        branches, ids = self._trial_segments(), self.ordinary_tokens(32)
        plain = torch.tensor([list(branches[-1].path())], device=self.device)
        # transformers warns of kernels that are missing from its own path, which only this test takes.
        with _quiet(), without_kernel(self.model):
            expected = self.model(plain, use_cache=False).logits[0, -1, ids].float().cpu()

        self.model.set_attn_implementation(attention.NAME)
        for net in nets:
            net.takes_kernel = trains and self.dtype == torch.bfloat16
            override_forward(net, recurrent.tree_delta_net)
        vector = self.vectors(branches, self.footprint)[1][0].cpu()
        if len({layer for layer, _ in self.footprint.tokens | self.footprint.states}) != len(self.layers):
            raise LoadError("some of its layers mix tokens in a way that the tree engine does not know")
        weight, bias = self.output_rows(ids)
        check_close((weight @ vector + bias)[None], expected[None], self.dtype, "stock transformers'")


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def logit_scale(config: Any) -> float:
    if getattr(config, "final_logit_softcapping", None):
        raise LoadError("it uses `final_logit_softcapping`, which label rows do not implement")
    return (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)


def override_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """By subclass, since libraries discard a `forward` that is set on the instance when the mode changes."""
    module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})


def _checkpointed(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(super(type(layer), layer).forward, *args, use_reentrant=False, **kwargs)


def read(hidden: Tensor, batch: Pass) -> Tensor:
    """Each output's sum of hidden states, in fp32."""
    rows, outputs = batch.read_rows.to(hidden.device), batch.read_outputs.to(hidden.device)
    chosen = hidden.index_select(0, rows).float()
    return chosen.new_zeros(batch.outputs, hidden.shape[1]).index_add(0, outputs, chosen)


def checked_read(hidden: Tensor, batch: Pass) -> Tensor:
    """`read`, but all NaN if any row is not finite. Unread rows count too: their keys are about to be cached."""
    return read(hidden, batch) + 0 * hidden.sum(dtype=torch.float32)


def means(hidden: Tensor, batch: Pass, segments: Sequence[Segment]) -> Tensor:
    return read(hidden, batch) / span_lengths(segments).to(hidden.device)


def span_lengths(segments: Sequence[Segment]) -> Tensor:
    lengths = [stop - start for segment in segments for start, stop in segment.reads]
    return torch.from_numpy(np.array(lengths, dtype=np.float32)[:, None])
