"""References: the pieces of a request's text that stand for its `assets`.

A reference counts inside any string value, and never in an object's key. Text is read from left to right, and where
several references start at one place, the longest wins.
"""

import json
import re
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Reference:
    name: str  # A key of the request's `assets`.


def split_at_references(content: Any, references: Collection[str]) -> list[str | Reference]:
    """A text, or JSON as `as_text` writes it, in pieces: the references, and the text around them. None is empty."""
    if isinstance(content, str):
        return list(_pieces(content, references))
    # In JSON's text a reference may be escaped, or be part of a key, so stand-ins are put into the values first.
    stand_ins = {name: uuid.uuid4().hex for name in references}
    names = {stand_in: name for name, stand_in in stand_ins.items()}
    text = json.dumps(replace_references(content, stand_ins), ensure_ascii=False)
    return [piece if isinstance(piece, str) else Reference(names[piece.name]) for piece in _pieces(text, names)]


def replace_references(content: Any, replacements: Mapping[str, str]) -> Any:
    """The same JSON value, with other text for each reference."""

    def replaced(text: str) -> str:
        pieces = _pieces(text, replacements)
        return "".join(piece if isinstance(piece, str) else replacements[piece.name] for piece in pieces)

    return _with_strings_changed(content, replaced) if replacements else content


def references_in(content: Any, references: Collection[str]) -> list[str]:
    """Those that a JSON value uses, each once, in the order of their first use."""
    if not references:
        return []
    return list(dict.fromkeys(each_use(content, references)))


def each_use(content: Any, references: Collection[str]) -> Iterator[str]:
    """The reference at each place where a JSON value has one."""
    pieces = (piece for text in _strings_in(content) for piece in _pieces(text, references))
    return (piece.name for piece in pieces if isinstance(piece, Reference))


def _pieces(text: str, references: Collection[str]) -> Iterator[str | Reference]:
    present = sorted((name for name in references if name in text), key=len, reverse=True)
    position = 0
    for found in re.finditer("|".join(map(re.escape, present)), text) if present else ():
        if found.start() > position:
            yield text[position : found.start()]
        yield Reference(found.group())
        position = found.end()
    if position < len(text):
        yield text[position:]


def _strings_in(content: Any) -> Iterator[str]:
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict | list | tuple):
        for value in content.values() if isinstance(content, dict) else content:
            yield from _strings_in(value)


def _with_strings_changed(content: Any, change: Callable[[str], str]) -> Any:
    if isinstance(content, str):
        return change(content)
    if isinstance(content, dict):
        return {key: _with_strings_changed(value, change) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_with_strings_changed(value, change) for value in content]
    return content
