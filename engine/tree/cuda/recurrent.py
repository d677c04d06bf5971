"""Gated DeltaNet over the token tree: the convolution and the gated norm, on either side of `delta_rule.py`."""
# mypy: ignore-errors

import triton
import triton.language as tl
from torch import Tensor

from turnout.engine.tree.cuda.delta_rule import tree_delta_rule
from turnout.engine.tree.cuda.layout import Layout
from turnout.engine.tree.internals.of_transformers import epsilon_of
from turnout.engine.tree.recurrent import DeltaNet

ROWS = 16  # For each program. It divides every shape's rows.


def run_delta_net(
    net: DeltaNet, inputs: Tensor, gates: Tensor, strengths: Tensor, decays: Tensor, tree: Layout
) -> Tensor:
    """All that lies between the net's input projections and its output projection. Returns [rows, values].

    `inputs` is [rows, queries + keys + values], `gates` [rows, values], and `strengths` and `decays` [rows, heads].
    It writes the final states that the cache keeps into `tree.pools`.
    """
    rows, channels = inputs.shape
    taps = net.conv_kernel_size
    tails = tree.pools[net.layer_idx, "tail"]
    convolved = inputs.new_empty(rows, channels)

    def convolve(first_channel: int, heads: int, width: int, normalised: bool) -> None:
        _convolve[rows // ROWS, heads](
            inputs, tails, net.conv1d.weight, tree["tap_places"], tree["tail_slots"], convolved,
            STRIDE=inputs.stride(0), CHANNELS=channels, TAPS=taps, FIRST_CHANNEL=first_channel, WIDTH=width,
            NORMALISED=normalised, ROWS=ROWS, COLUMNS=triton.next_power_of_2(width),
        )  # fmt: skip

    convolve(0, 2 * net.num_k_heads, net.head_k_dim, normalised=True)  # The queries and keys.
    convolve(2 * net.key_dim, net.num_v_heads, net.head_v_dim, normalised=False)  # The values.
    output = tree_delta_rule(net, convolved, decays, strengths, tree)
    _gated_norm[rows // ROWS, net.num_v_heads](
        output, gates, net.norm.weight, tree["tap_places"], epsilon_of(net.norm),
        STRIDE=gates.stride(0), TAPS=taps, HEADS=net.num_v_heads, WIDTH=net.head_v_dim,
        ROWS=ROWS, COLUMNS=triton.next_power_of_2(net.head_v_dim),
    )  # fmt: skip
    return output


@triton.jit
def _convolve(
    inputs, tails, weight, tap_places, tail_slots, output,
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
        # A place is a row of `inputs`, or -1 for zeros, or from -2 down a row of `tails`.
        places = tl.load(tap_places + rows * TAPS + tap)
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
    mixed, gates, weight, tap_places, epsilon,
    STRIDE: tl.constexpr, TAPS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """RMS-norms each head of `mixed` and gates it, in place. Padding, which the scan never wrote, becomes zeros."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    channels, inside = tl.program_id(1) * WIDTH + columns, columns < WIDTH
    real = inside & (tl.load(tap_places + rows * TAPS + TAPS - 1) >= 0)
    places = mixed + rows * (HEADS * WIDTH) + channels
    x = tl.load(places, real, 0.0).to(tl.float32)
    gate = tl.load(gates + rows * STRIDE + channels, real, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None] * gate * tl.sigmoid(gate)
    x *= tl.load(weight + columns, inside, 0.0).to(tl.float32)
    tl.store(places, x.to(mixed.dtype.element_ty), inside)
