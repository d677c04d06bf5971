"""An episode: one run of an agent, in the one shape that every reader produces."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Literal


@dataclass(frozen=True)
class ToolCall:
    id: str | None
    name: str
    arguments: str
    hosted: bool = False  # The model's provider ran it, so the request need not have listed it by name.
    namespace: str | None = None

    def __post_init__(self) -> None:
        check_text(self.name, self.id)


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # For a tool's result.
    failed: bool | None = None  # For a tool's result. None where the format has no flag.
    name: str | None = None  # For a tool's result: the tool's name, where the format gives it.
    # For an assistant's step that must not become a label, though later states show it. A plural, for the summary.
    skip_reason: str | None = None

    def __post_init__(self) -> None:
        check_text(self.text, self.call_id)


@dataclass
class Episode:
    place: str  # Where it was read, for messages: a file, and often a line.
    messages: list[Message]
    tools: dict[str, str | None] = field(default_factory=dict)  # Descriptions by name. Empty if the trace has none.
    fields: dict[str, Any] = field(default_factory=dict)  # What else the trace says, such as a task id or a reward.
    partial: bool = False  # One model call's view, which later calls of the same run repeat and extend.
    shell_only: bool = False  # Every step is a shell command, so the choice to learn is the kind of command.


def check_text(text: object, id_: object) -> None:
    """A field of the wrong kind must show in the reader, which knows the record's place."""
    if not isinstance(text, str) or not isinstance(id_, str | int | None):
        raise TypeError("a name, text or id is of the wrong kind")


def whole_episodes(episodes: Iterable[Episode]) -> Iterator[Episode]:
    """Keeps, of the partial views of a run, only the longest, so that no step counts twice."""
    longest: dict[bytes, Episode] = {}  # By the digest of all their messages.
    extended: set[bytes] = set()  # The digests of views that a longer one starts with.
    for episode in episodes:
        if not episode.partial:
            yield episode
            continue
        *beginnings, whole = _digests_of_beginnings(episode)
        for beginning in beginnings:
            extended.add(beginning)
            longest.pop(beginning, None)
        if whole not in extended:
            longest[whole] = episode
    yield from longest.values()


def _digests_of_beginnings(episode: Episode) -> list[bytes]:
    """Of no messages, of the first, of the first two, and so on up to all of them."""
    running = blake2b(digest_size=16)
    digests = [b""]
    for message in episode.messages:
        if message.role == "system":  # Some agents rewrite theirs on every call.
            continue
        calls = [(call.name, call.arguments) for call in message.calls]
        text = "" if calls else message.text  # Logs keep the text beside a call only sometimes.
        running.update(repr((message.role, text, calls)).encode())
        digests.append(running.digest())
    return digests
