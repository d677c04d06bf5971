"""Finding the fields of a tool call, a tool's result or a part of a message, whichever vendor spelled it.

The values are left as they were sent, since two states are built from them, and stored deciders depend on both:
`chat.py` makes plain text of them for an agent's state, and the server's OpenAI dialect keeps their JSON.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from turnout.training.episodes.values import first, first_filled

OPENAI_CALL_TYPES = {"function_call", "custom_tool_call"}
OPENAI_RESULT_TYPES = {"function_call_output", "custom_tool_call_output"}
# For each type of part that the server takes, the field that holds its value.
OPENAI_PART_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal", "input_json": "data"}

# Each lists the spellings of one field, the most telling first.
CALL_ID_FIELDS = ("tool_call_id", "tool_use_id", "call_id", "toolCallId", "toolUseId", "callId", "callID")
ID_FIELDS = (*CALL_ID_FIELDS, "id")
NAME_FIELDS = ("name", "toolName", "tool_name", "function_name", "tool")
ARGUMENT_FIELDS = ("arguments", "input", "args", "parameters", "tool_input", "tool_args", "tool_kwargs")
OUTPUT_FIELDS = ("content", "output", "response", "result")
FLAG_FIELDS = ("is_error", "isError")
FAILED_STATUSES = ("error", "failed")


class SentCall(NamedTuple):
    id: Any
    name: str
    arguments: Any  # An object, or a string that usually holds JSON.


class SentResult(NamedTuple):
    call_id: Any
    content: Any  # A string, a list of parts or any JSON.
    failed: bool | None  # None where the format has no flag.
    name: Any


def type_of(item: Any) -> str | None:
    kind = item.get("type") if isinstance(item, (dict, Mapping)) else None  # `dict` is far quicker to test.
    return kind if isinstance(kind, str) else None


def read_call(item: Mapping[str, Any]) -> SentCall:
    """It raises `ValueError` or `AttributeError` for a call with no usable name."""
    function = item.get("function") or item.get("custom") or item  # OpenAI's Chat API nests these.
    if isinstance(function, str):
        name, function = function, item
    else:
        name = first(function, NAME_FIELDS)
    if not isinstance(name, str) or not name:
        raise ValueError("a tool call has no name")
    return SentCall(first_filled(item, ID_FIELDS), name, first(function, ARGUMENT_FIELDS))


def read_result(item: Mapping[str, Any]) -> SentResult:
    flag = first(item, FLAG_FIELDS)
    if flag is None:
        if item.get("status") in FAILED_STATUSES or item.get("tool_call_error"):
            flag = True  # These two say "success" whenever nothing was raised, so only their failures count.
        elif item.get("type") == "tool_result":  # Anthropic's format leaves the flag out when it is false.
            flag = False
        else:
            flag = item.get("error")
    content = first(item, OUTPUT_FIELDS)
    return SentResult(
        first_filled(item, ID_FIELDS),
        (item.get("error") or None) if content is None else content,
        None if flag is None else bool(flag),
        first(item, NAME_FIELDS),
    )
