"""A layer's experts in four launches, on any card.

torch's grouped product has a kernel only for Hopper and data-centre Blackwell in bfloat16. Elsewhere it asks the host
for the groups' sizes and multiplies one expert at a time, which no graph can capture.

A *choice* is one of a row's experts, numbered `row * choices + rank`.
"""
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

LISTING_BLOCK = 1024
COLUMNS = 64  # A program's share of an expert's outputs.
DEPTH = 64  # How many inputs it multiplies in one step.
SHARES = 4  # So many programs divide an expert's rows between them, or a popular expert would finish last by far.


def run_experts(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """The weighted sum of each row's SwiGLU experts. `x` and the result are [rows, width].

    `chosen` and `weights` are [rows, choices]. `gate_up` [experts, 2 * inner, width] and `down`
    [experts, width, inner] are contiguous.
    """
    experts, width, inner = down.shape
    rows, choices = chosen.shape
    # A row chooses an expert at most once, so no expert's list is longer than the rows.
    lists = chosen.new_empty(experts, rows, dtype=torch.int32)
    lengths = chosen.new_empty(experts)
    _list_choices[(experts,)](chosen.contiguous(), lists, lengths, rows, CHOICES=choices, BLOCK=LISTING_BLOCK)

    # Short lists are bound by reading the weights, and long ones by arithmetic, which wider tiles do better.
    tile_rows = 32 if rows * choices <= 32 * experts else 64
    options = {"ROWS": tile_rows, "COLUMNS": COLUMNS, "DEPTH": DEPTH, "num_stages": 3}
    gated = x.new_empty(rows * choices, inner)
    _multiply_listed[triton.cdiv(inner, COLUMNS), SHARES, experts](
        x.contiguous(), gate_up, None, lists, lengths, gated, rows,
        INPUTS=width, OUTPUTS=inner, CHOICES_PER_INPUT=choices, GATED=True, **options,
    )  # fmt: skip
    weighted = x.new_empty(rows, choices, width)
    _multiply_listed[triton.cdiv(width, COLUMNS), SHARES, experts](
        gated, down, weights.contiguous(), lists, lengths, weighted, rows,
        INPUTS=inner, OUTPUTS=width, CHOICES_PER_INPUT=1, GATED=False, **options,
    )  # fmt: skip
    return weighted.sum(1)


@triton.jit(do_not_specialize=["rows"])
def _list_choices(chosen, lists, lengths, rows, CHOICES: tl.constexpr, BLOCK: tl.constexpr):
    """Writes the choices that fell on one expert into its row of `lists`, in order, and their count into `lengths`."""
    expert, length = tl.program_id(0), 0
    for first in range(0, rows * CHOICES, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        ours = (tl.load(chosen + numbers, numbers < rows * CHOICES, -1) == expert).to(tl.int32)
        tl.store(lists + expert * rows + length + tl.cumsum(ours, 0) - 1, numbers, ours > 0)
        length += tl.sum(ours, 0)
    tl.store(lengths + expert, length)


@triton.jit(do_not_specialize=["rows"])
def _multiply_listed(
    inputs, matrices, weights, lists, lengths, output, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, CHOICES_PER_INPUT: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A row of `output` for each choice on one expert's list.

    If `GATED`, the expert's matrix is a gate's rows and then as many others, and the result is their SwiGLU.
    Otherwise the result is scaled by the choice's weight.
    """
    expert, columns = tl.program_id(2), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    MATRIX_SIZE: tl.constexpr = (2 if GATED else 1) * OUTPUTS * INPUTS
    matrix = matrices + expert.to(tl.int64) * MATRIX_SIZE + columns[None, :] * INPUTS
    length, inside = tl.load(lengths + expert).to(tl.int32), columns[None, :] < OUTPUTS
    for first in range(tl.program_id(1) * ROWS, length, tl.num_programs(1) * ROWS):
        entries = first + tl.arange(0, ROWS)
        real = (entries < length)[:, None]
        choices = tl.load(lists + expert * rows + entries, entries < length, 0).to(tl.int64)[:, None]
        product, second = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
        for done in range(0, INPUTS, DEPTH):
            depths = done + tl.arange(0, DEPTH)
            x = tl.load(inputs + choices // CHOICES_PER_INPUT * INPUTS + depths[None, :], depths[None, :] < INPUTS, 0.0)
            in_matrix = inside & (depths[:, None] < INPUTS)
            product = tl.dot(x, tl.load(matrix + depths[:, None], in_matrix, 0.0), product)
            if GATED:
                second = tl.dot(x, tl.load(matrix + OUTPUTS * INPUTS + depths[:, None], in_matrix, 0.0), second)
        if GATED:
            product *= tl.sigmoid(product) * second
        else:
            product *= tl.load(weights + choices).to(tl.float32)
        tl.store(output + choices * OUTPUTS + columns[None, :], product.to(output.dtype.element_ty), real & inside)
