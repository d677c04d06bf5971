"""Gated DeltaNet over the token tree: the convolution and the gated norm, on either side of `delta_rule.py`."""
# mypy: ignore-errors

import triton
import triton.language as tl
from torch import Tensor, nn

from turnout.engine.tree.cuda.delta_rule import tree_delta_rule
from turnout.engine.tree.cuda.layout import Layout

ROWS = 16  # For each program. It divides every shape's rows.


def flash_delta_net(net: nn.Module, hidden_states: Tensor, *, tree: Layout, **_: object) -> Tensor:
    """Stands in for the module's own `forward`."""
    inputs, gates, strengths, decays = net.joined(hidden_states[0])
    (rows, channels), taps = inputs.shape, net.conv_kernel_size
    convolved = inputs.new_empty(rows, channels)
    queries_and_keys = (0, 2 * net.num_k_heads, net.head_k_dim, True)
    values = (2 * net.key_dim, net.num_v_heads, net.head_v_dim, False)
    for first_channel, heads, width, normalised in (queries_and_keys, values):
        _convolve[rows // ROWS, heads](
            inputs, tree.pools[net.layer_idx, "tail"], net.conv1d.weight, tree["taps"], tree["tail_slots"], convolved,
            STRIDE=inputs.stride(0), CHANNELS=channels, TAPS=taps, FIRST_CHANNEL=first_channel, WIDTH=width,
            NORMALISED=normalised, ROWS=ROWS, COLUMNS=triton.next_power_of_2(width),
        )  # fmt: skip
    mixed = tree_delta_rule(net, convolved, decays, strengths, tree)
    _gated_norm[rows // ROWS, net.num_v_heads](
        mixed, gates, net.norm.weight, tree["taps"], net.norm.variance_epsilon,
        STRIDE=gates.stride(0), TAPS=taps, HEADS=net.num_v_heads, WIDTH=net.head_v_dim,
        ROWS=ROWS, COLUMNS=triton.next_power_of_2(net.head_v_dim),
    )  # fmt: skip
    return net.out_proj(mixed[None])


@triton.jit
def _convolve(
    inputs, tails, weight, taps, tail_slots, output,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, FIRST_CHANNEL: tl.constexpr, WIDTH: tl.constexpr,
    NORMALISED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The causal convolution along each row's own ancestors, its SiLU, and for queries and keys their L2 norm.

    A row that ends a kept run leaves its newest inputs in `tails`. No pass writes to a slot that it also reads.
    """
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    inside = tl.arange(0, COLUMNS)[None, :] < WIDTH
    channels = FIRST_CHANNEL + tl.program_id(1) * WIDTH + tl.arange(0, COLUMNS)[None, :]
    slots = tl.load(tail_slots + rows)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tap in tl.static_range(TAPS):
        places = tl.load(taps + rows * TAPS + tap)  # As `scan_order.py` has them.
        own = tl.load(inputs + places * STRIDE + channels, inside & (places >= 0), 0.0)
        cached = tl.load(tails + (-2 - places) * CHANNELS + channels, inside & (places < -1), 0.0)
        earlier = tl.where(places >= 0, own, cached)
        total += earlier.to(tl.float32) * tl.load(weight + channels * TAPS + tap, inside, 0.0).to(tl.float32)
        if tap > 0:
            tl.store(tails + (slots * (TAPS - 1) + tap - 1) * CHANNELS + channels, earlier, inside & (slots >= 0))
    total *= tl.sigmoid(total)
    if NORMALISED:
        total *= tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None]
    tl.store(output + rows * CHANNELS + channels, total.to(output.dtype.element_ty), inside)


@triton.jit
def _gated_norm(
    mixed, gates, weight, taps, epsilon,
    STRIDE: tl.constexpr, TAPS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """In place. The padding's rows, which the scan never wrote, become zeros."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    channels, inside = tl.program_id(1) * WIDTH + columns, columns < WIDTH
    real = inside & (tl.load(taps + rows * TAPS + TAPS - 1) >= 0)
    places = mixed + rows * (HEADS * WIDTH) + channels
    x = tl.load(places, real, 0.0).to(tl.float32)
    gate = tl.load(gates + rows * STRIDE + channels, real, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None] * gate * tl.sigmoid(gate)
    x *= tl.load(weight + columns, inside, 0.0).to(tl.float32)
    tl.store(places, x.to(mixed.dtype.element_ty), inside)
