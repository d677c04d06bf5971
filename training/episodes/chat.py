"""Chat messages and tool definitions, in the spellings that turn up inside every trace format.

These are OpenAI's Chat and Responses items, Anthropic's blocks, and OpenTelemetry's GenAI parts.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from turnout.heads.questions import as_text
from turnout.training.episodes.episode import Call, Message

ROLES: dict[str, Any] = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "model", "ai", "agent"], "assistant"),
    **dict.fromkeys(["tool", "function"], "tool"),
}
CALLS = {"tool_use", "tool_call", "function_call", "custom_tool_call"}
RESULTS = {"tool_result", "tool_call_response", "function_call_output", "custom_tool_call_output"}
THOUGHTS = {"thinking", "redacted_thinking", "reasoning"}


def messages(items: list[Any]) -> list[Message]:
    """An assistant's consecutive messages are one step, however many pieces the log has for it."""
    joined: list[Message] = []
    for message in (message for item in items for message in _from_item(item)):
        if joined and joined[-1].role == message.role == "assistant":
            text = "\n".join(filter(None, [joined[-1].text, message.text]))
            message = replace(message, text=text, calls=joined.pop().calls + message.calls)
        joined.append(message)
    return joined


def tools(definitions: Any) -> dict[str, str | None]:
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
    if isinstance(content, list) and all(isinstance(part, str) or _kind(part) for part in content):
        return "\n".join(filter(None, map(_part_text, content)))
    return "" if content is None else as_text(content)


def _from_item(item: Mapping[str, Any]) -> Iterator[Message]:
    if "role" not in item:
        if item["type"] in CALLS:
            yield Message("assistant", calls=(_call(item),))
        elif item["type"] in RESULTS:
            yield _result(item)
        elif item["type"] not in THOUGHTS:
            yield Message("assistant", f"[{item['type']}]")
        return
    role, content = ROLES[item["role"].strip().lower()], item.get("content", item.get("parts"))
    if content is None and role == "user":
        raise ValueError("a user's message has no content")
    parts = content if isinstance(content, list) else []
    results = [_result(part) for part in parts if _kind(part) in RESULTS]
    yield from results
    if role == "tool":
        if not results:
            yield _result(item)
        return
    calls = [*(item.get("tool_calls") or ()), *(part for part in parts if _kind(part) in CALLS)]
    calls += [item["function_call"]] if item.get("function_call") else []
    if (text := text_of(content) or item.get("refusal") or "") or calls:
        yield Message(role, text, tuple(map(_call, calls)))


def _call(item: Mapping[str, Any]) -> Call:
    function = item.get("function") or item.get("custom") or item
    arguments = function.get("arguments", function.get("input"))
    if not isinstance(function["name"], str) or not function["name"]:
        raise ValueError("a tool call has no name")
    return Call(item.get("call_id") or item.get("id"), function["name"], arguments_text(arguments))


def _result(item: Mapping[str, Any]) -> Message:
    call_id = next((item[key] for key in ("tool_call_id", "tool_use_id", "call_id", "id") if item.get(key)), None)
    content = next((item[key] for key in ("content", "output", "response", "result") if key in item), None)
    # Anthropic's format always has the flag, and leaves it out when it is false.
    failed = item.get("is_error", False if item.get("type") == "tool_result" else item.get("error"))
    return Message("tool", text_of(content), call_id=call_id, failed=None if failed is None else bool(failed))


def _kind(part: Any) -> str | None:
    return part.get("type") if isinstance(part, Mapping) and isinstance(part.get("type"), str) else None


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if part["type"] in CALLS | RESULTS | THOUGHTS:
        return ""
    if part["type"] in ("text", "input_text", "output_text"):
        return as_text(part.get("text", part.get("content", "")))
    is_media = any(word in part["type"] for word in ("image", "audio", "file", "document", "blob", "uri"))
    return f"[{part['type']}]" if is_media else as_text(part)
