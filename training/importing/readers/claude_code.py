"""Claude Code's transcripts: one event a line, each pointing at its parent, so that they form a tree."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise

from turnout.training.episodes import chat
from turnout.training.episodes.episode import Episode, Message
from turnout.training.episodes.values import Json, first_filled
from turnout.training.importing.readers.coding_agents import REWOUND, as_cut_short
from turnout.training.importing.readers.containers import describing_fields
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.summary import Skips

NAME = "Claude Code transcript"

# Sessions that were joined into one file do not interleave much, so only the latest are kept in memory.
MAX_OPEN_SESSIONS = 16

SLASH_COMMAND = re.compile(r"<command-name>([^<]*)</command-name>")
# What the program writes under the user's role.
LOCAL_OUTPUT = re.compile(r"<local-command-|<bash-(?:input|stdout|stderr)>|Caveat: The messages below were generated")
ADDED_CONTEXT = re.compile(r"\s*<(system-reminder|ide_\w+)>.*?</\1>\s*", re.DOTALL)
INTERRUPTION = "[Request interrupted by user"


class Kind(Enum):
    PROMPT = auto()  # What the user typed.
    COMMAND = auto()  # A slash command. Only some of those go to the model.
    SUMMARY = auto()  # It stands for the earlier conversation after that was compacted.
    REPLY = auto()  # One piece of what the model wrote.
    RESULTS = auto()
    BREAK = auto()  # An interruption, or a reply that the program made up, as it does for an API error.
    OTHER = auto()  # It matters only as a link in the tree.


@dataclass
class Event:
    kind: Kind
    messages: list[Message] = field(default_factory=list)
    reply_id: str | None = None  # The pieces of one reply share it.
    parent: "Event | None" = field(default=None, repr=False)
    is_kept: bool = False


@dataclass
class Thread:
    """The conversation of the main agent or of one subagent, from its start or from a `/clear`."""

    place: str
    fields: Json
    events: list[Event] = field(default_factory=list)
    has_links: bool = False  # Some transcripts were written without any.


def recognises(record: Json) -> bool:
    if record.get("type") in ("user", "assistant"):
        return "message" in record
    is_bookkeeping = record.get("type") in ("file-history-snapshot", "queue-operation") or "leafUuid" in record
    return is_bookkeeping or {"parentUuid", "sessionId", "isSidechain"} <= record.keys()


def read(records: Iterable[Record], skips: Skips) -> Iterator[Episode]:
    sessions: dict[str, Session] = {}  # The one that was last added to comes last.
    for place, record in records:
        with skip_if_malformed(place, skips):
            if record["type"] in ("user", "assistant", "result") or "uuid" in record:
                name = str(first_filled(record, ("sessionId", "session_id")))
                # A resumed session goes on under a new id.
                continued = (session for session in sessions.values() if session.has(record.get("parentUuid")))
                session = sessions.get(name) or next(continued, None) or Session(name)
                sessions.pop(session.name, None)
                sessions[session.name] = session
                session.add(place, record, skips)
        if len(sessions) > MAX_OPEN_SESSIONS:
            yield from sessions.pop(next(iter(sessions))).episodes(skips)
    for session in sessions.values():
        yield from session.episodes(skips)


class Session:
    def __init__(self, name: str) -> None:
        self.name = name
        self._threads: list[Thread] = []
        self._current: dict[str | None, Thread] = {}  # By subagent. The main agent is None.
        self._by_uuid: dict[str, tuple[str | None, Event]] = {}  # With its subagent.

    def has(self, uuid: str | None) -> bool:
        return uuid in self._by_uuid

    def add(self, place: str, record: Json, skips: Skips) -> None:
        uuid = record.get("uuid")
        if self.has(uuid):  # Resuming a session can write its events again.
            return
        event = Event(Kind.OTHER)  # If its message is malformed, it still links the others.
        with skip_if_malformed(place, skips):
            event = _event(record)
        parent_uuid = first_filled(record, ("parentUuid", "logicalParentUuid"))
        parents_agent, parent = self._by_uuid.get(parent_uuid, (None, None))
        agent = record.get("parent_tool_use_id")
        if record.get("isSidechain"):  # A subagent's events lie among its caller's.
            agent = record.get("agentId") or parents_agent or uuid
        if uuid:
            self._by_uuid[uuid] = agent, event
        clears = event.kind is Kind.COMMAND and event.messages[0].text.partition(" ")[0] == "/clear"
        if clears or agent not in self._current:
            self._current[agent] = Thread(place, describing_fields(record))
            self._threads.append(self._current[agent])
        thread = self._current[agent]
        if record["type"] == "result":  # The last event of `claude -p --output-format stream-json`.
            thread.fields["exit_status"] = record.get("subtype")
        # A prompt with no parent, where other events have one, starts the conversation again.
        starts_again = thread.has_links and not parent_uuid and event.kind is Kind.PROMPT
        if thread.events and not starts_again:
            event.parent = parent if parent and parents_agent == agent else thread.events[-1]
        thread.has_links |= parent is not None
        thread.events.append(event)

    def episodes(self, skips: Skips) -> Iterator[Episode]:
        for thread in self._threads:
            _mark_kept(thread.events)
            rewound = [event for event in thread.events if not event.is_kept and event.kind is Kind.REPLY]
            if rewound:
                skips.add(REWOUND, thread.place, len({event.reply_id or id(event) for event in rewound}))
            messages = _messages([event for event in thread.events if event.is_kept and event.kind is not Kind.OTHER])
            if messages:
                yield Episode(thread.place, messages, fields=thread.fields)


def _event(record: Json) -> Event:
    if record["type"] not in ("user", "assistant") or record.get("isMeta"):
        return Event(Kind.OTHER)
    message = record["message"]
    if record.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
        return Event(Kind.BREAK if record.get("isApiErrorMessage") else Kind.OTHER)
    messages = chat.messages_of(message)
    if record["type"] == "assistant":
        if message.get("stop_reason") in ("tool_use", "max_tokens"):
            messages = list(map(as_cut_short, messages))
        return Event(Kind.REPLY, messages, reply_id=str(message["id"]) if message.get("id") else None)
    results = [one for one in messages if one.role == "tool"]
    text = _typed_text("\n".join(one.text for one in messages if one.role == "user"))
    if text.startswith(INTERRUPTION):
        return Event(Kind.BREAK, results)
    typed = [Message("user", text)] if text and not LOCAL_OUTPUT.match(text) else []
    if results or not typed:
        return Event(Kind.RESULTS if results else Kind.OTHER, results + typed)
    if text.startswith("<command-") and (command := SLASH_COMMAND.search(text)):
        arguments = text.partition("<command-args>")[2].rpartition("</command-args>")[0]
        line = f"/{command[1].strip().lstrip('/')} {arguments}"
        return Event(Kind.COMMAND, [Message("user", line.strip())])
    return Event(Kind.SUMMARY if record.get("isCompactSummary") else Kind.PROMPT, typed)


def _typed_text(text: str) -> str:
    """Without the reminders and the editor's state, which are put ahead of it."""
    position = 0
    while added := ADDED_CONTEXT.match(text, position):
        position = added.end()
    return text[position:].strip()


