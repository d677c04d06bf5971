"""Gated DeltaNet over the token tree, as one variable-length scan of flash-linear-attention's for each level."""
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor, nn

from turnout.engine.cuda.kernels import gather, move_rows
from turnout.engine.cuda.layout import Layout

ROWS = 16  # For each program. It divides every shape's rows.


def flash_delta_net(net: nn.Module, hidden_states: Tensor, *, tree: Layout, **_: object) -> Tensor:
    """Stands in for the module's own `forward`. From the convolution to the norm, rows are in the scan's order."""
    inputs, gates, writes, decays = net.joined(hidden_states[0])
    rows, taps, heads = len(inputs), net.conv_kernel_size, net.num_v_heads
    tails, memories = tree.pools[net.layer_idx, "tail"].flatten(0, 1), tree.pools[net.layer_idx, "memory"]

    def convolved(offset: int, count: int, width: int, unit: bool) -> Tensor:
        output = inputs.new_empty(1, rows, count, width)
        _convolve[rows // ROWS, count](
            inputs[:, offset:], tails[:, offset:], net.conv1d.weight[offset:], tree["taps"], output,
            STRIDE=inputs.stride(0), CHANNELS=inputs.shape[1], TAPS=taps, HEADS=count, WIDTH=width, UNIT=unit,
            ROWS=ROWS, COLUMNS=triton.next_power_of_2(width),
        )  # fmt: skip
        return output

    query, key = (convolved(offset, net.num_k_heads, net.head_k_dim, True) for offset in (0, net.key_dim))
    value = convolved(2 * net.key_dim, heads, net.head_v_dim, False)
    decay, beta = inputs.new_empty(1, rows, heads, dtype=torch.float32), inputs.new_empty(1, rows, heads)
    _rates[(rows // ROWS,)](
        decays, writes, net.A_log, net.dt_bias, tree["taps"], decay, beta,
        STRIDE=decays.stride(0), TAPS=taps, HEADS=heads, ROWS=ROWS, COLUMNS=triton.next_power_of_2(heads),
    )  # fmt: skip
    move_rows(tails, inputs, tails, sources=tree["tail_sources"], slots=tree["tail_slots"])

    mixed, finals = inputs.new_zeros(1, rows, net.value_dim), memories
    for level, runs in enumerate(tree.shape.runs):
        starts, bounds = memories.new_empty(runs, *memories.shape[1:]), tree[f"bounds{level}"]
        move_rows(starts, finals, memories, sources=tree[f"state_sources{level}"])
        keeps = level + 1 < len(tree.shape.runs)
        # Every level gets all the rows, and scans only those within its bounds.
        output, finals = chunk_gated_delta_rule(
            query, key, value, decay, beta,
            initial_state=starts, output_final_state=keeps, cu_seqlens=bounds, use_graph=True,
        )  # fmt: skip
        if keeps:
            move_rows(memories, finals, slots=tree[f"state_slots{level}"])
        _gated_norm[rows // ROWS, heads](
            output, gates, net.norm.weight, tree["taps"], bounds, mixed, runs, net.norm.variance_epsilon,
            STRIDE=gates.stride(0), TAPS=taps, HEADS=heads, WIDTH=net.head_v_dim,
            ROWS=ROWS, COLUMNS=triton.next_power_of_2(net.head_v_dim),
        )  # fmt: skip
    return net.out_proj(mixed)


@triton.jit
def _convolve(
    inputs, tails, weight, taps, output,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    UNIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The causal convolution along each row's own ancestors, its SiLU, and for queries and keys their L2 norm."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    inside = tl.arange(0, COLUMNS)[None, :] < WIDTH
    channels = tl.program_id(1) * WIDTH + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = gather(inputs, tails, tl.load(taps + rows * TAPS + tap), channels, inside, STRIDE, CHANNELS)
        total += earlier.to(tl.float32) * tl.load(weight + channels * TAPS + tap, inside, 0.0).to(tl.float32)
    total *= tl.sigmoid(total)
    if UNIT:
        total *= tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None]
    tl.store(output + rows * (HEADS * WIDTH) + channels, total.to(output.dtype.element_ty), inside)


@triton.jit
def _rates(
    decays, writes, log_rates, biases, taps, decay, beta,
    STRIDE: tl.constexpr, TAPS: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    heads = tl.arange(0, COLUMNS)[None, :]
    sources, inside = tl.load(taps + rows * TAPS + TAPS - 1), heads < HEADS
    places, real = sources * STRIDE + heads, inside & (sources >= 0)
    raw = tl.load(decays + places, real, 0.0).to(tl.float32) + tl.load(biases + heads, inside, 0.0).to(tl.float32)
    softplus = tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw)))
    rates = tl.exp(tl.load(log_rates + heads, inside, 0.0).to(tl.float32))
    tl.store(decay + rows * HEADS + heads, -rates * softplus, inside)
    strengths = tl.sigmoid(tl.load(writes + places, real, 0.0).to(tl.float32))
    tl.store(beta + rows * HEADS + heads, strengths.to(beta.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["runs"])
def _gated_norm(
    scanned, gates, weight, taps, bounds, output, runs, epsilon,
    STRIDE: tl.constexpr, TAPS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """For one level's rows, which it puts back in the pass's order."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    channels, sources = tl.program_id(1) * WIDTH + columns, tl.load(taps + rows * TAPS + TAPS - 1)
    inside = (rows >= tl.load(bounds)) & (rows < tl.load(bounds + runs)) & (columns < WIDTH)
    x = tl.load(scanned + rows * (HEADS * WIDTH) + channels, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + sources * STRIDE + channels, inside, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None] * gate * tl.sigmoid(gate)
    x *= tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(output + sources * (HEADS * WIDTH) + channels, x.to(output.dtype.element_ty), inside)
