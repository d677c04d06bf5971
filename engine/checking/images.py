"""Holding the engine's reading of images to stock transformers: its processor, its tower and its positions."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import Tensor

from turnout.engine.checking.comparing import Limits
from turnout.engine.checking.plain import PlainModel, reads_of
from turnout.engine.checking.report import Finding, Status
from turnout.engine.checking.trials import TrialWriter
from turnout.engine.loading import Served
from turnout.engine.models import weights
from turnout.engine.models.towers import load_stock_modules
from turnout.engine.tree.closeness import differences, tolerance
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.tower import TowerCheckpoint
from turnout.heads.formats.image_layouts import ImageLayout, Resolution, Size, TiledLayout
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.images.forms import read_asset
from turnout.heads.segments import Segment, every_position, join

if TYPE_CHECKING:
    from PIL.Image import Image

FINDING = "Images"
OWN_BOUNDS = Resolution()


@dataclass(frozen=True)
class ImageTrial:
    name: str
    image: "Image"
    segment: Segment
    reads: Tensor  # The engine's.


def run_image_trials(served: Served, vocabulary: Vocabulary, writer: TrialWriter) -> list[ImageTrial]:
    """In order, since the later ones find in the caches what the earlier ones left there."""
    assert isinstance(vocabulary.images, ImageLayout)
    first, second = (_draw(vocabulary.images, seed) for seed in range(2))
    opening = writer.start(9)

    def shown(image: "Image", before: list[int], reads_cells: bool = False) -> Segment:
        passage = join(before, vocabulary.image(read_asset(image, "image").decode(), OWN_BOUNDS))
        reads = [read for view in passage.views for read in every_position(*view.span)] if reads_cells else []
        return Segment(passage, None, reads)

    trials = [
        ("text after a new image", first, writer.read(writer.tokens(33), shown(first, opening))),
        ("text after a cached image", first, writer.read(writer.tokens(20), shown(first, opening))),
        ("another image of the same size", second, shown(second, opening, reads_cells=True)),
        ("a cached image after other text", first, shown(first, writer.start(20), reads_cells=True)),
    ]
    return [
        ImageTrial(name, image, segment, served.engine.submit(served.variant, [segment], torch.cat).result())
        for name, image, segment in trials
        if segment.end <= served.max_tokens
    ]


@torch.no_grad()
def compare_images(plain: PlainModel, base: BaseCheckpoint, trials: list[ImageTrial], limits: Limits) -> Finding:
    if not trials:
        return Finding(FINDING, Status.UNPROVEN, "No image fits within --max-tokens.")
    assert isinstance(base.tower, TowerCheckpoint)
    stock, errors = _whole_stock_model(plain, base.tower), {}
    for trial in trials:
        tokens = torch.tensor([list(trial.segment.path())], device=plain.device)
        inputs = _stock_inputs(base.tower, trial.image, plain.device)
        if base.tower.family == "qwen3_5":
            inputs["mm_token_type_ids"] = (tokens == stock.config.image_token_id).long()
        with plain.stock_code():
            hidden = stock(input_ids=tokens, use_cache=False, **inputs).last_hidden_state[0].float()
        errors[trial.name] = float(differences(trial.reads, reads_of(trial.segment, hidden).cpu()).median())

    limit = max(limits.median_row, tolerance(plain.dtype))  # The limits were measured without the tower's rounding.
    detail = (
        f"In {len(trials)} requests, cached and uncached, the median row differs from stock transformers' by at most "
        f"{max(errors.values()):.2%} (limit {limit:.2%})."
    )
    wrong = [f"{name} ({error:.1%})" for name, error in errors.items() if error > limit]
    if not wrong:
        return Finding(FINDING, Status.PASSED, detail)
    advice = "Do not send it images: the engine computes wrong numbers for them. Please report it."
    return Finding(FINDING, Status.FAILED, f"{detail} Wrong: {'; '.join(wrong)}.", advice)


def _draw(layout: ImageLayout, seed: int) -> "Image":
    """Patches of colour. It is wider than high, needs resizing, and takes more than one of SmolVLM's tiles."""
    from PIL import Image

    colours = np.random.default_rng(seed).integers(0, 256, (5, 9, 3), np.uint8)
    size = 11 * layout.cell_side + 3, 5 * layout.cell_side + 3
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def _whole_stock_model(plain: PlainModel, tower: TowerCheckpoint) -> Any:
    """transformers' model of images and text, around the plain path's own decoder."""
    with torch.device("meta"):
        whole = transformers.AutoModel.from_config(weights.whole_config(tower.source), trust_remote_code=False)
    decoder_name = "language_model" if tower.family == "qwen3_5" else "text_model"
    for name, module in (load_stock_modules(tower, plain.device, plain.dtype) | {decoder_name: plain.decoder}).items():
        setattr(whole, name, module)
    return whole.eval()


def _stock_inputs(tower: TowerCheckpoint, image: "Image", device: torch.device) -> dict[str, Tensor]:
    processor: Any
    if isinstance(layout := tower.layout, TiledLayout):
        # Left to itself, it would enlarge the image to the most tiles.
        size = {"longest_edge": layout.tile_side * layout.tiles_along(Size(*image.size), OWN_BOUNDS)}
        processor = transformers.Idefics3ImageProcessorPil.from_pretrained(tower.source.path, size=size)
    else:
        processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(tower.source.path)
    return {name: value.to(device) for name, value in processor([image], return_tensors="pt").items()}
