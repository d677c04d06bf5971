"""OpenTelemetry spans in OTLP JSON, with GenAI or OpenInference attributes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from turnout.training.episodes import chat
from turnout.training.episodes.episode import Episode
from turnout.training.importing.readers import spans
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.summary import Skips

NAME = "OpenTelemetry spans"
CONTAINERS = ("resourceSpans", "batches", "scopeSpans", "instrumentationLibrarySpans", "spans")
FAILED_BY_STATUS = {1: False, "STATUS_CODE_OK": False, "OK": False, 2: True, "STATUS_CODE_ERROR": True, "ERROR": True}


def recognises(record: dict[str, Any]) -> bool:
    return any(key in record for key in CONTAINERS) or {"spanId", "attributes"} <= record.keys()


def read(records: Iterable[Record], skips: Skips) -> Iterator[Episode]:
    traces: dict[str, tuple[list[Episode], list[spans.ToolRun]]] = defaultdict(lambda: ([], []))
    for place, record in records:
        with skip_if_malformed(place, skips):
            for span in _spans(record):
                with skip_if_malformed(f"{place} span {span.get('spanId')}", skips):
                    attributes = _plain(span.get("attributes") or [])
                    calls, runs = traces[span["traceId"]]
                    if items := _conversation(attributes):
                        calls.append(
                            Episode(place, chat.messages(items), offered_tools(attributes), attributes, partial=True)
                        )
                    elif run := _tool_run(span, attributes):
                        runs.append(run)
    for calls, runs in traces.values():
        yield from spans.join(calls, runs)


def offered_tools(attributes: dict[str, Any]) -> dict[str, str | None]:
    pydantic_ai = chat.decoded(attributes.get("model_request_parameters")) or {}
    return chat.tools(
        chat.decoded(attributes.get("gen_ai.tool.definitions"))
        or _numbered(attributes, "llm.request.functions")
        or [tool["tool.json_schema"] for tool in _numbered(attributes, "llm.tools")]
        or pydantic_ai.get("function_tools", []) + pydantic_ai.get("output_tools", [])
    )


def _spans(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if "spanId" in record:
        yield record
    for key in CONTAINERS:
        for inner in record.get(key) or ():
            yield from _spans(inner)


def _plain(value: Any) -> Any:
    """OTLP wraps every value in an object that names its type."""
    if isinstance(value, list):
        return {pair["key"]: _plain(pair["value"]) for pair in value}
    if "arrayValue" in value:
        return [_plain(item) for item in value["arrayValue"].get("values", [])]
    if "kvlistValue" in value:
        return _plain(value["kvlistValue"].get("values", []))
    return next(iter(value.values()), None) if all(key.endswith("Value") for key in value) else value


def _numbered(attributes: dict[str, Any], prefix: str) -> list[dict[str, Any]]:
    """A list that was flattened to `prefix.0.key`, `prefix.1.key` and so on."""
    items: dict[int, dict[str, Any]] = defaultdict(dict)
    for key, value in attributes.items():
        index, _, rest = key.removeprefix(f"{prefix}.").partition(".")
        if key.startswith(f"{prefix}.") and index.isdecimal():
            items[int(index)][rest] = value
    return [items[index] for index in sorted(items)]


def _conversation(attributes: dict[str, Any]) -> list[Any]:
    if "gen_ai.input.messages" in attributes:
        asked, replied = (chat.decoded(attributes.get(f"gen_ai.{side}.messages")) or [] for side in ("input", "output"))
        return asked + replied[:1]
    if asked := _numbered(attributes, "gen_ai.prompt"):
        replied = [{"role": "assistant"} | item for item in _numbered(attributes, "gen_ai.completion")[:1]]
        return [item | {"tool_calls": _numbered(item, "tool_calls")} for item in asked + replied]
    return [
        {
            "role": item["message.role"],
            "content": item.get("message.content")
            or "\n".join(part.get("message_content.text", "") for part in _numbered(item, "message.contents")),
            "tool_call_id": item.get("message.tool_call_id"),
            "tool_calls": [
                {key.rpartition(".")[2]: value for key, value in call.items()}
                for call in _numbered(item, "message.tool_calls")
            ],
        }
        for item in _numbered(attributes, "llm.input_messages") + _numbered(attributes, "llm.output_messages")
    ]


def _tool_run(span: dict[str, Any], attributes: dict[str, Any]) -> spans.ToolRun | None:
    def first(*keys: str) -> Any:
        return next((attributes[key] for key in keys if attributes.get(key)), None)

    if not (name := first("gen_ai.tool.name", "tool.name")):
        return None
    status = span.get("status") or {}
    output = first("gen_ai.tool.call.result", "gcp.vertex.agent.tool_response", "output.value") or status.get("message")
    return spans.ToolRun(
        float(span.get("startTimeUnixNano", 0)),
        first("gen_ai.tool.call.id", "tool.id", "tool_call.id"),
        name,
        chat.text_of(output),
        True if "error.type" in attributes else FAILED_BY_STATUS.get(status.get("code")),
    )
