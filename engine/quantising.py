"""Which quantisation deciders are served in: the one that was asked for, or else the one that their folders name."""

import logging
from collections.abc import Sequence

import torch

from turnout.engine.models import weights
from turnout.engine.settings import Settings
from turnout.engine.tree.cpu.linear import has_int8_layers
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.checkpoint.folder import UNQUANTISED_CALIBRATION
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.errors import LoadError

log = logging.getLogger(__name__)


def choose_quantisation(checkpoints: Sequence[Checkpoint], settings: Settings) -> str:
    """For deciders that share an engine. Thresholds are only ever used with the numbers that they were fitted to."""
    if settings.quantize != "auto":
        return settings.quantize
    quantised = [checkpoint for checkpoint in checkpoints if checkpoint.quantisation != "none"]
    if not quantised:
        return "none"
    named = quantised[0].quantisation
    if any(checkpoint.quantisation != named for checkpoint in checkpoints):
        obstacle: str | None = "it shares its base with a model that is not"
    else:
        obstacle = _obstacle_to_int8(quantised[0].base, settings) if named == "int8" else None
    if obstacle is None:
        return named
    for checkpoint in quantised:
        name = checkpoint.source.name
        problem = f"{name} is meant to be served in {checkpoint.quantisation}, but {obstacle}."
        if settings.calibrated and not (checkpoint.source.path / UNQUANTISED_CALIBRATION).exists():
            raise LoadError(
                f"{problem} Its thresholds do not hold for other numbers. To fit some that do, run: "
                f"turnout calibrate {name} CASES --quantize none -o NEW_FOLDER\n"
                "If `turnout trial` wrote it, run that trial again with --quantize none."
            )
        log.info("%s It is served unquantised, with the thresholds that were fitted for that.", problem)
    return "none"


def can_run_int8(base: BaseCheckpoint, device: torch.device, dtype: torch.dtype) -> bool:
    """An encoder's int8 runs on any CPU, and a language model's only on some."""
    return device.type == "cpu" and (bool(base.encoder) or has_int8_layers(dtype))


def _obstacle_to_int8(base: BaseCheckpoint, settings: Settings) -> str | None:
    if settings.engine == "vllm" or settings.tensor_parallel > 1:
        return "vLLM does not run that"
    device = weights.choose_device(settings.device)
    if can_run_int8(base, device, weights.choose_dtype(settings.dtype, device)):
        return None
    if device.type != "cpu":
        return "that runs only on a CPU (--device cpu)"
    return "that needs an x86 CPU with AVX-512 VNNI, and bfloat16 or float32"
