"""Logs with one message a record, such as a table of a chat's database, gathered into conversations."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from turnout.training.episodes import shapes
from turnout.training.episodes.chat import MALFORMED
from turnout.training.episodes.values import first
from turnout.training.importing.readers.containers import describing_fields
from turnout.training.importing.readers.json_records import Record
from turnout.training.importing.readers.spans import time_in
from turnout.training.importing.summary import Skips

FAR_APART = "messages that lie far from the earlier ones of their session (sort the file by session, then by time)"
SESSION_FIELDS = ("session_id", "sessionId", "conversation_id", "conversationId", "thread_id", "run_id", "trace_id")
TIME_FIELDS = ("timestamp", "created_at", "createdAt")
# Past this many, the session that has been quiet for longest is taken to be over, so that memory stays level.
MAX_HELD_MESSAGES = 20_000


def with_messages_gathered(records: Iterable[Record], skips: Skips) -> Iterator[Record]:
    """Records that are single messages become one record for each conversation. Others pass as they are."""
    held: dict[str | None, list[Record]] = {}  # By session. The one that was last added to comes last.
    held_count = 0
    over: set[str | None] = set()
    session = None
    for place, record in records:
        if _is_list_of_rows(record):
            listed = [(f"{place}[{index}]", row) for index, row in enumerate(record["messages"])]
            yield from with_messages_gathered(listed, skips)
            continue
        if not _is_row(record):
            yield place, record
            continue
        if (named := first(record, SESSION_FIELDS)) is not None:
            session = str(named)
        if session in over:
            skips.add(FAR_APART, place)
            continue
        rows = held[session] = held.pop(session, [])
        if session is None and rows and _starts_again(rows[-1], (place, record)):
            yield _one_record(rows)
            held_count -= len(rows)
            rows = held[session] = []
        rows.append((place, record))
        held_count += 1
        while held_count > MAX_HELD_MESSAGES and len(held) > 1:
            quietest = next(iter(held))
            over.add(quietest)
            held_count -= len(held[quietest])
            yield from _conversations(held.pop(quietest))
    for rows in held.values():
        yield from _conversations(rows)


def _is_row(record: Any) -> bool:
    with suppress(*MALFORMED):  # The reader of conversations will count it.
        return isinstance(record, dict) and "messages" not in record and shapes.is_message(record)
    return False


def _is_list_of_rows(record: Any) -> bool:
    """A bare list of messages is one conversation, unless each names its session, as in a table saved as JSON."""
    if not isinstance(record, dict) or record.keys() != {"messages"} or not isinstance(record["messages"], list):
        return False
    named = (isinstance(row, dict) and first(row, SESSION_FIELDS) is not None for row in record["messages"])
    return bool(record["messages"]) and all(named)


def _conversations(rows: list[Record]) -> Iterator[Record]:
    """Of one session."""
    rows = _in_order(rows)
    starts = [index for index, pair in enumerate(pairwise(rows), 1) if _starts_again(*pair)]
    for start, end in pairwise([0, *starts, len(rows)]):
        yield _one_record(rows[start:end])


def _in_order(rows: list[Record]) -> list[Record]:
    """By time, if every message names its session and its time. An export may well have the newest first."""
    times = [time_in(first(record, TIME_FIELDS)) for _, record in rows]
    if not all(times) or any(first(record, SESSION_FIELDS) is None for _, record in rows):
        return rows
    timed = list(zip(times, rows, strict=True))
    if times[0] > times[-1]:  # So that messages of the same second are turned round too.
        timed.reverse()
    return [row for _, row in sorted(timed, key=lambda pair: pair[0])]


def _starts_again(earlier: Record, later: Record) -> bool:
    return bool(later[1].get("role") == "system" and earlier[1].get("role") != "system")


def _one_record(rows: list[Record]) -> Record:
    place, opening = rows[0]
    return place, describing_fields(opening) | {"messages": [message for _, message in rows]}
