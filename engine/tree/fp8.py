"""FP8 matrix products, with a scale for each row of the weights and for each token."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout.engine.tree.backbone import Backbone
from turnout.engine.tree.internals import of_torch
from turnout.engine.tree.replacing import LEAST_QUANTISED_WIDTH, replace_modules
from turnout.heads.errors import LoadError

FP8 = torch.float8_e4m3fn
LEAST_CAPABILITY = (8, 9)  # Ada.
WIDTH_STEP = 16  # The GPU's product takes only multiples of this.


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, width] as FP8, and the [rows, 1] in fp32 by which to multiply it to get `x` back."""
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(FP8).max
    return (x / scales).to(FP8), scales


class Fp8Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.scales = to_fp8(linear.weight.detach())
        self.bias = linear.bias
        self.input_to_fp8: Callable[[Tensor], tuple[Tensor, Tensor]] = to_fp8  # The fast path has a kernel for it.

    def forward(self, x: Tensor) -> Tensor:
        rows, row_scales = self.input_to_fp8(x.flatten(0, -2))
        if x.is_cuda:
            output = of_torch.fp8_linear(rows, row_scales, self.weight, self.scales, self.bias, x.dtype)
        else:  # The same numbers, slowly. A CPU gains nothing from FP8, but can show its drift.
            weight = self.weight.to(x.dtype).mul_(self.scales)
            output = F.linear(rows.to(x.dtype).mul_(row_scales), weight, self.bias)
        return output.unflatten(0, x.shape[:-1])


def quantise(backbone: Backbone) -> None:
    """Replaces the wide linear layers, for good. Experts, and layers under an unmerged adapter, stay as they are."""
    if backbone.device.type == "cuda":
        too_old = torch.cuda.get_device_capability(backbone.device) < LEAST_CAPABILITY
        if too_old or backbone.dtype != torch.bfloat16:
            raise LoadError("--quantize fp8 needs bfloat16, and an Ada, Hopper or newer GPU.")
    replace_modules(backbone.layers, _replacement_for)


def _replacement_for(module: nn.Module) -> Fp8Linear | None:
    if type(module) is not nn.Linear:
        return None
    suits = all(width >= LEAST_QUANTISED_WIDTH and width % WIDTH_STEP == 0 for width in module.weight.shape)
    return Fp8Linear(module) if suits else None
