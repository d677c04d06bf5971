"""Row-wise Triton kernels. None takes the number of rows as an argument, so none is compiled again for a new one."""
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048
FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def move_rows(
    target: Tensor,
    own: Tensor,
    pool: Tensor | None = None,
    *,
    sources: Tensor | None = None,
    slots: Tensor | None = None,
) -> None:
    """`target[slots[n]] = row(sources[n])`, with sources as `layout.py` has them. Either left out counts from 0."""
    count, width = len(sources if slots is None else slots), target.stride(0)
    if count:
        _move_rows[count, triton.cdiv(width, BLOCK)](
            target,
            own,
            own if pool is None else pool,
            sources,
            slots,
            OWN_STRIDE=own.stride(0),
            WIDTH=width,
            BLOCK=BLOCK,
        )


@triton.jit
def gather(own, pool, source, columns, inside, OWN_STRIDE: tl.constexpr, POOL_STRIDE: tl.constexpr):
    ours = tl.load(own + source * OWN_STRIDE + columns, inside & (source >= 0), 0.0)
    return tl.where(
        source >= 0, ours, tl.load(pool + (-2 - source) * POOL_STRIDE + columns, inside & (source < -1), 0.0)
    )


@triton.jit
def _move_rows(target, own, pool, sources, slots, OWN_STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    number, spread = tl.program_id(0), tl.zeros([BLOCK], tl.int64)
    source = spread + (number if sources is None else tl.load(sources + number))
    slot = spread + (number if slots is None else tl.load(slots + number))
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = (columns < WIDTH) & (slot >= 0)
    tl.store(target + slot * WIDTH + columns, gather(own, pool, source, columns, inside, OWN_STRIDE, WIDTH), inside)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Scaled by `offset + weight`."""
    x, width = x.contiguous(), x.shape[-1]
    output = torch.empty_like(x)
    _rms_norm[(x.numel() // width,)](
        x, weight, output, epsilon, offset, WIDTH=width, BLOCK=triton.next_power_of_2(width)
    )
    return output


@triton.jit
def _rms_norm(x, weight, output, epsilon, offset, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + places, inside, 0.0).to(tl.float32)
    scale = (offset + tl.load(weight + columns, inside, 0.0).to(tl.float32)) * tl.rsqrt(
        tl.sum(row * row) / WIDTH + epsilon
    )
    tl.store(output + places, (row * scale).to(output.dtype.element_ty), inside)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Both are [rows, width], with the same strides."""
    output = gate.new_empty(gate.shape)
    rows, width = gate.shape
    _swiglu[rows, triton.cdiv(width, BLOCK)](gate, up, output, STRIDE=gate.stride(0), WIDTH=width, BLOCK=BLOCK)
    return output


@triton.jit
def _swiglu(gate, up, output, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = tl.load(gate + row * STRIDE + columns, inside, 0.0).to(tl.float32)
    gated = gates * tl.sigmoid(gates) * tl.load(up + row * STRIDE + columns, inside, 0.0).to(tl.float32)
    tl.store(output + row * WIDTH + columns, gated.to(output.dtype.element_ty), inside)


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, width] as FP8, and each row's scale."""
    x, (rows, width) = x.contiguous(), x.shape
    output, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(rows, 1, dtype=torch.float32)
    _to_fp8[(rows,)](x, output, scales, MOST=FP8_MAX, WIDTH=width, BLOCK=triton.next_power_of_2(width), num_warps=8)
    return output, scales


@triton.jit
def _to_fp8(x, output, scales, MOST: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + places, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row)), 1e-12) / MOST
    tl.store(scales + tl.program_id(0), scale)
    tl.store(output + places, (row / scale).to(output.dtype.element_ty), inside)
