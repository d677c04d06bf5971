"""Claude Code transcripts: one event a line, each pointing at its parent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from turnout.training.episodes import chat
from turnout.training.episodes.episode import Episode
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.summary import Skips

NAME = "Claude Code transcript"


def recognises(record: dict[str, Any]) -> bool:
    return record.get("type") in ("user", "assistant") and "message" in record


def read(records: Iterable[Record], skips: Skips) -> Iterator[Episode]:
    threads: dict[tuple[Any, ...], list[tuple[str, dict[str, Any]]]] = defaultdict(list)
    thread_of: dict[str, tuple[Any, ...]] = {}
    for place, event in records:
        with skip_if_malformed(place, skips):
            # A subagent's events are interleaved with its caller's, and are an episode of their own.
            thread: tuple[Any, ...] = (event.get("sessionId"),)
            if event.get("isSidechain"):
                known = thread_of.get(event.get("parentUuid"))
                own = (*thread, event.get("agentId") or event.get("uuid"))
                thread = thread_of[event.get("uuid")] = known or own
            if event["type"] in ("user", "assistant") and not (event.get("isMeta") or event.get("isApiErrorMessage")):
                chat.messages([event["message"]])  # If it is malformed, it fails here, and is skipped alone.
                threads[thread].append((place, event))
    for events in threads.values():
        place, first = events[0]
        yield Episode(place, chat.messages(_whole_replies([event["message"] for _, event in events])), fields=first)


def _whole_replies(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A reply is logged in pieces, and one call's result may come between them. The model had not seen it."""
    pieces = defaultdict(list)
    for number, message in enumerate(messages):
        pieces[str(message.get("id") or number)].append(message)
    return [piece for reply in pieces.values() for piece in reply]
