"""Finding the fields of a tool call, a tool's result or a part of a message, whichever vendor spelled it.

The values are left as they were sent, since two states are built from them, and stored deciders depend on both:
`chat.py` makes plain text of them for an agent's state, and the server's OpenAI dialect keeps their JSON.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

OPENAI_CALL_TYPES = {"function_call", "custom_tool_call"}
OPENAI_RESULT_TYPES = {"function_call_output", "custom_tool_call_output"}
# The others are Anthropic's and OpenTelemetry's.
CALL_TYPES = OPENAI_CALL_TYPES | {"tool_use", "tool_call"}
RESULT_TYPES = OPENAI_RESULT_TYPES | {"tool_result", "tool_call_response"}
THOUGHT_TYPES = {"thinking", "redacted_thinking", "reasoning"}

OPENAI_TEXT_TYPES = {"input_text", "output_text"}
TEXT_TYPES = OPENAI_TEXT_TYPES | {"text"}
# For each type of part that the server takes, the field that holds its value.
OPENAI_PART_FIELDS = dict.fromkeys(OPENAI_TEXT_TYPES, "text") | {"refusal": "refusal", "input_json": "data"}


class SentCall(NamedTuple):
    id: Any
    name: str
    arguments: Any  # An object, or a string that usually holds JSON.


class SentResult(NamedTuple):
    call_id: Any
    content: Any  # A string, a list of parts or any JSON.
    failed: bool | None  # None where the format has no flag.


def type_of(item: Any) -> str | None:
    kind = item.get("type") if isinstance(item, (dict, Mapping)) else None  # `dict` is far quicker to test.
    return kind if isinstance(kind, str) else None


def read_call(item: Mapping[str, Any]) -> SentCall:
    """It raises `KeyError`, `ValueError` or `AttributeError` for a call with no usable name."""
    function = item.get("function") or item.get("custom") or item  # OpenAI's Chat API nests these.
    arguments = function.get("arguments", function.get("input"))
    name = function["name"]
    if not isinstance(name, str) or not name:
        raise ValueError("a tool call has no name")
    return SentCall(item.get("call_id") or item.get("id"), name, arguments)


def read_result(item: Mapping[str, Any]) -> SentResult:
    call_id = item.get("tool_call_id") or item.get("tool_use_id") or item.get("call_id") or item.get("id") or None
    content = None
    for field in ("content", "output", "response", "result"):
        if field in item:
            content = item[field]
            break
    if "is_error" in item:
        flag = item["is_error"]
    elif item.get("type") == "tool_result":  # Anthropic's format leaves the flag out when it is false.
        flag = False
    else:
        flag = item.get("error")
    return SentResult(call_id, content, None if flag is None else bool(flag))
