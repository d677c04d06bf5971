"""Langfuse traces with their observations, or an export of observations alone."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from turnout.training.episodes import chat
from turnout.training.episodes.episode import Episode
from turnout.training.importing.readers import conversations, otel, spans
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.summary import Skips

NAME = "Langfuse"


def recognises(record: dict[str, Any]) -> bool:
    return "observations" in record or {"traceId", "type", "startTime"} <= record.keys()


def read(records: Iterable[Record], skips: Skips) -> Iterator[Episode]:
    traces: dict[str, tuple[list[Episode], list[spans.ToolRun]]] = defaultdict(lambda: ([], []))
    for place, record in records:
        with skip_if_malformed(place, skips):
            trace = record.get("trace") or record
            fields = trace | {"metadata": chat.decoded(trace.get("metadata"))}
            for observation in record.get("observations", [record]):
                with skip_if_malformed(f"{place} observation {observation.get('id')}", skips):
                    _add(place, observation, fields, *traces[observation["traceId"]])
    for calls, runs in traces.values():
        yield from spans.join(calls, runs)


def _add(
    place: str, observation: dict[str, Any], fields: dict[str, Any], calls: list[Episode], runs: list[spans.ToolRun]
) -> None:
    asked, replied, metadata = (chat.decoded(observation.get(key)) for key in ("input", "output", "metadata"))
    attributes = (metadata.get("attributes") if isinstance(metadata, dict) else None) or {}
    if observation["type"] == "GENERATION":
        calls.append(conversations.exchange(place, asked, replied, fields, partial=True))
        calls[-1].tools = calls[-1].tools or otel.offered_tools(attributes)
    elif observation["type"] == "TOOL":
        runs.append(
            spans.ToolRun(
                datetime.fromisoformat(observation["startTime"]).timestamp(),
                attributes.get("gen_ai.tool.call.id"),
                attributes.get("gen_ai.tool.name") or observation["name"],
                chat.text_of(replied or observation.get("statusMessage")),
                True if observation.get("level") == "ERROR" else None,
            )
        )
