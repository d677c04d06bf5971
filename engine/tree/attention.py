"""Attention over the token tree, as a transformers attention implementation."""

import math
import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from turnout.engine.tree.layer_inputs import KEY_ALIGNMENT, Tile, Tree
from turnout.heads.errors import LoadError

NAME = "turnout_tree"
UNSUPPORTED = ("softcap", "s_aux", "position_bias", "alibi")
# Between these totals a row's sigmoids are within 0.1% of exponentials, and none that matters has underflowed.
# That admits top scores from -35 to 33.
SHIFT, LEAST_TOTAL, MOST_TOTAL = 40.0, math.exp(-75), math.exp(-7)
# Up to here, rounding a score to bf16 moves it about as much as rounding its query and key did.
MAX_BF16_SCORE, MAX_STORED_KEYS = 32, 2048
# oneDNN keeps a kernel and its scratch memory for each shape of product. With keys taken in blocks of this many,
# a long state repeats a few small shapes, where each of its tiles would have had a larger one than the last.
BLOCK_KEYS = 2048
# Not cuDNN, which is reported to give wrong answers over a cached prefix on recent cards.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
ON_X86 = platform.machine() == "x86_64"


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree: Tree,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, rows, width] and returns [1, rows, heads, width]."""
    layer: Any = module.layer_idx
    key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if tree.footprint is not None:
        _check_supported(module, attention_mask, sliding_window, kwargs)
        tree.footprint.tokens |= {(layer, "keys"): key[0], (layer, "values"): value[0]}
    if tree.pools is not None:
        key = _with_context(key, tree.pools[layer, "keys"], tree)
        value = _with_context(value, tree.pools[layer, "values"], tree)

    query = query[0].unflatten(0, (key.shape[1], -1))
    attend = _fused
    if query.is_cpu and ON_X86 and query.dtype == torch.bfloat16:
        attend = _by_softmax if torch.is_grad_enabled() else _by_products
    scale = scaling or query.shape[-1] ** -0.5
    key, value = (_by_head(part) for part in (key, value))
    output = value.new_zeros(query.shape[2], *query.shape[:2], value.shape[-1])
    for tile in tree.tiles(sliding_window, query.dtype):
        if tile.is_read or layer != tree.last_layer:
            keys, values = (_take(part, tile.keys) for part in (key, value))
            output[tile.rows] = attend(query[:, :, tile.rows], keys, values, tile, scale).permute(2, 0, 1, 3)
    return output.flatten(1, 2)[None], None


def _by_head(parts: Tensor) -> Tensor:
    """[keys, heads, width] to [heads, keys, width], with room for a tile's padding past the last key."""
    turned = parts.new_empty(parts.shape[1], len(parts) + KEY_ALIGNMENT, parts.shape[2])
    turned[:, : len(parts)], turned[:, len(parts) :] = parts.transpose(0, 1), 0
    return turned


def _take(parts: Tensor, keys: Tensor | slice) -> Tensor:
    if isinstance(keys, slice):
        return parts[:, keys]
    rows = keys + parts.shape[1] * torch.arange(len(parts), device=keys.device)[:, None]
    return parts.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)  # The quickest way to gather.


def _fused(query: Tensor, key: Tensor, value: Tensor, tile: Tile, scale: float) -> Tensor:
    """`query` and the result are [key heads, group, rows, width]; `key` and `value` are [key heads, keys, width]."""
    key, value = key[:, None], value[:, None]
    if not query.is_cpu:
        # The GPU kernel that takes a mask wants a key head for each query head, and they must be real copies. With a
        # head stride of 0, torch before 2.14 gives the wrong mask to the last of 32n + 1 rows (pytorch issue 191937).
        key, value = (part.repeat(1, query.shape[1], 1, 1) for part in (key, value))
    with sdpa_kernel(KERNELS):
        return F.scaled_dot_product_attention(query, key, value, tile.mask, scale=scale, enable_gqa=query.is_cpu)


