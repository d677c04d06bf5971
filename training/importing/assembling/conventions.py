"""What a span says: a call to a model, or a run of a tool.

Instrumentations name these differently: OpenTelemetry's GenAI conventions in their three generations, OpenInference,
Vercel's AI SDK, and the plain input and output of other systems. One span often has several, and all are tried.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, TypeVar

from turnout.training.episodes import bodies, chat, shapes
from turnout.training.episodes.bodies import Reply, Request
from turnout.training.episodes.chat import MALFORMED
from turnout.training.episodes.definitions import Tools, tools
from turnout.training.episodes.episode import Message, ModelCall
from turnout.training.episodes.items import CALL_ID_FIELDS
from turnout.training.episodes.parts import text_of, tool_result
from turnout.training.episodes.values import Json, arguments_text, decoded, first, first_filled, object_in
from turnout.training.importing.readers.spans import Span, flattened

T = TypeVar("T")


class Work(Enum):
    MODEL = auto()
    TOOL = auto()
    AGENT = auto()
    OTHER = auto()


WORK_BY_KIND = {
    **dict.fromkeys("llm generation chat chat_model generate_content text_completion response".split(), Work.MODEL),
    **dict.fromkeys("model_generation model_step call_llm completion".split(), Work.MODEL),
    **dict.fromkeys("tool execute_tool function tool_call mcp_tool_call ai.toolcall".split(), Work.TOOL),
    **dict.fromkeys(("agent", "invoke_agent"), Work.AGENT),
    **dict.fromkeys("chain workflow embedding embeddings retriever".split(), Work.OTHER),
}

# Each lists the attributes that may hold one thing, the most telling first.
KIND = (
    "openinference.span.kind gen_ai.operation.name ai.operationId mlflow.spanType langsmith.span.kind "
    "traceloop.span.kind langfuse.observation.type llm.request.type gen_ai.span.kind"
).split()
INPUT = (
    "gcp.vertex.agent.llm_request input.value mlflow.spanInputs langfuse.observation.input traceloop.entity.input "
    "request_data ai.prompt"
).split()
OUTPUT = (
    "output.value mlflow.spanOutputs langfuse.observation.output traceloop.entity.output response_data final_result"
).split()
ASKED = "gen_ai.input.messages ai.prompt.messages gen_ai.request.messages gen_ai.prompt llm.input_messages".split()
REPLIED = "gen_ai.output.messages gen_ai.completion llm.output_messages gcp.vertex.agent.llm_response".split()
OFFERED = (
    "gen_ai.tool.definitions llm.tools llm.request.functions ai.prompt.tools mlflow.chat.tools gen_ai.request.tools "
    "gen_ai.request.available_tools tools"
).split()
SETTINGS = ("llm.invocation_parameters", "invocation_params")
FINISH_REASON = ("gen_ai.response.finish_reasons", "ai.response.finishReason")
NAME_THAT_MARKS_A_TOOL = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name")
TOOL_NAME = (*NAME_THAT_MARKS_A_TOOL, "traceloop.entity.name")
TOOL_CALL_ID = ("gen_ai.tool.call.id", "tool.id", "tool_call.id", "ai.toolCall.id", "tool.call_id", *CALL_ID_FIELDS)
TOOL_INPUT = ("gen_ai.tool.call.arguments", "gcp.vertex.agent.tool_call_args", "ai.toolCall.args", "tool_arguments")
TOOL_OUTPUT = ("gen_ai.tool.call.result", "gcp.vertex.agent.tool_response", "ai.toolCall.result", "tool_response")
# A table of spans has each of these as one list, whose items have dotted names inside.
LISTED_IN_TABLES = ("llm.input_messages", "llm.output_messages", "llm.tools", "llm.request.functions")
# Lists that a span holds as `name.0.field`, `name.1.field` and so on.
NUMBERED = ("gen_ai.prompt", "gen_ai.completion", *LISTED_IN_TABLES)
NUMBERED_PREFIXES = tuple(f"{name}." for name in NUMBERED)
ROLE_BY_EVENT = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
CHOICE_EVENT = "gen_ai.choice"


@dataclass(frozen=True)
class ToolRun:
    span: Span
    arguments: str
    result: Message


class SpanContent:
    def __init__(self, span: Span) -> None:
        self.span = span
        self._attributes = dict(span.attributes)
        self._asked_in_events: list[Json] = []
        self._replied_in_events: list[Any] = []
        self._read_events()
        self._attributes |= _numbered_lists(self._attributes)
        self.work = self._work()

    def model_call(self) -> ModelCall:
        """It has no messages if the span has none. It raises an error if it has some and none can be read."""
        span = self.span
        request = self._request()
        request.tools = request.tools or self._tools()
        fields = span.fields | {name: value for name, value in span.attributes.items() if _describes(name, value)}
        call = bodies.model_call(span.place, request, self._reply(), fields)
        call.trace = span.trace
        return call

    def tool_run(self) -> ToolRun:
        span, attributes = self.span, self._attributes
        name = str(first_filled(attributes, TOOL_NAME) or span.name.removeprefix("execute_tool "))
        given = first(attributes, TOOL_INPUT) or span.input or first(attributes, INPUT)
        outputs = [first(attributes, TOOL_OUTPUT), span.output, first(attributes, OUTPUT), *self._replied_in_events]
        result = _result_in(next((output for output in outputs if output is not None), None))
        result = replace(
            result,
            text=result.text or span.error or "",
            call_id=first_filled(attributes, TOOL_CALL_ID) or result.call_id,
            # A status of OK says only that nothing was raised, so the result's own text is still to be judged.
            failed=True if span.error is not None else result.failed,
            name=name,
        )
        return ToolRun(span, arguments_text(given), result)

    def _work(self) -> Work:
        for kind in (*map(self._attributes.get, KIND), self.span.kind):
            if kind and (work := WORK_BY_KIND.get(str(kind).strip('"').lower())):
                return work
        if first_filled(self._attributes, NAME_THAT_MARKS_A_TOOL):
            return Work.TOOL
        has_messages = self._asked_in_events or first_filled(self._attributes, (*ASKED, *REPLIED, "request_data"))
        return Work.MODEL if has_messages or self._wraps_a_providers_client() else Work.OTHER

    def _wraps_a_providers_client(self) -> bool:
        """A tracer of functions, such as Weave, has no types of span. It logs the client's arguments and its value."""
        given = object_in(self.span.input)
        return "model" in given and bodies.has_messages(given) and "usage" in object_in(self.span.output)

    def _read_events(self) -> None:
        events = list(self.span.events)
        for name in ("events", "all_messages_events"):  # Logfire keeps them in an attribute.
            listed = decoded(self._attributes.get(name))
            if isinstance(listed, list):
                events += [(event.get("event.name", ""), event) for event in listed if isinstance(event, dict)]
        for name, values in events:
            values = values | object_in(values.get("gen_ai.event.content"))
            if name == CHOICE_EVENT:
                self._replied_in_events.append(values if values.get("message") is None else _choice(values))
            elif name in ROLE_BY_EVENT:
                self._asked_in_events.append(_message_in_event(ROLE_BY_EVENT[name], values))
            elif name.startswith("gen_ai."):
                self._attributes |= values

    def _request(self) -> Request:
        """A body as it was sent is the most complete. A bare prompt may be only a summary of the messages."""
        sources = [self.span.input, *map(self._attributes.get, (*INPUT, *ASKED)), self._asked_in_events]
        prompts = []
        errors: list[Exception] = []
        for source in filter(None, sources):
            body = bodies.request_body(source)
            if body is None:
                prompts += [{"prompt": source}] if isinstance(decoded(source), str) else []
            elif not bodies.has_messages(body):
                prompts.append(body)
            elif request := _attempt(bodies.read_request, body, errors):
                return request
        if errors:
            raise errors[0]
        return bodies.read_request(prompts[0]) if prompts else Request()

    def _reply(self) -> Reply:
        """One form may have lost a call that another has, so text alone is believed last."""
        errors: list[Exception] = []
        replies = []
        for source in filter(None, self._reply_sources()):
            if (reply := _attempt(bodies.read_reply, source, errors)) and reply.messages:
                if any(message.calls for message in reply.messages):
                    return self._with_id(reply)
                replies.append(reply)
        reply = min(replies, key=lambda reply: reply.messages[-1].skip_reason is not None, default=Reply())
        if errors or (reply.messages and shapes.is_unfinished(first(self._attributes, FINISH_REASON))):
            reply.messages = [bodies.not_understood("".join(message.text for message in reply.messages))]
        return self._with_id(reply)

    def _reply_sources(self) -> Iterator[Any]:
        attributes = self._attributes
        yield attributes.get("pydantic_ai.all_messages")  # The whole run.
        for name in REPLIED:
            replied = decoded(attributes.get(name))
            if name == "gen_ai.completion" and isinstance(replied, list) and replied and isinstance(replied[0], dict):
                replied = [{"role": "assistant"} | item for item in replied]
            yield replied
        yield from self._replied_in_events[:1]
        for prefix in ("ai.response.", "ai.result.", "gen_ai.response."):
            calls = attributes.get(f"{prefix}toolCalls") or attributes.get(f"{prefix}tool_calls")
            if (text := attributes.get(f"{prefix}text")) or calls:
                yield {"role": "assistant", "content": text, "tool_calls": calls}
        yield self.span.output
        yield from map(attributes.get, OUTPUT)

    def _with_id(self, reply: Reply) -> Reply:
        reply.id = str(self._attributes.get("gen_ai.response.id") or "") or reply.id
        return reply

    def _tools(self) -> Tools:
        attributes = self._attributes
        pydantic_ai = object_in(attributes.get("model_request_parameters"))
        listings = [
            *map(attributes.get, OFFERED),
            *(first(object_in(attributes.get(name)), bodies.TOOLS_FIELDS) for name in SETTINGS),
            [*(pydantic_ai.get("function_tools") or ()), *(pydantic_ai.get("output_tools") or ())],
        ]
        return next(filter(None, (_attempt(tools, listed, []) for listed in listings if listed)), {})


