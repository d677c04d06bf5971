"""Cutting a pass's rows into tiles for the portable path's attention, so that no mask is as large as rows by keys.

Keys are numbered with the cached ones first, and then the pass's own rows.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from turnout.engine.batching.passes import Pass

Column = TypeVar("Column")

# The most rows in a tile. Small tiles skip more of the masked keys; a GPU would rather have few launches.
TILE_ROWS = {"cpu": 256, "cuda": 1024}
KEY_ALIGNMENT = 32  # Matrix products are much faster on aligned rows, and have fewer shapes to compile.


@dataclass(frozen=True)
class Tile:
    """Consecutive rows, the keys that any of them sees, and which row sees which.

    The first keys are often *open*: every row of the tile sees them, so they need no mask. All of a long state's keys
    but the last few are open, which is why the masks that a pass holds do not grow with the state.
    """

    rows: slice
    keys: Tensor | slice  # With padding, to KEY_ALIGNMENT. A slice if consecutive, which saves every layer a copy.
    open_keys: int  # How many of the first keys are open.
    mask_past_open: Tensor  # [rows, the other keys], to add to the scores: 0 where the row sees the key, else -inf.
    is_read: bool  # Whether any of its rows is read. If not, the last layer has no use for it.

    @property
    def mask(self) -> Tensor:
        """[rows, keys], to add to the scores. In training the layers share one, since autograd keeps them all."""
        return self._shared_mask if torch.is_grad_enabled() else self._whole_mask()

    @cached_property
    def seen_past_open(self) -> Tensor:
        """`mask_past_open` as a factor: 1 where the row sees the key, else 0."""
        return self.mask_past_open.exp()

    @cached_property
    def _shared_mask(self) -> Tensor:
        return self._whole_mask()

    def _whole_mask(self) -> Tensor:
        return F.pad(self.mask_past_open, (self.open_keys, 0)) if self.open_keys else self.mask_past_open


class _Keys(NamedTuple, Generic[Column]):
    """Each field is [keys]."""

    seen_from: Column  # The first row that sees the key.
    seen_until: Column  # The row after the last that does.
    positions: Column


def cut_tiles(host: Pass, on_device: Pass, window: int | None, dtype: torch.dtype) -> list[Tile]:
    """Takes the same pass twice. Keys are chosen on the host and masks are made on the device, so neither waits.

    With a sliding `window`, a row sees only the keys that are fewer than so many positions back.
    """
    device = on_device.tokens.device
    host_keys = _Keys(*(column.numpy() for column in _keys_of(host)))
    device_keys = _keys_of(on_device)
    read_rows = host.read_rows.numpy()
    keeps_pairs = device.type == "cpu" and dtype == torch.bfloat16 and not torch.is_grad_enabled()
    tiles = []
    for start, stop in pairwise(_edges(host, TILE_ROWS[device.type])):
        rows = slice(start, stop)
        seen, open_keys = _keys_seen_by(rows, host, host_keys, window)
        places = _places_keeping_pairs(host_keys.positions[seen]) if keeps_pairs else np.arange(len(seen))
        filled = int(places[-1]) + 1
        # The places between and after the tile's keys are padding, which no row sees.
        is_padding = np.ones(filled + -filled % KEY_ALIGNMENT, dtype=bool)
        is_padding[places] = False
        padded = torch.from_numpy(seen[np.cumsum(~is_padding) - 1]).to(device)

        masked_keys = _Keys(*(column[padded[open_keys:]] for column in device_keys))
        unseen = _unseen(rows, on_device, masked_keys, window)
        unseen |= torch.from_numpy(is_padding[open_keys:]).to(device)
        mask = torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)

        first_key, last_key = int(seen[0]), int(seen[-1])
        consecutive = last_key - first_key + 1 == len(seen) == filled
        keys = slice(first_key, first_key + len(padded)) if consecutive else padded
        is_read = bool(((read_rows >= start) & (read_rows < stop)).any())
        tiles.append(Tile(rows, keys, open_keys, mask, is_read))
    return tiles


def _places_keeping_pairs(positions: NDArray) -> NDArray:
    """For a tile's keys, by their positions: places that leave a gap wherever an even position would get an odd place.

    A CPU adds up bfloat16 products two at a time, so the sum's last bit depends on which keys make a pair. That rarely
    changes a rounding, but the later layers magnify one change until every result differs. With these places, a
    sequence has the same pairs whatever else is in the pass. Open keys are consecutive, so they have no gaps.
    """
    needs_gap = np.diff(positions) % 2 == 0
    return np.concatenate([[0], np.cumsum(1 + needs_gap)])


def _edges(batch: Pass, most_rows: int) -> list[int]:
    """The rows at which tiles start, and then the number of rows.

    A tile pays for all the keys that any of its rows sees, so it ends where a tree does, unless it would be very small.
    """
    tree_ends = np.unique(np.maximum.accumulate(batch.row_seen_until.numpy()))
    edges = [0]
    for end in tree_ends.tolist():
        start = edges[-1]
        rows = end - start
        if rows >= most_rows // 3 or end == len(batch.tokens):
            parts = math.ceil(rows / most_rows)
            edges += [start + rows * part // parts for part in range(1, parts + 1)]
    return edges


def _keys_seen_by(rows: slice, host: Pass, keys: _Keys[NDArray], window: int | None) -> tuple[NDArray, int]:
    """The numbers of the keys that any of these rows sees, and how many are open, rounded down to KEY_ALIGNMENT."""
    seen_by_any = (keys.seen_from < rows.stop) & (keys.seen_until > rows.start)
    seen_by_all = (keys.seen_from <= rows.start) & (keys.seen_until >= rows.stop)
    if window is not None:
        row_positions = host.positions.numpy()[rows]
        seen_by_any &= row_positions.min() - keys.positions < window
        seen_by_all &= row_positions.max() - keys.positions < window
    seen = np.flatnonzero(seen_by_any)
    first_not_open = int(np.append(seen_by_all[seen], False).argmin())
    return seen, first_not_open // KEY_ALIGNMENT * KEY_ALIGNMENT


def _unseen(rows: slice, batch: Pass, keys: _Keys[Tensor], window: int | None) -> Tensor:
    """[rows, keys]: true where the row does not see the key."""
    row = torch.arange(rows.start, rows.stop, device=batch.tokens.device)[:, None]
    unseen = (row < keys.seen_from) | (row >= keys.seen_until)
    if window is not None:
        unseen |= batch.positions[rows, None] - keys.positions >= window
    return unseen


def _keys_of(batch: Pass) -> _Keys[Tensor]:
    return _Keys(
        torch.cat([batch.context_seen_from, batch.row_seen_from]),
        torch.cat([batch.context_seen_until, batch.row_seen_until]),
        torch.cat([batch.context_positions, batch.positions]),
    )
