"""Recognising what a model's files are."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from hashlib import file_digest, sha256
from pathlib import Path

from turnout.heads.errors import LoadError
from turnout.heads.files import HUB_ID, Source, locate
from turnout.heads.format import Format, OutputRows
from turnout.heads.labels import LabelsFormat, Wording
from turnout.heads.vocabulary import Vocabulary


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    base: Source
    adapter: Path | None

    def format(self, vocabulary: Vocabulary, output_rows: OutputRows) -> Format:
        return LabelsFormat(vocabulary, output_rows, Wording())

    @cached_property
    def date(self) -> date:
        """The day on which its files were last written here."""
        return datetime.fromtimestamp(self.source.path.stat().st_mtime, UTC).date()

    @cached_property
    def digest(self) -> str:
        """The same for the same weights, wherever they are kept."""
        return weights_digest(self.base.path, *([self.adapter] if self.adapter else []))


def recognise(model: str | Path, base: Source | None = None) -> Checkpoint:
    """`base` is the model that is already being served, which an adapter must then fit."""
    source = locate(model)
    if (source.path / "adapter_config.json").exists():
        config = json.loads((source.path / "adapter_config.json").read_text(encoding="utf-8"))
        wanted = config.get("base_model_name_or_path")
        if base is None:
            if not wanted:
                raise LoadError(f"{model} does not name its base. Serve the base, with --adapter NAME={model}.")
            base = locate(wanted, config.get("revision"))
        elif base.revision and wanted and re.fullmatch(HUB_ID, wanted) and wanted.lower() != base.name.lower():
            raise LoadError(f"{model} is an adapter for {wanted}, but the base being served is {base.name}.")
        return Checkpoint(source, base, source.path)
    if base is not None:
        raise LoadError(f"{model} is not a PEFT adapter: it has no adapter_config.json.")
    if not (source.path / "config.json").exists():
        raise LoadError(f"{model} is not a model: it has neither config.json nor adapter_config.json.")
    return Checkpoint(source, source, None)


def weights_digest(*folders: Path) -> str:
    digest = sha256()
    for path in (path for folder in folders for path in sorted(folder.glob("*.safetensors"))):
        if re.fullmatch("[0-9a-f]{64}", blob := path.resolve().name):  # The Hub's cache names files by this hash.
            digest.update(blob.encode())
        else:
            with path.open("rb") as stream:
                digest.update(file_digest(stream, "sha256").hexdigest().encode())
    return digest.hexdigest()
