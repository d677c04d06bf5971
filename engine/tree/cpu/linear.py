"""Linear layers whose weights are kept in oneDNN's own layout. Stock torch copies a weight into it on every call."""

from functools import cache

import torch
from torch import Tensor, nn

from turnout.engine.tree.cpu import ON_X86
from turnout.engine.tree.internals import of_torch
from turnout.engine.tree.replacing import LEAST_QUANTISED_WIDTH

TYPICAL_ROWS = 256  # oneDNN chooses a layout for inputs of about this many rows.
MIXED_CHANNELS = 32  # Fewer leave more error, and more cost time for little gain.
LEAST_SCALE = 1e-20  # So that a row of zeros is not divided by zero.


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and ON_X86 and dtype != torch.float16


def has_int8_layers(dtype: torch.dtype) -> bool:
    """Whether this CPU can run `Int8Linear` in a model of this type."""
    return can_pack(torch.device("cpu"), dtype) and of_torch.has_exact_int8()


class PackedLinear(nn.Module):
    """One or more linear layers that take the same input, as one product. Their outputs lie side by side."""

    def __init__(self, *linears: nn.Linear) -> None:
        super().__init__()
        self.packed = of_torch.pack_weight(torch.cat([linear.weight for linear in linears]), TYPICAL_ROWS)
        self.bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])

    def forward(self, x: Tensor) -> Tensor:
        return of_torch.linear(x, self.packed, self.bias)


class Int8Linear(nn.Module):
    """`PackedLinear` in int8, with a scale for each row of the weights and for each token.

    A few channels of a model's activations dwarf the rest, and would take all of int8's range. So inputs
    and weights are both turned by a Hadamard matrix, which spreads those channels and keeps the product.
    """

    def __init__(self, *linears: nn.Linear) -> None:
        super().__init__()
        weight = torch.cat([linear.weight for linear in linears])
        self.dtype = weight.dtype
        self._mixer = _mixer(weight.dtype)
        integers, self.scales = quantise_weight(weight)
        self.packed = of_torch.pack_int8_weight(integers, TYPICAL_ROWS)
        self.zero_points = torch.zeros(len(weight), dtype=torch.int64)

    @staticmethod
    def suits(linear: nn.Linear) -> bool:
        wide = min(linear.weight.shape) >= LEAST_QUANTISED_WIDTH
        return wide and linear.bias is None and linear.in_features % MIXED_CHANNELS == 0

    def forward(self, x: Tensor) -> Tensor:
        quantised, token_scales = self.quantise(x)
        return self.product(quantised).mul_(token_scales)

    def quantise(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`x` [..., inputs], turned and rounded to the unsigned bytes that `product` takes, and its scales [..., 1]."""
        mixed = self._mixer(x.reshape(-1, MIXED_CHANNELS)).view(x.shape)
        # Without its sign bit a float sorts as an integer does, and that is several times quicker.
        bits = mixed.view(torch.int16 if x.dtype == torch.bfloat16 else torch.int32)
        largest = (bits & torch.iinfo(bits.dtype).max).amax(-1, keepdim=True).view(x.dtype)
        scales = largest.div_(126).clamp_(min=LEAST_SCALE)  # Not 127, which this division's rounding could carry past.
        signed = mixed.div_(scales).round_().to(torch.int8)
        return signed.view(torch.uint8).bitwise_xor_(of_torch.INT8_ZERO), scales  # Flipping the top bit adds 128.

    def product(self, quantised: Tensor) -> Tensor:
        """[..., outputs], still to be multiplied by the tokens' scales."""
        return of_torch.int8_linear(quantised, self.packed, self.scales, self.zero_points, self.dtype)


def quantise_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs], turned and rounded to int8, and the scales [outputs] of its product with a turned input."""
    mixed = (weight.float().view(-1, MIXED_CHANNELS) @ hadamard_matrix()).view(weight.shape)
    scales = mixed.abs().amax(-1).clamp(min=LEAST_SCALE) / 127
    # Turning both sides multiplies their product by MIXED_CHANNELS.
    return mixed.div_(scales[:, None]).round_().to(torch.int8), scales / MIXED_CHANNELS


def hadamard_matrix() -> Tensor:
    """[MIXED_CHANNELS, MIXED_CHANNELS] of ones and minus ones, whose rows are at right angles to each other."""
    matrix = torch.ones(1, 1)
    while len(matrix) < MIXED_CHANNELS:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix


@cache
def _mixer(dtype: torch.dtype) -> PackedLinear:
    """Multiplies [rows, MIXED_CHANNELS] by the Hadamard matrix."""
    linear = nn.Linear(MIXED_CHANNELS, MIXED_CHANNELS, bias=False, device="meta")
    linear.weight = nn.Parameter(hadamard_matrix().to(dtype), requires_grad=False)
    return PackedLinear(linear)
