"""Faster replacements for a vision tower's modules, on x86."""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from turnout.engine.models.towers import Tower
from turnout.engine.models.weights import release_files
from turnout.engine.tree.closeness import differences, tolerance
from turnout.engine.tree.cpu.attention import attend_by_sigmoids
from turnout.engine.tree.cpu.linear import PackedLinear, can_pack
from turnout.engine.tree.internals import of_torch
from turnout.engine.tree.internals.of_transformers import tanh_gelu_layers
from turnout.engine.tree.replacing import replace_modules
from turnout.heads.errors import LoadError

ATTENTION_NAME = "turnout_tower"
QUERY_ROWS = 1024  # At a time, so that memory grows with an image's size and not with its square.
# A patch attends to itself, so its top score is seldom far below zero. SmolVLM's reach 41. This admits -17 to 51.
SCORE_SHIFT = -58.0
TRIAL_CELLS = 2  # Along each side of the image on which the new modules are tried.


def tune_tower(tower: Tower) -> None:
    """Replaces the tower's modules for good, and raises if that changes its results.

    It does nothing on a device or in a number type for which there are no replacements.
    """
    if not can_pack(tower.device, tower.dtype):
        return
    side = TRIAL_CELLS * tower.layout.cell_side
    pixels = torch.randint(256, (1, side, side, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = tower(pixels).float()
    replace_modules(tower, _replacement_for)
    if tower.dtype == torch.bfloat16:
        tower.stock.set_attn_implementation(ATTENTION_NAME)
    release_files(tower)  # What was not packed may still map them.
    error = float(differences(tower(pixels).float(), expected).median())
    if error > tolerance(tower.dtype):
        raise LoadError(
            f"Cannot run this model's vision tower exactly on this CPU: on a test image its results differ from the "
            f"stock modules' by {error:.1%}. Try another --dtype."
        )


def _replacement_for(module: nn.Module) -> nn.Module | None:
    if type(module) is nn.Linear:
        return PackedLinear(module)
    layers = tanh_gelu_layers(module)
    return FusedGeluMLP(*layers) if layers else None


class FusedGeluMLP(nn.Module):
    """An MLP whose activation, the tanh form of GELU, happens inside the first matrix product."""

    def __init__(self, up: nn.Linear, down: nn.Linear) -> None:
        super().__init__()
        self.up = PackedLinear(up)
        self.down = PackedLinear(down)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(of_torch.linear_gelu(x, self.up.packed, self.up.bias, approximation="tanh"))


def tower_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Every patch of a view sees all the others. Takes [views, heads, patches, width], and swaps the middle two axes.

    In bfloat16 this takes a third of the time of torch's own kernel, which is left the rows that it cannot do exactly.
    """
    views, _heads, patches, _width = query.shape
    key, value = key.contiguous(), value.contiguous()
    output = query.new_empty(query.transpose(1, 2).shape)
    for view, start in product(range(views), range(0, patches, QUERY_ROWS)):
        rows = slice(start, start + QUERY_ROWS)
        queries, keys, values = query[view, :, None, rows], key[view], value[view]
        attended = attend_by_sigmoids(queries, keys, values, None, scaling, SCORE_SHIFT)
        if attended is None:
            attended = F.scaled_dot_product_attention(queries, keys[:, None], values[:, None], scale=scaling)
        output[view, rows] = attended[:, 0].transpose(0, 1)
    return output, None


AttentionInterface.register(ATTENTION_NAME, tower_attention)
