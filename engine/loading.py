"""From names and settings to a running engine and the deciders that share it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from turnout.engine import cpu, weights
from turnout.engine.backbone import Backbone
from turnout.engine.budget import divide
from turnout.engine.cache import BLOCK_TOKENS
from turnout.engine.scheduler import Variant
from turnout.engine.torch_engine import TorchEngine
from turnout.heads.calibration import Calibrator
from turnout.heads.checkpoint import Checkpoint, recognise
from turnout.heads.errors import LoadError
from turnout.heads.format import MAX_QUESTION_TOKENS, Format
from turnout.heads.vocabulary import Vocabulary

log = logging.getLogger(__name__)

DEFAULT_MODEL = "ibm-granite/granite-3.3-2b-instruct"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/serving.md describes each. None means a value that suits the model and the device."""

    device: str = "auto"
    dtype: str = "auto"
    cache_gib: float | None = None
    max_tokens: int | None = None
    max_batch_tokens: int | None = None
    max_queue: int = 256
    calibrated: bool = True  # False gives the head's own probabilities, which is what a new calibration is fitted to.

    def __post_init__(self) -> None:
        for name, least in (("max_tokens", 1), ("max_batch_tokens", BLOCK_TOKENS), ("max_queue", 1)):
            if (value := getattr(self, name)) is not None and value < least:
                raise LoadError(f"{name} is {value}; it must be at least {least}.")


@dataclass(frozen=True)
class Served:
    """One decider on the engine."""

    name: str
    checkpoint: Checkpoint
    format: Format
    calibrator: Calibrator
    variant: Variant
    dtype: str

    @property
    def description(self) -> str:
        found = self.checkpoint
        if not found.files:
            kind = "a stock model, not trained for decisions"
        else:
            kind = f"a {found.head} head {'with a LoRA adapter ' * bool(found.adapter)}on {found.base.short_name}"
        return f"{self.name}: {kind}, {'calibrated' if self.calibrator.applies else 'not calibrated'}"

    @cached_property
    def fingerprint(self) -> str:
        """Changes when its answers may."""
        fits = self.calibrator.calibration
        fitted = fits and fits.model_dump_json(exclude={"questions": {"__all__": {"options"}}})
        return sha256(f"{self.checkpoint.digest} {self.dtype} {fitted}".encode()).hexdigest()


def load(
    model: str | Path | None, adapters: Mapping[str, str | Path], settings: Settings
) -> tuple[TorchEngine, list[Served], int]:
    """Returns the engine, its deciders with the default first, and the most tokens for a state and one question."""
    device = weights.choose_device(settings.device)
    dtype = weights.choose_dtype(settings.dtype, device)
    checkpoints = _recognise_all(model, adapters)
    base = next(iter(checkpoints.values())).base

    log.info("Loading %s", base.name)
    if device.type == "cpu":
        cpu.tune_memory()
    tokenizer = weights.load_tokenizer(base)
    network, switch = weights.load_base(base, device, dtype), None
    depths = [found.depth for found in checkpoints.values()]
    if all(depths):
        network.get_decoder().layers = network.get_decoder().layers[: max(filter(None, depths))]
    # Served names are free text, and peft's must be attribute names.
    adapter_ids = {name: f"adapter{n}" for n, (name, found) in enumerate(checkpoints.items()) if found.adapter}
    if folders := {adapter_ids[name]: found.adapter for name, found in checkpoints.items() if found.adapter}:
        switch = weights.attach_adapters(network, folders)
        if len(checkpoints) == 1:
            network, switch, adapter_ids = weights.merge(switch), None, {}
        else:
            weights.check_switchable(network)
    backbone = Backbone(network, switch)

    max_tokens = min(MAX_QUESTION_TOKENS, backbone.max_positions, settings.max_tokens or MAX_QUESTION_TOKENS)
    vocabulary = Vocabulary(tokenizer, max_tokens)
    served = [
        Served(
            name,
            found,
            found.format(vocabulary, backbone.output_rows),
            found.calibrator() if settings.calibrated else Calibrator(),
            Variant(adapter_ids.get(name), found.depth),
            str(dtype).removeprefix("torch."),
        )
        for name, found in checkpoints.items()
    ]
    batch_tokens = settings.max_batch_tokens or _batch_tokens(backbone)
    if device.type == "cpu":
        cpu.tune(backbone)
    budget = divide(settings.cache_gib, backbone.footprint, max_tokens, device)
    return TorchEngine(backbone, budget, batch_tokens, settings.max_queue), served, max_tokens


def _batch_tokens(backbone: Backbone) -> int:
    """Enough to keep the device busy, and no more: a new request waits for the pass that is running."""
    if backbone.device.type == "cuda":
        return 8192
    return min(max(int(2.5e11 / sum(weight.numel() for weight in backbone.layers.parameters())), 512), 4096)


def _recognise_all(model: str | Path | None, adapters: Mapping[str, str | Path]) -> dict[str, Checkpoint]:
    if model is None and adapters:
        base = recognise(next(iter(adapters.values()))).base
        default = Checkpoint(base, base)
    else:
        default = recognise(model or DEFAULT_MODEL)
    if default.source.short_name in adapters:
        raise LoadError(f"The adapter name {default.source.short_name!r} is already the default model's.")
    named = {name: recognise(path, default.base) for name, path in adapters.items()}
    return {default.source.short_name: default, **named}
