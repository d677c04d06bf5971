"""Recognising what a model's files are."""

import json
import logging
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from turnout.heads.bases.base import CURRENT_RULES, BaseCheckpoint, BaseRules
from turnout.heads.bases.files import HUB_ID, Source, content_digest, locate
from turnout.heads.bases.temperatures import start_up_warning
from turnout.heads.bases.tower import TowerCheckpoint
from turnout.heads.calibration.calibrator import Calibrator
from turnout.heads.checkpoint import folder
from turnout.heads.checkpoint.folder import Head, Manifest
from turnout.heads.errors import LoadError
from turnout.heads.formats.encoder_texts import EncoderTexts
from turnout.heads.formats.format import Format, OutputRows
from turnout.heads.formats.labels import LabelsFormat
from turnout.heads.formats.match import MatchFormat
from turnout.heads.formats.patches import PatchesFormat
from turnout.heads.formats.rows import RowsFormat
from turnout.heads.formats.set import SetFormat, SetHead
from turnout.heads.formats.untrained import UntrainedFormat
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.formats.wording import ImageWording, Untrained, Wording
from turnout.heads.matching.head import in_int8, read_head, untrained_head
from turnout.heads.patches.head import PatchesHead
from turnout.heads.published import recognise_published, was_read_as_stock
from turnout.heads.published.reading import AdapterConfig, base_of_adapter
from turnout.heads.published.settings import read_settings

log = logging.getLogger(__name__)

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
H = TypeVar("H", bound=nn.Module)


@dataclass(frozen=True)
class Checkpoint:
    """A base as it is, a PEFT adapter on one, or a folder of ours, which has a manifest."""

    source: Source
    base: BaseCheckpoint
    files: tuple[str, ...] = ()  # What `source` adds to the base's weights.
    manifest: Manifest | None = None
    # `as_untrained` sets these two for serving. Without them, a stock model has the prompt that is trained on.
    untrained: Untrained | None = None
    list_encoder: BaseCheckpoint | None = None

    def __post_init__(self) -> None:
        # A folder from before the objections were raised was fitted to the base as it was then read, so it holds.
        if self.base.objections and self.base_rules >= 2:
            raise LoadError(" ".join(self.base.objections))

    @property
    def adapter(self) -> Path | None:
        return self.source.path if folder.ADAPTER in self.files else None

    @property
    def base_rules(self) -> BaseRules:
        return self.manifest.base_rules if self.manifest else CURRENT_RULES

    @property
    def depth(self) -> int | None:
        return self.manifest.depth if self.manifest else None

    @property
    def quantisation(self) -> str:
        """What it is served in, unless another is asked for."""
        return self.manifest.quantisation if self.manifest else "none"

    @property
    def head(self) -> Head:
        if self.manifest:
            return self.manifest.head
        if self.base.encoder and not self.base.kind:
            return "match"
        return "published" if self.base.kind else "labels"

    @property
    def wording(self) -> Wording | None:
        """The labels head's prompt. None for any other head."""
        if self.manifest:
            stored = self.manifest.wording
            return stored.model_copy(update={"untrained": self.untrained}) if stored and self.untrained else stored
        if self.base.kind or self.base.encoder:
            return None
        has_tower = isinstance(self.base.tower, TowerCheckpoint)
        return Wording(untrained=self.untrained, images=ImageWording() if has_tower else None)

    @property
    def licence(self) -> str:
        own = [self.source.licence] if self.source != self.base.source and not self.manifest else []
        return " and ".join(dict.fromkeys(stated or "not stated" for stated in own + self.base.licences))

    def format(self, vocabulary: Vocabulary, output_rows: OutputRows, width: int, quantisation: str = "none") -> Format:
        """`width` is the length of the base's vectors. An encoder has no `output_rows` to give."""
        if (self.head == "match") != bool(self.base.encoder and not self.base.kind):
            raise LoadError(f"{self.source.name} has a {self.head} head, which cannot read {self.base.source.name}.")
        if self.base.encoder and self.head == "match":
            parts = read_head(self.source.path / folder.HEAD) if folder.HEAD in self.files else untrained_head()
            parts = list(map(in_int8, parts)) if quantisation == "int8" else parts
            return MatchFormat(EncoderTexts(vocabulary, self.base.encoder), parts)
        if self.head == "patches":
            return PatchesFormat(vocabulary, PatchesHead.read(self.source.path / folder.HEAD, width))
        if self.head == "set":
            return SetFormat(vocabulary, self._load_head(SetHead(width)))
        if self.wording and self.wording.untrained:
            return UntrainedFormat(vocabulary, output_rows, self.wording)
        if self.wording:
            format: Format = LabelsFormat(vocabulary, output_rows, self.wording)
        elif self.base.format:
            format = self.base.format(self.base_rules, vocabulary, output_rows)
        else:
            raise LoadError(
                f"{self.source.name} is built on a published decider, which {self.base.source.name} is not."
            )
        if folder.HEAD in self.files and isinstance(format, RowsFormat):
            format.none = self._load_head(nn.Linear(width, 1))
        return format

    def calibrator(self, quantisation: str = "none") -> Calibrator:
        if self.manifest is None:
            return Calibrator()
        calibration, repertoire = folder.read_calibration(self.source.path, self.manifest, quantisation)
        return Calibrator(calibration, self.digest, quantisation, repertoire)

    def check_base(self) -> None:
        """With nothing trained, other weights only void the calibration. Trained weights would give nonsense."""
        if self.manifest and self.files and self.base.digest != self.manifest.base.digest:
            raise LoadError(
                f"{self.source.name} was trained on other weights ({self.manifest.base.name}) "
                f"than {self.base.source.name} now has."
            )

    @cached_property
    def date(self) -> date:
        """The day on which its files were last written here."""
        return datetime.fromtimestamp(self.source.path.stat().st_mtime, UTC).date()

    @cached_property
    def digest(self) -> str:
        """The same for the same weights and prompt, wherever they are kept."""
        added = [content_digest(self.source.path / name) for name in sorted(self.files)]
        paths = [self.base.weights.path / "config.json", *(self.base.tokenizer / name for name in TOKENIZER_FILES)]
        configs = [content_digest(path) for path in paths if path.exists()]
        layout = [self.head, self.depth, self.wording and self.wording.for_digest()]
        if self.base.kind and self.base_rules >= 2:  # Stored calibrations name the digests of the first rules.
            layout.append(self.base_rules)
        tower = self.base.tower_source
        if self.head == "patches" and tower and tower.path != self.base.weights.path:  # The base's digest lacks it.
            added += map(content_digest, tower.weight_files)
        return sha256(json.dumps([self.base.digest, configs, added, layout]).encode()).hexdigest()

    def _load_head(self, head: H) -> H:
        path = self.source.path / folder.HEAD
        try:
            head.load_state_dict(load_file(path))
        except (RuntimeError, SafetensorError) as error:
            raise LoadError(f"Cannot load {path}: {error}") from None
        return head.eval().requires_grad_(False)


