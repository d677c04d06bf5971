"""A request as named pieces of text, so that a head can weigh a subject, a body or an agent's newest step apart.

Stored deciders depend on these names, and on the text that each field gets.
"""

import json
from collections.abc import Sequence
from typing import Any

from turnout.heads.calibration.guard import as_structure
from turnout.heads.questions import Question

STATE, QUESTION = "state", "question"
NEWEST_ITEMS = 3  # So many of an array's last items are also fields of their own.
MAX_DEPTH = 3  # An object that lies deeper than this is one text.


def texts_by_field(state: Any) -> dict[str, str]:
    """Such as {"state.task": ..., "state.steps": ..., "state.steps[-1]": ...}. Empty fields are left out."""
    texts: dict[str, str] = {}
    _collect(as_structure(state), STATE, 0, texts)
    return {name: text for name, text in texts.items() if text.strip()}


def question_text(question: Question, with_instructions: bool) -> str:
    """What varies from case to case in a question, apart from its options. For a noul, that is its criteria."""
    instructions = [question.instructions] if with_instructions else []
    sides = [side if word == "Yes" else {word: side} for word, side in question.sides.items()]
    return flat_text([*instructions, *sides])


def arrange(texts: dict[str, str], asked: str, fields: Sequence[str]) -> list[str]:
    """A text for each of `fields`, which come most telling first, and then one for all the other fields together."""
    if texts and texts.keys().isdisjoint(fields):
        # A state of another shape than the head's cases had, such as a plain text in place of an object.
        main_field = next((name for name in fields if name != QUESTION), STATE)
        texts = {main_field: "\n".join(text for name, text in texts.items() if not is_array_item(name))}
    if asked:
        texts = texts | {QUESTION: asked}
    others = [f"{name} {text}" for name, text in texts.items() if name not in fields and not is_array_item(name)]
    return [*(texts.get(name, "") for name in fields), "\n".join(others)]


def is_array_item(name: str) -> bool:
    """The text of such a field is also a part of the whole array's."""
    return name.endswith(tuple(f"[-{place}]" for place in range(1, NEWEST_ITEMS + 1)))


def flat_text(value: Any) -> str:
    """A JSON value without its quotes and brackets, which mean nothing to an encoder."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return " ".join(f"{key}: {flat_text(inner)}" for key, inner in value.items())
    if isinstance(value, list | tuple):
        return "\n".join(filter(None, map(flat_text, value)))
    return "" if value is None else json.dumps(value)


def _collect(value: Any, name: str, depth: int, texts: dict[str, str]) -> None:
    if isinstance(value, dict) and depth < MAX_DEPTH:
        for key in sorted(value, key=str):  # The order of an object's keys must not change an answer.
            # Escaped, so that {"a.b": 1} and {"a": {"b": 1}} stay two fields.
            escaped = str(key).replace("\\", "\\\\").replace(".", "\\.").replace("]", "\\]")
            _collect(value[key], f"{name}.{escaped}", depth + 1, texts)
    elif isinstance(value, list | tuple):
        items = [flat_text(item) for item in value]
        texts[name] = "\n".join(items)
        for place, item in enumerate(reversed(items[-NEWEST_ITEMS:]), 1):
            texts[f"{name}[-{place}]"] = item
    else:
        texts[name] = flat_text(value)
