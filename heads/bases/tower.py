"""Finding a base's vision tower, and reading how its images are prepared."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open

from turnout.heads.bases.files import Source
from turnout.heads.errors import LoadError
from turnout.heads.formats.image_layouts import ImageLayout, QwenLayout, TiledLayout
from turnout.heads.formats.vocabulary import NO_TOWER, NoImages

Family = Literal["qwen3_5", "idefics3"]
FAMILY_BY_MODEL_TYPE: dict[str, Family] = {"qwen3_5": "qwen3_5", "qwen3_5_moe": "qwen3_5", "idefics3": "idefics3"}
# The first part of the names of a tower's tensors, after any `model.`.
MODULES_BY_FAMILY: dict[Family, tuple[str, ...]] = {"qwen3_5": ("visual",), "idefics3": ("vision_model", "connector")}
PROCESSOR_FILE, IMAGE_PROCESSOR_FILE = "processor_config.json", "preprocessor_config.json"
BICUBIC, LANCZOS = 3, 1  # Pillow's numbers for its filters.


@dataclass(frozen=True)
class TowerCheckpoint:
    """`source` has a config.json with a `vision_config`, the processor's settings, and the tower's tensors."""

    source: Source
    family: Family
    layout: ImageLayout

    @cached_property
    def tensor_names(self) -> dict[Path, list[str]]:
        """By file. It downloads the weights if need be. Empty for a copy that kept the config and dropped the tower."""
        modules, found = MODULES_BY_FAMILY[self.family], {}
        for path in self.source.weight_files:
            try:
                with safe_open(path, "pt") as file:
                    stored = file.keys()
            except (OSError, SafetensorError) as error:
                raise LoadError(f"Cannot read {path}: {error}") from None
            if names := [name for name in stored if name.removeprefix("model.").split(".")[0] in modules]:
                found[path] = names
        return found


class ImageProcessorFile(BaseModel):
    """The settings that both families have. Turnout implements only the usual value of each switch."""

    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True
    rescale_factor: PositiveFloat = 1 / 255
    image_mean: tuple[float, float, float]
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    resample: int = Field(ge=0, le=5)

    def shared_fields(self) -> dict[str, Any]:
        return {
            "resample": self.resample,
            "rescale_factor": self.rescale_factor,
            "mean": self.image_mean,
            "std": self.image_std,
        }


class LongestEdge(BaseModel):
    longest_edge: PositiveInt


class PixelBounds(BaseModel):
    """Despite their names, both are areas."""

    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None


class QwenProcessorFile(ImageProcessorFile):
    resample: int = Field(default=BICUBIC, ge=0, le=5)
    size: PixelBounds = PixelBounds()
    # Older files have these in place of `size`, and they win if a file has both.
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None


class TiledProcessorFile(ImageProcessorFile):
    resample: int = Field(default=LANCZOS, ge=0, le=5)
    do_image_splitting: Literal[True] = True
    size: LongestEdge
    max_image_size: LongestEdge


class VisionConfig(BaseModel):
    patch_size: PositiveInt
    spatial_merge_size: PositiveInt = 2


class ModelConfig(BaseModel):
    vision_config: VisionConfig
    scale_factor: PositiveInt = 2


def find_tower(source: Source) -> TowerCheckpoint | NoImages:
    """The tower that this folder describes, if it is one that Turnout can run. It reads only the small files.

    Anything else is no error, since the model may well answer on text. Whoever sends an image is told the reason.
    """
    try:
        return _read_tower(source)
    except LoadError as error:
        return NoImages(str(error))


def _read_tower(source: Source) -> TowerCheckpoint | NoImages:
    config = _read_json(source.path / "config.json")
    if "vision_config" not in config:
        return NO_TOWER
    if not (family := FAMILY_BY_MODEL_TYPE.get(str(config.get("model_type")))):
        return NoImages("Turnout runs only the vision towers of Qwen3.5, SmolVLM and Idefics3.")
    processor = _read_json(source.path / PROCESSOR_FILE).get("image_processor")
    processor = processor or _read_json(source.path / IMAGE_PROCESSOR_FILE)
    if not processor:
        return NoImages(f"it lacks {IMAGE_PROCESSOR_FILE}, which says how its images are prepared.")
    try:
        read_layout = _qwen_layout if family == "qwen3_5" else _tiled_layout
        return TowerCheckpoint(source, family, read_layout(ModelConfig.model_validate(config), processor))
    except ValidationError as error:
        setting = ".".join(map(str, error.errors()[0]["loc"]))[:80]
        return NoImages(f"its image setting {setting} is missing, or is one that Turnout does not implement.")


def _qwen_layout(config: ModelConfig, processor: Any) -> ImageLayout:
    settings = QwenProcessorFile.model_validate(processor)
    least, most = settings.min_pixels or settings.size.shortest_edge, settings.max_pixels or settings.size.longest_edge
    if not least or not most:
        raise LoadError("its processor does not say how many pixels an image may have.")
    return QwenLayout(
        **settings.shared_fields(),
        patch_side=config.vision_config.patch_size,
        merged_side=config.vision_config.spatial_merge_size,
        min_pixels=least,
        max_pixels=most,
    )


def _tiled_layout(config: ModelConfig, processor: Any) -> ImageLayout:
    settings = TiledProcessorFile.model_validate(processor)
    tile_side = settings.max_image_size.longest_edge
    return TiledLayout(
        **settings.shared_fields(),
        patch_side=config.vision_config.patch_size,
        merged_side=config.scale_factor,
        tile_side=tile_side,
        most_tiles_along=max(1, settings.size.longest_edge // tile_side),
    )


def _read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError):
        content = None
    if not isinstance(content, dict):
        raise LoadError(f"its {path.name} cannot be read.")
    return content
