"""One part of a message, whichever vendor spelled it: text, a tool call, a tool's result, or a thought.

The items of OpenAI's Responses API that are not messages are read as parts too.
"""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from turnout.heads.questions import as_text
from turnout.training.episodes.episode import Message, ToolCall
from turnout.training.episodes.items import (
    ARGUMENT_FIELDS,
    CALL_ID_FIELDS,
    ID_FIELDS,
    NAME_FIELDS,
    OUTPUT_FIELDS,
    read_call,
    read_result,
    type_of,
)
from turnout.training.episodes.values import Json, arguments_text, decoded, first, first_filled


class Kind(Enum):
    TEXT = auto()
    MEDIA = auto()
    HIDDEN = auto()  # Thoughts and bookkeeping, which no state shows.
    NEXT_STEP = auto()
    CALL = auto()
    HOSTED_CALL = auto()
    BUILT_IN_CALL = auto()  # Its type names the tool, as in `web_search_call`.
    CALL_WITH_RESULT = auto()
    RESULT = auto()
    UNKNOWN = auto()


# Each is matched against a part's type in lower case, without separators. The first to match decides.
KINDS_BY_TYPE = {
    Kind.TEXT: r"(input|output)?text(content|block)?|refusal",
    Kind.HIDDEN: r".*(thinking|reasoning|thought).*|mcplisttools|mcpapprovalresponse|compaction|cachepoint|usage"
    r"|source(url|document)?|stepfinish",
    Kind.NEXT_STEP: r"stepstart",
    Kind.CALL: r"(function|tool|customtool|invalidtool)(call|use)(content|block)?|function",
    Kind.HOSTED_CALL: r"(server|mcp|builtin)tool(use|call)|mcpcall|mcpapprovalrequest",
    Kind.RESULT: r".*(tool|call|function)(result|response|return|output)(content|block)?|codeexecutionresult"
    r"|toolerror|toolsearchoutput|retryprompt",
    Kind.BUILT_IN_CALL: r".+call",
    Kind.CALL_WITH_RESULT: r"tool|dynamictool|toolinvocation",
    Kind.MEDIA: r".*(image|audio|video|file|document|blob|uri|inlinedata).*",
}
TYPE_FIELDS = ("type", "part_kind", "block_type", "content_type")
# Gemini's and Bedrock's parts have no type. They have one of these fields, which holds the part itself.
WRAPPING_FIELDS = (
    "functionCall function_call functionResponse function_response toolUse toolResult reasoningContent cachePoint "
    "codeExecutionResult code_execution_result inlineData inline_data fileData file_data image document"
).split()
RESULT_ENVELOPE = '"function_result"'  # Near the start of a text that is a result in an envelope, as JSON.
BUILT_IN_ARGUMENT_FIELDS = ("action", "actions", "queries", "code", "operation", "arguments", "revised_prompt")


@dataclass
class Part:
    kind: Kind
    text: str = ""
    call: ToolCall | None = None
    results: list[Message] = field(default_factory=list)


def read_part(part: Any) -> Part:
    if not isinstance(part, dict):
        return Part(Kind.TEXT, as_text(part))
    kind, type_name, body = classify(part)
    match kind:
        case Kind.TEXT if type_name == "refusal":  # Stored deciders have seen the whole part.
            return Part(kind, as_text(part))
        case Kind.TEXT:
            return Part(kind, as_text(first(body, ("text", "content")) or ""))
        case Kind.MEDIA:
            return Part(kind, f"[{type_name}]")
        case Kind.UNKNOWN:
            return Part(kind, as_text(part))
        case Kind.CALL:
            return Part(kind, call=tool_call(body, hosted=bool(body.get("providerExecuted"))))
        case Kind.RESULT:
            return Part(kind, results=[tool_result(body)])
        case Kind.HOSTED_CALL:
            return _hosted_call(body)
        case Kind.BUILT_IN_CALL:
            return _built_in_call(type_name, body)
        case Kind.CALL_WITH_RESULT:
            return _call_with_result(type_name, body)
    return Part(kind)


def classify(part: Json) -> tuple[Kind, str, Json]:
    """Its kind, the name of its type, and the object that holds its fields."""
    type_name = first(part, TYPE_FIELDS)
    if isinstance(type_name, str):
        return _kind_of_type(type_name), type_name, part
    if isinstance(part.get("message_content"), dict):  # OpenInference.
        return classify(part["message_content"])
    for name in WRAPPING_FIELDS:
        if isinstance(part.get(name), dict):
            return _kind_of_type(name), name, part[name]
    if code := part.get("executableCode") or part.get("executable_code"):
        return Kind.BUILT_IN_CALL, "code_execution_call", code
    if part.get("thought"):
        return Kind.HIDDEN, "", part
    if isinstance(part.get("text"), str):
        return Kind.TEXT, "", part
    if first(part, CALL_ID_FIELDS) and first(part, OUTPUT_FIELDS) is not None:
        return Kind.RESULT, "", part
    if first(part, ID_FIELDS) and first(part, NAME_FIELDS) and first(part, ARGUMENT_FIELDS) is not None:
        return Kind.CALL, "", part
    return (Kind.HIDDEN if first(part, ("thoughtSignature", "thought_signature")) else Kind.UNKNOWN), "", part


