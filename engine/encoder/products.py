"""The matrix products of the fused layers. Each stands for one or more linear layers that take the same input."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from turnout.engine.models.internals import base_of, is_adapted
from turnout.engine.tree.cpu.linear import PackedLinear, can_pack
from turnout.engine.tree.internals import of_peft, of_torch

Product = Callable[[Tensor], Tensor]  # From [rows, inputs] to the layers' outputs, side by side.


class ProductMaker(Protocol):
    def __call__(self, linears: Sequence[nn.Module], activation: str | None = None) -> Product:
        """`activation` is transformers' name for a function that follows the product."""


def through_modules(linears: Sequence[nn.Module], activation: str | None = None) -> Product:
    """A `ProductMaker` that calls the model's own modules, so that gradients reach any adapter in them."""

    def side_by_side(x: Tensor) -> Tensor:
        return torch.cat([linear(x) for linear in linears], dim=-1)

    return _followed_by(linears[0] if len(linears) == 1 else side_by_side, activation)


class FrozenProducts:
    """Products that take no gradient. Their weights are copies, joined and packed, which all adapters share."""

    def __init__(self) -> None:
        self._by_first_linear: dict[nn.Module, Product] = {}

    def with_adapter(self, adapter: str | None) -> ProductMaker:
        return partial(self._make, adapter)

    def _make(self, adapter: str | None, linears: Sequence[nn.Module], activation: str | None = None) -> Product:
        if linears[0] not in self._by_first_linear:
            self._by_first_linear[linears[0]] = _joined([base_of(linear) for linear in linears])
        product = self._by_first_linear[linears[0]]
        if adapter and (update := _joined_update(linears, adapter)):
            product = partial(_with_update, product, update)
        if activation == "gelu" and isinstance(product, PackedLinear):
            return partial(of_torch.linear_gelu, weight=product.packed, bias=product.bias)
        return _followed_by(product.forward if isinstance(product, nn.Module) else product, activation)


def _joined(linears: list[nn.Linear]) -> Product:
    weight = linears[0].weight
    if can_pack(weight.device, weight.dtype):
        return PackedLinear(*linears)
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return partial(F.linear, weight=torch.cat([linear.weight for linear in linears]), bias=bias)


def _joined_update(linears: Sequence[Any], adapter: str) -> of_peft.LoraUpdate | None:
    """One update that does the work of each layer's own. None if the adapter changes none of them."""
    updates = [of_peft.lora_update(linear, adapter) if is_adapted(linear) else None for linear in linears]
    if not any(updates):
        return None
    downs, ups = [], []
    for linear, update in zip(linears, updates, strict=True):
        weight = base_of(linear).weight
        # A layer that the adapter leaves alone has an update of rank 0.
        downs.append(update.down.to(weight.dtype) if update else weight[:0])
        ups.append(update.up.to(weight.dtype) if update else weight[:, :0])
    return of_peft.LoraUpdate(torch.cat(downs), torch.block_diag(*ups))


def _with_update(product: Product, update: of_peft.LoraUpdate, x: Tensor) -> Tensor:
    return product(x).addmm_(F.linear(x, update.down), update.up.T)


def _followed_by(product: Product, activation: str | None) -> Product:
    if activation is None:
        return product
    activate = ACT2FN[activation]
    return lambda x: activate(product(x))
