"""From a tower's vectors for an image to the shorter ones that the head learns on."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ImageVectors(NamedTuple):
    """Of one image, or with one more axis in front, of several."""

    patches: Tensor  # [rows, columns, width]
    overall: Tensor  # [the tower's width]: the patches' mean, before they were shortened.


class Projection(nn.Module):
    """It keeps the directions in which the cases' patches differ most, and gives them all the same spread."""

    centre: Tensor
    directions: Tensor
    overall_centre: Tensor
    overall_scale: Tensor

    def __init__(self, tower_width: int, width: int) -> None:
        super().__init__()
        for name in ("centre", "overall_centre", "overall_scale"):
            self.register_buffer(name, torch.zeros(tower_width))
        self.register_buffer("directions", torch.zeros(tower_width, width))

    def forward(self, from_tower: Tensor) -> ImageVectors:
        """`from_tower` is [rows, columns, the tower's width]."""
        patches = normalised(from_tower)
        shortened = ((patches - self.centre) @ self.directions).half().float()  # Rounded as training keeps them.
        return ImageVectors(shortened, (patches.mean((0, 1)) - self.overall_centre) * self.overall_scale)


def normalised(from_tower: Tensor) -> Tensor:
    """A tower's middle layers give a few patches vectors that are many times longer than the others'."""
    return F.layer_norm(from_tower.float(), from_tower.shape[-1:])
