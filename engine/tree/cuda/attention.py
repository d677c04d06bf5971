"""Flash attention over the token tree. Cached keys are read where they lie in the pool, and no mask is ever stored."""
# mypy: ignore-errors

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from transformers import AttentionInterface

from turnout.engine.tree.cuda.kernels import keep_rows
from turnout.engine.tree.cuda.layout import TILE_ROWS, Layout

NAME = "turnout_triton"  # transformers takes any name with "flash" in it for one of its own.
LOG2_E = 1.4426950408889634


def kernel_tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Takes [1, heads, rows, width] and returns [1, rows, heads, width]."""
    query, key, value = (part[0].transpose(0, 1).contiguous() for part in (query, key, value))
    return attend(query, key, value, tree, module.layer_idx, scaling, sliding_window)[None], None


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: Layout,
    layer: int,
    scaling: float | None,
    sliding_window: int | None = None,
) -> Tensor:
    """All are contiguous [rows, heads, width]. It also puts the keys and values that are kept into the pools."""
    pools = [tree.pools[layer, name] for name in ("keys", "values")]
    for pool, own in zip(pools, (key, value), strict=True):
        keep_rows(pool, own, tree["write_slots"])
    rows, heads, width = query.shape
    output = torch.empty_like(query)
    # Wide heads need smaller blocks, to stay within the 99 KB of shared memory that consumer cards have.
    if width > 128:
        block_keys, warps, stages = 32, 8, 1
    else:
        block_keys, warps, stages = 64, 4, 2
    _attend[rows // TILE_ROWS, heads](
        query, key, value, *pools, output,
        tree["own_keys"], tree["cached_keys"], tree["key_ranges"], tree["positions"],
        (scaling or width**-0.5) * LOG2_E,
        HEADS=heads, KEY_HEADS=key.shape[1], WIDTH=width, WINDOW=sliding_window or 0,
        ROWS=TILE_ROWS, KEYS=block_keys, COLUMNS=max(16, triton.next_power_of_2(width)),
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return output


@triton.jit
def _attend(
    query, key, value, key_pool, value_pool, output, own_keys, cached_keys, key_ranges, positions, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, WINDOW: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Attention for one tile of rows and one head: over the cached keys in its range, and then over the pass's own.

    The softmax is a running one. For each row, `top` is the highest score so far, `total` the sum of the weights
    relative to that, and `mixed` the weighted sum of the values.
    """
    tile, head = tl.program_id(0), tl.program_id(1)
    rows, columns = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    places = (rows[:, None].to(tl.int64) * HEADS + head) * WIDTH + columns[None, :]
    queries = tl.load(query + places, columns[None, :] < WIDTH, 0.0)
    row_positions = tl.load(positions + rows).to(tl.int32)
    # Finite, so that a block of which a row sees nothing leaves that row as it was.
    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
    offset = head // (HEADS // KEY_HEADS) * WIDTH

    start, stop = tl.load(key_ranges + 4 * tile).to(tl.int32), tl.load(key_ranges + 4 * tile + 1).to(tl.int32)
    for first in range(start, stop, KEYS):
        slots, seen = _describe(cached_keys, first, stop, rows, row_positions, WINDOW, KEYS)
        if tl.max(seen.to(tl.int32)) > 0:  # Other requests' cached states may lie within the range.
            top, total, mixed = _take_in(
                queries, key_pool + offset, value_pool + offset, slots, seen, scale, top, total, mixed,
                KEY_HEADS, WIDTH, COLUMNS,
            )  # fmt: skip
    start, stop = tl.load(key_ranges + 4 * tile + 2).to(tl.int32), tl.load(key_ranges + 4 * tile + 3).to(tl.int32)
    for first in range(start, stop, KEYS):
        slots, seen = _describe(own_keys, first, stop, rows, row_positions, WINDOW, KEYS)
        top, total, mixed = _take_in(
            queries, key + offset, value + offset, slots, seen, scale, top, total, mixed, KEY_HEADS, WIDTH, COLUMNS
        )
    tl.store(output + places, (mixed / total[:, None]).to(output.dtype.element_ty), columns[None, :] < WIDTH)


@triton.jit
def _describe(table, first, stop, rows, row_positions, WINDOW: tl.constexpr, KEYS: tl.constexpr):
    """Where a block's keys are [keys], and which rows see each [rows, keys]. Past `stop` is slot 0, which none sees.

    `table` has four numbers for each key: its slot, its position, and the range of rows that see it.
    """
    numbers = first + tl.arange(0, KEYS)
    entries, real = table + 4 * numbers, numbers < stop
    seen_from, seen_until = tl.load(entries + 2, real, 0).to(tl.int32), tl.load(entries + 3, real, 0).to(tl.int32)
    seen = (rows[:, None] >= seen_from[None, :]) & (rows[:, None] < seen_until[None, :])
    if WINDOW > 0:
        seen = seen & (row_positions[:, None] - tl.load(entries + 1, real, 0).to(tl.int32)[None, :] < WINDOW)
    return tl.load(entries, real, 0), seen


@triton.jit
def _take_in(
    queries, keys, values, slots, seen, scale, top, total, mixed,
    KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One step of the running softmax: `top`, `total` and `mixed` once this block of keys is counted."""
    columns = tl.arange(0, COLUMNS)[None, :]
    places = slots[:, None] * (KEY_HEADS * WIDTH) + columns
    scores = tl.dot(queries, tl.trans(tl.load(keys + places, columns < WIDTH, 0.0))) * scale
    scores = tl.where(seen, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    block = tl.load(values + places, columns < WIDTH, 0.0)
    return new_top, total * decay + tl.sum(weights, 1), tl.dot(weights.to(block.dtype), block, mixed * decay[:, None])


AttentionInterface.register(NAME, kernel_tree_attention)
