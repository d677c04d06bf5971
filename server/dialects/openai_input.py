"""The state in a request to OpenAI's Decisions: text, or a list of messages, tool calls and their results.

The state keeps the JSON that was sent, and stored deciders depend on its layout.
"""

from typing import Any

from turnout.heads.errors import BadRequest
from turnout.server.dialects.call import Json
from turnout.server.dialects.inline_images import InlineImages
from turnout.training.episodes import items

ROLES = ("user", "assistant", "system", "developer")
IMAGE_PART = "input_image"
INCOMPLETE_ITEM = "input: each item must be a message, a tool call or a tool call's output, with all its fields."


def state_of(given: str | list[Json], images: InlineImages) -> Any:
    """A user's message alone is just its content, so that it gets the same answer in every dialect."""
    if isinstance(given, str):
        return given
    entries = [_entry(item, f"input.{index}", images) for index, item in enumerate(given)]
    if len(entries) == 1 and entries[0].get("role") == "user":
        return entries[0]["content"]
    return entries


def content_of(parts: str | list[Any], place: str, images: InlineImages) -> Any:
    """The value of each part, or of the only one. Text with images is joined in lines, as in the other dialects."""
    if isinstance(parts, str):
        return parts
    values = [_value_of(part, f"{place}.{index}", images) for index, part in enumerate(parts)]
    if any(items.type_of(part) == IMAGE_PART for part in parts) and all(isinstance(value, str) for value in values):
        return "\n".join(values)
    return values[0] if len(values) == 1 else values


def _entry(item: Json, place: str, images: InlineImages) -> Json:
    """A trace may lack some fields, but a request that does is refused."""
    kind, call_id = items.type_of(item), item.get("call_id")
    if kind in items.OPENAI_CALL_TYPES and isinstance(call_id, str):
        try:
            call = items.read_call(item)
        except (KeyError, ValueError, AttributeError):
            raise BadRequest(INCOMPLETE_ITEM) from None
        if call.arguments is not None:
            return {"call_id": call_id, "call": call.name, "arguments": call.arguments}
    elif kind in items.OPENAI_RESULT_TYPES and isinstance(call_id, str):
        result = items.read_result(item)
        if isinstance(result.content, str | list):
            return {"call_id": call_id, "output": content_of(result.content, f"{place}.output", images)}
    elif item.get("role") in ROLES and isinstance(item.get("content"), str | list):
        return {"role": item["role"], "content": content_of(item["content"], f"{place}.content", images)}
    raise BadRequest(INCOMPLETE_ITEM)


def _value_of(part: Any, place: str, images: InlineImages) -> Any:
    kind = items.type_of(part)
    if kind == IMAGE_PART:
        if not isinstance(part.get("image_url"), str):
            raise BadRequest(f"{place}: an image needs `image_url`, as a data URL. Turnout has no stored files.")
        return images.add(part["image_url"], place)
    value = part.get(items.OPENAI_PART_FIELDS[kind]) if kind in items.OPENAI_PART_FIELDS else None
    if not isinstance(value, str | dict | list):
        raise BadRequest(
            f"A part of type {str(kind)[:40]!r} cannot be read. Parts must be complete, and hold text, JSON or an "
            "image; audio and files are not supported."
        )
    return value
