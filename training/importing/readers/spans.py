"""Spans from any tracing system, brought to one shape. What their attributes mean is for `assembling/` to say.

That covers OTLP, Jaeger, Zipkin, OpenTelemetry's console exporter, Langfuse's observations and LangSmith's runs. A span
is known by its fields and never by its vendor, so other systems with the same ideas are read too.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from turnout.training.episodes import shapes
from turnout.training.episodes.chat import MALFORMED
from turnout.training.episodes.values import Json, decoded, first, first_filled, object_in
from turnout.training.importing.readers.containers import LISTS_OF_ONE_RUN, Found, describing_fields, find, find_all
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.summary import Skips

NAME = "spans"

# Each lists the spellings of one field.
TRACE_FIELDS = ("traceId", "trace_id", "traceID", "TraceId", "context.trace_id", "root_span_id")
SPAN_ID_FIELDS = ("spanId", "span_id", "spanID", "SpanId", "context.span_id")
PARENT_FIELDS = (
    "parentSpanId parent_span_id ParentSpanId parentId parent_id parentObservationId parent_observation_id "
    "parent_run_id span_parents references parent parentSpanContext"
).split()
START_FIELDS = "startTimeUnixNano start_time_unix_nano startTime start_time started_at startedAt start_ns".split()
END_FIELDS = [name.replace("start", "end") for name in START_FIELDS]
NAME_FIELDS = ("name", "operationName", "span_name", "SpanName", "op_name")
KIND_FIELDS = ("run_type", "span_type", "span_kind", "spanType", "type", "kind")
ATTRIBUTES_FIELDS = ("attributes", "span_attributes", "SpanAttributes", "tags")
INPUT_FIELDS, OUTPUT_FIELDS = ("input", "inputs"), ("output", "outputs", "response")
DETAILS_FIELDS = ("span_data", "meta")  # Where some systems keep a span's type, input and output.
CONTENT_FIELDS = (*ATTRIBUTES_FIELDS, *INPUT_FIELDS, "output", "outputs", *DETAILS_FIELDS, "events", "body")
FAILED_STATUSES = ("2", "error", "status_code_error", "statuscode.error", "failed")


@dataclass
class Span:
    place: str
    trace: str
    id: str | None
    parent: str | None
    name: str
    kind: str  # The system's own word for it, such as GENERATION or llm.
    started: float  # Only its order among the spans of one trace means anything. 0 if unknown.
    ended: float
    input: Any
    output: Any
    error: str | None  # None unless it failed.
    attributes: Json  # Flat, with dotted names.
    events: list[tuple[str, Json]]  # Each one's name and attributes.
    fields: Json


def recognises(record: Json) -> bool:
    """A conversation may have spans inside it, as details, and is then read for itself."""
    outermost = find("", record, lambda inner: _is_span(inner) or shapes.is_conversation(inner.get("messages")), {})
    return any(_is_span(found.record) for found in outermost)


def read(records: Iterable[Record], skips: Skips) -> Iterator[Span]:
    for found in find_all(records, _is_span, "span", skips):
        yield from _span_and_children(found, None, skips)


def flattened(value: Any, prefix: str = "") -> Json:
    """Dotted names for the leaves of an object or a list."""
    if not isinstance(value, dict | list):
        return {} if value is None else {prefix: value}
    flat: Json = {}
    for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
        flat |= flattened(inner, f"{prefix}.{name}" if prefix else str(name))
    return flat


def _is_span(record: Json) -> bool:
    if record.get("messages") or record.get("request"):  # A log of model calls may have a trace's id too.
        return False
    if isinstance(record.get("context"), dict):
        record = record | record["context"]
    if first(record, SPAN_ID_FIELDS) is not None or record.get("run_type"):
        return any(name in record for name in (*CONTENT_FIELDS, *START_FIELDS))
    if first(record, TRACE_FIELDS) is None:
        return False
    is_timed = first(record, START_FIELDS) is not None
    return is_timed or ("id" in record and any(record.get(name) for name in CONTENT_FIELDS))


def _span_and_children(found: Found, parent: Span | None, skips: Skips) -> Iterator[Span]:
    with skip_if_malformed(found.place, skips):
        span = _span(found, parent)
        yield span
        for name in LISTS_OF_ONE_RUN:
            if isinstance(children := found.record.get(name), list):
                for child in find(found.place, children, _is_span, span.fields):
                    yield from _span_and_children(child, span, skips)


def _span(found: Found, parent: Span | None) -> Span:
    place, record, outer = found
    for name in ("context", *DETAILS_FIELDS):
        if record.get(name):
            record = record | object_in(record[name])
    attributes = _attributes(record)
    events = [_event(event) for event in decoded(first_filled(record, ("events", "logs")) or []) if event]
    if "body" in record:  # A log record, which is an event of the span whose id it has.
        events.append(_event(record))
    fields = outer | describing_fields(record)
    span_id = _id(first(record, (*SPAN_ID_FIELDS, "id")))
    trace = _id(first(record, TRACE_FIELDS) or first(outer, TRACE_FIELDS)) or (parent.trace if parent else None)
    return Span(
        place=place,
        trace=trace or place.partition("[")[0],
        id=span_id,
        parent=_id(first_filled(record, PARENT_FIELDS)) or (parent.id if parent else None),
        name=str(first(record, NAME_FIELDS) or attributes.get("name") or ""),
        kind=str(first(record, KIND_FIELDS) or attributes.get("type") or ""),
        started=time_in(first(record, (*START_FIELDS, "timestamp", "Timestamp", "created"))),
        ended=time_in(first(record, END_FIELDS)),
        input=_unless_null(first(record, INPUT_FIELDS)),
        output=_unless_null(first(record, OUTPUT_FIELDS)),
        error=_error(record, attributes),
        attributes=attributes,
        events=events,
        fields=fields,
    )


def _attributes(record: Json) -> Json:
    """Those of OpenTelemetry, wherever the system keeps them, and its own notes on the span."""
    attributes: Json = {}
    for name in ("extra", "metadata"):
        if record.get(name):
            notes = object_in(record[name])
            attributes |= notes | _named_values(notes.get("attributes"))
    for name in ATTRIBUTES_FIELDS:
        if record.get(name):
            attributes |= _named_values(record[name])
    for name, value in record.items():
        if name.startswith("attributes.") and value not in (None, ""):  # A column of a flat table.
            attributes |= _named_values({name.removeprefix("attributes."): value})
    return attributes


def _named_values(values: Any) -> Json:
    """From a list of keys with their values, or from an object, whose inner objects get dotted names as well."""
    values = decoded(values)
    if isinstance(values, list):
        if values and isinstance(values[0], dict):
            return {pair["key"]: _untyped(pair.get("value")) for pair in values if "key" in pair}
        return dict(pair for pair in values if isinstance(pair, tuple))  # Parquet's maps. A list of texts is only tags.
    if not isinstance(values, dict):
        return {}
    named = dict(values)
    for name, value in values.items():
        if isinstance(value, dict):
            named[name] = _untyped(value)
            named |= {f"{name}.{inner}": leaf for inner, leaf in _named_values(value).items()}
    return named


def _untyped(value: Any) -> Any:
    """OTLP wraps every value in an object that names its type."""
    if not isinstance(value, dict):
        return value
    if (text := value.get("stringValue")) is not None:
        return text
    for type_name, inner in value.items():
        if inner is None:
            continue
        if type_name in ("arrayValue", "array_value"):
            return [_untyped(item) for item in inner.get("values") or ()]
        if type_name in ("kvlistValue", "kvlist_value"):
            return _named_values(inner.get("values"))
        if type_name.lower().replace("_", "") in ("stringvalue", "intvalue", "doublevalue", "boolvalue"):
            return inner
    return value


def _event(event: Json) -> tuple[str, Json]:
    attributes = _named_values(first(event, ("attributes", "fields"))) | object_in(_untyped(event.get("body")))
    name = first_filled(event, ("eventName", "event_name", "name")) or first(attributes, ("event.name", "event"))
    return str(name), attributes


def _error(record: Json, attributes: Json) -> str | None:
    status = decoded(record.get("status"))
    status = status if isinstance(status, dict) else {"code": status}
    codes = [
        first(status, ("code", "status_code")),
        first(record, ("status_code", "statusCode", "StatusCode", "status.code")),
        record.get("level"),
        first(attributes, ("otel.status_code", "gen_ai.tool.status", "tool.status")),
    ]
    raised = _unless_null(first_filled(record, ("error", "error_info", "exception"))) or attributes.get("error.type")
    if not raised and attributes.get("error") is not True and not any(str(c).lower() in FAILED_STATUSES for c in codes):
        return None
    message = first_filled(status, ("message", "description")) or attributes.get("otel.status_description")
    return str(message or _unless_null(first_filled(record, ("statusMessage", "status_message"))) or raised or "")


def _id(value: Any) -> str | None:
    if isinstance(value, list):
        value = value[0] if value else None
    if isinstance(value, dict):
        value = first(value, SPAN_ID_FIELDS)
    return str(value) if _unless_null(value) else None


def _unless_null(value: Any) -> Any:
    """A CSV file spells it out."""
    return None if value in ("null", "") else value


def time_in(value: Any) -> float:
    """A number that orders it among times of the same form. 0 if it cannot be read."""
    try:
        return float(value[0] + value[1] / 1e9 if isinstance(value, list) else value or 0)  # Seconds and nanoseconds.
    except MALFORMED:
        pass
    try:
        moment = datetime.fromisoformat(str(value).strip('"'))
    except ValueError:
        return 0.0
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
