"""The gated delta rule over the token tree, in Triton. The steps are those of `engine/tree/cpu/delta_rule.py`.

flash-linear-attention's scan cannot fork: it would take a round of launches for each level of the tree, and copy a
state in and out for every run that a graph has room for. This one reads and writes states where they lie, and only
for the runs that exist.
"""
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor

from turnout.engine.tree.cuda.layout import CHUNK_ROWS, Layout
from turnout.engine.tree.cuda.scan_order import LANES
from turnout.engine.tree.recurrent import DeltaNet

VALUE_COLUMNS = 32  # A memory's columns never mix, so each program carries only so many of them.


def tree_delta_rule(net: DeltaNet, convolved: Tensor, decays: Tensor, strengths: Tensor, tree: Layout) -> Tensor:
    """`convolved` is [rows, queries + keys + values]. `decays` and `strengths` are [rows, heads], as projected.

    Returns [rows, values], in which the padding's rows are left unwritten. It writes the final memories that the cache
    keeps into `tree.pools`.
    """
    rows, heads = decays.shape
    sizes = {
        "HEADS": heads,
        "KEY_HEADS": net.num_k_heads,
        "KEY_WIDTH": net.head_k_dim,
        "KEY_COLUMNS": max(16, triton.next_power_of_2(net.head_k_dim)),
        "CHANNELS": convolved.shape[1],
        "CHUNK": CHUNK_ROWS,
    }
    writes, seen = (convolved.new_empty(rows, heads, CHUNK_ROWS) for _ in range(2))
    faded = convolved.new_empty(rows, heads, dtype=torch.float32)
    # Runs end in part-filled chunks, so there are programs for twice as many chunks as full ones would need.
    _solve_chunks[2 * rows // CHUNK_ROWS, heads](
        convolved, decays, strengths, net.A_log, net.dt_bias, tree["chunks"], tree["chunk_count"], writes, seen, faded,
        DECAY_STRIDE=decays.stride(0), STRENGTH_STRIDE=strengths.stride(0),
        DOUBLINGS=CHUNK_ROWS.bit_length() - 1, **sizes, num_warps=2, num_stages=1,
    )  # fmt: skip

    memories = tree.pools[net.layer_idx, "memory"]
    scratch = memories.new_empty(max(tree.shape.scratch_states, 1), *memories.shape[1:])
    output = convolved.new_empty(rows, net.value_dim)
    for lanes in (tree["trunk_lanes"], tree["leaf_lanes"]):
        _scan_runs[triton.cdiv(net.head_v_dim, VALUE_COLUMNS), heads, LANES](
            convolved, writes, seen, faded, lanes, tree["runs"], scratch, memories, output, net.head_k_dim**-0.5,
            VALUE_WIDTH=net.head_v_dim, VALUE_COLUMNS=VALUE_COLUMNS, **sizes, num_warps=4, num_stages=3,
        )  # fmt: skip
    return output