def recognise(model: str | Path, base: BaseCheckpoint | None = None) -> Checkpoint:
    """`base` is the model that is already being served, which this one must then be built on."""
    found = _recognise(model, base)
    warning = start_up_warning(found.base.source.name, found.base.temperatures, found.base_rules)
    was_given_for_base = base is not None and found.base_rules == CURRENT_RULES
    if warning and found.head == "published" and not was_given_for_base:
        log.warning("%s", warning)
    return found


def _recognise(model: str | Path, base: BaseCheckpoint | None) -> Checkpoint:
    source = locate(model)
    if (source.path / folder.MANIFEST).exists():
        return _ours(source, base)
    published = recognise_published(source)
    if not published and (source.path / folder.ADAPTER_CONFIG).exists():
        return _peft(source, base)
    if base is not None:
        why = (
            "a published decider, which is served alone" if published else "without turnout.json or adapter_config.json"
        )
        raise LoadError(f"{model} is not an adapter: it is {why}.")
    if not published and not (source.path / "config.json").exists():
        raise LoadError(f"{model} is not a model: it has no config.json, {folder.MANIFEST} or {folder.ADAPTER_CONFIG}.")
    return Checkpoint(source, published or BaseCheckpoint.stock(source))


def _as_base(source: Source) -> BaseCheckpoint:
    return recognise_published(source) or BaseCheckpoint.stock(source)


def _base_of(manifest: Manifest) -> BaseCheckpoint:
    """What was built on a decider's files while Turnout took them for a chat model's keeps its answers."""
    source = locate(manifest.base.name, manifest.base.revision)
    if manifest.head != "published" and was_read_as_stock(source):
        stock = BaseCheckpoint.stock(source)
        if stock.digest == manifest.base.digest:  # A published base's digest takes in more files.
            return stock
    return _as_base(source)


def _ours(source: Source, base: BaseCheckpoint | None) -> Checkpoint:
    manifest = folder.read_json(source.path / folder.MANIFEST, Manifest)
    for name in manifest.files:
        if not (source.path / name).is_file():
            raise LoadError(f"{source.name} has lost its {name}.")
    base = base or _base_of(manifest)
    return Checkpoint(source, base, tuple(manifest.files), manifest)


def _peft(source: Source, base: BaseCheckpoint | None) -> Checkpoint:
    wanted = read_settings(source.path / folder.ADAPTER_CONFIG, AdapterConfig).base_model_name_or_path
    if base is None:
        base = _as_base(base_of_adapter(source))
    elif (
        base.source.revision and wanted and re.fullmatch(HUB_ID, wanted) and wanted.lower() != base.source.name.lower()
    ):
        raise LoadError(f"{source.name} is an adapter for {wanted}, but the base being served is {base.source.name}.")
    return Checkpoint(source, base, (folder.ADAPTER, folder.ADAPTER_CONFIG))
