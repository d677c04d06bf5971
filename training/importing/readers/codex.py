"""Codex CLI's sessions, which it calls rollouts: the items of OpenAI's Responses API, among events of its own."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from turnout.training.episodes import chat
from turnout.training.episodes.episode import Episode, Message
from turnout.training.episodes.parts import text_of
from turnout.training.episodes.values import Json
from turnout.training.importing.readers.coding_agents import REWOUND, as_cut_short
from turnout.training.importing.readers.containers import describing_fields
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.summary import Skips

NAME = "Codex CLI session"

PRINTED_EVENTS = "runs printed by `codex exec --json`, which lack the task (import their files in ~/.codex/sessions)"
LINE_TYPES = ("session_meta", "response_item", "event_msg", "turn_context")
UNSEEN_ITEM_TYPES = ("ghost_snapshot", "compaction_summary", "context_compaction")
# What the program writes under the user's role: the project's instructions, the environment, notices and so on.
ADDED_CONTEXT = re.compile(r"\s*(?:# AGENTS\.md instructions|</?image\b[^>]*>\s*\Z|<(skill|[a-z]+(?:_[a-z]+)+)[ >])")
END_OF_EDITORS_CONTEXT = "## My request for Codex:"


def recognises(record: Json) -> bool:
    if record.get("type") in LINE_TYPES and isinstance(record.get("payload"), dict):
        return True
    return _is_old_header(record) or record.get("record_type") == "state" or record.get("type") == "thread.started"


def read(records: Iterable[Record], skips: Skips) -> Iterator[Episode]:
    session: Session | None = None
    for place, record in records:
        with skip_if_malformed(place, skips):
            kind, payload = _line(record)
            # A session that was forked has its parent's header right after its own.
            if session is None or (kind == "session_meta" and session.messages):
                if session:
                    yield from session.episodes()
                session = Session(place, describing_fields(payload) if kind == "session_meta" else {})
            if kind == "response_item":
                session.add_item(payload)
            elif kind == "event_msg":
                session.add_event(payload, skips)
            elif kind == "thread.started":
                skips.add(PRINTED_EVENTS, place)
    if session:
        yield from session.episodes()


class Session:
    def __init__(self, place: str, fields: Json) -> None:
        self.place = place
        self.fields = fields
        self.messages: list[Message] = []
        self._turn_starts: list[int] = []  # Where each of the user's own messages is.
        self._failed_calls: set[str] = set()  # By id. Events report failures that a result's text may not show.

    def add_item(self, item: Json) -> None:
        if item.get("role") == "user" or item["type"] == "agent_message":  # The latter is from another agent.
            if text := _typed_text(item["content"]):
                self._turn_starts += [len(self.messages)] if item.get("role") else []
                self.messages.append(Message("user", text))
        elif item.get("phase") != "commentary" and item["type"] not in UNSEEN_ITEM_TYPES:
            # Commentary is what the agent says between calls. It is never a reply.
            self.messages += chat.messages_of(_with_plain_output(item))

    def add_event(self, event: Json, skips: Skips) -> None:
        if event["type"] == "thread_rolled_back":
            self._roll_back(int(event["num_turns"]), skips)
        elif event["type"] == "turn_aborted":
            if self.messages:
                self.messages[-1] = as_cut_short(self.messages[-1])
        elif event["type"] == "item_completed":
            if event["item"].get("type") == "McpToolCall" and event["item"].get("status") == "failed":
                self._failed_calls.add(event["item"]["id"])
        elif event["type"] == "mcp_tool_call_end":
            if "Err" in event["result"] or event["result"]["Ok"].get("isError"):
                self._failed_calls.add(event["call_id"])
        elif event["type"] == "patch_apply_end" and event.get("success") is False:
            self._failed_calls.add(event["call_id"])

    def episodes(self) -> Iterator[Episode]:
        """This session's, unless it is empty."""
        flagged = (
            replace(message, failed=True) if message.call_id in self._failed_calls else message
            for message in self.messages
        )
        if self.messages:
            yield Episode(self.place, chat.joined_steps(flagged), fields=self.fields)

    def _roll_back(self, turns: int, skips: Skips) -> None:
        if turns < 1 or not self._turn_starts:
            return
        start = self._turn_starts[-turns:][0]
        if steps := sum(message.role == "assistant" for message in chat.joined_steps(self.messages[start:])):
            skips.add(REWOUND, self.place, steps)
        del self.messages[start:], self._turn_starts[-turns:]


def _line(record: Json) -> tuple[str, Json]:
    """Its type and its payload. Early versions wrote the header and the items bare."""
    if "payload" in record:
        return record["type"], record["payload"]
    if _is_old_header(record):
        return "session_meta", record
    if "record_type" in record:
        return "state", record
    return ("response_item" if "." not in record["type"] else record["type"]), record


def _is_old_header(record: Json) -> bool:
    return {"id", "timestamp", "instructions"} <= record.keys() <= {"id", "timestamp", "instructions", "git", "cwd"}


def _typed_text(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = (text_of([part]) for part in parts if isinstance(part, str) or part["type"] != "encrypted_content")
    typed = "\n".join(text for text in texts if not _is_added_context(text))
    return typed.rpartition(END_OF_EDITORS_CONTEXT)[2].strip()


def _is_added_context(text: str) -> bool:
    """A user's own message may open with a tag too, but then it goes on after that tag has closed."""
    added = ADDED_CONTEXT.match(text)
    return added is not None and (added[1] is None or text.rstrip().endswith(f"</{added[1]}>"))


def _with_plain_output(item: Json) -> Json:
    """A result's output is text or a list of parts, except in a few versions."""
    output = item.get("output")
    if not isinstance(output, dict):
        return item
    if "content" in output:
        return item | {"output": output["content"], "is_error": True if output.get("success") is False else None}
    return item | {"output": [output]}
