"""The common encoders' layers in few operations, on the rows of a `Batch`.

The weights, embeddings and position tables are the stock model's. Only the loop over the layers is ours: it joins the
projections that share an input, pads next to nothing, and spends little time in Python.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from turnout.engine.encoder.attention import Attention
from turnout.engine.encoder.batch import Batch
from turnout.engine.encoder.products import ProductMaker
from turnout.engine.encoder.stock import path_of_layers
from turnout.heads.bases.encoder import first_position

Step = Callable[[Tensor], Tensor]  # From [rows, width] to [rows, width].


@dataclass(frozen=True, kw_only=True)
class LayerPaths:
    """Where the parts are in a layer that has a norm after each of its two halves."""

    projections: tuple[str, str, str]  # To queries, keys and values.
    attention_output: str
    attention_norm: str
    up: str
    down: str
    output_norm: str
    activation_key: str = "hidden_act"  # These two are in the config.
    inner_width_key: str = "intermediate_size"


BERT = LayerPaths(
    projections=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_output="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    output_norm="output.LayerNorm",
)
MPNET = replace(
    BERT,
    projections=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
DISTILBERT = LayerPaths(
    projections=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    output_norm="output_layer_norm",
    activation_key="activation",
    inner_width_key="hidden_dim",
)
PATHS_BY_MODEL_TYPE = {
    "bert": BERT,
    "camembert": BERT,
    "distilbert": DISTILBERT,
    "mpnet": MPNET,
    "roberta": BERT,
    "xlm-roberta": BERT,
}


class FusedStack(ABC):
    """A `Stack`. It keeps no reference to the stock layers, so those can be freed if its products are copies."""

    description = "fused layers"
    takes_padding = True
    saves_memory = False  # Whether a backward pass computes each layer again, in place of keeping its activations.

    def hidden(self, batch: Batch, depths: Sequence[int], note_progress: Callable[[], None]) -> list[Tensor]:
        x, steps = self._begin(batch)
        recomputes = self.saves_memory and torch.is_grad_enabled()
        hidden_by_depth = []
        for depth, step in enumerate(steps[: depths[-1]], start=1):
            note_progress()
            x = checkpoint(step, x, use_reentrant=False) if recomputes else step(x)
            if depth in depths:
                hidden_by_depth.append(self._end(x))
        return hidden_by_depth

    @abstractmethod
    def _begin(self, batch: Batch) -> tuple[Tensor, list[Step]]:
        """The rows' embeddings, and a function for each layer."""

    def _end(self, x: Tensor) -> Tensor:
        return x


def can_fuse(config: Any) -> bool:
    return config.model_type == "modernbert" or config.model_type in PATHS_BY_MODEL_TYPE


def fuse(model: Any, make_product: ProductMaker, window: int, depth: int) -> FusedStack | None:
    """The first `depth` layers, for sequences of up to `window` tokens. None for an architecture that is not known."""
    if not can_fuse(model.config):
        return None
    if model.config.model_type == "modernbert":
        return ModernBertStack(model, make_product, depth)
    return BertStack(model, PATHS_BY_MODEL_TYPE[model.config.model_type], make_product, window, depth)


class BertLayer:
    def __init__(self, stock: nn.Module, config: Any, paths: LayerPaths, make_product: ProductMaker) -> None:
        part = stock.get_submodule
        self._heads = config.num_attention_heads
        self._project = make_product([part(path) for path in paths.projections])
        self._attention_output = make_product([part(paths.attention_output)])
        self._attention_norm = _norm(part(paths.attention_norm))
        self._up = make_product([part(paths.up)], getattr(config, paths.activation_key))
        self._down = make_product([part(paths.down)])
        self._output_norm = _norm(part(paths.output_norm))

    def run(self, attention: Attention, x: Tensor) -> Tensor:
        attended = attention(self._project(x).view(len(x), 3, self._heads, -1))
        x = self._attention_norm(x + self._attention_output(attended))
        return self._output_norm(x + self._down(self._up(x)))


