"""Putting the kernels into a backbone's modules, in a way that can be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout.engine import attention as portable_attention
from turnout.engine.backbone import LLAMA_LIKE, QWEN_3_5, Backbone, override_forward
from turnout.engine.cuda import attention, kernels
from turnout.engine.fp8 import Fp8Linear
from turnout.engine.recurrent import CLASSES


def joined(*linears: Any) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """Several layers' outputs from one matrix product. Their weights become views of its matrix."""
    if any(type(linear) is not nn.Linear or linear.bias is not None for linear in linears):
        return lambda x: tuple(linear(x) for linear in linears)  # Adapted or quantised.
    weight, sizes = torch.cat([linear.weight for linear in linears]), [linear.out_features for linear in linears]
    for linear, part in zip(linears, weight.split(sizes), strict=True):
        linear.weight.data = part
    return lambda x: F.linear(x, weight).split(sizes, -1)


def speed_up(backbone: Backbone, undo: ExitStack) -> None:
    """Closing `undo` brings the portable path back."""

    def replace(module: nn.Module, forward: Callable[..., Tensor]) -> None:
        undo.callback(setattr, module, "__class__", type(module))
        override_forward(module, forward)

    module: Any
    for module in (*backbone.layers.modules(), backbone.decoder.norm):
        kind = type(module).__name__
        if kind in CLASSES:
            from turnout.engine.cuda.recurrent import flash_delta_net  # Only hybrids need flash-linear-attention.

            module.joined = joined(module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a)
            replace(module, flash_delta_net)
        elif isinstance(module, Fp8Linear):
            undo.callback(setattr, module, "narrow", module.narrow)
            module.narrow = kernels.to_fp8
        elif kind.removesuffix("MLP") in LLAMA_LIKE + QWEN_3_5 and module.config.hidden_act == "silu":
            module.joined = joined(module.gate_proj, module.up_proj)
            replace(module, _mlp)
        elif kind.removesuffix("RMSNorm") in LLAMA_LIKE:
            replace(module, lambda norm, x: kernels.rms_norm(x, norm.weight, norm.variance_epsilon, 0.0))
        elif kind.removesuffix("RMSNorm") in QWEN_3_5:
            replace(module, lambda norm, x: kernels.rms_norm(x, norm.weight, norm.eps, 1.0))
    if has_experts(backbone):
        undo.callback(backbone.model.set_experts_implementation, backbone.decoder.config._experts_implementation)
        backbone.model.set_experts_implementation("grouped_mm")
    undo.callback(backbone.model.set_attn_implementation, portable_attention.NAME)
    backbone.model.set_attn_implementation(attention.NAME)


def has_experts(backbone: Backbone) -> bool:
    return any(type(module).__name__.endswith("Experts") for module in backbone.layers.modules())


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(kernels.swiglu(*mlp.joined(x.flatten(0, -2)))).view(x.shape)
