"""What the layers are told about a pass: which keys each row sees, and the order of recurrent scans."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.engine.batching.passes import Pass
from turnout.engine.tree.pools import Footprint, Pools

# Small tiles skip more of the masked keys; a GPU would rather have few launches.
TILE_ROWS = {"cpu": 256, "cuda": 1024}
KEY_ALIGNMENT = 32  # Matrix products are much faster on aligned rows, and have fewer shapes to compile.
SCAN_CHUNK = 32
MAX_SCAN_RUNS = 32  # Each run of a scan holds its own copy of one layer's state.


@dataclass(frozen=True)
class Tile:
    """Consecutive rows, the keys that any of them sees, and which row sees which.

    Keys are numbered with the context first, then the pass's own rows. All of a long state's keys but the last few
    are open, so the masks that a pass holds do not grow with the state.
    """

    rows: slice
    keys: Tensor | slice  # A slice where they are consecutive, which saves a copy in every layer.
    open_keys: int  # This many of its first keys are seen by all of its rows.
    mask_past_open: Tensor  # Additive, [rows, the other keys].
    is_read: bool  # If not, the last layer has no use for it.

    @property
    def mask(self) -> Tensor:
        """Additive, [rows, keys]. Layers share one for gradients, since autograd keeps each that it is given."""
        return self._shared_mask if torch.is_grad_enabled() else self._whole_mask()

    @cached_property
    def seen(self) -> Tensor:
        """`mask_past_open` as ones and zeros."""
        return self.mask_past_open.exp()

    @cached_property
    def _shared_mask(self) -> Tensor:
        return self._whole_mask()

    def _whole_mask(self) -> Tensor:
        return F.pad(self.mask_past_open, (self.open_keys, 0)) if self.open_keys else self.mask_past_open


@dataclass(frozen=True)
class Scan:
    """Runs of similar length that do not depend on each other, as a right-padded batch."""

    runs: list[int]
    rows: Tensor  # [runs, longest], in whole chunks.
    real: Tensor  # The same shape, false on the padding.
    lengths: list[int]


class Tree:
    """Travels to every layer as the `tree` keyword. It is worked out once, on the host."""

    def __init__(
        self,
        batch: Pass,
        device: torch.device,
        last_layer: int,
        pools: Pools | None = None,
        footprint: Footprint | None = None,
    ) -> None:
        self.host = batch
        self.batch = batch.to(device)
        self.device = device
        self.last_layer = last_layer
        self.pools = pools
        self.footprint = footprint  # If given, the layers note in it what they would keep.
        self._tiles: dict[int | None, list[Tile]] = {}

    def tiles(self, window: int | None, dtype: torch.dtype) -> list[Tile]:
        if window not in self._tiles:
            self._tiles[window] = self._cut_tiles(window, dtype)
        return self._tiles[window]

    def _cut_tiles(self, window: int | None, dtype: torch.dtype) -> list[Tile]:
        first, until, positions = (column.numpy() for column in _keys(self.host))
        on_device, reads, tiles = _keys(self.batch), self.host.read_rows.numpy(), []
        for start, stop in pairwise(self._tile_edges()):
            by_any, by_all = (first < stop) & (until > start), (first <= start) & (until >= stop)
            if window is not None:
                row_positions = self.host.positions.numpy()[start:stop]
                by_any &= row_positions.min() - positions < window
                by_all &= row_positions.max() - positions < window
            seen = np.flatnonzero(by_any)
            open_keys = int(np.append(by_all[seen], False).argmin()) // KEY_ALIGNMENT * KEY_ALIGNMENT
            keys = torch.from_numpy(np.pad(seen, (0, -len(seen) % KEY_ALIGNMENT), "edge")).to(self.device)

            seen_from, seen_until, key_positions = (column[keys[open_keys:]] for column in on_device)
            row = torch.arange(start, stop, device=self.device)[:, None]
            hidden = (row < seen_from) | (row >= seen_until)
            hidden[:, len(seen) - open_keys :] = True  # The padding.
            if window is not None:
                hidden |= self.batch.positions[start:stop, None] - key_positions >= window
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)

            is_read = bool(((reads >= start) & (reads < stop)).any())
            taken = slice(int(seen[0]), int(seen[0]) + len(keys)) if seen[-1] - seen[0] + 1 == len(seen) else keys
            tiles.append(Tile(slice(start, stop), taken, open_keys, mask, is_read))
        return tiles

    def _tile_edges(self) -> list[int]:
        """Cut between unrelated requests where possible: a tile pays for all keys that any of its rows sees."""
        reach, most = np.maximum.accumulate(self.host.row_seen_until.numpy()), TILE_ROWS[self.device.type]
        edges = [0]
        for end in np.unique(reach).tolist():
            if (rows := end - edges[-1]) >= most // 3 or end == len(reach):
                count = -(-rows // most)
                edges += [end - rows + rows * part // count for part in range(1, count + 1)]
        return edges

    @cached_property
    def runs(self) -> list[tuple[int, int, int]]:
        """Each run's parent, state in and state out."""
        host = self.host
        return list(
            zip(host.run_parents.tolist(), host.run_state_in.tolist(), host.run_state_out.tolist(), strict=True)
        )

    @cached_property
    def scans(self) -> list[Scan]:
        """Level by level, so that a run's parent has always been scanned before it."""
        levels: list[int] = []
        groups = defaultdict(list)
        for run, ((parent, _, _), length) in enumerate(zip(self.runs, self.host.run_lengths.tolist(), strict=True)):
            levels.append(levels[parent] + 1 if parent >= 0 else 0)
            # Padding at most doubles the number of a run's chunks.
            groups[levels[run], ((length - 1) // SCAN_CHUNK).bit_length()].append(run)
        return [
            self._scan(runs[start : start + MAX_SCAN_RUNS])
            for _, runs in sorted(groups.items())
            for start in range(0, len(runs), MAX_SCAN_RUNS)
        ]

    @cached_property
    def scanned_places(self) -> Tensor:
        """Where each row is among all the scans' padded rows."""
        rows = torch.cat([torch.where(scan.real, scan.rows, len(self.host.tokens)).flatten() for scan in self.scans])
        return rows.argsort()[: len(self.host.tokens)]

    def _scan(self, runs: list[int]) -> Scan:
        lengths = self.host.run_lengths[runs]
        offsets = torch.arange(-(-int(lengths.max()) // SCAN_CHUNK) * SCAN_CHUNK)
        real = offsets < lengths[:, None]
        rows = self.host.run_starts[runs][:, None] + offsets * real
        return Scan(runs, rows.to(self.device), real.to(self.device), lengths.tolist())


def _keys(batch: Pass) -> tuple[Tensor, Tensor, Tensor]:
    """For each key: the first row that sees it, the row after the last, and its position."""
    return (
        torch.cat([batch.context_seen_from, batch.row_seen_from]),
        torch.cat([batch.context_seen_until, batch.row_seen_until]),
        torch.cat([batch.context_positions, batch.positions]),
    )
