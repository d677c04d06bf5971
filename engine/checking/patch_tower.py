"""Holding the tower of a `patches` decider to stock transformers. Such a decider runs no language model."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import Tensor

from turnout.engine.checking.report import Finding, Status
from turnout.engine.loading import Served
from turnout.engine.models.towers import load_stock_modules
from turnout.engine.patches.engine import PatchesEngine
from turnout.engine.patches.tower import PatchTower
from turnout.engine.tree.closeness import differences, tolerance
from turnout.heads.bases.tower import TowerCheckpoint
from turnout.heads.formats.image_layouts import TiledLayout
from turnout.heads.formats.patches import PatchesFormat
from turnout.heads.images.forms import read_asset

if TYPE_CHECKING:
    from PIL.Image import Image

FINDING = "Tower"


def compare_patches(served: Served) -> Finding:
    from PIL import Image

    engine, checkpoint = served.engine, served.checkpoint.base.tower
    assert isinstance(engine, PatchesEngine) and isinstance(served.format, PatchesFormat)
    assert isinstance(checkpoint, TowerCheckpoint)
    squares = served.format.squares
    colours = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
    image = Image.fromarray(colours).resize((squares.size, squares.size), Image.Resampling.BICUBIC)

    found = engine.submit(served.variant, squares.segments(read_asset(image, "image")), squares.joined).result()
    error = float(differences(found, _stock_patches(checkpoint, engine.tower, image)).median())
    limit = tolerance(engine.tower.tower.dtype)
    detail = f"On a test image, the median patch differs from stock transformers' by {error:.2%} (limit {limit:.2%})."
    if error <= limit:
        return Finding(FINDING, Status.PASSED, detail)
    advice = "Do not serve it here: the engine computes wrong numbers for images. Please report it."
    return Finding(FINDING, Status.FAILED, detail, advice)


@torch.no_grad()
def _stock_patches(checkpoint: TowerCheckpoint, ours: PatchTower, image: "Image") -> Tensor:
    """[rows, columns, width] in float32, after the layers that the decider runs. `image` has the decider's size."""
    layout, device, path = checkpoint.layout, ours.tower.device, checkpoint.source.path
    modules = load_stock_modules(checkpoint, device, torch.float32)
    processor: Any
    # Both towers list their patches by square blocks, which are SmolVLM's tiles and Qwen3.5's cells.
    if isinstance(layout, TiledLayout):
        blocks_along, block_side = image.width // layout.tile_side, layout.tile_side // layout.patch_side
        processor = transformers.Idefics3ImageProcessorPil.from_pretrained(path, size={"longest_edge": image.width})
        # After several tiles comes a small copy of the whole image, which a patches head does not read.
        tiles = processor([image], return_tensors="pt")["pixel_values"][0, : blocks_along**2].to(device)
        stock = modules["vision_model"]
        states = torch.cat([stock(tile[None], output_hidden_states=True).hidden_states[ours.depth] for tile in tiles])
    else:
        blocks_along, block_side = image.width // layout.cell_side, layout.merged_side
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(path, do_resize=False)
        inputs = processor([image], return_tensors="pt").to(device)
        outputs = modules["visual"](inputs["pixel_values"], inputs["image_grid_thw"], output_hidden_states=True)
        states = outputs.hidden_states[ours.depth]
    by_block = states.cpu().view(blocks_along, blocks_along, block_side, block_side, -1)
    return by_block.transpose(1, 2).reshape(blocks_along * block_side, blocks_along * block_side, -1)
