"""Running the first layers of a vision tower, for a vector at each patch. Training and serving share it."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from turnout.engine.models.room import check_room
from turnout.engine.models.towers import count_tower_parameters, load_tower
from turnout.engine.models.weights import use_device
from turnout.engine.tree.cpu.tower import tune_tower
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.errors import LoadError
from turnout.heads.formats.vocabulary import NoImages
from turnout.heads.segments import Segment

DEPTH_SHARE = 2 / 3  # A tower's last layers prepare its vectors for the language model, and blur where things are.
VIEWS_AT_ONCE = {"cpu": 1, "cuda": 16}


class PatchTower:
    def __init__(self, base: BaseCheckpoint, device: torch.device, dtype: torch.dtype, depth: int | None) -> None:
        """None for `depth` is the one that a new head gets."""
        check_room(base, count_tower_parameters(base) * dtype.itemsize, device, dtype.itemsize)
        use_device(device)
        if isinstance(base.images, NoImages):
            raise LoadError(f"{base.source.name} cannot read images: {base.images.reason}")
        tower = load_tower(base, device, dtype)
        assert tower is not None
        self.depth = depth or max(1, round(DEPTH_SHARE * len(tower.layers)))
        if self.depth > len(tower.layers):
            raise LoadError(f"A decider runs {depth} layers of the tower of {base.source.name}, which has fewer.")
        tower.keep_only_patches(self.depth)
        tune_tower(tower)
        self.tower = tower
        self.width: int = tower.stock.config.hidden_size
        self.views_at_once = VIEWS_AT_ONCE[device.type]

    def vectors(self, segments: Sequence[Segment]) -> list[Tensor]:
        """For each segment of one view, fp32 [patches, width] on the host, row by row."""
        pixels = []
        for _, of_image in groupby((segment.views[0] for segment in segments), key=lambda view: view.image_key):
            views = list(of_image)
            tiles = views[0].cut_image()
            pixels += [tiles[view.number] for view in views]
        vectors: list[Tensor] = []
        for _, same_size in groupby(pixels, key=np.shape):
            for batch in torch.from_numpy(np.stack(list(same_size))).split(self.views_at_once):
                # Copies, since a view would keep its whole batch alive in a cache.
                vectors += [each.clone() for each in self.tower.patches(batch.to(self.tower.device)).float().cpu()]
        return vectors
