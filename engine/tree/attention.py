"""Attention over the token tree on any device, registered with transformers as an attention implementation.

A model may have several query heads for each key head. Those are its *group*.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from turnout.engine.tree.cpu import ON_X86
from turnout.engine.tree.cpu.attention import attend_by_sigmoids, attend_by_softmax
from turnout.engine.tree.layer_inputs import Tree
from turnout.engine.tree.tiles import KEY_ALIGNMENT, Tile
from turnout.heads.errors import LoadError

NAME = "turnout_tree"
UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias", "alibi")
# Not cuDNN, which is reported to give wrong answers over a cached prefix on recent cards.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, rows, width] and returns [1, rows, heads, width], with None for the attention weights.

    It writes the keys and values that the cache keeps into `tree.pools`. In the last layer, tiles in which no row is
    read are left as zeros.
    """
    layer: Any = module.layer_idx
    key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)  # [rows, key heads, width]
    if tree.footprint is not None:  # Only at start-up.
        _check_supported(module, attention_mask, sliding_window, options)
        tree.footprint.tokens |= {(layer, "keys"): key[0], (layer, "values"): value[0]}
    if tree.pools is not None:
        key = _with_context(key, tree.pools[layer, "keys"], tree)
        value = _with_context(value, tree.pools[layer, "values"], tree)

    query = query[0].unflatten(0, (key.shape[1], -1))
    key_heads, group, rows, width = query.shape
    scale = scaling or width**-0.5
    key, value = _by_head(key), _by_head(value)
    output = value.new_zeros(rows, key_heads, group, value.shape[-1])
    for tile in tree.tiles(sliding_window, query.dtype):
        if tile.is_read or layer != tree.last_layer:
            keys, values = _take(key, tile.keys), _take(value, tile.keys)
            output[tile.rows] = _attend(query[:, :, tile.rows], keys, values, tile, scale).permute(2, 0, 1, 3)
    return output.flatten(1, 2)[None], None


def _with_context(own: Tensor, pool: Tensor, tree: Tree) -> Tensor:
    """Writes the kept rows of `own` [rows, heads, width] into `pool`, and returns `own` behind the cached rows."""
    batch = tree.batch
    if len(batch.write_rows):
        # A CPU copies these one element at a time, so wider elements are quicker.
        wide = torch.int64 if own.shape[-1] % 4 == 0 else own.dtype
        pool.view(wide).index_copy_(0, batch.write_slots, own.index_select(0, batch.write_rows).view(wide))
    if not len(batch.context_slots):
        return own
    return torch.cat([pool.index_select(0, batch.context_slots), own])


def _by_head(by_key: Tensor) -> Tensor:
    """[keys, heads, width] to [heads, keys, width], with zeros past the last key for a tile's padding."""
    keys, heads, width = by_key.shape
    by_head = by_key.new_empty(heads, keys + KEY_ALIGNMENT, width)
    by_head[:, :keys] = by_key.transpose(0, 1)
    by_head[:, keys:] = 0
    return by_head


def _take(by_head: Tensor, keys: Tensor | slice) -> Tensor:
    """`by_head[:, keys]`, for [heads, all keys, width]."""
    if isinstance(keys, slice):
        return by_head[:, keys]
    # Selecting along the first axis is the quickest way to gather, so heads and keys become one axis.
    heads, all_keys, _ = by_head.shape
    places = keys + all_keys * torch.arange(heads, device=keys.device)[:, None]
    return by_head.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)


def _attend(query: Tensor, key: Tensor, value: Tensor, tile: Tile, scale: float) -> Tensor:
    """`query` and the result are [key heads, group, rows, width]; `key` and `value` are [key heads, keys, width]."""
    if query.is_cpu and ON_X86 and query.dtype == torch.bfloat16:
        attend = attend_by_softmax if torch.is_grad_enabled() else attend_by_sigmoids
        output = attend(query, key, value, tile, scale)
        if output is not None:
            return output
    return _fused(query, key, value, tile, scale)


def _fused(query: Tensor, key: Tensor, value: Tensor, tile: Tile, scale: float) -> Tensor:
    """`_attend` on torch's own kernel."""
    key, value = key[:, None], value[:, None]
    if not query.is_cpu:
        # The GPU kernel that takes a mask wants a key head for each query head, and they must be real copies. With a
        # head stride of 0, torch before 2.14 gives the wrong mask to the last of 32n + 1 rows.
        group = query.shape[1]
        key, value = key.repeat(1, group, 1, 1), value.repeat(1, group, 1, 1)
    with sdpa_kernel(KERNELS):
        return F.scaled_dot_product_attention(query, key, value, tile.mask, scale=scale, enable_gqa=query.is_cpu)


def _check_supported(module: Any, mask: Tensor | None, window: int | None, options: dict[str, Any]) -> None:
    for name in UNSUPPORTED_OPTIONS:
        if options.get(name) is not None:
            raise LoadError(f"its attention uses `{name}`, which the tree engine does not implement")
    if mask is not None or not getattr(module, "is_causal", True):
        raise LoadError("its attention is not plain causal attention")
    # A window that only the stock mask knows of would show in no short test, and be wrong on long states.
    if _config_has_window(module.config, module.layer_idx) != (window is not None):
        raise LoadError(f"layer {module.layer_idx} does not pass its sliding window to the attention function")


def _config_has_window(config: Any, layer: int) -> bool:
    if layer_types := getattr(config, "layer_types", None):
        return layer_types[layer] == "sliding_attention"
    return bool(getattr(config, "sliding_window", None))


AttentionInterface.register(NAME, tree_attention)
