"""Attention over the token tree, as a transformers attention implementation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from turnout.engine.tree import Tree
from turnout.heads.errors import LoadError

NAME = "turnout_tree"
UNSUPPORTED = ("softcap", "s_aux", "position_bias", "alibi")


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

    # Key heads become the batch, and each is broadcast over its group of query heads without a copy.
    query = query[0].unflatten(0, (key.shape[1], -1))

    def spread(tensor: Tensor, keys: slice | Tensor) -> Tensor:
        chosen = tensor[keys] if isinstance(keys, slice) else tensor.index_select(0, keys)
        return chosen.transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1)

    outputs = [
        F.scaled_dot_product_attention(
            query[:, :, tile.rows], spread(key, tile.keys), spread(value, tile.keys), tile.mask, scale=scaling
        ).permute(2, 0, 1, 3)
        for tile in tree.tiles(sliding_window, query.dtype)
    ]
    return torch.cat(outputs).flatten(1, 2)[None], None


def _with_context(own: Tensor, pool: Tensor, tree: Tree) -> Tensor:
    batch = tree.batch
    if len(batch.write_rows):
        pool.index_copy_(0, batch.write_slots, own.index_select(0, batch.write_rows))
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
