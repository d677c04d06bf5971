"""Logs of whole conversations, of requests to a model with their responses, or of one message a record."""

from collections.abc import Iterable, Iterator
from typing import Any

from turnout.training.episodes import bodies, shapes
from turnout.training.episodes.definitions import Tools, is_definition, tools
from turnout.training.episodes.episode import Episode, ModelCall
from turnout.training.episodes.values import Json, decoded, first, first_filled
from turnout.training.importing.readers.containers import Found, describing_fields, find, find_all
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.readers.message_rows import with_messages_gathered
from turnout.training.importing.summary import Skips

NAME = "conversations or model calls"

REQUEST_FIELDS = "request request_body requestBody proxy_server_request req body input inputs kwargs".split()
RESPONSE_FIELDS = ("response", "response_body", "responseBody", "response_obj", "res", "completion")
OUTPUT_FIELDS = ("output", "outputs", "result")  # These may as well hold a verdict on a whole conversation.
ONE_SIDED = "replies of a model whose request was not found"
SNAPSHOT = "conversations that the next one repeats and continues"


def recognises(record: Json) -> bool:
    return shapes.is_message(record) or any(find("", record, _holds_messages, {}))


def read(records: Iterable[Record], skips: Skips) -> Iterator[Episode | ModelCall]:
    held: Episode | None = None  # Until the next one shows whether it was only a snapshot of a run that went on.
    for found in find_all(with_messages_gathered(records, skips), _holds_messages, "messages", skips):
        item = None
        with skip_if_malformed(found.place, skips):
            field = _conversation_field(found.record)
            item = _logged_call(found) if field is None else _conversation(found, field)
        if isinstance(item, Episode) and all(message.role == "assistant" for message in item.messages):
            skips.add(ONE_SIDED, item.place)
        elif isinstance(item, Episode):
            if held and _extends(item, held):
                skips.add(SNAPSHOT, held.place)
            elif held:
                yield held
            held = item
        elif item:
            yield item
    if held:
        yield held


def _extends(later: Episode, earlier: Episode) -> bool:
    length = len(earlier.messages)
    return len(later.messages) > length and later.messages[:length] == earlier.messages


def _holds_messages(record: Json) -> bool:
    return _conversation_field(record) is not None or _request_in(record) is not None


def _conversation_field(record: Json) -> str | None:
    """Of several, the usual one or else the longest."""
    if shapes.is_conversation(decoded(record.get("messages"))):
        return "messages"
    lengths = {}
    for name, value in record.items():
        if shapes.is_conversation(items := decoded(value)) and shapes.has_speakers(items):
            lengths[name] = len(items)
    return max(lengths, key=lengths.__getitem__, default=None)


def _request_in(record: Json) -> Json | None:
    """The request's body, if this is a request with its response."""
    if not any(name in record for name in (*RESPONSE_FIELDS, *OUTPUT_FIELDS)):
        return None
    for name in REQUEST_FIELDS:
        if isinstance(request := decoded(record.get(name)), dict) and (body := bodies.request_body(request)):
            return body
    return None


def _logged_call(found: Found) -> ModelCall:
    record = found.record
    body = _request_in(record) or {}
    response = None if bodies.is_http_error(record) else first(record, (*RESPONSE_FIELDS, *OUTPUT_FIELDS))
    reply = bodies.read_reply(response)
    fields = found.outer_fields | describing_fields(record) | describing_fields(body)
    return bodies.model_call(found.place, bodies.read_request(body), reply, fields)


def _conversation(found: Found, field: str) -> Episode | ModelCall:
    """It is a model call after all if a reply lies beside its messages, or if it is a request with none."""
    place, record, outer = found
    if field in (*RESPONSE_FIELDS, *OUTPUT_FIELDS) and (body := bodies.request_body(record)):
        return bodies.model_call(place, bodies.read_request(body), bodies.read_reply(record[field]), _fields(found))
    request = bodies.read_request(outer | record | {"messages": record[field]})
    request.tools = request.tools or _tools_under_any_name(record, field)
    messages = request.messages
    if messages and messages[-1].role != "assistant":
        if (response := _response_beside(record, field)) is not None:
            return bodies.model_call(place, request, bodies.read_reply(response), _fields(found))
        if "model" in record:  # Later requests will repeat it, so its newest step stands for a reply.
            steps = [index for index, message in enumerate(messages) if message.role == "assistant"]
            return ModelCall(place, messages, max(steps, default=len(messages)), request.tools, _fields(found))
    return Episode(place, messages, request.tools, outer | record)


def _tools_under_any_name(record: Json, messages_field: str) -> Tools:
    for name, value in record.items():
        listed = None if name == messages_field else decoded(value)
        if listed and isinstance(listed, list) and all(map(is_definition, listed)):
            return tools(listed)
    return {}


def _response_beside(record: Json, messages_field: str) -> Any:
    if record.get("choices"):
        return record
    output = decoded(first(record, OUTPUT_FIELDS))
    is_reply = isinstance(output, dict | list) or messages_field in REQUEST_FIELDS
    return first_filled(record, RESPONSE_FIELDS) or (output if is_reply else None)


def _fields(found: Found) -> Json:
    return found.outer_fields | describing_fields(found.record)
