"""From names and settings to a running engine and the deciders that share it."""

import logging
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from turnout.engine.interface import Engine, Variant
from turnout.engine.models import weights
from turnout.engine.models.room import check_fits, default_model, token_limit
from turnout.engine.option_encodings import OptionEncodings
from turnout.engine.results import ResultCache
from turnout.engine.settings import Settings
from turnout.engine.tree.setup import start_torch
from turnout.engine.vllm.setup import start_vllm
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.files import content_digest
from turnout.heads.calibration.calibrator import Calibrator
from turnout.heads.checkpoint.recognise import Checkpoint, recognise
from turnout.heads.errors import LoadError
from turnout.heads.formats.format import Format
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.masking.requests import MaskedRequest, mask_request
from turnout.heads.questions import Question, Request

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Served:
    """One decider on an engine."""

    name: str
    checkpoint: Checkpoint
    format: Format
    calibrator: Calibrator
    engine: Engine
    variant: Variant
    max_tokens: int  # For a state and one question.
    quantisation: str
    weights: Hashable  # Equal as long as the engine would load the same tensors.
    option_encodings: OptionEncodings

    @property
    def description(self) -> str:
        found, base = self.checkpoint, self.checkpoint.base
        if found.files:
            kind = f"a {found.head} head {'with a LoRA adapter ' * bool(found.adapter)}on {base.source.short_name}"
        else:
            kind = f"published in the {base.kind} format" if base.kind else "a stock model, not trained for decisions"
        return f"{self.name}: {kind}, {'calibrated' if self.calibrator.applies else 'not calibrated'}"

    @property
    def notices(self) -> list[str]:
        """What its user should do about the folder."""
        fits = self.calibrator.calibration
        if not fits or fits.format_version > 1:
            return []
        place = self.checkpoint.source.name
        return [
            f"{self.name} was calibrated by an earlier Turnout. It has no guard against states unlike its cases, and "
            "each threshold applies only to the full list of its options. To mend both, run: "
            f"turnout calibrate {place} CASES -o NEW_FOLDER"
        ]

    def as_in_its_cases(self, request: Request) -> MaskedRequest:
        """A decider that learned from masked cases has never seen a secret, and is not shown one now."""
        manifest = self.checkpoint.manifest
        return mask_request(request) if manifest and manifest.masks_secrets else MaskedRequest(request, request)

    def unknown_questions(self, request: Request) -> list[str]:
        """The names of those that it would refuse, because its head never learned them."""
        repertoire = self.calibrator.repertoire
        if repertoire is None or not repertoire.unknown_in(request):
            return []
        masked = self.as_in_its_cases(request)
        unknown = repertoire.unknown_in(masked.request)
        return [name for name, masked_name in masked.question_names().items() if masked_name in unknown]

    def known_questions(self) -> dict[str, Question]:
        """Questions that its head learned. Empty if it reads any question, or if its folder does not hold them."""
        repertoire = self.calibrator.repertoire
        return repertoire.examples() if repertoire else {}

    @cached_property
    def fingerprint(self) -> str:
        """Changes when its answers may."""
        fits = self.calibrator.calibration
        fitted = fits and fits.model_dump_json()
        numbers = self.engine.facts["dtype"] + self.quantisation.removeprefix("none")
        manifest = self.checkpoint.manifest
        masking = " masked" * bool(manifest and manifest.masks_secrets)
        return sha256(f"{self.checkpoint.digest} {numbers} {fitted}{masking}".encode()).hexdigest()


def load(
    model: str | Path | None,
    adapters: Mapping[str, str | Path],
    settings: Settings,
    option_cache: ResultCache,
    running: Served | None = None,
) -> list[Served]:
    """The default comes first. They go on the engine of `running` if that has the very same weights."""
    checkpoints = _recognise_all(model, adapters, settings)
    base, found = next(iter(checkpoints.values())).base, list(checkpoints.values())
    # Served names are free text, and peft's must be attribute names.
    variants = [Variant(f"adapter{n}" if each.adapter else None, each.depth) for n, each in enumerate(found)]
    if running and running.weights == _weights_key(found):
        engine = running.engine
    else:
        log.info("Loading %s", base.source.name)
        engine = _start(base, dict(zip(variants, found, strict=True)), settings)
    try:
        for checkpoint in found:
            checkpoint.check_base()
        vocabulary = Vocabulary(
            weights.load_tokenizer(base), token_limit(base, engine.max_positions, settings.max_tokens)
        )
        deciders = [
            Served(
                name,
                checkpoint,
                checkpoint.format(vocabulary, engine.output_rows),
                checkpoint.calibrator(settings.quantize) if settings.calibrated else Calibrator(),
                engine,
                variant,
                vocabulary.max_tokens,
                settings.quantize,
                _weights_key(found),
                OptionEncodings(option_cache),
            )
            for (name, checkpoint), variant in zip(checkpoints.items(), variants, strict=True)
        ]
    except BaseException:
        if not running or engine is not running.engine:
            engine.close()
        raise
    for decider in deciders:
        for notice in decider.notices:
            log.warning(notice)
    return deciders


def _start(base: BaseCheckpoint, checkpoints: dict[Variant, Checkpoint], settings: Settings) -> Engine:
    if _needs_vllm(base, settings):
        return start_vllm(base, checkpoints, settings)
    device = weights.choose_device(settings.device)
    dtype = weights.choose_dtype(settings.dtype, device)
    if not _is_quantised(base):
        check_fits(base, device, dtype)
    for checkpoint in checkpoints.values():
        checkpoint.check_base()  # Before its adapter is tried, whose errors would hide the cause.
    adapters = {variant: checkpoint.adapter for variant, checkpoint in checkpoints.items()}
    return start_torch(base, adapters, device, dtype, settings)


def _needs_vllm(base: BaseCheckpoint, settings: Settings) -> bool:
    if settings.engine == "torch" and settings.tensor_parallel > 1:
        raise LoadError("--tensor-parallel needs the vLLM engine. Leave --engine out.")
    if settings.engine != "auto":
        return settings.engine == "vllm"
    return settings.tensor_parallel > 1 or _is_quantised(base)


def _is_quantised(base: BaseCheckpoint) -> bool:
    stated = getattr(weights.load_config(base), "quantization_config", None)
    return bool(stated) or (base.weights.path / "hf_quant_config.json").exists()


def _weights_key(checkpoints: list[Checkpoint]) -> Hashable:
    base = checkpoints[0].base
    places = [(base.weights.path, base.weights), *([(base.adapter, base.source)] if base.adapter else [])]
    # A base may be too large to hash on every start. What comes from the Hub has its revision in its path.
    local = [path for folder, source in places if not source.revision for path in folder.iterdir()]
    stamps = frozenset((path, path.stat().st_ctime_ns) for path in local)
    adapters = [sorted(found.adapter.glob("adapter_*")) if found.adapter else [] for found in checkpoints]
    digests = tuple(tuple(map(content_digest, paths)) for paths in adapters)
    return tuple(places), stamps, digests, tuple(found.depth for found in checkpoints)


def _recognise_all(
    model: str | Path | None, adapters: Mapping[str, str | Path], settings: Settings
) -> dict[str, Checkpoint]:
    if model is None and adapters:
        base = recognise(next(iter(adapters.values()))).base
        default = Checkpoint(base.source, base)
    else:
        default = recognise(model or default_model(weights.choose_device(settings.device)))
    if default.source.short_name in adapters:
        raise LoadError(f"The adapter name {default.source.short_name!r} is already the default model's.")
    named = {name: recognise(path, default.base) for name, path in adapters.items()}
    return {default.source.short_name: default, **named}
