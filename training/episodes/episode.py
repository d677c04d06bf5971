"""An episode: one run of an agent, in the one shape that every reader produces."""

from dataclasses import dataclass, field
from types import NoneType
from typing import Any, Literal

ID_TYPES, NAME_TYPES = (str, int, NoneType), (str, NoneType)


@dataclass(slots=True)
class ToolCall:
    id: str | None
    name: str
    arguments: str
    hosted: bool = False  # The model's provider ran it, so the request need not have listed it by name.
    namespace: str | None = None
    span_result: "Message | None" = None  # What the tool's own span says of it, in a trace that has one.

    def __post_init__(self) -> None:
        _check_types(self.name, self.id, self.namespace)


@dataclass(slots=True)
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
        _check_types(self.text, self.call_id, self.name)


@dataclass
class Episode:
    place: str  # Where it was read, for messages: a file, and often a line.
    messages: list[Message]
    tools: dict[str, str | None] = field(default_factory=dict)  # Descriptions by name. Empty if the trace has none.
    fields: dict[str, Any] = field(default_factory=dict)  # What else the trace says, such as a task id or a reward.
    shell_only: bool = False  # Every step is a shell command, so the choice to learn is the kind of command.


@dataclass
class ModelCall:
    """One request to a model, with its reply. The importer links those of one run into an episode."""

    place: str
    messages: list[Message]  # The request's, then the reply's.
    reply_start: int  # It is `len(messages)` if no reply was logged.
    tools: dict[str, str | None]
    fields: dict[str, Any]
    response_id: str | None = None
    previous_response_id: str | None = None
    conversation_id: str | None = None  # Of a conversation that the provider keeps, so that no request repeats it.
    trace: str | None = None
    trace_uses_tools: bool = False

    @property
    def asked(self) -> list[Message]:
        return self.messages[: self.reply_start]

    @property
    def replied(self) -> list[Message]:
        return self.messages[self.reply_start :]


def _check_types(text: object, id_: object, name: object) -> None:
    """A field of the wrong kind must show in the reader, which knows the record's place."""
    if not isinstance(text, str) or not isinstance(id_, ID_TYPES) or not isinstance(name, NAME_TYPES):
        raise TypeError("a name, text or id is of the wrong kind")
