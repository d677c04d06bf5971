"""Linear layers in oneDNN's own layout. Stock torch copies a weight into it on every call."""

from functools import cache
from typing import Any

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

onednn: Any = torch.ops.mkldnn
quantised: Any = torch.ops.onednn

TYPICAL_ROWS = 256
MIXED_CHANNELS = 32  # Fewer leave more error, and more cost time for little gain.
LEAST_WIDTH = 128  # Narrower layers are gates and routers, which cost little and decide much.


class PackedLinear(nn.Module):
    """Several layers side by side."""

    def __init__(self, *linears: nn.Linear) -> None:
        super().__init__()
        self.packed = onednn._reorder_linear_weight(torch.cat([linear.weight for linear in linears]), TYPICAL_ROWS)
        self.bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])

    def forward(self, x: Tensor) -> Tensor:
        return onednn._linear_pointwise.default(x, self.packed, self.bias, "none", [], "")


class Int8Linear(nn.Module):
    """The same in int8, with a scale for each row of the weights and for each token.

    A few channels of a model's activations dwarf the rest, and would take all of int8's range. So inputs
    and weights are both turned by a Hadamard matrix, which spreads those channels and keeps the product.
    """

    def __init__(self, *linears: nn.Linear) -> None:
        super().__init__()
        weight = torch.cat([linear.weight for linear in linears])
        self.dtype, self._mixer = weight.dtype, _mixer(weight.dtype)
        mixed = _mixer(torch.float32)(weight.float().view(-1, MIXED_CHANNELS)).view(weight.shape)
        steps = mixed.abs().amax(-1).clamp(min=1e-20) / 127
        narrowed = mixed.div_(steps[:, None]).round_().to(torch.int8)
        self.packed = quantised.qlinear_prepack(narrowed, [TYPICAL_ROWS, weight.shape[1]])
        self.steps, self.zeros = steps / MIXED_CHANNELS, torch.zeros(len(steps), dtype=torch.int64)

    @staticmethod
    def suits(linear: nn.Linear) -> bool:
        wide = min(linear.weight.shape) >= LEAST_WIDTH
        return wide and linear.bias is None and linear.in_features % MIXED_CHANNELS == 0

    def forward(self, x: Tensor) -> Tensor:
        narrowed, scales = self.narrow(x)
        return self.product(narrowed).mul_(scales)

    def narrow(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Bytes with their zero at 128, which is the only kind that oneDNN multiplies quickly, and each row's scale."""
        mixed = self._mixer(x.reshape(-1, MIXED_CHANNELS)).view(x.shape)
        # Without its sign bit a float sorts as an integer does, and that is several times quicker.
        bits = mixed.view(torch.int16 if x.dtype == torch.bfloat16 else torch.int32)
        most = (bits & torch.iinfo(bits.dtype).max).amax(-1, keepdim=True).view(x.dtype)
        scales = most.div_(126).clamp_(min=1e-20)  # Not 127, which this division's rounding could carry past.
        return mixed.div_(scales).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128), scales

    def product(self, narrowed: Tensor) -> Tensor:
        operands = narrowed, 1.0, 128, self.packed, self.steps, self.zeros, None
        return quantised.qlinear_pointwise.default(*operands, 1.0, 0, self.dtype, "none", [], "")


@cache
def _mixer(dtype: torch.dtype) -> PackedLinear:
    linear = nn.Linear(MIXED_CHANNELS, MIXED_CHANNELS, bias=False, device="meta")
    linear.weight = nn.Parameter(torch.from_numpy(hadamard(MIXED_CHANNELS)).to(dtype), requires_grad=False)
    return PackedLinear(linear)
