"""From names and settings to a running engine and the deciders that share it."""

import logging
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from turnout.engine.encoder.engine import EncoderEngine
from turnout.engine.encoder.setup import check_encoder_settings, start_encoder
from turnout.engine.interface import Engine, Variant
from turnout.engine.list_encoder import ListEncoder
from turnout.engine.models import weights
from turnout.engine.models.room import check_fits, default_model, token_limit
from turnout.engine.option_encodings import OptionEncodings
from turnout.engine.patches.engine import start_patches
from turnout.engine.quantising import choose_quantisation
from turnout.engine.results import ResultCache
from turnout.engine.settings import Settings
from turnout.engine.tree.setup import start_torch
from turnout.engine.vllm.setup import start_vllm
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.files import content_digest
from turnout.heads.calibration.calibrator import Calibrator
from turnout.heads.checkpoint.recognise import Checkpoint, recognise
from turnout.heads.checkpoint.untrained import as_untrained
from turnout.heads.errors import LoadError
from turnout.heads.formats.format import Format
from turnout.heads.formats.vocabulary import MADE_FOR_TEXT, NoImages, Vocabulary
from turnout.heads.masking.requests import MaskedRequest, mask_request
from turnout.heads.questions import Question, Request

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Served:
    """One decider on an engine: the default model, or an adapter that is served under its own name."""

    name: str
    checkpoint: Checkpoint
    format: Format
    calibrator: Calibrator
    engine: Engine
    variant: Variant
    max_tokens: int  # For a state and one question.
    quantisation: str
    weights_key: Hashable  # Equal as long as the engine would load the same tensors.
    option_encodings: OptionEncodings
    list_encoder: ListEncoder | None = None

    @property
    def description(self) -> str:
        checkpoint, base = self.checkpoint, self.checkpoint.base
        if checkpoint.files and checkpoint.adapter:
            kind = f"a {checkpoint.head} head with a LoRA adapter on {base.source.short_name}"
        elif checkpoint.files:
            kind = f"a {checkpoint.head} head on {base.source.short_name}"
        elif base.kind:
            kind = f"published in the {base.kind} format"
        else:
            kind = "a stock model, not trained for decisions"
        calibrated = "calibrated" if self.calibrator.applies else "not calibrated"
        quantised = "" if self.quantisation == "none" else f", in {self.quantisation}"
        return f"{self.name}: {kind}{quantised}, {calibrated}"

    @property
    def notices(self) -> list[str]:
        """What its user should do about the folder."""
        calibration = self.calibrator.calibration
        if not calibration or calibration.format_version > 1:
            return []
        place = self.checkpoint.source.name
        return [
            f"{self.name} was calibrated by an earlier Turnout. It has no guard against states unlike its cases, and "
            "each threshold applies only to the full list of its options. To mend both, run: "
            f"turnout calibrate {place} CASES -o NEW_FOLDER"
        ]

    def as_in_its_cases(self, request: Request) -> MaskedRequest:
        """A decider that learned from masked cases has never seen a secret, and is not shown one now."""
        shown = request.with_numbered_references() if request.assets else request
        return MaskedRequest(mask_request(shown).request if self._masks_secrets else shown, request)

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
        """Changes when its answers may. Files of answers hold it, so the same decider must always give the same."""
        calibration = self.calibrator.calibration
        number_format = self.engine.facts["dtype"]
        if self.quantisation != "none":
            number_format += self.quantisation
        parts = [self.checkpoint.digest, number_format, calibration.model_dump_json() if calibration else "None"]
        if self._masks_secrets:
            parts.append("masked")
        return sha256(" ".join(parts).encode()).hexdigest()

    @property
    def _masks_secrets(self) -> bool:
        manifest = self.checkpoint.manifest
        return bool(manifest and manifest.masks_secrets)


