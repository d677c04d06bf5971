"""Replacements for a backbone's modules that run on the Triton kernels, and can be taken out again."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from turnout.engine.models.internals import is_adapted
from turnout.engine.tree import attention as portable_attention
from turnout.engine.tree.backbone import Backbone
from turnout.engine.tree.cuda import attention, kernels
from turnout.engine.tree.cuda.experts import run_experts
from turnout.engine.tree.cuda.layout import Layout
from turnout.engine.tree.cuda.products import AdapterSlot, Product
from turnout.engine.tree.cuda.recurrent import run_delta_net
from turnout.engine.tree.fp8 import Fp8Linear
from turnout.engine.tree.internals.of_peft import is_plain_lora
from turnout.engine.tree.internals.of_transformers import Kind, epsilon_of, experts_running_on, kind_of
from turnout.engine.tree.recurrent import DeltaNet, TreeDeltaNet
from turnout.engine.tree.replacing import Norm, Replacement, replace_child, replace_modules


@torch.inference_mode(False)
@torch.no_grad()
def speed_up(backbone: Backbone, undo: ExitStack) -> AdapterSlot | None:
    """Puts the replacements into the backbone. Closing `undo` brings the portable path back.

    If it returns a slot, that is what selects an adapter from now on. Otherwise peft still does.
    """
    slot = AdapterSlot(backbone.adapters.peft_config) if _adapters_fit_a_slot(backbone) else None
    joined_layers: set[nn.Module] = set()

    def replacement_for(module: nn.Module) -> nn.Module | None:
        if module in joined_layers:  # Its parent's product does its work.
            return None
        replacement = _replacement_for(module, slot)
        if isinstance(replacement, JoinsProjections) and replacement.product is not None:
            joined_layers.update(replacement.projections())
        return replacement

    replace_modules(backbone.layers, replacement_for, undo)
    replace_child(backbone.decoder, "norm", replacement_for, undo)
    if has_other_experts(backbone):
        undo.enter_context(experts_running_on(backbone.model, "grouped_mm"))
    undo.callback(backbone.model.set_attn_implementation, portable_attention.NAME)
    backbone.model.set_attn_implementation(attention.NAME)
    return slot


def has_other_experts(backbone: Backbone) -> bool:
    """Whether some experts are of a kind that `experts.py` does not run, and so take torch's grouped product."""
    return any(kind_of(module) is Kind.OTHER_EXPERTS for module in backbone.layers.modules())


def _adapters_fit_a_slot(backbone: Backbone) -> bool:
    """Whether there are adapters, and all are plain LoRA inside the layers. One on the embeddings, say, is not."""
    if backbone.adapters is None:
        return False
    in_layers = set(backbone.layers.modules())
    adapted = [module for module in backbone.model.modules() if is_adapted(module)]
    return all(module in in_layers and is_plain_lora(module) for module in adapted)


def _replacement_for(module: nn.Module, slot: AdapterSlot | None) -> nn.Module | None:
    if isinstance(module, TreeDeltaNet):
        return KernelDeltaNet(module, slot)
    if isinstance(module, Fp8Linear):
        on_kernel = copy.copy(module)
        on_kernel.input_to_fp8 = kernels.to_fp8
        return on_kernel
    if slot is not None and is_adapted(module):
        return SlotLinear(module, slot)
    match kind_of(module):
        case Kind.GATED_ATTENTION:
            return KernelGatedAttention(module, slot)
        case Kind.SWIGLU_MLP:
            return KernelMLP(module, slot)
        case Kind.SWIGLU_EXPERTS:
            return KernelExperts(module)
        case Kind.RMS_NORM:
            return KernelRMSNorm(module, weight_offset=0.0)
        case Kind.CENTRED_RMS_NORM:
            return KernelRMSNorm(module, weight_offset=1.0)
    return None


