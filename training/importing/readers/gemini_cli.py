"""Gemini CLI's sessions: one document, or a header and then lines that add, replace or take back messages."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from turnout.training.episodes import chat
from turnout.training.episodes.episode import Episode, Message
from turnout.training.episodes.values import Json
from turnout.training.importing.readers.coding_agents import REWOUND
from turnout.training.importing.readers.containers import describing_fields
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.summary import Skips

NAME = "Gemini CLI session"

CANCELLED = "steps with a call that the user refused or cancelled"
ROLE_BY_TYPE = {"user": "user", "gemini": "assistant"}
NOTICE_TYPES = ("info", "warning", "error")  # The program writes these, and the model never sees them.


@dataclass
class Session:
    place: str
    fields: Json
    entries: dict[str, Json] = field(default_factory=dict)  # By id. One is written again whenever it changes.

    def add(self, record: Json, skips: Skips) -> None:
        if "$rewindTo" in record:
            self._rewind_to(record["$rewindTo"], skips)
        elif "type" in record:
            self.entries[record["id"]] = record
        elif listed := record.get("$set", record).get("messages"):
            self.entries = {entry["id"]: entry for entry in listed}

    def episodes(self, skips: Skips) -> Iterator[Episode]:
        """This session's, unless it cannot be read."""
        with skip_if_malformed(self.place, skips):
            spoken = [entry for entry in self.entries.values() if entry["type"] not in NOTICE_TYPES]
            messages = chat.messages(entry | {"role": ROLE_BY_TYPE[entry["type"]]} for entry in spoken)
            calls = (call for entry in spoken for call in entry.get("toolCalls") or ())
            cancelled = {call["id"] for call in calls if call.get("status") == "cancelled"}
            yield Episode(self.place, [_unless_cancelled(one, cancelled) for one in messages], fields=self.fields)

    def _rewind_to(self, entry_id: str, skips: Skips) -> None:
        """That entry goes, and all after it."""
        while self.entries:
            removed_id, removed = self.entries.popitem()
            if removed.get("type") == "gemini":
                skips.add(REWOUND, self.place)
            if removed_id == entry_id:
                return


def recognises(record: Json) -> bool:
    return "sessionId" in record and "projectHash" in record


def read(records: Iterable[Record], skips: Skips) -> Iterator[Episode]:
    session: Session | None = None
    for place, record in records:
        with skip_if_malformed(place, skips):
            if session is None or (recognises(record) and record["sessionId"] != session.fields.get("sessionId")):
                if session:
                    yield from session.episodes(skips)
                session = Session(place, describing_fields(record))
            session.add(record, skips)
    if session:
        yield from session.episodes(skips)


def _unless_cancelled(message: Message, cancelled: set[str]) -> Message:
    """Such a call's result reads as an error, though the call never ran."""
    is_cancelled = any(call.id in cancelled for call in message.calls)
    return replace(message, skip_reason=CANCELLED) if is_cancelled else message
