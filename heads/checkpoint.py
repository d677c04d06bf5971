"""Recognising what a model's files are."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property, lru_cache
from hashlib import file_digest, sha256
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from turnout.heads import folder
from turnout.heads.calibration import Calibration, Calibrator
from turnout.heads.errors import LoadError
from turnout.heads.files import HUB_ID, Source, locate
from turnout.heads.folder import Manifest
from turnout.heads.format import Format, OutputRows
from turnout.heads.labels import LabelsFormat, Wording
from turnout.heads.set import SetFormat, SetHead
from turnout.heads.vocabulary import Vocabulary

BASE_CONFIGS = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
H = TypeVar("H", bound=nn.Module)


@dataclass(frozen=True)
class Checkpoint:
    """A stock model, a PEFT adapter, or a folder of ours, which has a manifest."""

    source: Source
    base: Source
    files: tuple[str, ...] = ()  # What `source` adds to the base's weights.
    manifest: Manifest | None = None

    @property
    def adapter(self) -> Path | None:
        return self.source.path if folder.ADAPTER in self.files else None

    @property
    def depth(self) -> int | None:
        return self.manifest.depth if self.manifest else None

    @property
    def head(self) -> str:
        return self.manifest.head if self.manifest else "labels"

    @property
    def wording(self) -> Wording | None:
        return self.manifest.wording if self.manifest else Wording()

    def format(self, vocabulary: Vocabulary, output_rows: OutputRows) -> Format:
        width = output_rows([0])[0].shape[1]
        if self.wording is None:
            return SetFormat(vocabulary, self._load_head(SetHead(width)))
        none = self._load_head(nn.Linear(width, 1)) if folder.HEAD in self.files else None
        return LabelsFormat(vocabulary, output_rows, self.wording, none)

    def calibrator(self) -> Calibrator:
        if self.manifest is None:
            return Calibrator()
        return Calibrator(folder.read_json(self.source.path / folder.CALIBRATION, Calibration), self.digest)

    @cached_property
    def date(self) -> date:
        """The day on which its files were last written here."""
        return datetime.fromtimestamp(self.source.path.stat().st_mtime, UTC).date()

    @cached_property
    def digest(self) -> str:
        """The same for the same weights and prompt, wherever they are kept."""
        added = [_file_digest(self.source.path / name) for name in sorted(self.files)]
        configs = [_file_digest(path) for name in BASE_CONFIGS if (path := self.base.path / name).exists()]
        layout = [self.head, self.depth, self.wording and self.wording.model_dump()]
        return sha256(json.dumps([base_digest(self.base), configs, added, layout]).encode()).hexdigest()

    def _load_head(self, head: H) -> H:
        path = self.source.path / folder.HEAD
        try:
            head.load_state_dict(load_file(path))
        except (RuntimeError, SafetensorError) as error:
            raise LoadError(f"Cannot load {path}: {error}") from None
        return head.eval().requires_grad_(False)


def recognise(model: str | Path, base: Source | None = None) -> Checkpoint:
    """`base` is the model that is already being served, which this one must then be built on."""
    source = locate(model)
    if (source.path / folder.MANIFEST).exists():
        return _ours(source, base)
    if (source.path / folder.HEAD).exists():
        raise LoadError(f"{model} has a {folder.HEAD} but no {folder.MANIFEST} that says how to use it.")
    if (source.path / folder.ADAPTER_CONFIG).exists():
        return _peft(source, base)
    if base is not None:
        raise LoadError(f"{model} is not an adapter: it has neither {folder.MANIFEST} nor {folder.ADAPTER_CONFIG}.")
    if not (source.path / "config.json").exists():
        raise LoadError(f"{model} is not a model: it has no config.json, {folder.MANIFEST} or {folder.ADAPTER_CONFIG}.")
    return Checkpoint(source, source)


def _ours(source: Source, base: Source | None) -> Checkpoint:
    manifest = folder.read_json(source.path / folder.MANIFEST, Manifest)
    for name in manifest.files:
        if not (source.path / name).is_file():
            raise LoadError(f"{source.name} has lost its {name}.")
    base = base or locate(manifest.base.name, manifest.base.revision)
    # With nothing trained, other weights only void the calibration. Trained weights would give nonsense.
    if manifest.files and base_digest(base) != manifest.base.digest:
        raise LoadError(f"{source.name} was trained on other weights ({manifest.base.name}) than {base.name} now has.")
    return Checkpoint(source, base, tuple(manifest.files), manifest)


def _peft(source: Source, base: Source | None) -> Checkpoint:
    config = json.loads((source.path / folder.ADAPTER_CONFIG).read_text(encoding="utf-8"))
    wanted = config.get("base_model_name_or_path")
    if base is None:
        if not wanted:
            raise LoadError(f"{source.name} does not name its base. Serve the base, and give this as an --adapter.")
        base = locate(wanted, config.get("revision"))
    elif base.revision and wanted and re.fullmatch(HUB_ID, wanted) and wanted.lower() != base.name.lower():
        raise LoadError(f"{source.name} is an adapter for {wanted}, but the base being served is {base.name}.")
    return Checkpoint(source, base, (folder.ADAPTER, folder.ADAPTER_CONFIG))


def base_digest(base: Source) -> str:
    return sha256("".join(map(_file_digest, sorted(base.path.glob("*.safetensors")))).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    if re.fullmatch("[0-9a-f]{64}", blob := path.resolve().name):  # The Hub's cache names files by this hash.
        return blob
    return _hash_file(path, path.stat().st_ctime_ns)


@lru_cache(256)
def _hash_file(path: Path, _changed_ns: int) -> str:
    with path.open("rb") as stream:
        return file_digest(stream, "sha256").hexdigest()
