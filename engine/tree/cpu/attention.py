"""One tile's attention from bfloat16 matrix products, which torch's fused CPU kernel does not use.

In both functions `query` and the result are [key heads, group, rows, width], and `key` and `value` are
[key heads, keys, width]. Both return None for inputs on which they would be imprecise or take too much memory.
"""

import math

import torch
from torch import Tensor

from turnout.engine.tree.internals import of_torch
from turnout.engine.tree.tiles import Tile

SCORE_SHIFT = -40.0
# While a row's sigmoids add up to something between these, they are within 0.1% of exponentials, and none that matters
# has underflowed. With the shift above, that admits top scores from -35 to 33.
LEAST_TOTAL = math.exp(-75)
MOST_TOTAL = math.exp(-7)
# oneDNN keeps a kernel and its scratch memory for each shape of product. With keys taken in blocks of this many,
# a long state repeats a few small shapes, where each of its tiles would have had a larger one than the last.
BLOCK_KEYS = 2048

# Up to here, rounding a score to bfloat16 moves it about as much as rounding its query and key did.
MAX_BF16_SCORE = 32
MAX_STORED_KEYS = 2048  # Autograd stores a weight for each row and key.


def attend_by_sigmoids(
    query: Tensor, key: Tensor, value: Tensor, tile: Tile | None, scale: float, shift: float = SCORE_SHIFT
) -> Tensor | None:
    """For inference. With no `tile`, every row sees every key.

    oneDNN can apply a sigmoid to a product before rounding it, though not an exponential. Far below zero the two are
    equal, so the scores are shifted there, which a softmax ignores. They are then never rounded or read a second time.
    """
    scaled = torch.mul(query, scale, out=query.new_empty(query.shape))  # `out` makes it contiguous.
    sums, totals = _sums_over_block(scaled, key, value, tile, shift, 0)
    for start in range(BLOCK_KEYS, key.shape[1], BLOCK_KEYS):
        more_sums, more_totals = _sums_over_block(scaled, key, value, tile, shift, start)
        sums, totals = sums.float().add_(more_sums), totals.float().add_(more_totals)
    least, most = totals.aminmax()
    if not LEAST_TOTAL < float(least) <= float(most) < MOST_TOTAL:
        return None
    return sums.div_(totals).to(query.dtype)


def _sums_over_block(
    query: Tensor, key: Tensor, value: Tensor, tile: Tile | None, shift: float, start: int
) -> tuple[Tensor, Tensor]:
    """For the block of keys from `start`: each row's weighted sum of values, and its sum of weights [..., rows, 1]."""
    key, value = key[:, start : start + BLOCK_KEYS], value[:, start : start + BLOCK_KEYS]
    block_keys = key.shape[1]
    stop = start + block_keys
    first_masked = max(start, tile.open_keys) if tile else stop
    seen = None
    if tile and first_masked < stop:
        seen = tile.seen_past_open[:, first_masked - tile.open_keys : stop - tile.open_keys]

    shifts = query.new_full((block_keys,), shift)
    totals = query.new_empty(*query.shape[:3], 1)
    sums = query.new_empty(*query.shape[:3], value.shape[-1])
    for head, queries in enumerate(query):
        weights = of_torch.linear(queries, key[head], shifts, "sigmoid")  # [group, rows, keys]
        if seen is not None:
            weights[..., first_masked - start :].mul_(seen)
        torch.sum(weights, -1, keepdim=True, out=totals[head])
        torch.mm(weights.flatten(0, 1), value[head], out=sums[head].flatten(0, 1))
    return sums, totals


def attend_by_softmax(query: Tensor, key: Tensor, value: Tensor, tile: Tile, scale: float) -> Tensor | None:
    """For training, since oneDNN's fused product has no gradient."""
    if key.shape[1] > MAX_STORED_KEYS:
        return None
    group_and_rows = query.shape[1:3]
    scores = torch.bmm((query * scale).flatten(1, 2), key.mT).unflatten(1, group_and_rows) + tile.mask
    top_scores = scores.detach().amax(-1)
    if not top_scores.abs().max() < MAX_BF16_SCORE:
        return None
    return torch.bmm(scores.softmax(-1).flatten(1, 2), value).unflatten(1, group_and_rows)
