"""ATIF, the Agent Trajectory Interchange Format."""

from collections.abc import Iterable, Iterator
from typing import Any

from turnout.training.episodes import definitions, shapes
from turnout.training.episodes.episode import Episode, Message, ToolCall
from turnout.training.episodes.parts import text_of
from turnout.training.episodes.values import arguments_text
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.summary import Skips

NAME = "ATIF"
COPIED = "steps that were copied from an earlier trajectory as context"


def recognises(record: dict[str, Any]) -> bool:
    return str(record.get("schema_version", "")).upper().startswith("ATIF")


def read(records: Iterable[Record], skips: Skips) -> Iterator[Episode]:
    for place, record in records:
        with skip_if_malformed(place, skips):
            messages = [message for step in record["steps"] for message in _messages(step)]
            yield Episode(place, messages, definitions.tools(record.get("agent", {}).get("tool_definitions")), record)


def _messages(step: dict[str, Any]) -> Iterator[Message]:
    calls = tuple(
        ToolCall(call.get("tool_call_id"), call["function_name"], arguments_text(call.get("arguments")))
        for call in step.get("tool_calls") or ()
    )
    role = shapes.ROLES[step["source"]]
    skip_reason = COPIED if role == "assistant" and step.get("is_copied_context") else None
    yield Message(role, text_of(step.get("message")), calls, skip_reason=skip_reason)
    for result in (step.get("observation") or {}).get("results") or ():
        if result.get("content") is not None:  # Without content, nothing shows whether the call worked.
            yield Message("tool", text_of(result["content"]), call_id=result.get("source_call_id"))