class BertStack(FusedStack):
    """BERT and the models that differ from it only in their names and in how they count positions."""

    def __init__(self, model: Any, paths: LayerPaths, make_product: ProductMaker, window: int, depth: int) -> None:
        self._dtype = model.dtype
        self._embeddings = model.embeddings
        self._first_position = first_position(model.config)
        stock_layers = model.get_submodule(path_of_layers(model))[:depth]
        self._layers = [BertLayer(layer, model.config, paths, make_product) for layer in stock_layers]
        self._position_bias = position_bias_of(model, window)

    def _begin(self, batch: Batch) -> tuple[Tensor, list[Step]]:
        positions = batch.positions + self._first_position if self._first_position else batch.positions
        x = self._embeddings(input_ids=batch.tokens[None], position_ids=positions[None])[0]
        attention = Attention(batch, self._dtype, self._position_bias)
        return x, [partial(layer.run, attention) for layer in self._layers]


def position_bias_of(model: Any, window: int) -> Tensor | None:
    """What the model adds to its attention scores, [heads, window, window], if it adds anything."""
    if model.config.model_type != "mpnet":
        return None
    one_window = torch.empty(1, window, device=model.device)  # Only its shape is read.
    return model.encoder.compute_position_bias(one_window)[0].detach()


@dataclass(frozen=True)
class Rotation:
    """Rotary position embeddings for one pass. Both are [rows, 1, 1, head width]."""

    cos: Tensor
    signed_sin: Tensor  # Its first half is negated.

    def __call__(self, projected: Tensor) -> Tensor:
        """Turns the queries and keys of [rows, 3, heads, head width], and leaves the values."""
        queries_and_keys, values = projected.split([2, 1], dim=1)
        halves_swapped = queries_and_keys.roll(projected.shape[-1] // 2, dims=-1)
        turned = torch.addcmul(queries_and_keys * self.cos, halves_swapped, self.signed_sin)
        return torch.cat([turned.to(values.dtype), values], dim=1)


class ModernBertLayer:
    def __init__(self, stock: Any, config: Any, make_product: ProductMaker) -> None:
        self._heads = config.num_attention_heads
        self._attention_norm = _norm(stock.attn_norm)
        self._project = make_product([stock.attn.Wqkv])
        self._attention_output = make_product([stock.attn.Wo])
        self._mlp_norm = _norm(stock.mlp_norm)
        self._up = make_product([stock.mlp.Wi])
        self._activate = ACT2FN[config.hidden_activation]
        self._down = make_product([stock.mlp.Wo])

    def run(self, attention: Attention, rotation: Rotation, x: Tensor) -> Tensor:
        projected = self._project(self._attention_norm(x)).view(len(x), 3, self._heads, -1)
        x = x + self._attention_output(attention(rotation(projected)))
        inputs, gates = self._up(self._mlp_norm(x)).chunk(2, dim=-1)
        return x + self._down(self._activate(inputs) * gates)


class ModernBertStack(FusedStack):
    """Its layers are of two kinds: in some a token sees the whole sequence, and in the others only its neighbours."""

    def __init__(self, model: Any, make_product: ProductMaker, depth: int) -> None:
        self._dtype = model.dtype
        self._embeddings = model.embeddings
        self._rotary = model.rotary_emb
        self._final_norm = _norm(model.final_norm)
        self._layers = [ModernBertLayer(layer, model.config, make_product) for layer in model.layers[:depth]]
        self._kinds: list[str] = model.config.layer_types[:depth]
        self._reach_by_kind = {"full_attention": None, "sliding_attention": model.config.sliding_window}

    def _begin(self, batch: Batch) -> tuple[Tensor, list[Step]]:
        x = self._embeddings(input_ids=batch.tokens)
        attentions, rotations = {}, {}
        for kind in set(self._kinds):
            attentions[kind] = Attention(batch, self._dtype, reach=self._reach_by_kind[kind])
            cos, sin = (table[0, :, None, None] for table in self._rotary(x, batch.positions[None], kind))
            first_half, second_half = sin.chunk(2, dim=-1)
            rotations[kind] = Rotation(cos, torch.cat([-first_half, second_half], dim=-1))
        kinds_and_layers = zip(self._kinds, self._layers, strict=True)
        return x, [partial(layer.run, attentions[kind], rotations[kind]) for kind, layer in kinds_and_layers]

    def _end(self, x: Tensor) -> Tensor:
        return self._final_norm(x)


def _norm(stock: nn.Module) -> Step:
    """The same function without a module's call, which for a short text takes longer than the norm itself."""
    if type(stock) is not nn.LayerNorm:
        return stock
    shape, weight, bias, epsilon = stock.normalized_shape, stock.weight, stock.bias, stock.eps
    return lambda x: torch.layer_norm(x, shape, weight, bias, epsilon)
