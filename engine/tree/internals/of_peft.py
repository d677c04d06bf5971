"""What is inside the layers that peft puts in the place of those that an adapter changes."""

from typing import Any, NamedTuple

from torch import Tensor, nn


class LoraUpdate(NamedTuple):
    """An adapter adds `x @ down.T @ up.T` to a linear layer's output."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the adapter's scaling already applied.


def is_plain_lora(layer: Any) -> bool:
    """Whether a `LoraUpdate` is all that each adapter does to this adapted layer. DoRA, for one, does more."""
    has_bias = any("lora_B" in name and name.endswith(".bias") for name, _ in layer.named_parameters())
    return (
        type(layer).__name__ == "Linear"
        and type(layer.base_layer) is nn.Linear
        and getattr(layer, "lora_variant", None) == {}
        and not has_bias
    )


def lora_update(layer: Any, adapter: str) -> LoraUpdate | None:
    """None if that adapter leaves this layer alone."""
    if adapter not in getattr(layer, "lora_A", ()):
        return None
    return LoraUpdate(layer.lora_A[adapter].weight, layer.lora_B[adapter].weight * layer.scaling[adapter])