class JoinsProjections(nn.Module):
    """For a module with several linear layers that take the same input. Where they can be, they are one product."""

    def join(self, names: tuple[str, ...], slot: AdapterSlot | None) -> None:
        self._projection_names = names
        layers = self.projections()
        self.product = Product(layers, slot) if Product.can_join(layers, slot) else None

    def projections(self) -> list[nn.Module]:
        return [getattr(self, name) for name in self._projection_names]

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        """Each layer's output, in the order of their names."""
        if self.product is not None:
            return self.product(x)
        return tuple(layer(x) for layer in self.projections())


class KernelMLP(Replacement, JoinsProjections):
    down_proj: nn.Module

    def __init__(self, stock: nn.Module, slot: AdapterSlot | None) -> None:
        super().__init__(stock)
        self.join(("gate_proj", "up_proj"), slot)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.project(x.flatten(0, -2))
        return self.down_proj(kernels.swiglu(gate, up)).view(x.shape)


class KernelGatedAttention(Replacement, JoinsProjections):
    """Qwen3.5's attention, in which each head's query is followed by a gate on its output."""

    q_norm: Norm
    k_norm: Norm
    o_proj: nn.Module

    def __init__(self, stock: Any, slot: AdapterSlot | None) -> None:
        super().__init__(stock)
        self.layer_idx = stock.layer_idx
        self.head_dim = stock.head_dim
        self.scaling = stock.scaling
        self.query_epsilon = epsilon_of(stock.q_norm)
        self.key_epsilon = epsilon_of(stock.k_norm)
        self.join(("q_proj", "k_proj", "v_proj"), slot)

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], *, tree: Layout, **_: object
    ) -> tuple[Tensor, None]:
        """[1, rows, width] to the same. It writes the keys and values that the cache keeps into `tree.pools`."""
        queries_and_gates, key, value = self.project(hidden_states[0])
        query, gate = queries_and_gates.unflatten(1, (-1, 2, self.head_dim)).unbind(2)
        key = key.unflatten(1, (-1, self.head_dim))
        value = value.unflatten(1, (-1, self.head_dim))
        cosines, sines = (part[0] for part in position_embeddings)
        query = kernels.norm_and_rotate(query, self.q_norm.weight, self.query_epsilon, cosines, sines)
        key = kernels.norm_and_rotate(key, self.k_norm.weight, self.key_epsilon, cosines, sines)
        attended = attention.attend(query, key, value.contiguous(), tree, self.layer_idx, self.scaling)
        return self.o_proj((attended * gate.sigmoid()).flatten(1)[None]), None


class KernelDeltaNet(DeltaNet, JoinsProjections):
    def __init__(self, portable: TreeDeltaNet, slot: AdapterSlot | None) -> None:
        super().__init__(portable)
        self.join(("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), slot)

    def forward(self, hidden_states: Tensor, *, tree: Layout, **_: object) -> Tensor:
        """[1, rows, width] to the same. It writes the final states that the cache keeps into `tree.pools`."""
        inputs, gates, strengths, decays = self.project(hidden_states[0])
        return self.out_proj(run_delta_net(self, inputs, gates, strengths, decays, tree)[None])


class KernelExperts(Replacement):
    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return run_experts(hidden_states, top_k_index, top_k_weights, self.gate_up_proj, self.down_proj)


class KernelRMSNorm(Norm):
    def __init__(self, stock: nn.Module, weight_offset: float) -> None:
        super().__init__(stock)
        self.weight_offset = weight_offset

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.epsilon, self.weight_offset)


class SlotLinear(nn.Module):
    """An adapted linear layer that takes its adapter from the slot."""

    def __init__(self, adapted: nn.Module, slot: AdapterSlot) -> None:
        super().__init__()
        # Never called. As a child it still follows peft's selection, so it is right if the portable path comes back.
        self.adapted = adapted
        self.product = Product([adapted], slot)

    def forward(self, x: Tensor) -> Tensor:
        (output,) = self.product(x)
        return output
