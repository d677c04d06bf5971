"""JSON values as logs hold them: inside strings, under several names, or as an SDK's objects."""

import ast
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from pydantic_core import from_json

Json = dict[str, Any]

MAX_PRINTED_CHARS = 100_000

_canonical_json = json.JSONEncoder(ensure_ascii=False, sort_keys=True).encode


def decoded(value: Any) -> Any:
    """Traces often hold JSON inside a string, and sometimes that string inside another."""
    if isinstance(value, str) and value[:200].lstrip().startswith(("{", "[", '"{', '"[')):
        try:
            return decoded(from_json(value))
        except ValueError:
            pass
    return value


def printed_value(text: str) -> Any:
    """JSON, or a value as Python prints it, where `Name(a=1)` gives `{"a": 1}`. None if neither. Nothing is run."""
    value = decoded(text)
    if not isinstance(value, str):
        return value
    if len(text) > MAX_PRINTED_CHARS:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # Of odd escapes in the text.
            return _value_of(ast.parse(text, mode="eval").body)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def first(record: Mapping[str, Any], names: Iterable[str]) -> Any:
    """The first of these fields that has a value. Null counts as absent, since columnar files fill gaps with it."""
    for name in names:
        value = record.get(name)
        if value is not None:
            return value
    return None


def first_filled(record: Mapping[str, Any], names: Iterable[str]) -> Any:
    """As `first`, where an empty text, list or object counts as absent too."""
    for name in names:
        if value := record.get(name):
            return value
    return None


def object_in(value: Any) -> Json:
    """The object that `value` is or spells, or else an empty one."""
    value = decoded(value)
    return value if isinstance(value, dict) else {}


def arguments_text(arguments: Any) -> str:
    """The same for the same arguments, whether a log has them as an object or as a string."""
    value = decoded(arguments or {})
    return value if isinstance(value, str) else _canonical_json(value)


def as_json(value: Any) -> Any:
    """A live agent's messages may be, or may contain, an SDK's pydantic models or dataclasses."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {key: as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [as_json(inner) for inner in value]
    if hasattr(value, "model_dump"):
        return as_json(value.model_dump())
    if is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in fields(value)}
    return str(value)


def _value_of(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(str() as text):
            return text.encode(errors="replace").decode()  # An escape may spell half of a surrogate pair.
        case ast.Constant(int() | float() | None as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.Name("true" | "false" | "null" as word):
            return from_json(word)
        case ast.List(items) | ast.Tuple(items):
            return [_value_of(item) for item in items]
        case ast.Dict(keys, values):
            return {str(_value_of(key)): _value_of(value) for key, value in zip(keys, values, strict=True)}
        case ast.Call(ast.Name(), [], keywords):
            return {str(keyword.arg): _value_of(keyword.value) for keyword in keywords}
    raise ValueError("not a plain value")
