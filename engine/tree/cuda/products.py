"""Matrix products for the fast path: several layers' in one, and adapters that share their graphs."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RANK_STEP = 8  # Tensor cores want rows of a multiple of 16 bytes.


def base_of(linear: Any) -> Any:
    """The layer itself, or the one under peft's wrapper."""
    return getattr(linear, "base_layer", linear)


def has_only_plain_lora(model: nn.Module) -> bool:
    """Whether every adapter merely adds `up @ down @ x` to linear layers. DoRA, for one, does more."""
    return all(
        type(layer.base_layer) is nn.Linear
        and getattr(layer, "lora_variant", None) == {}
        and type(layer).__name__ == "Linear"
        and not any("lora_B" in name and name.endswith(".bias") for name, _ in layer.named_parameters())
        for layer in model.modules()
        if hasattr(layer, "base_layer")
    )


class AdapterSlot:
    """Tensors at fixed addresses that hold whichever adapter is selected, so that one graph serves them all.

    They have the base's number type, as in training, where peft would multiply in float32.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.active = False
        self._held: list[Tensor] = []
        self._held_name: str | None = None
        self._stored: dict[str, list[Tensor]] = {name: [] for name in names}

    def select(self, name: str | None) -> None:
        """The copy joins the device's queue, behind any pass that still uses the last adapter."""
        self.active = name is not None
        if name is not None and name != self._held_name and self._held:
            torch._foreach_copy_(self._held, self._stored[name])
            self._held_name = name

    def make_room(self, linears: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """The `down` and `up` that will hold the selected adapter's update to these layers' joined outputs."""
        pairs = {name: _joined_update(linears, name) for name in self._stored}
        rank = -(-max(len(down) for down, _ in pairs.values()) // RANK_STEP) * RANK_STEP
        for name, (down, up) in pairs.items():
            self._stored[name] += [F.pad(down, (0, 0, 0, rank - len(down))), F.pad(up, (0, rank - len(down)))]
        held_down, held_up = (torch.zeros_like(stored) for stored in self._stored[name][-2:])
        self._held += [held_down, held_up]
        return held_down, held_up


def _joined_update(linears: Sequence[Any], name: str) -> tuple[Tensor, Tensor]:
    """[ranks, inputs] and [outputs, ranks]. A layer that this adapter leaves alone has a rank of 0."""
    downs, ups = [], []
    for linear in linears:
        weight = base_of(linear).weight
        if name in getattr(linear, "lora_A", ()):
            downs.append(linear.lora_A[name].weight.to(weight.dtype))
            ups.append((linear.lora_B[name].weight * linear.scaling[name]).to(weight.dtype))
        else:
            downs.append(weight[:0])
            ups.append(weight[:, :0])
    return torch.cat(downs), torch.block_diag(*ups)


class Product:
    """Plain linear layers that take the same input, as one product. Their weights become views of its matrix."""

    def __init__(self, linears: Sequence[Any], slot: AdapterSlot | None) -> None:
        bases = [base_of(linear) for linear in linears]
        self._sizes = [base.out_features for base in bases]
        self._weight, self._bias = bases[0].weight, bases[0].bias
        if len(bases) > 1:
            self._weight = torch.cat([base.weight for base in bases])
            for base, part in zip(bases, self._weight.split(self._sizes), strict=True):
                base.weight.data = part
        self._slot = slot if bases != list(linears) else None
        if self._slot:
            self._down, self._up = self._slot.make_room(linears)

    @staticmethod
    def can_join(linears: Sequence[Any], slot: AdapterSlot | None) -> bool:
        """Not if one is quantised, has a bias, or is under an adapter that only peft can apply."""
        layers = [base_of(linear) if slot else linear for linear in linears]
        return all(type(layer) is nn.Linear and layer.bias is None for layer in layers)

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        rows = x.flatten(0, -2)
        output = F.linear(rows, self._weight, self._bias)
        if self._slot and self._slot.active:
            output.addmm_(F.linear(rows, self._down), self._up.T)
        return output.unflatten(0, x.shape[:-1]).split(self._sizes, -1)
