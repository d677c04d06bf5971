"""One reader for each kind of input file. Those for agents' traces are alike, and are listed here."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from turnout.training.episodes.episode import Episode, ModelCall
from turnout.training.importing.readers import (
    atif,
    claude_code,
    codex,
    conversations,
    gemini_cli,
    mini_swe_agent,
    openhands,
    spans,
    swe_agent,
)
from turnout.training.importing.readers.json_records import Record
from turnout.training.importing.summary import Skips


class TraceReader(Protocol):
    """What a reader's module defines."""

    NAME: str  # Of the format, for messages.

    def recognises(self, record: dict[str, Any]) -> bool:
        """Whether a JSON record near the start of a file shows that the file has this format."""

    def read(self, records: Iterable[Record], skips: Skips) -> Iterator[Episode | ModelCall | spans.Span]:
        """One file's episodes, or the pieces that they are assembled from. What cannot be read goes into `skips`."""


# They are tried in this order, so the one that is easiest to satisfy comes last.
TRACE_READERS: list[TraceReader] = [
    atif,
    claude_code,
    codex,
    gemini_cli,
    openhands,
    swe_agent,
    mini_swe_agent,
    spans,
    conversations,
]
