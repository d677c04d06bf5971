"""Faster stand-ins for a backbone's modules, for inference on x86."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout.engine.tree.attention import ON_X86, tree_attention
from turnout.engine.tree.backbone import LLAMA_LIKE, QWEN_3_5, Backbone, override_forward
from turnout.engine.tree.cpu.linear import Int8Linear, PackedLinear, onednn
from turnout.heads.errors import LoadError

PLAIN_ATTENTION = ("LlamaAttention", "GraniteAttention", "GraniteMoeAttention")


class FusedAttention(nn.Module):
    """One projection for queries, keys and values, and one rotation for the first two."""

    def __init__(self, stock: Any, pack: type[nn.Module]) -> None:
        super().__init__()
        self.layer_idx, self.head_dim, self.scaling = stock.layer_idx, stock.head_dim, stock.scaling
        self.heads = [stock.q_proj.out_features // self.head_dim, stock.k_proj.out_features // self.head_dim]
        self.qkv = pack(stock.q_proj, stock.k_proj, stock.v_proj)
        self.out = pack(stock.o_proj)

    def forward(self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **kwargs: Any) -> Any:
        projected = self.qkv(hidden_states).unflatten(-1, (-1, self.head_dim))
        plain, value = projected.split([sum(self.heads), self.heads[1]], dim=2)
        cos, sin = (part[:, :, None] for part in position_embeddings)
        half = self.head_dim // 2
        turned = plain * cos
        turned[..., :half].addcmul_(plain[..., half:], sin[..., :half], value=-1)
        turned[..., half:].addcmul_(plain[..., :half], sin[..., half:])
        query, key, value = (part.transpose(1, 2) for part in (*turned.split(self.heads, dim=2), value))
        mixed, _ = tree_attention(self, query, key, value, None, tree=kwargs["tree"], scaling=self.scaling)
        return self.out(mixed.flatten(2)), None


class FusedMLP(nn.Module):
    """The activation and the gating happen inside the matrix products."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate, self.up, self.down = map(PackedLinear, (stock.gate_proj, stock.up_proj, stock.down_proj))

    def forward(self, x: Tensor) -> Tensor:
        gate = onednn._linear_pointwise.default(x, self.gate.packed, self.gate.bias, "swish", [], "")
        return self.down(onednn._linear_pointwise.binary(x, gate, self.up.packed, self.up.bias, "mul"))


class Int8MLP(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate, self.up, self.down = map(Int8Linear, (stock.gate_proj, stock.up_proj, stock.down_proj))

    def forward(self, x: Tensor) -> Tensor:
        narrowed, scales = self.gate.narrow(x)
        gate = F.silu(self.gate.product(narrowed).mul_(scales), inplace=True)
        # `up` lacks its rows' scales. They pass through `down` unchanged, so they are applied where rows are narrower.
        narrowed, inner_scales = self.down.narrow(gate.mul_(self.up.product(narrowed)))
        return self.down.product(narrowed).mul_(scales * inner_scales)


def _unit(x: Tensor, epsilon: float) -> Tensor:
    """The stock norms make an fp32 copy of `x` and go over it five times."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
    return x * length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_().to(x.dtype)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    return _unit(x, norm.variance_epsilon).mul_(norm.weight)


def _centred_rms_norm(norm: Any, x: Tensor) -> Tensor:
    unit = _unit(x, norm.eps)
    return unit.addcmul_(unit, norm.weight)


def _gated_rms_norm(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    return _rms_norm(norm, x).mul_(F.silu(gate))


def tune(backbone: Backbone, int8: bool = False) -> None:
    suits = backbone.device.type == "cpu" and ON_X86 and backbone.dtype != torch.float16
    # Without VNNI, oneDNN's int8 products saturate, and give wrong numbers.
    if int8 and not (suits and torch.cpu._is_vnni_supported()):
        raise LoadError("--quantize int8 needs an x86 CPU with AVX-512 VNNI, in bfloat16 or float32.")
    if not suits:
        return
    for layer in backbone.layers:
        _tune_children(layer, int8)
    # What was not packed still maps the checkpoint's files, and would keep every page that was read resident.
    for weight in backbone.model.parameters():
        weight.data = weight.data.clone()


def _tune_children(parent: Any, int8: bool) -> None:
    child: Any
    for name, child in list(parent.named_children()):
        kind, unadapted = type(child).__name__, not any(hasattr(part, "base_layer") for part in child.children())
        linears = [module for module in child.modules() if type(module) is nn.Linear]
        narrow = int8 and all(map(Int8Linear.suits, linears))
        if type(child) is nn.Linear:
            setattr(parent, name, Int8Linear(child) if narrow else PackedLinear(child))
        elif kind in PLAIN_ATTENTION and unadapted and len(linears) == 4:
            setattr(parent, name, FusedAttention(child, Int8Linear if narrow else PackedLinear))
        elif kind.removesuffix("MLP") in LLAMA_LIKE + QWEN_3_5 and unadapted and _is_swiglu(child, linears):
            setattr(parent, name, Int8MLP(child) if narrow else FusedMLP(child))
        elif kind.removesuffix("RMSNorm") in LLAMA_LIKE:
            override_forward(child, _rms_norm)
        elif kind.removesuffix("RMSNorm") in QWEN_3_5:
            override_forward(child, _centred_rms_norm)
        elif kind.removesuffix("RMSNormGated") in QWEN_3_5:
            override_forward(child, _gated_rms_norm)
        elif not hasattr(child, "base_layer"):  # peft reads the weights of the layers that it wraps.
            _tune_children(child, int8)


def _is_swiglu(mlp: Any, linears: list[nn.Linear]) -> bool:
    return len(linears) == 3 and mlp.config.hidden_act == "silu"