def _mark_kept(events: list[Event]) -> None:
    """Keep the path to the last turn, and what hangs off it other than by a prompt, as parallel calls' results do."""
    on_path = next((event for event in reversed(events) if event.kind in (Kind.PROMPT, Kind.REPLY)), None)
    while on_path and not on_path.is_kept:
        on_path.is_kept = True
        on_path = on_path.parent
    for event in events:  # A parent comes before its children.
        if event.kind not in (Kind.PROMPT, Kind.COMMAND) and (event.parent is None or event.parent.is_kept):
            event.is_kept = True


def _messages(events: list[Event]) -> list[Message]:
    # A reply is logged in pieces, and one call's result may come between them. The model had not seen it.
    by_reply: dict[str | int, list[Message]] = defaultdict(list)
    for number, (event, following) in enumerate(pairwise([*events, Event(Kind.OTHER)])):
        messages = event.messages
        if event.kind is Kind.COMMAND and following.kind is not Kind.REPLY:
            continue  # The program answered it alone.
        if event.kind is Kind.SUMMARY and by_reply:
            continue  # The steps that it stands for are here themselves.
        if event.kind is Kind.REPLY and following.kind is Kind.BREAK:
            messages = list(map(as_cut_short, messages))
        if messages:
            by_reply[event.reply_id or number] += messages
    return chat.joined_steps(message for messages in by_reply.values() for message in messages)
