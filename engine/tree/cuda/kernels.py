"""Row-wise Triton kernels. None takes the number of rows as an argument, so none is compiled again for a new one."""
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048
FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def keep_rows(pool: Tensor, own: Tensor, slots: Tensor) -> None:
    """`pool[slots[n]] = own[n]`, wherever the slot is not negative. Both are contiguous."""
    width = pool.stride(0)
    _keep_rows[len(own), triton.cdiv(width, BLOCK)](pool, own, slots, WIDTH=width, BLOCK=BLOCK)


@triton.jit
def _keep_rows(pool, own, slots, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + row)
    if slot >= 0:
        tl.store(pool + slot * WIDTH + columns, tl.load(own + row * WIDTH + columns, columns < WIDTH), columns < WIDTH)


def norm_and_rotate(x: Tensor, weight: Tensor, epsilon: float, cosines: Tensor, sines: Tensor) -> Tensor:
    """Each head of [rows, heads, width] normed and scaled by `1 + weight`, and then its first columns rotated.

    `cosines` and `sines` are [rows, rotated columns]. A column turns with the one that is half of those away.
    """
    rows, heads, width = x.shape
    output = x.new_empty(x.shape)
    _norm_and_rotate[(rows,)](
        x, weight, cosines.contiguous(), sines.contiguous(), output, epsilon,
        ROW_STRIDE=x.stride(0), HEAD_STRIDE=x.stride(1), HEADS=heads, WIDTH=width, ROTATED=cosines.shape[1],
        HEAD_BLOCK=triton.next_power_of_2(heads), BLOCK=triton.next_power_of_2(width),
    )  # fmt: skip
    return output


@triton.jit
def _norm_and_rotate(
    x, weight, cosines, sines, output, epsilon,
    ROW_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    ROTATED: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, heads, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inside, turns, in_first_half = (heads < HEADS) & (columns < WIDTH), columns < ROTATED, columns < ROTATED // 2
    partners = tl.where(in_first_half, columns + ROTATED // 2, columns - ROTATED // 2)
    starts = x + row * ROW_STRIDE + heads * HEAD_STRIDE
    own = tl.load(starts + columns, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(own * own, 1) / WIDTH + epsilon)[:, None]
    own *= 1 + tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    other = tl.load(starts + partners, inside & turns, 0.0).to(tl.float32)
    other *= 1 + tl.load(weight + partners, turns, 0.0).to(tl.float32)
    cosine = tl.load(cosines + row * ROTATED + columns, turns, 1.0).to(tl.float32)
    sine = tl.load(sines + row * ROTATED + columns, turns, 0.0).to(tl.float32)
    turned = (own * cosine + tl.where(in_first_half, -other, other) * sine) * scale
    tl.store(output + (row * HEADS + heads) * WIDTH + columns, turned.to(output.dtype.element_ty), inside)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """[..., width] over its root mean square, times `offset + weight`."""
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
    """`silu(gate) * up`. Both are [rows, width], with the same strides."""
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
    x = x.contiguous()
    rows, width = x.shape
    output = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, 1, dtype=torch.float32)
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
