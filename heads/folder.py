"""The folder that `turnout train` and `turnout calibrate` write. docs/formats.md describes it."""

import json
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from turnout.heads.errors import LoadError
from turnout.heads.labels import Wording
from turnout.heads.questions import Schema

FORMAT_VERSION = 1
MANIFEST = "turnout.json"
CALIBRATION = "calibration.json"
HEAD = "head.safetensors"
ADAPTER_CONFIG, ADAPTER = "adapter_config.json", "adapter_model.safetensors"
SEEN = "seen.json"

M = TypeVar("M", bound=BaseModel)


class Base(Schema):
    name: str  # A Hub id or an absolute path.
    revision: str | None
    digest: str


class Manifest(Schema):
    format_version: Literal[1] = 1
    head: Literal["labels", "set"]
    base: Base
    depth: int | None = None  # How many of the base's layers run. None is all.
    wording: Wording | None = None  # For the labels head. It is stored, so that a new default leaves it alone.
    files: list[str]  # Which of HEAD, ADAPTER and ADAPTER_CONFIG it has. One that is lost must stop the load.


def read_json(path: Path, schema: type[M]) -> M:
    try:
        text = path.read_text(encoding="utf-8")
        if (version := json.loads(text).get("format_version")) != FORMAT_VERSION:
            raise LoadError(f"{path} has format version {version}; this Turnout reads {FORMAT_VERSION}. Upgrade it.")
        return schema.model_validate_json(text)
    except (OSError, ValueError, ValidationError, AttributeError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from None


def write_json(path: Path, value: BaseModel) -> None:
    path.write_text(value.model_dump_json(indent=1), encoding="utf-8")
