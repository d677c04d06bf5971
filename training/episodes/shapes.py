"""Telling whether a JSON value is a chat message, and whose it is. `chat.py` then reads it.

A message is known by its fields and never by its vendor, so a framework that mixes two shapes is read too.
"""

import re
from typing import Any

from turnout.training.episodes.items import CALL_ID_FIELDS
from turnout.training.episodes.parts import Kind, classify
from turnout.training.episodes.values import Json, first

# By a role's or a class's name in lower case, without separators or a final "message".
ROLES: dict[str, Any] = {
    **dict.fromkeys("system developer".split(), "system"),
    **dict.fromkeys("user human customer".split(), "user"),
    **dict.fromkeys("assistant model ai agent gpt chatgpt bot chatbot".split(), "assistant"),
    **dict.fromkeys("tool function observation ipython environment toolresult toolresponse".split(), "tool"),
    **dict.fromkeys("toolreturn functionresponse functionresult functionexecutionresult".split(), "tool"),
    **dict.fromkeys("functioncall toolcall toolcallrequestevent".split(), "call"),  # Its content is a call.
    "toolcallexecutionevent": "tool",
}
ROLE_FIELDS = ("role", "from", "speaker", "sender")
CLASS_FIELDS = ("type", "_type", "message_type")
CONTENT_FIELDS = ("content", "parts", "contents", "blocks", "items", "value", "text", "message")
CALLS_FIELDS = "tool_calls toolCalls toolRequests function_calls function_call functionCall invalid_tool_calls".split()
BODY_FIELDS = {*CONTENT_FIELDS, *CALLS_FIELDS}
WRAPPING_FIELDS = ("kwargs", "data", "message", "content", "payload")
AUTHOR_FIELDS = ("info", "author")  # An object beside the content, which has the role.
FINISH_FIELDS = ("finish_reason", "finishReason", "stop_reason", "stopReason")
# A text that ends so is no finished reply: the model went on to call a tool, or might have.
UNFINISHED = re.compile(r"tool|function|length|max_?tokens|abort|cancel|error|pause", re.IGNORECASE)


def is_message(item: Any) -> bool:
    """Whether this is a message with a known role, or a call or a result that stands alone."""
    if not isinstance(item, dict):
        return False
    item = unwrapped(item)
    if role_of(item):
        return not BODY_FIELDS.isdisjoint(item)
    return has_prompt_parts(item) or (first(item, CALL_ID_FIELDS) is not None and classify(item)[0] != Kind.UNKNOWN)


def is_conversation(value: Any) -> bool:
    """Whether this is a list of messages. Some of its items may be thoughts, or of types that only a vendor knows."""
    if not isinstance(value, list) or not any(map(is_message, value[:5])):
        return False
    return set(map(type, value)) == {dict}


def has_speakers(items: list[Any]) -> bool:
    """The parts of one message may look like a conversation of calls and results, but they have no roles."""
    return any(role_of(unwrapped(item)) or has_prompt_parts(item) for item in items)


def is_unfinished(finish_reason: Any) -> bool:
    return bool(finish_reason and UNFINISHED.search(str(finish_reason)))


def unwrapped(item: Json) -> Json:
    """The message inside a serialised object, an event or a model's choice."""
    if item.get("role") is not None:
        inner = item.get("message")
        if isinstance(inner, dict) and "content" in inner and "content" not in item:
            return inner | {"role": item["role"]}
        return item
    if item.get("lc") and isinstance(item.get("id"), list) and isinstance(item.get("kwargs"), dict):
        class_name = str(item["id"][-1]) if item["id"] else ""  # LangChain's `id` is the path of a class.
        return unwrapped(item["kwargs"] | {"type": class_name})
    for field in AUTHOR_FIELDS:
        if isinstance(item.get(field), dict) and item[field].get("role"):
            return item[field] | item | {"role": item[field]["role"]}
    for field in WRAPPING_FIELDS:
        inner = item.get(field)
        if isinstance(inner, dict):
            inner = unwrapped({"type": item.get("type")} | inner if field == "data" else inner)
            if role_of(inner):
                return inner
            if field == "data" and first(inner, CALL_ID_FIELDS) and first(inner, ("result", "error")) is not None:
                return inner | {"role": "tool", "content": inner.get("result")}  # The event of a tool that has ended.
    return item


def role_of(item: Json) -> str | None:
    """One of the values of ROLES, or None if the item names no role that is known."""
    named = first(item, ROLE_FIELDS)
    if isinstance(named, dict):  # A serialised enum.
        named = named.get("value")
    if isinstance(named, str):
        return ROLES.get(named) or ROLES.get(_plain_name(named.rpartition(".")[2]))
    class_name = first(item, CLASS_FIELDS)
    if isinstance(class_name, str) and ("content" in item or "tool_calls" in item):
        is_part = class_name != "tool" and classify(item)[0] != Kind.UNKNOWN
        return None if is_part else ROLES.get(_plain_name(class_name))
    return None


def has_prompt_parts(item: Json) -> bool:
    """Whether this is a request as Pydantic AI logs it, which has no role of its own."""
    parts = item.get("parts")
    return isinstance(parts, list) and any(isinstance(part, dict) and part.get("part_kind") for part in parts)


def _plain_name(name: str) -> str:
    return re.sub(r"[^a-z]", "", name[:60].lower()).removesuffix("chunk").removesuffix("message")
