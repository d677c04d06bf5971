"""Chat messages and tool definitions, in the spellings that turn up inside every trace format.

These are OpenAI's Chat and Responses items, Anthropic's blocks, and OpenTelemetry's GenAI parts.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from turnout.heads.questions import as_text
from turnout.training.episodes.episode import Message, ToolCall
from turnout.training.episodes.items import (
    CALL_TYPES,
    RESULT_TYPES,
    TEXT_TYPES,
    THOUGHT_TYPES,
    read_call,
    read_result,
    type_of,
)

ROLES: dict[str, Any] = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "model", "ai", "agent"], "assistant"),
    **dict.fromkeys(["tool", "function"], "tool"),
}
MEDIA_WORDS = ("image", "audio", "file", "document", "blob", "uri")  # In the type of a part that is not text.
NOT_SHOWN_AS_TEXT = CALL_TYPES | RESULT_TYPES | THOUGHT_TYPES


def messages(items: list[Any]) -> list[Message]:
    """An assistant's consecutive messages are one step, however many pieces the log has for it."""
    joined: list[Message] = []
    for item in items:
        for message in _from_item(item):
            if joined and joined[-1].role == message.role == "assistant":
                earlier = joined.pop()
                text = "\n".join(filter(None, [earlier.text, message.text]))
                message = replace(message, text=text, calls=earlier.calls + message.calls)
            joined.append(message)
    return joined


def tools(definitions: Any) -> dict[str, str | None]:
    """Descriptions by name, from a list of definitions or from such a map."""
    if not isinstance(definitions, Mapping):
        unwrapped = [tool.get("function") or tool.get("custom") or tool for tool in map(decoded, definitions or ())]
        definitions = {tool.get("name") or tool["type"]: tool.get("description") or None for tool in unwrapped}
    if not all(isinstance(name, str) and isinstance(text, str | None) for name, text in definitions.items()):
        raise TypeError("a tool's name and description must be text")
    return dict(definitions)


def decoded(value: Any) -> Any:
    """Traces often hold JSON inside a string."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return from_json(value)
        except ValueError:
            pass
    return value


def arguments_text(arguments: Any) -> str:
    """The same for the same arguments, whether a log has them as an object or as a string."""
    value = decoded(arguments or {})
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def text_of(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, str) or type_of(part) for part in content):
        return "\n".join(filter(None, map(_part_text, content)))
    return "" if content is None else as_text(content)


def _from_item(item: Mapping[str, Any]) -> Iterator[Message]:
    if "role" in item:
        yield from _from_message(item)
    elif item["type"] in CALL_TYPES:
        yield Message("assistant", calls=(_call(item),))
    elif item["type"] in RESULT_TYPES:
        yield _result(item)
    elif item["type"] not in THOUGHT_TYPES:
        yield Message("assistant", f"[{item['type']}]")


def _from_message(item: Mapping[str, Any]) -> Iterator[Message]:
    """Its parts may hold tools' results, which become messages of their own, and calls."""
    role = ROLES[item["role"].strip().lower()]
    content = item.get("content", item.get("parts"))
    if content is None and role == "user":
        raise ValueError("a user's message has no content")
    parts = content if isinstance(content, list) else []
    results = [_result(part) for part in parts if type_of(part) in RESULT_TYPES]
    yield from results
    if role == "tool":
        if not results:
            yield _result(item)
        return
    calls = list(item.get("tool_calls") or ())
    calls += [part for part in parts if type_of(part) in CALL_TYPES]
    if item.get("function_call"):  # From before OpenAI had `tool_calls`.
        calls.append(item["function_call"])
    text = text_of(content) or item.get("refusal") or ""
    if text or calls:
        yield Message(role, text, tuple(map(_call, calls)))


def _call(item: Mapping[str, Any]) -> ToolCall:
    sent = read_call(item)
    return ToolCall(sent.id, sent.name, arguments_text(sent.arguments))


def _result(item: Mapping[str, Any]) -> Message:
    sent = read_result(item)
    return Message("tool", text_of(sent.content), call_id=sent.call_id, failed=sent.failed)


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part["type"]
    if kind in NOT_SHOWN_AS_TEXT:
        return ""
    if kind in TEXT_TYPES:
        return as_text(part.get("text", part.get("content", "")))
    is_media = any(word in kind for word in MEDIA_WORDS)
    return f"[{kind}]" if is_media else as_text(part)
