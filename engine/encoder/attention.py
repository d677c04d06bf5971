"""Attention within each sequence of a batch, one group at a time."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.engine.encoder.batch import Batch, Group

# In a long sequence whose tokens see only their neighbours, this many queries at a time meet the keys within reach.
LOCAL_TILE_ROWS = 256


class Attention:
    """For one pass. What is added to the scores is worked out once, and serves every layer that calls it.

    `position_bias` is [heads, window, window], for a model that has one. With a `reach`, a token sees no further than
    that many positions to either side.
    """

    def __init__(
        self, batch: Batch, dtype: torch.dtype, position_bias: Tensor | None = None, reach: int | None = None
    ) -> None:
        self._batch = batch
        # On a CPU, torch's kernel is quicker in float32 than in the narrow types, even counting both conversions.
        self._dtype = torch.float32 if batch.tokens.is_cpu else dtype
        self._position_bias = position_bias
        self._reach = reach
        self._tiles_by_group = [self._tiles(group) for group in batch.groups]

    def __call__(self, projected: Tensor) -> Tensor:
        """From queries, keys and values as [rows, 3, heads, head width] to [rows, width]."""
        outputs = []
        parts = self._batch.by_group(projected.to(self._dtype))
        for group, tiles, part in zip(self._batch.groups, self._tiles_by_group, parts, strict=True):
            # Each is [sequences, heads, length, head width].
            queries, keys, values = part.unflatten(0, (group.count, group.length)).permute(2, 0, 3, 1, 4).unbind()
            if len(tiles) == 1:
                ((_, _, bias),) = tiles
                attended = F.scaled_dot_product_attention(queries, keys, values, bias)
            else:
                by_tile = [
                    F.scaled_dot_product_attention(queries[:, :, asking], keys[:, :, seen], values[:, :, seen], bias)
                    for asking, seen, bias in tiles
                ]
                attended = torch.cat(by_tile, dim=2)
            outputs.append(attended.transpose(1, 2).reshape(group.rows, -1))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(projected.dtype)

    def _tiles(self, group: Group) -> Sequence[tuple[slice, slice, Tensor | None]]:
        """For each call: the positions of its queries, those of its keys, and what is added to its scores."""
        whole = slice(0, group.length)
        if self._reach is None or group.length <= LOCAL_TILE_ROWS:
            return [(whole, whole, self._bias(group, whole, whole))]
        tiles = []
        for start in range(0, group.length, LOCAL_TILE_ROWS):
            asking = slice(start, min(start + LOCAL_TILE_ROWS, group.length))
            seen = slice(max(start - self._reach, 0), min(asking.stop + self._reach, group.length))
            tiles.append((asking, seen, self._bias(group, asking, seen)))
        return tiles

    def _bias(self, group: Group, asking: slice, seen: slice) -> Tensor | None:
        """It broadcasts to [sequences, heads, queries, keys]."""
        device = self._batch.tokens.device
        is_seen = None if group.is_token is None else group.is_token[:, None, None, seen]
        if self._reach is not None and group.length > self._reach + 1:
            positions = torch.arange(group.length, device=device)
            is_near = ((positions[asking, None] - positions[seen]).abs() <= self._reach)[None, None]
            is_seen = is_near if is_seen is None else is_seen & is_near
        bias = None
        if self._position_bias is not None:
            bias = self._position_bias[None, :, asking, seen].to(self._dtype).contiguous()
        if is_seen is None:
            return bias
        if bias is None:
            bias = torch.zeros((), dtype=self._dtype, device=device)
        # Not minus infinity: a row of padding may have no token within reach, and must still come out finite.
        return torch.where(is_seen, bias, torch.finfo(self._dtype).min / 2)