def text_of(content: Any) -> str:
    """Of a tool's result, say. A list is taken for parts only if each has a type, since it may be the tool's data."""
    if isinstance(content, list) and all(isinstance(part, str) or type_of(part) for part in content):
        return "\n".join(filter(None, map(_text_of_part, content)))
    return "" if content is None else as_text(content)


def tool_call(item: Json, hosted: bool = False) -> ToolCall:
    sent = read_call(item)
    return ToolCall(sent.id, sent.name, arguments_text(sent.arguments), hosted, item.get("namespace"))


def tool_result(item: Json) -> Message:
    call_id, content, failed, name = read_result(item)
    if isinstance(content, str) and RESULT_ENVELOPE in content[:40]:
        content = decoded(content)
    if not isinstance(content, str):
        content, shows_failure = _unwrapped_output(content)
        failed = shows_failure or failed
    if item.get("part_kind") == "retry-prompt" or item.get("type") == "tool-error":
        failed = True
    elif isinstance(outcome := item.get("outcome"), str) and outcome.startswith("OUTCOME_"):  # Of Gemini's own code.
        failed = outcome != "OUTCOME_OK"
    return Message("tool", text_of(content), call_id=call_id, failed=failed, name=name)


@lru_cache(1024)
def _kind_of_type(type_name: str) -> Kind:
    letters = re.sub(r"[^a-z]", "", type_name[-100:].lower())
    if type_name.startswith("tool-") and letters not in ("toolcall", "toolresult", "toolerror"):
        return Kind.CALL_WITH_RESULT  # Vercel's interface messages, where the rest of the type is the tool's name.
    return next((kind for kind, pattern in KINDS_BY_TYPE.items() if re.fullmatch(pattern, letters)), Kind.UNKNOWN)


def _text_of_part(part: Any) -> str:
    """A tool's data may have a field named `type` too, so whatever is not text or media is kept whole."""
    if isinstance(part, dict) and _kind_of_type(part["type"]) in (Kind.TEXT, Kind.MEDIA):
        return read_part(part).text
    return as_text(part)


def _unwrapped_output(content: Any) -> tuple[Any, bool]:
    """What a tool returned, without the envelope that an SDK put around it, and whether that marks a failure."""
    if isinstance(content, list):
        return [_unwrapped_block(block) for block in content], False
    type_name = type_of(content) or ""
    if type_name in ("text", "json", "content", "error-text", "error-json") and "value" in content:  # Vercel.
        return content["value"], type_name.startswith("error")
    if type_name == "function_result" and "result" in content:  # Microsoft's Agent Framework.
        return content["result"], bool(content.get("exception"))
    return content, type_name.endswith("_tool_result_error")  # Of Anthropic's hosted tools.


def _unwrapped_block(block: Any) -> Any:
    if isinstance(block, dict) and block.keys() in ({"text"}, {"json"}):  # Bedrock.
        return as_text(*block.values())
    if type_of(block) == "web_search_result":
        return f"{block.get('title')} {block.get('url')}"  # The rest is encrypted.
    return block


def _hosted_call(item: Json) -> Part:
    if item.get("approval_request_id"):  # The call itself was the request for approval.
        return Part(Kind.RESULT, results=[tool_result(item | {"id": item["approval_request_id"]})])
    has_result = first(item, ("output", "error")) is not None
    return Part(Kind.HOSTED_CALL, call=tool_call(item, hosted=True), results=[tool_result(item)] if has_result else [])


def _built_in_call(type_name: str, item: Json) -> Part:
    """The application runs one that has a `call_id`, and sends its result apart. The provider runs the others."""
    name = re.sub(r"[_-]?call$", "", type_name)
    arguments = arguments_text(first_filled(item, BUILT_IN_ARGUMENT_FIELDS))
    call = ToolCall(first_filled(item, ID_FIELDS), name, arguments, hosted=True)
    status = item.get("status")
    if item.get("call_id") or status not in ("completed", "failed"):
        return Part(Kind.BUILT_IN_CALL, call=call)
    output = text_of(first_filled(item, ("results", "outputs", "output")))
    result = Message("tool", output, call_id=call.id, failed=status == "failed", name=name)
    return Part(Kind.BUILT_IN_CALL, call=call, results=[result])


def _call_with_result(type_name: str, part: Json) -> Part:
    """A chat interface keeps a call in one part, which gains the result when that comes."""
    fields = {"name": type_name.removeprefix("tool-")} if type_name.startswith("tool-") else {}
    if isinstance(part.get("toolInvocation"), dict):
        fields = part["toolInvocation"]
    else:
        fields |= part | (part["state"] if isinstance(part.get("state"), dict) else {})
    if fields.get("errorText"):
        fields = fields | {"error": fields["errorText"]}
    has_result = first(fields, (*OUTPUT_FIELDS, "error")) is not None
    return Part(Kind.CALL_WITH_RESULT, call=tool_call(fields), results=[tool_result(fields)] if has_result else [])
