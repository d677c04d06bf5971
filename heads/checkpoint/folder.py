"""The folder that `turnout train` and `turnout calibrate` write. docs/formats.md describes it."""

import json
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from turnout.heads.bases.base import CURRENT_RULES, BaseCheckpoint, BaseRules
from turnout.heads.calibration.calibrator import Calibration
from turnout.heads.calibration.repertoire import Repertoire
from turnout.heads.calibration.version_1 import CalibrationV1
from turnout.heads.cases import AgentStateSettings
from turnout.heads.errors import LoadError
from turnout.heads.formats.wording import Wording
from turnout.heads.questions import Question, Schema

MANIFEST = "turnout.json"
CALIBRATION = "calibration.json"
UNQUANTISED_CALIBRATION = "calibration-unquantised.json"  # For a machine that cannot run the folder's quantisation.
HEAD = "head.safetensors"
ADAPTER_CONFIG, ADAPTER = "adapter_config.json", "adapter_model.safetensors"
SEEN, SOURCES = "seen.json", "sources.json"

M = TypeVar("M", bound=BaseModel)
Head = Literal["labels", "set", "match", "patches", "published"]  # The last is the base's own prompt and head.


class BaseName(Schema):
    name: str  # A Hub id or an absolute path.
    revision: str | None
    digest: str


class Manifest(Schema):
    format_version: Literal[1, 2, 3, 4, 5]  # 2 adds a published decider as the base; later ones add the fields marked.
    head: Head
    base: BaseName
    base_rules: BaseRules = 1  # (3) Among other things, which of the base's temperatures the folder was built on.
    depth: int | None = None  # How many layers run, of the base or, for a patches head, of its tower. None is all.
    wording: Wording | None = None  # For the labels head. It is stored, so that a new default leaves it alone.
    files: list[str]  # Which of HEAD, ADAPTER and ADAPTER_CONFIG it has. One that is lost must stop the load.
    repertoire: Repertoire | None = None  # (3) For the set, match and patches heads.
    masks_secrets: bool = False  # (3) Its cases were masked, so live requests are too.
    agent_state: AgentStateSettings | None = None  # (4) How its cases' states were built, if they are an agent's.
    questions: dict[str, Question] | None = None  # (4) Those that its cases all asked alike, by name.
    text_columns: list[str] | None = None  # (4) Those that its cases' states came from, if they are a table's.
    step_questions: dict[str, Question] | None = None  # (5) Those that an agent's steps all asked alike, by name.
    quantisation: Literal["none", "int8", "fp8"] = "none"  # (5) What it is served in, and CALIBRATION was fitted to.

    @classmethod
    def on(cls, base: BaseCheckpoint, base_rules: BaseRules = CURRENT_RULES, **fields: Any) -> "Manifest":
        name = BaseName(name=base.source.name, revision=base.source.revision, digest=base.digest)
        return cls(format_version=5, base=name, base_rules=base_rules, **fields)


def read_json(path: Path, *schemas: type[M]) -> M:
    """Read the file by the first schema that has its `format_version`."""
    by_version = {
        version: schema
        for schema in reversed(schemas)
        for version in get_args(schema.model_fields["format_version"].annotation)
    }
    try:
        text = path.read_text(encoding="utf-8")
        if (version := json.loads(text).get("format_version")) not in list(by_version):
            raise LoadError(
                f"{path} has format version {version}; this Turnout reads up to {max(by_version)}. Upgrade it."
            )
        return by_version[version].model_validate_json(text)
    except (OSError, ValueError, ValidationError, AttributeError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from None


def read_calibration(
    directory: Path, manifest: Manifest, quantisation: str | None = None
) -> tuple[Calibration, Repertoire | None]:
    """In today's shape, whichever release wrote the folder. It is the one for `quantisation`, if there are two."""
    unquantised = directory / UNQUANTISED_CALIBRATION
    takes_second = quantisation == "none" and manifest.quantisation != "none" and unquantised.exists()
    stored = read_json(unquantised if takes_second else directory / CALIBRATION, CalibrationV1, Calibration)
    if isinstance(stored, CalibrationV1):
        return stored.migrated(), stored.repertoire() if manifest.head == "set" else None
    assert isinstance(stored, Calibration)
    return stored, manifest.repertoire


def write_json(path: Path, value: BaseModel) -> None:
    path.write_text(value.model_dump_json(indent=1), encoding="utf-8")
