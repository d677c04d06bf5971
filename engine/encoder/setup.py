"""Putting the encoder engine together for a device."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from turnout.engine.encoder.backbone import EncoderBackbone
from turnout.engine.encoder.engine import EncoderEngine
from turnout.engine.encoder.products import FrozenProducts
from turnout.engine.encoder.stock import Stack, StockStack
from turnout.engine.interface import Variant
from turnout.engine.machine.memory import tune_memory
from turnout.engine.models import weights
from turnout.engine.models.adapters import attach_adapters, check_switchable, merge, select_adapter
from turnout.engine.models.internals import is_adapted
from turnout.engine.settings import Settings
from turnout.engine.tree.budget import GIB
from turnout.engine.tree.internals.of_peft import is_plain_lora
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.errors import LoadError

DEFAULT_CACHE_GIB = 0.25  # All of it is for finished vectors, in the host's memory. An encoder has no prefix to cache.


def check_encoder_settings(base: BaseCheckpoint, settings: Settings) -> None:
    """Refuse what an encoder cannot do, before any weights are downloaded."""
    is_an_encoder = f"{base.source.name} is an encoder"
    if settings.engine == "vllm":
        raise LoadError(f"{is_an_encoder}, which Turnout does not serve on vLLM. Leave --engine out.")
    if settings.tensor_parallel > 1:
        raise LoadError(f"{is_an_encoder}, which runs on one device. Leave --tensor-parallel out.")
    if settings.quantize != "none":
        raise LoadError(f"{is_an_encoder}, which Turnout does not quantise. Leave --quantize out.")
    if weights.is_quantised(base):
        raise LoadError(f"{is_an_encoder} with quantised weights, which is not implemented. Use the original model.")


def start_encoder(
    base: BaseCheckpoint,
    adapters: Mapping[Variant, Path | None],
    device: torch.device,
    dtype: torch.dtype,
    settings: Settings,
) -> EncoderEngine:
    """`adapters` has each variant that will be served, with its adapter's folder if it has one."""
    assert base.encoder
    if device.type == "cpu":
        tune_memory()
    folders = {variant.adapter: path for variant, path in adapters.items() if variant.adapter and path}
    peft_model = None
    if folders and len(adapters) == 1:
        model = _load_merged(base, folders, device, dtype)
    else:
        model = weights.load_base(base, device, dtype)
        peft_model = attach_adapters(model, folders) if folders else None
        check_switchable(model)
    if device.type == "cpu":
        weights.release_files(model)

    backbone = EncoderBackbone(model, base.encoder.window)
    depth = max(variant.depth or backbone.layer_count for variant in adapters)
    if depth > backbone.layer_count:
        raise LoadError(f"A decider runs {depth} layers of {base.source.name}, which has {backbone.layer_count}.")
    products = FrozenProducts()
    stacks: dict[str | None, Stack] = {}
    for adapter in dict.fromkeys(variant.adapter for variant in adapters):
        stock = StockStack(model, partial(select_adapter, peft_model, adapter)) if peft_model else StockStack(model)
        fused = None
        if _has_only_plain_lora(model):
            fused = backbone.checked_fused_stack(model, products.with_adapter(adapter), stock, depth)
        stacks[adapter] = fused or stock

    cache_gib = DEFAULT_CACHE_GIB if settings.cache_gib is None else settings.cache_gib
    return EncoderEngine(
        backbone,
        stacks,
        result_bytes=int(cache_gib * GIB),
        max_batch_tokens=settings.max_batch_tokens or backbone.batch_tokens,
        max_queue=settings.max_queue,
    )


def _load_merged(base: BaseCheckpoint, folders: Mapping[str, Path], device: torch.device, dtype: torch.dtype) -> Any:
    """In float32 first: added to weights that were already rounded, a small update would be rounded away."""
    model = merge(attach_adapters(weights.load_base(base, device, torch.float32), folders))
    for weight in model.parameters():  # Not its buffers, since rotary frequencies need all their precision.
        weight.data = weight.data.to(dtype)
    return model.requires_grad_(False)


def _has_only_plain_lora(model: Any) -> bool:
    """Whether each adapter in the model, if it has any, is one that `FrozenProducts` can apply."""
    return all(is_plain_lora(module) for module in model.modules() if is_adapted(module))
