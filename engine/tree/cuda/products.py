"""Matrix products for the fast path: several layers' in one, and adapters that share their graphs."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout.engine.models.internals import base_of, is_adapted
from turnout.engine.tree.internals import of_torch
from turnout.engine.tree.internals.of_peft import LoraUpdate, lora_update

RANK_STEP = 8  # Tensor cores want rows of a multiple of 16 bytes.


class AdapterSlot:
    """Tensors at fixed addresses that hold whichever adapter is selected, so that one graph serves them all.

    They have the base's number type, as in training, where peft would multiply in float32.
    """

    def __init__(self, adapters: Iterable[str]) -> None:
        self.active = False  # Whether an adapter is selected.
        self._held: list[Tensor] = []  # What the products read.
        self._held_adapter: str | None = None
        self._stored: dict[str, list[Tensor]] = {adapter: [] for adapter in adapters}  # Each in the order of `_held`.

    def select(self, adapter: str | None) -> None:
        """Copies the adapter in. That joins the device's queue, behind any pass that still uses the last one."""
        self.active = adapter is not None
        if adapter is not None and adapter != self._held_adapter and self._held:
            of_torch.copy_all(self._held, self._stored[adapter])
            self._held_adapter = adapter

    def make_room(self, linears: Sequence[nn.Module]) -> LoraUpdate:
        """New tensors that will hold the selected adapter's update to these layers' joined outputs."""
        updates = {adapter: _joined_update(linears, adapter) for adapter in self._stored}
        largest_rank = max(len(update.down) for update in updates.values())
        rank = math.ceil(largest_rank / RANK_STEP) * RANK_STEP
        for adapter, update in updates.items():
            padding = rank - len(update.down)
            padded = LoraUpdate(F.pad(update.down, (0, 0, 0, padding)), F.pad(update.up, (0, padding)))
            self._stored[adapter] += padded
        held = LoraUpdate(torch.zeros_like(padded.down), torch.zeros_like(padded.up))  # Every adapter's has this shape.
        self._held += held
        return held


def _joined_update(linears: Sequence[nn.Module], adapter: str) -> LoraUpdate:
    """One update for the layers' outputs side by side. Its rank is the sum of theirs."""
    downs, ups = [], []
    for linear in linears:
        weight = base_of(linear).weight
        update = lora_update(linear, adapter)
        if update is None:
            update = LoraUpdate(down=weight[:0], up=weight[:, :0])  # Of rank 0.
        downs.append(update.down.to(weight.dtype))
        ups.append(update.up.to(weight.dtype))
    return LoraUpdate(torch.cat(downs), torch.block_diag(*ups))


class Product:
    """Plain linear layers that take the same input, as one product. Their weights become views of its matrix."""

    def __init__(self, linears: Sequence[nn.Module], slot: AdapterSlot | None) -> None:
        bases = [base_of(linear) for linear in linears]
        self._widths = [base.out_features for base in bases]
        self._weight = bases[0].weight
        self._bias = bases[0].bias  # Only a layer that is alone may have one.
        if len(bases) > 1:
            self._weight = torch.cat([base.weight for base in bases])
            for base, part in zip(bases, self._weight.split(self._widths), strict=True):
                base.weight.data = part
        self._slot = slot if any(map(is_adapted, linears)) else None
        if self._slot is not None:
            self._update = self._slot.make_room(linears)

    @staticmethod
    def can_join(linears: Sequence[nn.Module], slot: AdapterSlot | None) -> bool:
        """Not if one is quantised, has a bias, or is under an adapter that only peft can apply."""
        if slot is not None:
            linears = [base_of(linear) for linear in linears]
        return all(type(linear) is nn.Linear and linear.bias is None for linear in linears)

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        """From [..., inputs] to each layer's [..., outputs]. Those are views of one tensor, so not contiguous."""
        rows = x.flatten(0, -2)
        output = F.linear(rows, self._weight, self._bias)
        if self._slot is not None and self._slot.active:
            output.addmm_(F.linear(rows, self._update.down), self._update.up.T)
        return output.unflatten(0, x.shape[:-1]).split(self._widths, -1)
