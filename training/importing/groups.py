"""Naming a case's group. Cases of one task share a group, so that no split puts them on both sides."""

import re
from hashlib import blake2b
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.heads.masking.text import is_secret_name, mask_text

TASK_FIELDS = ("group", "task_id", "task", "task_name", "instance_id")
PLAIN_ID = re.compile(r"[\w./:-]{1,60}")


def task_group(fields: dict[str, Any], group_by: str | None, place: str) -> str | None:
    """The task that these fields name, if they do. `group_by` lists fields, separated by commas."""
    if group_by:
        values = {name: find_field(fields, name) for name in map(str.strip, group_by.split(","))}
        for name, value in values.items():
            if value is None:
                raise TurnoutError(f"{place} has no field {name!r}, which --group-by names.")
        return "/".join(group_name(name, str(value)) for name, value in values.items())
    for name in TASK_FIELDS:
        value = find_field(fields, name)
        if value not in (None, ""):
            # A field called `task` may hold the whole request, secrets included, so only a short id is kept as it is.
            task = str(value)
            return group_name("task", task) if PLAIN_ID.fullmatch(task) else digest(task)
    return None


def group_name(field: str, value: str) -> str:
    """A secret is replaced by its digest, since masking it would merge groups."""
    is_secret = is_secret_name(field) or mask_text(value) != value
    return digest(value) if is_secret else value


def digest(text: str) -> str:
    return blake2b(" ".join(text.split()).encode(), digest_size=8).hexdigest()


def find_field(fields: Any, path: str) -> Any:
    """Looks at the top, then in `metadata` and `extra`. Dots go into objects, unless a key has them."""
    if not isinstance(fields, dict):
        return None
    if path in fields:
        return fields[path]
    outer, _, inner = path.partition(".")
    if inner and (found := find_field(fields.get(outer), inner)) is not None:
        return found
    for container in ("metadata", "extra"):
        if (found := find_field(fields.get(container), path)) is not None:
            return found
    return None
