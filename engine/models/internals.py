"""The private API of other libraries that loading a model needs."""

from typing import Any

import torch
from torch import nn


def cpu_multiplies_bfloat16() -> bool:
    """Whether this CPU has AVX-512's bfloat16 instructions. Without them, bfloat16 is slower than float32."""
    return torch.cpu._is_avx512_bf16_supported()


def is_adapted(module: nn.Module) -> bool:
    """Whether this is one of peft's layers. It reads the weights of the layer inside it, so that one must stay."""
    return hasattr(module, "base_layer")


def base_of(layer: nn.Module) -> Any:
    """The layer inside peft's, or the layer itself if no adapter changes it."""
    return getattr(layer, "base_layer", layer)
