"""torch's private operators: oneDNN's matrix products, the FP8 product, and a few smaller ones."""

import copy
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

AnyModule = TypeVar("AnyModule", bound=nn.Module)
INT8_ZERO = 128  # oneDNN multiplies inputs quickly only as unsigned bytes, so their zero lies here.


def pack_weight(weight: Tensor, typical_rows: int) -> Tensor:
    """A linear layer's [outputs, inputs] in oneDNN's own layout, which only the two functions below can read."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, typical_rows)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: Literal["none", "sigmoid", "swish"] = "none"
) -> Tensor:
    """`activation(x @ weight.T + bias)`, rounded only at the end. `weight` may be packed. "swish" is SiLU."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "")


def linear_gelu(
    x: Tensor, weight: Tensor, bias: Tensor | None, approximation: Literal["none", "tanh"] = "none"
) -> Tensor:
    """`linear`, followed by GELU."""
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "gelu", [], approximation)


def linear_times(x: Tensor, weight: Tensor, bias: Tensor | None, factors: Tensor) -> Tensor:
    """`(x @ weight.T + bias) * factors`, in one operation. `factors` has the result's shape."""
    return torch.ops.mkldnn._linear_pointwise.binary(x, factors, weight, bias, "mul")


def has_exact_int8() -> bool:
    """Whether this CPU has AVX-512 VNNI. Without it, oneDNN's int8 products saturate and give wrong numbers."""
    return torch.cpu._is_vnni_supported()


def pack_int8_weight(weight: Tensor, typical_rows: int) -> Tensor:
    """[outputs, inputs] of int8, in the layout that `int8_linear` reads."""
    return torch.ops.onednn.qlinear_prepack(weight, [typical_rows, weight.shape[1]])


def int8_linear(x: Tensor, packed: Tensor, scales: Tensor, zero_points: Tensor, dtype: torch.dtype) -> Tensor:
    """`(x - INT8_ZERO) @ weight.T * scales`, as `dtype`. `x` is uint8; `scales` and `zero_points` are [outputs]."""
    input_scale, bias, output_scale, output_zero = 1.0, None, 1.0, 0
    return torch.ops.onednn.qlinear_pointwise.default(
        x, input_scale, INT8_ZERO, packed, scales, zero_points, bias, output_scale, output_zero, dtype, "none", [], ""
    )


def fp8_linear(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`(x * x_scales) @ (weight * weight_scales).T + bias`, as `dtype`.

    `x` [rows, inputs] and `weight` [outputs, inputs] are FP8. Their scales are [rows, 1] and [outputs, 1], in fp32.
    """
    return torch._scaled_mm(x, weight.T, x_scales, weight_scales.T, bias, out_dtype=dtype)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Overwrites each target with its source. On a GPU that is one launch, and not one for each tensor."""
    torch._foreach_copy_(targets, sources)


def with_child(module: AnyModule, name: str, child: nn.Module) -> AnyModule:
    """A shallow copy of `module` that has another `child`. It shares the original's weights, hooks and other children.

    The original is not changed, so other threads may be running it.
    """
    copied = copy.copy(module)
    copied._modules = module._modules | {name: child}
    return copied
