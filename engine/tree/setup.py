"""Putting the torch engine together for a device."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from turnout.engine.interface import Variant
from turnout.engine.machine.memory import tune_memory
from turnout.engine.models import weights
from turnout.engine.models.adapters import attach_adapters, check_switchable, merge
from turnout.engine.models.room import token_limit
from turnout.engine.models.towers import Tower, load_tower
from turnout.engine.settings import Settings
from turnout.engine.tree import fp8
from turnout.engine.tree.backbone import Backbone
from turnout.engine.tree.budget import divide
from turnout.engine.tree.closeness import QUANTISED_TOLERANCE, differences, tolerance
from turnout.engine.tree.cpu.modules import tune
from turnout.engine.tree.cpu.runner import CpuRunner
from turnout.engine.tree.cpu.tower import tune_tower
from turnout.engine.tree.cuda.setup import choose_runner
from turnout.engine.tree.engine import TorchEngine
from turnout.engine.tree.pools import Pools
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.errors import LoadError
from turnout.heads.segments import Segment, every_position

GPU_BATCH_TOKENS = 8192
CPU_PASS_MULTIPLICATIONS = 2.5e11  # A token takes one for each of the layers' parameters.
LEAST_CPU_BATCH_TOKENS, MOST_CPU_BATCH_TOKENS = 512, 4096


def start_torch(
    base: BaseCheckpoint,
    adapters: Mapping[Variant, Path | None],
    device: torch.device,
    dtype: torch.dtype,
    settings: Settings,
) -> TorchEngine:
    """`adapters` has each variant that will be served, with its adapter's folder if it has one."""
    if device.type == "cpu":
        tune_memory()
    model = weights.load_base(base, device, dtype)
    depths = [variant.depth for variant in adapters if variant.depth]
    if len(depths) == len(adapters):  # No variant runs all the layers, so the last ones can go.
        model.get_decoder().layers = model.get_decoder().layers[: max(depths)]
    peft_model = None
    if folders := {variant.adapter: path for variant, path in adapters.items() if variant.adapter and path}:
        peft_model = attach_adapters(model, folders)
        if len(adapters) == 1:
            model, peft_model = merge(peft_model), None
        else:
            check_switchable(model)
    backbone = Backbone(model, peft_model, tower=_load_tower(base, device, dtype))
    batch_tokens = settings.max_batch_tokens or _batch_tokens(backbone)
    swap_modules(backbone, list(adapters), settings.quantisation)
    max_tokens = token_limit(base, backbone.max_positions, settings.max_tokens)
    return assemble(backbone, list(adapters), max_tokens, batch_tokens, settings)


def _load_tower(base: BaseCheckpoint, device: torch.device, dtype: torch.dtype) -> Tower | None:
    try:
        return load_tower(base, device, dtype)
    except LoadError as error:
        raise LoadError(f"{error} To serve text alone, pass --vision off.") from None


@torch.no_grad()
def swap_modules(backbone: Backbone, variants: list[Variant], quantize: str) -> None:
    """Puts in the quantised layers and the CPU's own modules, and refuses to go on if they change the results."""
    if backbone.device.type != "cpu" and quantize == "none":
        return

    # Three unrelated sequences of 11 tokens.
    tokens = backbone.ordinary_tokens(33)
    every_other_row = every_position(0, 11)[::2]
    segments = [Segment(tokens[start : start + 11], None, every_other_row) for start in (0, 11, 22)]

    def trial(variant: Variant) -> Tensor:
        backbone.select(variant)
        return torch.cat(backbone.vectors(segments))

    before = {variant: trial(variant) for variant in variants}
    if quantize == "fp8":
        fp8.quantise(backbone)
    tune(backbone, int8=quantize == "int8")
    if backbone.images:
        tune_tower(backbone.images.tower)
    # By the median row, since a faulty module spoils them all. Rounding may spoil some: it can send a token to other
    # experts, and an unlucky first token magnifies it for a whole sequence.
    error = max(float(differences(trial(variant), before[variant]).median()) for variant in variants)
    differ = f"on a test input its results differ from the stock modules' by {error:.1%}"
    if quantize != "none" and error > QUANTISED_TOLERANCE:
        raise LoadError(f"Cannot serve this model with --quantize {quantize}: {differ}. Leave that option out.")
    if quantize == "none" and error > tolerance(backbone.dtype):
        raise LoadError(f"Cannot serve this model exactly on this CPU: {differ}. Try another --dtype.")


def assemble(
    backbone: Backbone,
    variants: list[Variant],
    max_tokens: int,
    batch_tokens: int,
    settings: Settings,
) -> TorchEngine:
    """Give a backbone its caches and a runner, and start the engine."""
    budget = divide(settings.cache_gib, backbone.footprint, max_tokens, backbone.device, bool(backbone.images))
    pools = Pools(backbone.footprint, budget.pages, budget.states)
    on_gpu = backbone.device.type == "cuda"
    runner = choose_runner(backbone, pools, variants, batch_tokens) if on_gpu else CpuRunner(backbone, pools)
    return TorchEngine(runner, budget, batch_tokens, settings.max_queue)


def _batch_tokens(backbone: Backbone) -> int:
    """Enough to keep the device busy, and no more: a new request waits for the pass that is running."""
    if backbone.device.type == "cuda":
        return GPU_BATCH_TOKENS
    tokens = int(CPU_PASS_MULTIPLICATIONS / backbone.layer_parameters)
    return min(max(tokens, LEAST_CPU_BATCH_TOKENS), MOST_CPU_BATCH_TOKENS)
