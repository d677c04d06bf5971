"""Loading a base's vision tower. transformers keeps its weights and its layers."""

from abc import abstractmethod
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AutoModel

from turnout.engine.models.adapters import refuse_tensors
from turnout.engine.models.weights import whole_config
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.tower import TowerCheckpoint
from turnout.heads.errors import LoadError
from turnout.heads.formats.image_layouts import ImageLayout

PROJECTION = "connector.modality_projection.proj.weight"


class Tower(nn.Module):
    """Turns views of images into vectors that take the place of a language model's embeddings. It is never trained."""

    scale: Tensor
    shift: Tensor
    layers: tuple[nn.Module, ...]  # A tuple, so that torch does not count them as children a second time.

    def __init__(self, stock: Any, layout: ImageLayout) -> None:
        super().__init__()
        self.stock = stock
        self.layout = layout
        self.device: torch.device = stock.device
        self.dtype: torch.dtype = stock.dtype
        # For each of the language model's tokens. It is noted now, since faster layers may hide their weights.
        self.multiplications = layout.merged_side**2 * sum(weight.numel() for weight in stock.parameters())
        mean, std = (torch.tensor(values, dtype=torch.float64) for values in (layout.mean, layout.std))
        self.scale = (layout.rescale_factor / std).float().to(self.device)
        self.shift = (-mean / std).float().to(self.device)

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        """From [views, height, width, 3] of bytes on the device, to [views, tokens, the language model's width]."""
        return self._encode(self._normalised(pixels))

    @torch.no_grad()
    def patches(self, pixels: Tensor) -> Tensor:
        """As `forward`, but to [views, patches, the tower's own width], row by row and before any are merged."""
        return self._patches(self._normalised(pixels))

    @abstractmethod
    def keep_only_patches(self, depth: int) -> None:
        """Drop the layers after the first `depth`, and all that follows them. Only `patches` works from then on."""

    def _normalised(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self.shift, pixels.float(), self.scale).to(self.dtype)

    @abstractmethod
    def _patches(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def _encode(self, values: Tensor) -> Tensor:
        """`forward`, for pixels that are normalised already."""


class QwenTower(Tower):
    def __init__(self, stock: Any, layout: ImageLayout) -> None:
        super().__init__(stock, layout)
        self.layers = tuple(stock.blocks)
        # transformers embeds each patch by a 3-D convolution of the patch's own size. As a product it is far quicker.
        convolution = stock.patch_embed.proj
        weight = convolution.weight.flatten(1)
        stock.patch_embed = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        stock.patch_embed.weight, stock.patch_embed.bias = nn.Parameter(weight), convolution.bias

    def keep_only_patches(self, depth: int) -> None:
        self.stock.blocks, self.stock.merger = self.stock.blocks[:depth], nn.Identity()
        self.layers = self.layers[:depth]

    def _encode(self, values: Tensor) -> Tensor:
        return self._run(values).pooler_output.unflatten(0, (len(values), -1))

    def _patches(self, values: Tensor) -> Tensor:
        views, height, width, _ = values.shape
        merged, cell = self.layout.merged_side, self.layout.cell_side
        by_cell = self._run(values).last_hidden_state.view(views, height // cell, width // cell, merged, merged, -1)
        return by_cell.transpose(2, 3).flatten(1, 4)

    def _run(self, values: Tensor) -> Any:
        views, height, width, colours = values.shape
        patch, merged, cell = self.layout.patch_side, self.layout.merged_side, self.layout.cell_side
        cells = values.view(views, height // cell, merged, patch, width // cell, merged, patch, colours)
        # The patches of one cell are consecutive. Each is a short video, in which a still image repeats.
        patches = cells.permute(0, 1, 4, 2, 5, 7, 3, 6).reshape(-1, colours, 1, patch * patch)
        patches = patches.expand(-1, -1, self.stock.config.temporal_patch_size, -1).flatten(1)
        grids = torch.tensor([[1, height // patch, width // patch]] * views).to(self.device)
        return self.stock(patches, grid_thw=grids)


class TiledTower(Tower):
    def __init__(self, stock: Any, layout: ImageLayout, connector: nn.Module) -> None:
        super().__init__(stock, layout)
        self.layers = tuple(stock.encoder.layers)
        self.connector = connector

    def keep_only_patches(self, depth: int) -> None:
        self.stock.encoder.layers, self.stock.post_layernorm = self.stock.encoder.layers[:depth], nn.Identity()
        self.layers, self.connector = self.layers[:depth], nn.Identity()

    def _encode(self, values: Tensor) -> Tensor:
        return self.connector(self._patches(values))

    def _patches(self, values: Tensor) -> Tensor:
        return self.stock(values.permute(0, 3, 1, 2)).last_hidden_state


def load_tower(base: BaseCheckpoint, device: torch.device, dtype: torch.dtype) -> Tower | None:
    """None if the base cannot read images."""
    if not isinstance(base.tower, TowerCheckpoint) or not isinstance(base.images, ImageLayout):
        return None
    modules = load_stock_modules(base.tower, device, dtype)
    tower: Tower
    if base.tower.family == "qwen3_5":
        tower = QwenTower(modules["visual"], base.images)
    else:
        tower = TiledTower(modules["vision_model"], base.images, modules["connector"])
    return tower.eval().requires_grad_(False)


def load_stock_modules(checkpoint: TowerCheckpoint, device: torch.device, dtype: torch.dtype) -> dict[str, nn.Module]:
    """By their names in transformers' whole model. A tensor that is missing, left over or misshapen stops the load."""
    config, tensors = whole_config(checkpoint.source), _read_tensors(checkpoint)
    name = f"The vision tower of {checkpoint.source.name}"
    if checkpoint.family == "qwen3_5":
        return {"visual": _stock_tower(name, config, tensors, "visual.", device, dtype)}

    from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

    connector = Idefics3Connector(config)
    weight, stored = connector.get_parameter(PROJECTION.removeprefix("connector.")), tensors.pop(PROJECTION, None)
    if stored is None or stored.shape != weight.shape:
        raise LoadError(f"{name} lacks the tensor {PROJECTION}, or has it in the wrong shape.")
    weight.data = stored.to(device, dtype, copy=True)
    return {"vision_model": _stock_tower(name, config, tensors, "vision_model.", device, dtype), "connector": connector}


def count_tower_parameters(base: BaseCheckpoint) -> int:
    """Needs only the small files. It is 0 if they describe no tower."""
    if not isinstance(base.tower, TowerCheckpoint):
        return 0
    with torch.device("meta"):
        skeleton = AutoModel.from_config(whole_config(base.tower.source).vision_config, trust_remote_code=False)
    return sum(weight.numel() for weight in skeleton.parameters())


def _read_tensors(checkpoint: TowerCheckpoint) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path, names in checkpoint.tensor_names.items():
        with safe_open(path, "pt") as file:
            tensors |= {name.removeprefix("model."): file.get_tensor(name) for name in names}
    return tensors


def _stock_tower(
    name: str, config: Any, tensors: dict[str, Tensor], prefix: str, device: torch.device, dtype: torch.dtype
) -> Any:
    stock_class: Any = MODEL_MAPPING[type(config.vision_config)]
    try:
        stock, report = stock_class.from_pretrained(
            None,
            config=config.vision_config,
            state_dict={key.removeprefix(prefix): tensor for key, tensor in tensors.items()},
            dtype=dtype,
            device_map=device,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that they are reported by name.
        )
    except (ValueError, RuntimeError) as error:
        raise LoadError(f"{name} cannot be loaded: {error}") from None
    refuse_tensors(name, "lacks", report["missing_keys"])
    refuse_tensors(name, "has the wrong shape for", (key for key, *_ in report["mismatched_keys"]))
    refuse_tensors(name, "has no place for", report["unexpected_keys"])
    return stock
