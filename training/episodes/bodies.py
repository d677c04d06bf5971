"""What was sent to a model and what it sent back, as an API's bodies or as a framework logs them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from turnout.training.episodes import chat, shapes, streams
from turnout.training.episodes.definitions import Tools, tools
from turnout.training.episodes.episode import Message, ModelCall
from turnout.training.episodes.parts import Kind, classify, text_of
from turnout.training.episodes.values import Json, decoded, first, first_filled, object_in

MESSAGES_FIELDS = ("messages", "input", "contents", "prompt", "input_messages", "chat_history", "history")
SYSTEM_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction", "system_prompt")
TOOLS_FIELDS = ("tools", "functions", "tool_definitions", "available_tools")
SETTINGS_FIELDS = ("config", "toolConfig", "invocation_params", "optional_params", "model_parameters", "options")
# Around a body, in a log of HTTP or of a function's arguments and value.
REQUEST_ENVELOPES = ("body", "parsed_body", "json", "postData", "text", "string", "kwargs", "request", "data")
REPLY_ENVELOPES = (
    "choices candidates generations output outputs message messages body parsed_body json string response "
    "completion result data"
).split()
# JSON that was cut short, an object as Python prints it, or a page from a proxy.
UNREAD_OBJECT = re.compile(
    r"""\[?\{\s{0,20}["']|\[?[A-Z]\w{1,60}\(\w{1,60}=|<[\w.]{1,200} object |\w{1,20}=['"]"""
    r"|<(?i:!doctype|html)"
)
ENCODED_BODY = re.compile(r"[\w+/]{200}", re.ASCII)  # Hexadecimal or base64, as recorders of HTTP keep binary data.
ENCODED = "steps whose reply was logged as encoded bytes, probably compressed (log it as text)"
MAX_ENVELOPES = 8


@dataclass
class Request:
    messages: list[Message] = field(default_factory=list)
    tools: Tools = field(default_factory=dict)
    previous_response_id: str | None = None
    conversation_id: str | None = None


@dataclass
class Reply:
    """It has several steps if the provider ran tools, and none if the call failed or its reply was not logged."""

    messages: list[Message] = field(default_factory=list)
    tools: Tools = field(default_factory=dict)
    id: str | None = None
    previous_response_id: str | None = None


def model_call(place: str, request: Request, reply: Reply, fields: Json) -> ModelCall:
    asked, replied = request.messages, reply.messages
    if opening(replied) is not None and opening(asked) in (None, opening(replied)):
        asked = []  # A framework's output may be the whole conversation.
    return ModelCall(
        place=place,
        messages=asked + replied,
        reply_start=len(asked),
        tools=reply.tools | request.tools,
        fields=fields,
        response_id=reply.id,
        previous_response_id=request.previous_response_id or reply.previous_response_id,
        conversation_id=request.conversation_id,
    )


def request_body(value: Any) -> Json | None:
    """The object in which a request has its messages, or None if there is none."""
    for _ in range(MAX_ENVELOPES):
        value = decoded(value)
        if isinstance(value, list):
            return {"messages": value} if _items_of(value) else None
        if not isinstance(value, dict):
            return None
        if has_messages(value):
            return value
        if shapes.is_message(value):
            return {"messages": [value]}
        if isinstance(first(value, MESSAGES_FIELDS), str):
            return value
        value = first_filled(value, (*REQUEST_ENVELOPES, *MESSAGES_FIELDS))
    return None


def has_messages(body: Json) -> bool:
    """A request's body without them has a bare prompt."""
    return any(_items_of(body.get(name)) for name in MESSAGES_FIELDS)


def read_request(body: Json) -> Request:
    """`body` is from `request_body`."""
    items = next(filter(None, (_items_of(body.get(name)) for name in MESSAGES_FIELDS)), None)
    if items is None:
        items = [{"role": "user", "content": first(body, MESSAGES_FIELDS)}]
    system = next(filter(None, (first_filled(settings, SYSTEM_FIELDS) for settings in _settings_in(body))), None)
    messages, defined = chat.conversation([{"role": "system", "content": system}, *items] if system else items)
    conversation = body.get("conversation")
    conversation_id = conversation.get("id") if isinstance(conversation, dict) else conversation
    return Request(messages, offered_tools(body) | defined, _id(body.get("previous_response_id")), _id(conversation_id))


def offered_tools(body: Json) -> Tools:
    return tools(next(filter(None, (first_filled(settings, TOOLS_FIELDS) for settings in _settings_in(body))), None))


def read_reply(value: Any) -> Reply:
    reply = Reply()
    unfinished = False
    for _ in range(MAX_ENVELOPES):
        logged, value = value, decoded(value)
        if chunks := streams.chunks_in(value):
            value = streams.whole_body(chunks)
        if isinstance(value, dict):
            if value.get("lc") and not shapes.is_message(value):  # A serialised generation, around its message.
                value = object_in(value.get("kwargs"))
            if is_http_error(value):
                break
            reply.id = reply.id or _id(value.get("id"))
            if value.get("object") == "response":  # It repeats the request's settings.
                reply.tools = offered_tools(value)
                reply.previous_response_id = _id(value.get("previous_response_id"))
            unfinished |= (
                shapes.is_unfinished(first(value, shapes.FINISH_FIELDS)) or value.get("status") == "incomplete"
            )
        if (items := _reply_items(value)) is not None:
            reply.messages, defined = chat.conversation(items)
            reply.tools |= defined
            break
        value = _inside_reply(value)
        if value is None:
            reply.messages = _unknown_reply(logged)
            break
    if unfinished and not any(message.calls for message in reply.messages):
        reply.messages = [not_understood("".join(message.text for message in reply.messages))]
    return reply


def is_http_error(record: Json) -> bool:
    status = first(record, ("status_code", "statusCode", "status"))
    return isinstance(status, int) and status >= 400


def opening(messages: list[Message]) -> str | None:
    """What the user said first."""
    return next((message.text for message in messages if message.role == "user"), None)


def _items_of(value: Any) -> list[Any] | None:
    value = decoded(value)
    if isinstance(value, list) and len(value) == 1 and shapes.is_conversation(value[0]):  # LangChain's batch of one.
        return value[0]
    if isinstance(value, list) and value and isinstance(value[0], str):  # A span's list of texts.
        value = [decoded(item) for item in value]
    if isinstance(value, list) and value and all(isinstance(item, dict) and item.get("parts") for item in value):
        return value  # In a request to Gemini, the user's role may be left out.
    return value if shapes.is_conversation(value) else None


def _settings_in(body: Json) -> Iterator[Json]:
    yield body
    for name in SETTINGS_FIELDS:
        if body.get(name):
            yield object_in(body[name])


def _id(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def _reply_items(value: Any) -> list[Any] | None:
    """The messages that `value` is, or None if they lie deeper."""
    if not value:
        return []
    if isinstance(value, str):
        is_unread = UNREAD_OBJECT.match(value) or ENCODED_BODY.match(value)
        return None if is_unread else [{"role": "assistant", "content": value}]
    if isinstance(value, list):
        if all(isinstance(part, dict) and not shapes.is_message(part) for part in value):
            is_parts = any(classify(part)[0] != Kind.UNKNOWN for part in value) and "message" not in value[0]
            return [{"role": "assistant", "content": value}] if is_parts else None
        if not shapes.is_conversation(value):
            return None
        is_choices = "role" not in value[0] and {"message", "index"} & value[0].keys()
        return None if is_choices else value
    if not isinstance(value, dict) or isinstance(value.get("message"), dict):
        return None
    if shapes.is_message(value):
        return [value]
    if first_filled(value, REPLY_ENVELOPES) or _http_body(value) is not None:
        return None
    if first_filled(value, ("content", "text", "parts", *shapes.CALLS_FIELDS)):
        return [value | {"role": "assistant"}]
    is_empty = value.get("error") or any(name in value for name in (*REPLY_ENVELOPES, "content"))
    return [] if is_empty else None


def _inside_reply(value: Any) -> Any:
    """Of several choices, the first is taken to be the one that the agent used."""
    if isinstance(value, list):
        return value[0] if isinstance(value[0], list | dict) or len(value) == 1 else None
    if not isinstance(value, dict):
        return None
    return first_filled(value, REPLY_ENVELOPES) or _http_body(value)


def _http_body(response: Json) -> Any:
    """As a HAR file has it."""
    content = response.get("content")
    return content.get("text", "") if isinstance(content, dict) and "mimeType" in content else None


def _unknown_reply(value: Any) -> list[Message]:
    """It may be the model's own JSON, or a call in a shape that we do not know."""
    text = text_of(value)
    return [Message("assistant", text, skip_reason=ENCODED) if ENCODED_BODY.match(text) else not_understood(text)]


def not_understood(text: str) -> Message:
    return Message("assistant", text, skip_reason=chat.NOT_UNDERSTOOD)
