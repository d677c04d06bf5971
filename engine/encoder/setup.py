"""Putting the encoder engine together for a device."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from turnout.engine.encoder.backbone import AnyStack, EncoderBackbone
from turnout.engine.encoder.engine import EncoderEngine
from turnout.engine.encoder.fused import PATHS_BY_MODEL_TYPE
from turnout.engine.encoder.products import FrozenProducts
from turnout.engine.encoder.stock import StockStack
from turnout.engine.interface import Variant
from turnout.engine.machine.memory import tune_memory
from turnout.engine.models import weights
from turnout.engine.models.adapters import attach_adapters, check_switchable, merge, select_adapter
from turnout.engine.models.internals import is_adapted
from turnout.engine.settings import Settings
from turnout.engine.tree.budget import GIB
from turnout.engine.tree.cpu.linear import MIXED_CHANNELS
from turnout.engine.tree.internals.of_peft import is_plain_lora
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.errors import LoadError

DEFAULT_CACHE_GIB = 0.25  # All of it is for finished vectors, in the host's memory. An encoder has no prefix to cache.
MAX_INT8_WINDOW = 1024  # Its attention holds all of a run's scores at once, which take memory by the square of this.

Stacks = dict[str | None, AnyStack]  # By `Variant.adapter`.


def check_encoder_settings(base: BaseCheckpoint, settings: Settings) -> None:
    """Refuse what an encoder cannot do, before any weights are downloaded."""
    is_an_encoder = f"{base.source.name} is an encoder"
    if settings.engine == "vllm":
        raise LoadError(f"{is_an_encoder}, which Turnout does not serve on vLLM. Leave --engine out.")
    if settings.tensor_parallel > 1:
        raise LoadError(f"{is_an_encoder}, which runs on one device. Leave --tensor-parallel out.")
    if weights.is_quantised(base):
        raise LoadError(f"{is_an_encoder} with quantised weights, which is not implemented. Use the original model.")
    if settings.quantisation == "fp8":
        raise LoadError(f"{is_an_encoder}, which Turnout quantises only to int8. Pass --quantize none or int8.")
    if settings.quantisation == "int8" and (obstacle := obstacle_to_int8(base, weights.choose_device(settings.device))):
        raise LoadError(f"Cannot serve {base.source.name} in int8, {obstacle}. Pass --quantize none.")


def obstacle_to_int8(base: BaseCheckpoint, device: torch.device) -> str | None:
    """Why this encoder cannot be run in int8, as a clause. None if it can."""
    assert base.encoder
    config = weights.load_config(base)
    if device.type != "cpu":
        return "which runs only on a CPU"
    paths = PATHS_BY_MODEL_TYPE.get(config.model_type)
    if paths is None or getattr(config, paths.activation_key) != "gelu":
        return f"which is implemented only for these types of encoder, with GELU: {', '.join(PATHS_BY_MODEL_TYPE)}"
    if config.hidden_size % MIXED_CHANNELS or getattr(config, paths.inner_width_key) % MIXED_CHANNELS:
        return f"which needs layers whose widths are multiples of {MIXED_CHANNELS}"
    if base.encoder.window > MAX_INT8_WINDOW:
        return f"which takes windows of up to {MAX_INT8_WINDOW:,} tokens, and not {base.encoder.window:,}"
    return None


def start_encoder(
    base: BaseCheckpoint,
    adapters: Mapping[Variant, Path | None],
    device: torch.device,
    dtype: torch.dtype,
    settings: Settings,
) -> EncoderEngine:
    """`adapters` has each variant that will be served, with its adapter's folder if it has one."""
    if device.type == "cpu":
        tune_memory()
    if settings.quantisation == "int8":
        backbone, stacks = _load_int8(base, adapters)
    else:
        backbone, stacks = _load_unquantised(base, adapters, device, dtype)
    cache_gib = DEFAULT_CACHE_GIB if settings.cache_gib is None else settings.cache_gib
    return EncoderEngine(
        backbone,
        stacks,
        result_bytes=int(cache_gib * GIB),
        max_batch_tokens=settings.max_batch_tokens or backbone.batch_tokens,
        max_queue=settings.max_queue,
    )


def _load_unquantised(
    base: BaseCheckpoint, adapters: Mapping[Variant, Path | None], device: torch.device, dtype: torch.dtype
) -> tuple[EncoderBackbone, Stacks]:
    assert base.encoder
    folders = {variant.adapter: path for variant, path in adapters.items() if variant.adapter and path}
    peft_model = None
    if folders and len(adapters) == 1:
        model = _load_merged(base, next(iter(folders.values())), device, dtype)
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
    stacks: Stacks = {}
    for adapter in dict.fromkeys(variant.adapter for variant in adapters):
        stock = StockStack(model, partial(select_adapter, peft_model, adapter)) if peft_model else StockStack(model)
        fused = None
        if _has_only_plain_lora(model):
            fused = backbone.checked_fused_stack(model, products.with_adapter(adapter), stock, depth)
        stacks[adapter] = fused or stock
    return backbone, stacks


def _load_int8(base: BaseCheckpoint, adapters: Mapping[Variant, Path | None]) -> tuple[EncoderBackbone, Stacks]:
    """Each adapter is merged into a copy of its own, so that its numbers are those that it has when served alone.

    The weights are rounded from float32 whatever `--dtype` says, so they are the same on every machine.
    """
    assert base.encoder
    if any(variant.depth for variant in adapters):
        raise LoadError(f"A decider runs only some layers of {base.source.name}, which int8 does not implement.")
    stacks: Stacks = {}
    for variant, folder in adapters.items():
        model = _load_merged(base, folder, torch.device("cpu"), torch.float32)
        weights.release_files(model.embeddings)
        backbone = EncoderBackbone(model, base.encoder.window)
        stacks[variant.adapter] = backbone.checked_int8_stack(model)
    return backbone, stacks


def _load_merged(base: BaseCheckpoint, adapter: Path | None, device: torch.device, dtype: torch.dtype) -> Any:
    """In float32 first: added to weights that were already rounded, a small update would be rounded away."""
    model = weights.load_base(base, device, torch.float32)
    if adapter:
        model = merge(attach_adapters(model, {"merged": adapter}))
    for weight in model.parameters():  # Not its buffers, since rotary frequencies need all their precision.
        weight.data = weight.data.to(dtype)
    return model.requires_grad_(False)


def _has_only_plain_lora(model: Any) -> bool:
    """Whether each adapter in the model, if it has any, is one that `FrozenProducts` can apply."""
    return all(is_plain_lora(module) for module in model.modules() if is_adapted(module))