def load(
    model: str | Path | None,
    adapters: Mapping[str, str | Path],
    settings: Settings,
    option_cache: ResultCache,
    running: Served | None = None,
) -> list[Served]:
    """The default decider, then the adapters'. They go on the engine of `running` if it has the very same weights."""
    recognised = _recognise_all(model, adapters, settings)
    by_name = {name: as_untrained(checkpoint, settings.list_encoder) for name, checkpoint in recognised.items()}
    checkpoints = list(by_name.values())
    base = checkpoints[0].base
    # Adapters are numbered, since served names are free text and peft's must be attribute names.
    variants = [
        Variant(f"adapter{number}" if checkpoint.adapter else None, checkpoint.depth)
        for number, checkpoint in enumerate(checkpoints)
    ]
    quantisation = choose_quantisation(checkpoints, settings)
    settings = settings.model_copy(update={"quantize": quantisation})
    no_images = _why_no_tower_is_loaded(checkpoints, settings)
    wanted = _weights_key(checkpoints, has_tower=not no_images), quantisation
    if running and (running.weights_key, running.quantisation) == wanted:
        engine = running.engine
    else:
        log.info("Loading %s", base.source.name)
        loaded = replace(base, tower_source=None) if no_images else base
        engine = _start(loaded, dict(zip(variants, checkpoints, strict=True)), settings)
    try:
        for checkpoint in checkpoints:
            checkpoint.check_base()
        max_tokens = token_limit(base, engine.max_positions, settings.max_tokens)
        vocabulary = Vocabulary(weights.load_tokenizer(base), max_tokens, no_images or base.images)
        weights_key = _weights_key(checkpoints, has_tower=not no_images)
        deciders = [
            Served(
                name=name,
                checkpoint=checkpoint,
                format=checkpoint.format(vocabulary, engine.output_rows, engine.width, quantisation),
                calibrator=checkpoint.calibrator(quantisation) if settings.calibrated else Calibrator(),
                engine=engine,
                variant=variant,
                max_tokens=vocabulary.max_tokens,
                quantisation=quantisation,
                weights_key=weights_key,
                option_encodings=OptionEncodings(option_cache),
                list_encoder=ListEncoder(checkpoint.list_encoder, settings) if checkpoint.list_encoder else None,
            )
            for name, checkpoint, variant in zip(by_name, checkpoints, variants, strict=True)
        ]
        if isinstance(engine, EncoderEngine):
            for decider in deciders:
                decider.format.move_to(engine.backbone.device, engine.backbone.dtype)
    except BaseException:
        if not running or engine is not running.engine:
            engine.close()
        raise
    for decider in deciders:
        for notice in decider.notices:
            log.warning(notice)
    return deciders


def _start(base: BaseCheckpoint, checkpoints: dict[Variant, Checkpoint], settings: Settings) -> Engine:
    if any(checkpoint.head == "patches" for checkpoint in checkpoints.values()):
        return start_patches(list(checkpoints.values()), settings)
    if base.encoder:
        check_encoder_settings(base, settings)
    elif _needs_vllm(base, settings):
        return start_vllm(base, checkpoints, settings)
    device = weights.choose_device(settings.device)
    dtype = weights.choose_dtype(settings.dtype, device)
    if not weights.is_quantised(base):
        check_fits(base, device, dtype)
    for checkpoint in checkpoints.values():
        checkpoint.check_base()  # Before its adapter is tried, whose errors would hide the cause.
    adapters = {variant: checkpoint.adapter for variant, checkpoint in checkpoints.items()}
    start = start_encoder if base.encoder else start_torch
    return start(base, adapters, device, dtype, settings)


def _why_no_tower_is_loaded(checkpoints: list[Checkpoint], settings: Settings) -> NoImages | None:
    """None if the base describes one that will be used. It needs only the small files."""
    base = checkpoints[0].base
    if isinstance(base.tower, NoImages):
        return base.tower
    if settings.vision == "off":
        return NoImages("it is served with --vision off.")
    if checkpoints[0].head != "patches" and _needs_vllm(base, settings):
        return NoImages("it is served on the vLLM engine, and images need --engine torch.")
    if all(each.head == "set" or (each.wording and not each.wording.images) for each in checkpoints):
        return MADE_FOR_TEXT
    return None


def _needs_vllm(base: BaseCheckpoint, settings: Settings) -> bool:
    if settings.engine == "torch" and settings.tensor_parallel > 1:
        raise LoadError("--tensor-parallel needs the vLLM engine. Leave --engine out.")
    if settings.engine != "auto":
        return settings.engine == "vllm"
    return settings.tensor_parallel > 1 or weights.is_quantised(base)


def _weights_key(checkpoints: list[Checkpoint], has_tower: bool) -> Hashable:
    """Equal for two lists of checkpoints as long as an engine would load the same tensors for them."""
    base = checkpoints[0].base
    folders = [(base.weights.path, base.weights)]
    if base.adapter:
        folders.append((base.adapter, base.source))
    if base.tower_source and has_tower:
        folders.append((base.tower_source.path, base.tower_source))
    # A base may be too large to hash on every start, so a local one is known by when its files last changed.
    # What comes from the Hub has its revision in its path.
    local_files = [path for folder, source in folders if not source.revision for path in folder.iterdir()]
    change_times = frozenset((path, path.stat().st_ctime_ns) for path in local_files)
    deciders = []
    for checkpoint in checkpoints:
        adapter_files = sorted(checkpoint.adapter.glob("adapter_*")) if checkpoint.adapter else []
        deciders.append((checkpoint.depth, tuple(map(content_digest, adapter_files))))
    return tuple(folders), change_times, tuple(deciders), has_tower


def _recognise_all(
    model: str | Path | None, adapters: Mapping[str, str | Path], settings: Settings
) -> dict[str, Checkpoint]:
    """By served name, with the default first. With adapters and no model, the default is the first one's base."""
    if model is None and adapters:
        base = recognise(next(iter(adapters.values()))).base
        default = Checkpoint(base.source, base)
    else:
        default = recognise(model or default_model(weights.choose_device(settings.device)))
    if default.source.short_name in adapters:
        raise LoadError(f"The adapter name {default.source.short_name!r} is already the default model's.")
    named = {name: recognise(path, default.base) for name, path in adapters.items()}
    return {default.source.short_name: default, **named}
