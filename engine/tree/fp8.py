"""FP8 matrix products, with a scale for each row of the weights and for each token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from turnout.engine.tree.backbone import Backbone
from turnout.heads.errors import LoadError

FP8 = torch.float8_e4m3fn
LEAST_WIDTH = 128  # Narrower layers are gates and routers, which cost little and decide much.


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(FP8).max
    return (x / scales).to(FP8), scales


class Fp8Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.narrow: Callable[[Tensor], tuple[Tensor, Tensor]] = to_fp8
        (self.weight, self.scales), self.bias = to_fp8(linear.weight.detach()), linear.bias

    def forward(self, x: Tensor) -> Tensor:
        narrowed, scales = self.narrow(x.flatten(0, -2))
        if x.is_cuda:
            output = torch._scaled_mm(narrowed, self.weight.T, scales, self.scales.T, self.bias, out_dtype=x.dtype)
        else:  # The same numbers, slowly. A CPU gains nothing from FP8, but can show its drift.
            weight = self.weight.to(x.dtype).mul_(self.scales)
            output = nn.functional.linear(narrowed.to(x.dtype).mul_(scales), weight, self.bias)
        return output.unflatten(0, x.shape[:-1])


def quantise(backbone: Backbone) -> None:
    """Experts, and layers under an adapter that is not merged, stay as they are."""
    device = backbone.device
    if device.type == "cuda" and (
        torch.cuda.get_device_capability(device) < (8, 9) or backbone.dtype != torch.bfloat16
    ):
        raise LoadError("--quantize fp8 needs bfloat16, and an Ada, Hopper or newer GPU.")
    parent: Any
    for parent in list(backbone.layers.modules()):
        if not hasattr(parent, "base_layer") and not isinstance(parent, nn.ModuleDict):  # Both are peft's.
            for name, child in parent.named_children():
                if type(child) is nn.Linear and all(n >= LEAST_WIDTH and n % 16 == 0 for n in child.weight.shape):
                    setattr(parent, name, Fp8Linear(child))
