"""A transformers model that runs token trees. transformers keeps the weights and the layer maths."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from turnout.engine.batching.passes import Pass
from turnout.engine.batching.plan import whole_pass
from turnout.engine.batching.views import grid_positions
from turnout.engine.interface import Variant
from turnout.engine.models.adapters import select_adapter
from turnout.engine.models.towers import Tower
from turnout.engine.models.weights import without_warnings
from turnout.engine.tree import attention
from turnout.engine.tree.closeness import check_close
from turnout.engine.tree.image_vectors import ImageVectors
from turnout.engine.tree.internals.of_transformers import has_dense_mlp, takes_attention_function, without_kernel
from turnout.engine.tree.layer_inputs import Tree
from turnout.engine.tree.pass_layers import checkpointing, skipping_unread_rows
from turnout.engine.tree.pools import Footprint, Pools
from turnout.engine.tree.recurrent import delta_nets, replace_delta_nets
from turnout.heads.errors import LoadError
from turnout.heads.formats.vocabulary import NO_TOWER
from turnout.heads.segments import Segment, last

LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention"}
COMPARED_LOGITS = 32


class Backbone:
    """Takes over a causal language model, or refuses it if a tree would change its answers.

    The model is changed in place: its attention and its recurrent layers become ones that follow a tree, so it can no
    longer be called as a stock model. Its parameters and their names stay as they are.

    `adapters` is the peft model that wraps it, if there is one. One that `trains` on a GPU in bfloat16 runs its
    recurrent layers on flash-linear-attention's kernel, if that is installed. With a `tower`, its segments may hold
    images.
    """

    def __init__(self, model: Any, adapters: Any = None, trains: bool = False, tower: Tower | None = None) -> None:
        self.model = model
        self.adapters = adapters
        self.decoder = model.get_decoder()
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.recurrent = bool(delta_nets(self.decoder))  # Whether any of its layers is.
        self.footprint = Footprint()  # What its layers cache. The start-up trial fills it in.
        self._variant: Variant | None = None
        self._checkpoints_layers = False
        try:
            _check_layer_types(self.decoder)
            self._logit_scale = logit_scale(self.decoder.config)
            if not hasattr(self.decoder, "layers") or not takes_attention_function(model):
                raise LoadError("its layers do not take an attention function from outside")
            self.layers: nn.ModuleList = self.decoder.layers  # All of them. `decoder.layers` are the selected ones.
            self._has_dense_mlps = all(map(has_dense_mlp, self.layers))
            self.layer_parameters = sum(weight.numel() for weight in self.layers.parameters())
            self.images = None if tower is None else ImageVectors(tower, self.layer_parameters)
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
        """The vocabulary matrix's weight [ids, width] and bias [ids], as fp32 on the host, with the model's scaling."""
        head = self.model.get_output_embeddings()
        weight = head.weight.detach()[list(ids)]
        bias = torch.zeros(len(ids)) if head.bias is None else head.bias.detach()[list(ids)]
        return weight.float().cpu() * self._logit_scale, bias.float().cpu() * self._logit_scale

    def select(self, variant: Variant) -> None:
        """Sets the depth and the adapter of the passes that follow. No pass may be running."""
        if variant == self._variant:
            return
        self.decoder.layers = self.layers[: variant.depth]
        if self.adapters is not None:
            select_adapter(self.adapters, variant.adapter)
        self._variant = variant

    def checkpoint_layers(self) -> None:
        """From now on, a pass with gradients keeps only each layer's input, and runs the layer again going backward."""
        self._checkpoints_layers = True

    def hidden(self, batch: Pass, pools: Pools | None = None, footprint: Footprint | None = None) -> Tensor:
        """[rows, width] after the final norm. Only the rows that are read hold their true values.

        The layers read their cached context from `pools`, and write into it what the pass keeps. They add to
        `footprint` an example of each thing that they would cache.
        """
        tree = Tree(batch, self.device, len(self.decoder.layers) - 1, pools, footprint)
        decoder = self._decoder_for(tree.batch)
        inputs = {"input_ids": tree.batch.tokens[None], "position_ids": tree.batch.rotary_positions[None]}
        if batch.view_parts:
            inputs = self.with_images(batch, **inputs)
        return decoder(**inputs, use_cache=False, tree=tree).last_hidden_state[0]

    def with_images(self, batch: Pass, input_ids: Tensor, position_ids: Tensor) -> dict[str, Tensor]:
        """The decoder's inputs for a pass with images, from those that it would take for text.

        Both are [1, rows] on the device, and may have rows of padding after the pass's own. `batch` is on the host.
        """
        if self.images is None:
            raise NO_TOWER.refusal()
        parts = batch.view_parts
        rows = torch.from_numpy(np.concatenate([np.arange(part.start, part.stop) for part in parts]))
        embeddings = self.decoder.get_input_embeddings()(input_ids)
        embeddings = embeddings.index_copy(1, rows.to(self.device), self.images.of(parts)[None].to(embeddings.dtype))
        if parts[0].view.has_grid_positions:
            padded = np.pad(batch.rotary_positions.numpy(), (0, input_ids.shape[1] - len(batch.tokens)))
            position_ids = torch.from_numpy(grid_positions(padded, parts))[:, None].to(self.device)
        return {"inputs_embeds": embeddings, "position_ids": position_ids}

    def vectors(self, segments: Sequence[Segment], footprint: Footprint | None = None) -> list[Tensor]:
        """Each segment's [reads, width] from one pass with no cache. Gradients flow through it."""
        batch = whole_pass(segments, self.recurrent)
        vectors = means(self.hidden(batch, footprint=footprint), batch, segments)
        return list(vectors.split([len(segment.reads) for segment in segments]))

    def ordinary_tokens(self, count: int) -> list[int]:
        """For test inputs. The untrained tokens at the ends of a vocabulary would magnify rounding."""
        size = self.decoder.config.vocab_size
        return [(size // 32 + n) % size for n in range(count)]

    def _decoder_for(self, batch: Pass) -> Any:
        if torch.is_grad_enabled():
            return checkpointing(self.decoder) if self._checkpoints_layers else self.decoder
        if self._has_dense_mlps:
            return skipping_unread_rows(self.decoder, batch.read_rows)
        return self.decoder

    @torch.no_grad()
    def _take_over(self, trains: bool) -> None:
        """Puts in the tree's layers, and checks on one trial that the logits are still those of the stock ones."""
        first_branch, second_branch = self._trial_segments()
        ids = self.ordinary_tokens(COMPARED_LOGITS)
        expected = self._stock_logits(second_branch, ids)

        self.model.set_attn_implementation(attention.NAME)
        replace_delta_nets(self.decoder, self.dtype, trains)

        _, second_reads = self.vectors([first_branch, second_branch], self.footprint)
        layers_that_cache = {layer for layer, _ in self.footprint.tokens | self.footprint.states}
        if len(layers_that_cache) != len(self.layers):
            raise LoadError("some of its layers mix tokens in a way that the tree engine does not know")
        weight, bias = self.output_rows(ids)
        found = weight @ second_reads[0].cpu() + bias
        check_close(found[None], expected[None], self.dtype, "stock transformers'")

    def _trial_segments(self) -> list[Segment]:
        """Two branches of a trunk, each read at its last token.

        The second comes after the first in the pass, so any leak between branches reaches it. The pass has 65 rows,
        which leaves its last row alone in a kernel's block of 32 or 64, and kernels have gone wrong there.
        """
        ids = self.ordinary_tokens(65)
        trunk = Segment(ids[:8])
        return [Segment(tokens, trunk, [last(tokens)]) for tokens in (ids[8:61], ids[61:])]

    def _stock_logits(self, segment: Segment, ids: list[int]) -> Tensor:
        """[ids] for the token after the segment, from the model before it is taken over."""
        tokens = torch.tensor([list(segment.path())], device=self.device)
        # transformers warns of kernels that are missing from its own path, which only this trial takes.
        with without_warnings(), without_kernel(self.model):
            return self.model(tokens, use_cache=False).logits[0, -1, ids].float().cpu()


def _check_layer_types(decoder: Any) -> None:
    layer_types = set(getattr(decoder.config, "layer_types", None) or ())
    if unknown := layer_types - LAYER_TYPES:
        raise LoadError(f"the tree engine cannot fork layers of type {', '.join(sorted(unknown))}")
    convolutions = [module for module in decoder.modules() if isinstance(module, nn.Conv1d)]
    if len(convolutions) != len(delta_nets(decoder)):  # Each Gated DeltaNet has one.
        raise LoadError("it has convolutions over the sequence that the tree engine cannot fork")


def logit_scale(config: Any) -> float:
    """What the model multiplies its logits by, after the vocabulary matrix."""
    if getattr(config, "final_logit_softcapping", None):
        raise LoadError("it uses `final_logit_softcapping`, which Turnout does not apply to logits")
    return (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)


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
