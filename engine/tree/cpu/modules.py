"""Faster replacements for a backbone's modules, for inference on x86."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout.engine.models.weights import release_files
from turnout.engine.tree.attention import tree_attention
from turnout.engine.tree.backbone import Backbone
from turnout.engine.tree.cpu.linear import Int8Linear, PackedLinear, can_pack
from turnout.engine.tree.internals import of_torch
from turnout.engine.tree.internals.of_transformers import Kind, kind_of
from turnout.engine.tree.layer_inputs import Tree
from turnout.engine.tree.replacing import Norm, replace_modules
from turnout.heads.errors import LoadError


def tune(backbone: Backbone, int8: bool = False) -> None:
    """Replaces the modules in the backbone's layers, for good: the stock weights are let go.

    Without `int8`, it does nothing on a device or in a number type for which there are no replacements.
    """
    has_replacements = can_pack(backbone.device, backbone.dtype)
    if int8 and not (has_replacements and of_torch.has_exact_int8()):
        raise LoadError("--quantize int8 needs an x86 CPU with AVX-512 VNNI, in bfloat16 or float32.")
    if not has_replacements:
        return
    replace_modules(backbone.layers, partial(_replacement_for, int8=int8))
    release_files(backbone.model)  # What was not packed still maps them.


def _replacement_for(module: Any, int8: bool) -> nn.Module | None:
    def linear_class(linears: list[nn.Linear]) -> type[nn.Module]:
        return Int8Linear if int8 and all(map(Int8Linear.suits, linears)) else PackedLinear

    if type(module) is nn.Linear:
        return linear_class([module])(module)
    # A projection that is under an adapter or in FP8 is not among these, and keeps its module from being fused.
    projections = [child for child in module.children() if type(child) is nn.Linear]
    match kind_of(module):
        case Kind.PLAIN_ATTENTION if len(projections) == 4:
            return FusedAttention(module, linear_class(projections))
        case Kind.SWIGLU_MLP if len(projections) == 3:
            return Int8MLP(module) if linear_class(projections) is Int8Linear else FusedMLP(module)
        case Kind.RMS_NORM:
            return RMSNorm(module)
        case Kind.CENTRED_RMS_NORM:
            return CentredRMSNorm(module)
        case Kind.GATED_RMS_NORM:
            return GatedRMSNorm(module)
    return None


class FusedAttention(nn.Module):
    """One projection for queries, keys and values, and one rotation for the first two."""

    def __init__(self, stock: Any, linear_class: type[nn.Module]) -> None:
        super().__init__()
        self.layer_idx = stock.layer_idx
        self.head_dim = stock.head_dim
        self.scaling = stock.scaling
        self.query_heads = stock.q_proj.out_features // self.head_dim
        self.key_heads = stock.k_proj.out_features // self.head_dim
        self.qkv = linear_class(stock.q_proj, stock.k_proj, stock.v_proj)
        self.out = linear_class(stock.o_proj)

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], *, tree: Tree, **_: object
    ) -> tuple[Tensor, None]:
        """[1, rows, width] to the same. `position_embeddings` are the cosines and sines, [1, rows, head width]."""
        projected = self.qkv(hidden_states).unflatten(-1, (-1, self.head_dim))
        queries_and_keys, value = projected.split([self.query_heads + self.key_heads, self.key_heads], dim=2)
        query, key = _rotate(queries_and_keys, *position_embeddings).split([self.query_heads, self.key_heads], dim=2)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        attended, _weights = tree_attention(self, query, key, value, None, tree=tree, scaling=self.scaling)
        return self.out(attended.flatten(2)), None


def _rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """Rotary positions for [1, rows, heads, width]. Each column turns with the one that is half a head away."""
    cosines, sines = cosines[:, :, None], sines[:, :, None]
    half = x.shape[-1] // 2
    turned = x * cosines
    turned[..., :half].addcmul_(x[..., half:], sines[..., :half], value=-1)
    turned[..., half:].addcmul_(x[..., :half], sines[..., half:])
    return turned


class FusedMLP(nn.Module):
    """A SwiGLU MLP whose activation and gating happen inside the matrix products."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate = PackedLinear(stock.gate_proj)
        self.up = PackedLinear(stock.up_proj)
        self.down = PackedLinear(stock.down_proj)

    def forward(self, x: Tensor) -> Tensor:
        gate = of_torch.linear(x, self.gate.packed, self.gate.bias, "swish")
        return self.down(of_torch.linear_times(x, self.up.packed, self.up.bias, gate))


class Int8MLP(nn.Module):
    """A SwiGLU MLP in int8, which quantises its input once for both of the products that take it."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate = Int8Linear(stock.gate_proj)
        self.up = Int8Linear(stock.up_proj)
        self.down = Int8Linear(stock.down_proj)

    def forward(self, x: Tensor) -> Tensor:
        quantised, scales = self.gate.quantise(x)
        gate = F.silu(self.gate.product(quantised).mul_(scales), inplace=True)
        # `up` lacks the tokens' scales. They pass through `down` unchanged, so they are applied to its narrower output.
        quantised, inner_scales = self.down.quantise(gate.mul_(self.up.product(quantised)))
        return self.down.product(quantised).mul_(scales * inner_scales)


class RMSNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        return _normalised(x, self.epsilon).mul_(self.weight)


class CentredRMSNorm(Norm):
    def forward(self, x: Tensor) -> Tensor:
        normalised = _normalised(x, self.epsilon)
        return normalised.addcmul_(normalised, self.weight)


class GatedRMSNorm(Norm):
    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return _normalised(x, self.epsilon).mul_(self.weight).mul_(F.silu(gate))


def _normalised(x: Tensor, epsilon: float) -> Tensor:
    """`x` over its root mean square, as a new tensor. The stock norms make an fp32 copy and go over it five times."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
    return x * length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_().to(x.dtype)
