"""What fits: the default model for a device, and a refusal before a download that would be of no use."""

import psutil
import torch

from turnout.engine.machine import container
from turnout.engine.models import weights
from turnout.engine.models.towers import count_tower_parameters
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.errors import LoadError
from turnout.heads.formats.format import MAX_QUESTION_TOKENS

CPU_MODEL = "ibm-granite/granite-3.3-2b-instruct"
# Best first, with their parameter counts. Only those that were checked against their makers' own code are defaults.
GPU_DEFAULTS = {"Mapika/decider-4b": 4.2e9, "Mapika/decider-2b": 1.9e9}
SUGGESTIONS = {
    "vllm-sr/d3": 26e9,
    "autotrust/JEV-9B": 9e9,
    **GPU_DEFAULTS,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 135e6,
}
SERVING_ROOM = 1.6  # The weights, the caches and a pass, in multiples of the weights.


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return free
    return int(min(psutil.virtual_memory().available, container.free_memory_bytes()))


def default_model(device: torch.device, room: float = SERVING_ROOM) -> str:
    if device.type != "cuda":
        return CPU_MODEL
    # By the card's size, not by what is free: the same command must give the same model tomorrow.
    _, card_bytes = torch.cuda.mem_get_info(device)
    return gpu_default(card_bytes, room)


def gpu_default(card_bytes: float, room: float) -> str:
    """The best that fits, or else the smallest. `room` is the memory that is needed, in multiples of the weights."""
    smallest = min(GPU_DEFAULTS, key=GPU_DEFAULTS.__getitem__)
    return best_within(GPU_DEFAULTS, card_bytes / room / torch.bfloat16.itemsize) or smallest


def best_within(models: dict[str, float], parameters: float) -> str | None:
    return next((name for name, size in models.items() if size <= parameters), None)


def count_parameters(base: BaseCheckpoint) -> int:
    """With any vision tower's. It needs only the small files."""
    return sum(weight.numel() for weight in weights.skeleton(base).parameters()) + count_tower_parameters(base)


def check_fits(base: BaseCheckpoint, device: torch.device, dtype: torch.dtype) -> None:
    check_room(base, count_parameters(base) * dtype.itemsize, device, dtype.itemsize)


def check_room(base: BaseCheckpoint, needed_bytes: float, device: torch.device, bytes_per_weight: int) -> None:
    if needed_bytes > (free := free_bytes(device)):
        other = best_within(SUGGESTIONS, free / SERVING_ROOM / bytes_per_weight)
        advice = f"{other} would fit." if other else "Free some memory."
        raise LoadError(
            f"{base.source.name} needs room for {needed_bytes / 1e9:,.1f} GB of weights, and {device} has "
            f"{free / 1e9:,.1f} GB free. {advice} "
            "A quantised checkpoint or --tensor-parallel, on the vLLM engine, fits more."
        )


def token_limit(base: BaseCheckpoint, positions: int, asked: int | None = None) -> int:
    """The most tokens for a state and one question.

    By default that is the window that the model's makers use. A user may ask for more, up to the model's `positions`.
    An encoder reads a longer text in several windows, so its positions are no limit.
    """
    if base.encoder and not base.kind:
        return min(MAX_QUESTION_TOKENS, asked or MAX_QUESTION_TOKENS)
    return min(MAX_QUESTION_TOKENS, positions, asked or base.window or MAX_QUESTION_TOKENS)
