"""Other makers' settings files.

Makers add keys as their formats grow, and a new one may mean another prompt or another temperature. So every key must
be implemented, or known to have no bearing on an answer. Any other is an objection, which stops the load.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from turnout.heads.errors import LoadError

M = TypeVar("M", bound=BaseModel)
Temperature = Annotated[float, Field(gt=0, allow_inf_nan=False)]

# Keys that, in any format, only tell a reader what a checkpoint is and where it came from.
DESCRIPTIVE_KEY = re.compile(
    r"(\w*_)?(notes?|comments?)|description|licen[cs]e|authors?|name|model_name|model_version|provenance|source"
    r"|created(_at)?|date|release_date|recipe|stage|parent|step|training|metrics"
)


class MakersSettings(BaseModel):
    """The fields are the keys that Turnout implements."""

    model_config = ConfigDict(extra="allow")

    NO_BEARING: ClassVar[str] = ""  # The format's other keys, separated by spaces. None can change a text's answer.

    def unknown_keys(self) -> Iterator[str]:
        """With dots between the levels. A key that is null switches nothing on, so it does not count."""
        for key, value in (self.model_extra or {}).items():
            if value is not None and key not in self.NO_BEARING.split() and not DESCRIPTIVE_KEY.fullmatch(key):
                yield key
        for name, value in self:
            if isinstance(value, MakersSettings):
                yield from (f"{name}.{key}" for key in value.unknown_keys())

    def objections(self, path: Path) -> tuple[str, ...]:
        """`path` is the file that these settings were read from."""
        if not (unknown := list(self.unknown_keys())):
            return ()
        return (
            f"{path} sets {', '.join(unknown)[:300]}, which Turnout does not implement. That could change the "
            "model's answers, so it is not loaded. If you know that it cannot, remove it from a copy of the folder.",
        )


class Attention(BaseModel):
    """The part of a backbone's config.json that can make its attention run both ways."""

    is_causal: bool | None = None
    text_config: "Attention | None" = None

    @property
    def is_two_way(self) -> bool:
        return (self.text_config or self).is_causal is False


def objections_to_two_way(config_file: Path) -> tuple[str, ...]:
    """For the formats that are always run causally."""
    if config_file.exists() and read_settings(config_file, Attention).is_two_way:
        return (f"{config_file} sets is_causal to false, which is not implemented for this model's format.",)
    return ()


def read_settings(path: Path, schema: type[M]) -> M:
    try:
        text = path.read_text(encoding="utf-8")
        content = yaml.safe_load(text) if path.suffix == ".yaml" else json.loads(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise LoadError(f"Cannot read {path}: {error}") from None
    return validated(path, schema, content)


def validated(path: Path, schema: type[M], content: Any) -> M:
    """`path` is the file that `content` was read from."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        problems = "; ".join(map(_describe, error.errors()))
        raise LoadError(f"{path} has a setting that is missing or not implemented. {problems}.") from None


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"])) or "The file"
    if problem["type"] == "missing":
        return f"{key} is missing"
    return f"{key} is {str(problem['input'])[:60]!r}: {problem['msg']}"
