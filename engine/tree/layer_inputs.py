"""What the portable path's layers are told about a pass. `cuda/layout.py` is the same for the GPU's kernels."""

from functools import cached_property

import torch
from torch import Tensor

from turnout.engine.batching.passes import Pass
from turnout.engine.tree.pools import Footprint, Pools
from turnout.engine.tree.runs import Run, runs_of
from turnout.engine.tree.scans import Scan, order_scans, places_in_scans
from turnout.engine.tree.tiles import Tile, cut_tiles


class Tree:
    """One pass's state. transformers hands it to every layer, as the `tree` keyword.

    Tiles and scans are worked out when the first layer asks for them, and the other layers reuse them.
    """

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
        self.last_layer = last_layer  # Its index.
        self.pools = pools  # The cache's memory, which the layers read and write. None for a pass with no cache.
        self.footprint = footprint  # If given, each layer adds to it an example of what it would cache.
        self._tiles_by_window: dict[int | None, list[Tile]] = {}

    def tiles(self, window: int | None, dtype: torch.dtype) -> list[Tile]:
        """For attention layers with this sliding window. The masks have the `dtype` that was first asked for."""
        if window not in self._tiles_by_window:
            self._tiles_by_window[window] = cut_tiles(self.host, self.batch, window, dtype)
        return self._tiles_by_window[window]

    @cached_property
    def runs(self) -> list[Run]:
        return runs_of(self.host)

    @cached_property
    def scans(self) -> list[Scan]:
        return order_scans(self.runs, self.device)

    @cached_property
    def places_in_scans(self) -> Tensor:
        return places_in_scans(self.scans, len(self.host.tokens))