def _attempt(read: Callable[[Any], T], source: Any, errors: list[Exception]) -> T | None:
    """Another attribute may hold the same thing in a form that can be read."""
    try:
        return read(source)
    except MALFORMED as error:
        errors.append(error)
        return None


def _describes(name: str, value: Any) -> bool:
    is_short = isinstance(value, int | float) or (isinstance(value, str) and len(value) <= 200)
    return is_short and not name.startswith(NUMBERED_PREFIXES)


def _numbered_lists(attributes: Json) -> Json:
    trees: dict[str, Json] = {}
    flat = {name: value for name, value in attributes.items() if name.startswith(NUMBERED_PREFIXES)}
    for name in LISTED_IN_TABLES:
        listed = decoded(attributes.get(name))
        if listed and isinstance(listed, list) and any("." in field for field in listed[0]):
            flat |= flattened(listed, name)
    for name, value in flat.items():
        prefix = next(prefix for prefix in NUMBERED_PREFIXES if name.startswith(prefix))
        *path, leaf = name.removeprefix(prefix).split(".")
        if path and path[0].isdecimal():
            node = trees.setdefault(prefix[:-1], {})
            for step in path:
                if not isinstance(node.get(step), dict):
                    node[step] = {}
                node = node[step]
            node.setdefault(leaf, value)
    return {name: _with_lists(tree) for name, tree in trees.items()}