@triton.jit
def _queries_and_keys(
    convolved, rows, real, head,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, KEY_COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr,
):  # fmt: skip
    """Both [chunk, key], and zero in rows that are not `real`."""
    columns = tl.arange(0, KEY_COLUMNS)[None, :]
    queries = convolved + rows[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_WIDTH + columns
    inside = real[:, None] & (columns < KEY_WIDTH)
    return tl.load(queries, inside, 0.0), tl.load(queries + KEY_HEADS * KEY_WIDTH, inside, 0.0)


@triton.jit
def _solve_chunks(
    convolved, decays, strengths, log_rates, biases, chunks, chunk_count, writes, seen, faded,
    DECAY_STRIDE: tl.constexpr, STRENGTH_STRIDE: tl.constexpr, DOUBLINGS: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, KEY_COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """All that does not depend on the memory, so that every chunk can do it at once. For each row and head:

    - `faded`: the logarithm of the decay from the chunk's start;
    - `writes`: how much of each earlier row's surprise (its value, less what the memory held for it) this row writes;
    - `seen`: how much of each earlier row's write this row's query reads.
    """
    head, offsets = tl.program_id(1), tl.arange(0, CHUNK)
    later, earlier = offsets[:, None], offsets[None, :]
    rate, bias = tl.exp(tl.load(log_rates + head).to(tl.float32)), tl.load(biases + head).to(tl.float32)
    for chunk in range(tl.program_id(0), tl.load(chunk_count).to(tl.int32), tl.num_programs(0)):
        rows = tl.load(chunks + 2 * chunk) + offsets
        real = rows < tl.load(chunks + 2 * chunk + 1)
        raw = tl.load(decays + rows * DECAY_STRIDE + head, real, 0.0).to(tl.float32) + bias
        # Softplus. Where 1 + x would round most of x away, x is the better value of log(1 + x).
        small = tl.exp(-tl.abs(raw))
        softplus = tl.maximum(raw, 0.0) + tl.where(small < 1e-3, small, tl.log(1 + small))
        fading = tl.cumsum(tl.where(real, -rate * softplus, 0.0), 0)
        beta = tl.sigmoid(tl.load(strengths + rows * STRENGTH_STRIDE + head, real, 0.0).to(tl.float32))
        beta = tl.where(real, beta, 0.0)
        between = tl.where(later >= earlier, tl.exp(tl.minimum(fading[:, None] - fading[None, :], 0.0)), 0.0)

        queries, keys = _queries_and_keys(
            convolved, rows, real, head, HEADS, KEY_HEADS, KEY_WIDTH, KEY_COLUMNS, CHANNELS
        )
        places = (rows[:, None] * HEADS + head) * CHUNK + earlier
        tl.store(seen + places, (tl.dot(queries, tl.trans(keys)) * between).to(seen.dtype.element_ty), real[:, None])
        overlaps = tl.where(later > earlier, tl.dot(keys, tl.trans(keys)) * between * beta[:, None], 0.0)
        inverse = _invert(overlaps, later, earlier, DOUBLINGS)
        tl.store(writes + places, (inverse * beta[None, :]).to(writes.dtype.element_ty), real[:, None])
        tl.store(faded + rows * HEADS + head, fading, real)


@triton.jit
def _invert(lower, later, earlier, DOUBLINGS: tl.constexpr):
    """The inverse of I + `lower`, which is strictly lower triangular.

    It starts from the inverses of the diagonal's 2 x 2 blocks, and doubles the blocks' size at each step:
    the inverse of [[A, 0], [C, B]] has -inverse(B) C inverse(A) in C's place.
    """
    inverse = tl.where(later == earlier, 1.0, tl.where(later // 2 == earlier // 2, -lower, 0.0))
    for step in tl.static_range(1, DOUBLINGS):
        corners = tl.where(((later ^ earlier) >> step) == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision="tf32x3"), inverse, input_precision="tf32x3")
    return inverse


@triton.jit
def _scan_runs(
    convolved, writes, seen, faded, lanes, runs, scratch, pool, output, scale,
    VALUE_WIDTH: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_WIDTH: tl.constexpr, KEY_COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """One lane's runs, for one head and one block of its values.

    Values lie along the first axis throughout: the memory is [value, key], and a chunk's results are [value, chunk].
    No product then has 64 rows, so Triton uses the same matrix instruction on every card. Before Triton 3.8,
    Blackwell's own has a race in recurrences like this one: https://github.com/triton-lang/triton/issues/10590
    """
    head, lane, offsets = tl.program_id(1), tl.program_id(2), tl.arange(0, CHUNK)
    value_columns = (tl.program_id(0) * VALUE_COLUMNS + tl.arange(0, VALUE_COLUMNS))[:, None]
    key_columns = tl.arange(0, KEY_COLUMNS)[None, :]
    in_state = (head * KEY_WIDTH + key_columns) * VALUE_WIDTH + value_columns
    state_inside = (key_columns < KEY_WIDTH) & (value_columns < VALUE_WIDTH)
    STATE_SIZE: tl.constexpr = HEADS * KEY_WIDTH * VALUE_WIDTH
    channels = head * VALUE_WIDTH + value_columns
    narrow = convolved.dtype.element_ty

    for run in range(tl.load(lanes + lane).to(tl.int32), tl.load(lanes + lane + 1).to(tl.int32)):
        start, stop = tl.load(runs + 4 * run).to(tl.int32), tl.load(runs + 4 * run + 1).to(tl.int32)
        source, destination = tl.load(runs + 4 * run + 2), tl.load(runs + 4 * run + 3)
        memory = tl.zeros([VALUE_COLUMNS, KEY_COLUMNS], tl.float32)
        if source != -1:
            memory = tl.load(_state_at(source, scratch, pool, STATE_SIZE) + in_state, state_inside, 0.0)
        for first in range(start, stop, CHUNK):
            rows = (first + offsets).to(tl.int64)
            real = rows < stop
            inside = real[None, :] & (value_columns < VALUE_WIDTH)
            queries, keys = _queries_and_keys(
                convolved, rows, real, head, HEADS, KEY_HEADS, KEY_WIDTH, KEY_COLUMNS, CHANNELS
            )
            values = tl.load(convolved + rows[None, :] * CHANNELS + 2 * KEY_HEADS * KEY_WIDTH + channels, inside, 0.0)
            solved = (rows[:, None] * HEADS + head) * CHUNK + offsets[None, :]
            writing, seeing = tl.load(writes + solved, real[:, None], 0.0), tl.load(seen + solved, real[:, None], 0.0)
            fading = tl.load(faded + rows * HEADS + head, real, 0.0)
            last_fading = tl.load(faded + (tl.minimum(first + CHUNK, stop) - 1) * HEADS + head)

            held, kept = memory.to(narrow), tl.exp(fading)[None, :]
            surprises = values.to(tl.float32) - tl.dot(held, tl.trans(keys)) * kept
            written = tl.dot(surprises.to(narrow), tl.trans(writing))
            read = tl.dot(written.to(narrow), tl.trans(seeing), tl.dot(held, tl.trans(queries)) * kept)
            tl.store(output + rows[None, :] * (HEADS * VALUE_WIDTH) + channels, (read * scale).to(narrow), inside)
            to_end = tl.exp(tl.minimum(last_fading - fading, 0.0))[None, :]
            memory = tl.dot((written * to_end).to(narrow), keys, memory * tl.exp(last_fading))
        if destination != -1:
            tl.store(_state_at(destination, scratch, pool, STATE_SIZE) + in_state, memory, state_inside)
        tl.debug_barrier()  # The lane's next run may start from that state, and other threads may load it.


@triton.jit
def _state_at(place, scratch, pool, STATE_SIZE: tl.constexpr):
    """The address of the state at a place: from 0 up it is in `scratch`, and from -2 down in `pool`."""
    return tl.where(place >= 0, scratch + place * STATE_SIZE, pool + (-2 - place) * STATE_SIZE)
