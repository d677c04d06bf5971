"""An episode: one run of an agent, in the one shape that every reader produces."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Literal

MAX_PLACES = 5


@dataclass(frozen=True)
class Call:
    id: str | None
    name: str
    arguments: str

    def __post_init__(self) -> None:
        check_text(self.name, self.id)


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # For a tool's result.
    failed: bool | None = None  # For a tool's result. None where the format has no flag.

    def __post_init__(self) -> None:
        check_text(self.text, self.call_id)


@dataclass
class Episode:
    place: str
    messages: list[Message]
    tools: dict[str, str | None] = field(default_factory=dict)  # Descriptions by name. Empty if the trace has none.
    fields: dict[str, Any] = field(default_factory=dict)  # What else the trace says, such as a task id or a reward.
    partial: bool = False  # One model call's view, which later calls of the same run repeat and extend.


def check_text(text: object, id_: object) -> None:
    """A field of the wrong kind must show in the reader, which knows the record's place."""
    if not isinstance(text, str) or not isinstance(id_, str | int | None):
        raise TypeError("a name, text or id is of the wrong kind")


class Skips:
    """What was left out, by reason, with the first few places."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, place: str, count: int = 1) -> None:
        self.counts[reason] += count
        if len(self._places[reason]) <= MAX_PLACES and place not in self._places[reason]:
            self._places[reason].append(place)

    def describe(self) -> list[str]:
        return [
            f"{self.counts[reason]:,} {reason}: {', '.join(places[:MAX_PLACES])}{', ...' * (len(places) > MAX_PLACES)}"
            for reason, places in self._places.items()
        ]


def whole_episodes(episodes: Iterable[Episode]) -> Iterator[Episode]:
    """Keeps, of the partial views of a run, only the longest, so that no step counts twice."""
    longest: dict[bytes, Episode] = {}
    extended: set[bytes] = set()
    for episode in episodes:
        if not episode.partial:
            yield episode
            continue
        # System messages are left out: some agents rewrite theirs on every call.
        digest, keys = blake2b(digest_size=16), [b""]
        for message in (message for message in episode.messages if message.role != "system"):
            calls = [(call.name, call.arguments) for call in message.calls]
            digest.update(repr((message.role, "" if calls else message.text, calls)).encode())
            keys.append(digest.digest())
        for key in keys[:-1]:
            extended.add(key)
            longest.pop(key, None)
        if keys[-1] not in extended:
            longest[keys[-1]] = episode
    yield from longest.values()
