"""An encoder as a base for training. This is the only part of training that knows the encoder engine."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn

from turnout.engine.encoder.backbone import AnyStack, EncoderBackbone
from turnout.engine.encoder.products import FrozenProducts, through_modules
from turnout.engine.encoder.stock import Stack, StockStack, path_of_layers
from turnout.engine.machine.memory import tune_memory
from turnout.engine.models import weights
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.errors import LoadError
from turnout.heads.segments import Segment

# In layers x width x tokens of one call of `vectors`. Above this, activations are computed again for the backward pass.
# An encoder keeps about 30 numbers for each of these, so that is about 3 GB in bfloat16.
MAX_KEPT_ACTIVATIONS = 5e7


class EncoderModel:
    """A `TrainableModel`. Its `vectors` takes any number of segments, and sorts them into passes by length."""

    def __init__(self, transformers_model: Any, window: int) -> None:
        self._model = transformers_model
        self._backbone = backbone = EncoderBackbone(transformers_model, window)
        self.device = backbone.device
        self.dtype = backbone.dtype
        self.width = backbone.width
        self.layer_count = backbone.layer_count
        self.max_positions = window
        self._depth = self.layer_count
        self._chosen_stack: AnyStack | None = None  # The adapted layers, or those in int8.

    def parameter_count(self, depth: int) -> int:
        layers = self._model.get_submodule(path_of_layers(self._model))
        return sum(weight.numel() for weight in layers[:depth].parameters())

    def use_layers(self, depth: int) -> None:
        self._depth = depth

    def use_int8(self) -> None:
        """From now on, give the vectors of a server in int8. The model must be in float32 on the CPU."""
        self._chosen_stack = self._backbone.checked_int8_stack(self._model)

    def vectors(self, segments: Sequence[Segment]) -> list[Tensor]:
        return [by_depth[0] for by_depth in self._backbone.vectors(self._stack, segments, [self._depth])]

    def vectors_by_depth(self, segments: Sequence[Segment], depths: Sequence[int]) -> Tensor:
        return torch.cat(self._backbone.vectors(self._stack, segments, depths), dim=1)

    def add_adapter(self, rank: int, max_pass_tokens: int) -> PeftModel:
        path = path_of_layers(self._model)
        modules_in_use = self._model.get_submodule(path)[: self._depth].named_modules(prefix=path)
        targets = [name for name, module in modules_in_use if isinstance(module, nn.Linear)]
        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=targets)
        adapted = cast(PeftModel, get_peft_model(self._model, config))

        stock = StockStack(self._model)
        fused = self._backbone.checked_fused_stack(self._model, through_modules, stock, self.layer_count)
        if fused:
            fused.saves_memory = self._depth * self.width * max_pass_tokens > MAX_KEPT_ACTIVATIONS
        self._chosen_stack = fused or stock
        return adapted

    @property
    def _stack(self) -> AnyStack:
        return self._chosen_stack or self._frozen_stack

    @cached_property
    def _frozen_stack(self) -> Stack:
        """The one that serves, until there is an adapter."""
        stock, products = StockStack(self._model), FrozenProducts().with_adapter(None)
        return self._backbone.checked_fused_stack(self._model, products, stock, self.layer_count) or stock


def load_encoder_model(
    base: BaseCheckpoint, device: torch.device, dtype: torch.dtype, adapter: Path | None = None
) -> EncoderModel:
    """`adapter` is a folder with one that was trained earlier. It becomes a part of the weights."""
    if base.encoder is None:
        raise LoadError(f"{base.source.name} is not an encoder.")
    if device.type == "cpu":
        tune_memory()
    model = weights.load_base(base, device, dtype)
    if adapter:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return EncoderModel(model, base.encoder.window)