def _with_lists(tree: Json) -> Any:
    values = {name: _with_lists(value) if isinstance(value, dict) and value else value for name, value in tree.items()}
    return [values[name] for name in sorted(values, key=int)] if all(map(str.isdecimal, values)) else values


def _message_in_event(role: str, values: Json) -> Json:
    message = {"role": role} | (values["message"] if isinstance(values.get("message"), dict) else values)
    content = message.get("content")
    if role == "tool" and isinstance(content, str) and "toolResult" in content[:20]:
        message["content"] = decoded(content)
    return message


def _choice(values: Json) -> Json:
    message = decoded(values["message"])
    message = message if isinstance(message, dict) else {"content": message}
    calls = {"tool_calls": values["tool_calls"]} if values.get("tool_calls") else {}
    return {"role": "assistant", "finish_reason": values.get("finish_reason")} | calls | message


def _result_in(output: Any) -> Message:
    """A tool's span holds what it returned, or the message that a framework made of that."""
    value = decoded(output)
    if isinstance(value, dict) and len(value) == 1 and first(value, ("output", "outputs")) is not None:
        return _result_in(*value.values())
    if isinstance(value, dict) and value.get("role") == "assistant":  # From an event.
        return tool_result({"content": value.get("content")})
    if shapes.is_message(value):
        read = _attempt(chat.messages, [value], [])
        if read and read[0].role == "tool":
            return read[0]
    return Message("tool", text_of(output))
