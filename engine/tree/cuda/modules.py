"""Putting the kernels into a backbone's modules, in a way that can be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from turnout.engine.tree import attention as portable_attention
from turnout.engine.tree.backbone import LLAMA_LIKE, QWEN_3_5, Backbone, override_forward
from turnout.engine.tree.cuda import attention, experts, kernels
from turnout.engine.tree.cuda.layout import Layout
from turnout.engine.tree.cuda.products import AdapterSlot, Product, has_only_plain_lora
from turnout.engine.tree.cuda.recurrent import flash_delta_net
from turnout.engine.tree.fp8 import Fp8Linear
from turnout.engine.tree.recurrent import CLASSES


@torch.inference_mode(False)
@torch.no_grad()
def speed_up(backbone: Backbone, undo: ExitStack) -> AdapterSlot | None:
    """Closing `undo` brings the portable path back.

    If it returns a slot, that is what selects an adapter from now on. Otherwise peft still does.
    """
    slot = None
    if backbone.adapters is not None and has_only_plain_lora(backbone.layers) and _adapts_only_layers(backbone):
        slot = AdapterSlot(backbone.adapters.peft_config)
    already_joined: set[nn.Module] = set()

    def replace(module: nn.Module, forward: Callable[..., Any]) -> None:
        undo.callback(setattr, module, "__class__", type(module))
        override_forward(module, forward)

    def join(module: Any, *linears: nn.Module) -> None:
        """Gives the module a `joined`, which returns each of these layers' outputs."""
        if Product.can_join(linears, slot):
            module.joined = Product(linears, slot)
            already_joined.update(linears)
        else:
            module.joined = lambda x: tuple(linear(x) for linear in linears)
        undo.callback(delattr, module, "joined")

    module: Any
    for module in (*backbone.layers.modules(), backbone.decoder.norm):  # A module comes before its own parts.
        kind = type(module).__name__
        if kind in CLASSES:
            join(module, module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
            replace(module, flash_delta_net)
        elif kind.removesuffix("Attention") in QWEN_3_5:
            join(module, module.q_proj, module.k_proj, module.v_proj)
            replace(module, _gated_attention)
        elif kind.removesuffix("MLP") in LLAMA_LIKE + QWEN_3_5 and module.config.hidden_act == "silu":
            join(module, module.gate_proj, module.up_proj)
            replace(module, _mlp)
        elif kind.endswith("Experts") and experts.is_plain(module):
            replace(module, experts.flash_experts)
        elif kind.removesuffix("RMSNorm") in LLAMA_LIKE:
            replace(module, lambda norm, x: kernels.rms_norm(x, norm.weight, norm.variance_epsilon, 0.0))
        elif kind.removesuffix("RMSNorm") in QWEN_3_5:
            replace(module, lambda norm, x: kernels.rms_norm(x, norm.weight, norm.eps, 1.0))
        elif isinstance(module, Fp8Linear):
            undo.callback(setattr, module, "narrow", module.narrow)
            module.narrow = kernels.to_fp8
        elif slot and hasattr(module, "base_layer") and module not in already_joined:
            module.joined = Product([module], slot)
            undo.callback(delattr, module, "joined")
            replace(module, lambda layer, x: layer.joined(x)[0])
    if has_other_experts(backbone):
        undo.callback(backbone.model.set_experts_implementation, backbone.decoder.config._experts_implementation)
        backbone.model.set_experts_implementation("grouped_mm")
    undo.callback(backbone.model.set_attn_implementation, portable_attention.NAME)
    backbone.model.set_attn_implementation(attention.NAME)
    return slot


def has_other_experts(backbone: Backbone) -> bool:
    """Whether some experts are of a kind that `experts.py` does not run, and so take torch's grouped product."""
    modules = backbone.layers.modules()
    return any(type(module).__name__.endswith("Experts") and not experts.is_plain(module) for module in modules)


def _adapts_only_layers(backbone: Backbone) -> bool:
    """Not the embeddings, say, which stay peft's."""
    in_layers = set(backbone.layers.modules())
    return all(module in in_layers for module in backbone.model.modules() if hasattr(module, "base_layer"))


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(kernels.swiglu(*mlp.joined(x.flatten(0, -2)))).view(x.shape)


def _gated_attention(
    module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], *, tree: Layout, **_: object
) -> tuple[Tensor, None]:
    """Qwen3.5's attention, in which each head's query is followed by a gate on its output."""
    queries_and_gates, key, value = module.joined(hidden_states[0])
    query, gate = queries_and_gates.unflatten(1, (-1, 2, module.head_dim)).unbind(2)
    key, value = (part.unflatten(1, (-1, module.head_dim)) for part in (key, value))
    cosines, sines = (part[0] for part in position_embeddings)
    query, key = (
        kernels.norm_and_rotate(part, norm.weight, norm.eps, cosines, sines)
        for part, norm in ((query, module.q_norm), (key, module.k_norm))
    )
    mixed = attention.attend(query, key, value.contiguous(), tree, module.layer_idx, module.scaling)
    return module.o_proj((mixed * gate.sigmoid()).flatten(1)[None]), None