def _by_products(query: Tensor, key: Tensor, value: Tensor, tile: Tile, scale: float) -> Tensor:
    """The same from bf16 matrix products, which torch's fused CPU kernel does not use.

    oneDNN can apply a sigmoid to a product before rounding it, though not an exponential. Far below zero
    the two are equal, so the scores are shifted there, and are never rounded or read a second time.
    """
    scaled = torch.mul(query, scale, out=query.new_empty(query.shape))
    mixed, totals = _block_products(scaled, key, value, tile, 0)
    for start in range(BLOCK_KEYS, key.shape[1], BLOCK_KEYS):
        more_mixed, more_totals = _block_products(scaled, key, value, tile, start)
        mixed, totals = mixed.float().add_(more_mixed), totals.float().add_(more_totals)
    least, most = totals.aminmax()
    if not LEAST_TOTAL < float(least) <= float(most) < MOST_TOTAL:
        return _fused(query, key, value, tile, scale)
    return mixed.div_(totals).to(query.dtype)


def _block_products(query: Tensor, key: Tensor, value: Tensor, tile: Tile, start: int) -> tuple[Tensor, Tensor]:
    """For the block of keys from `start`: each row's weighted sum of values, and its sum of weights."""
    key, value = key[:, start : start + BLOCK_KEYS], value[:, start : start + BLOCK_KEYS]
    first_masked, stop = max(start, tile.open_keys), start + key.shape[1]
    seen = tile.seen[:, first_masked - tile.open_keys : stop - tile.open_keys] if first_masked < stop else None
    shift, totals = query.new_full(key.shape[1:2], -SHIFT), query.new_empty(*query.shape[:3], 1)
    mixed = query.new_empty(*query.shape[:3], value.shape[-1])
    for head, queries in enumerate(query):
        weights = torch.ops.mkldnn._linear_pointwise.default(queries, key[head], shift, "sigmoid", [], "")
        if seen is not None:
            weights[..., first_masked - start :].mul_(seen)
        torch.sum(weights, -1, keepdim=True, out=totals[head])
        torch.mm(weights.flatten(0, 1), value[head], out=mixed[head].flatten(0, 1))
    return mixed, totals


def _by_softmax(query: Tensor, key: Tensor, value: Tensor, tile: Tile, scale: float) -> Tensor:
    """The bf16 products again, in a form that has a gradient. It stores the weights, so only for short contexts."""
    if key.shape[1] <= MAX_STORED_KEYS:
        scores = torch.bmm((query * scale).flatten(1, 2), key.mT).unflatten(1, query.shape[1:3]) + tile.mask
        if scores.detach().amax(-1).abs().max() < MAX_BF16_SCORE:
            return torch.bmm(scores.softmax(-1).flatten(1, 2), value).unflatten(1, query.shape[1:3])
    return _fused(query, key, value, tile, scale)


def _with_context(own: Tensor, pool: Tensor, tree: Tree) -> Tensor:
    batch = tree.batch
    if len(batch.write_rows):
        # A CPU copies these one element at a time, so wider elements are quicker.
        wide = torch.int64 if own.shape[-1] % 4 == 0 else own.dtype
        pool.view(wide).index_copy_(0, batch.write_slots, own.index_select(0, batch.write_rows).view(wide))
    return torch.cat([pool.index_select(0, batch.context_slots), own]) if len(batch.context_slots) else own


def _check_supported(module: Any, mask: Tensor | None, window: int | None, kwargs: dict[str, Any]) -> None:
    for name in UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise LoadError(f"its attention uses `{name}`, which the tree engine does not implement")
    if mask is not None or not getattr(module, "is_causal", True):
        raise LoadError("its attention is not plain causal attention")
    # A window that only the stock mask knows of would show in no short test, and be wrong on long states.
    kinds = getattr(module.config, "layer_types", None)
    slides = kinds[module.layer_idx] == "sliding_attention" if kinds else getattr(module.config, "sliding_window", None)
    if bool(slides) != (window is not None):
        raise LoadError(f"layer {module.layer_idx} does not pass its sliding window to the attention function")


AttentionInterface.register(NAME, tree_attention)
