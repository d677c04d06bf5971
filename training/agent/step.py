"""Reading what a live agent sends, by the same steps as `turnout import` reads a trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, ValidationError

from turnout.heads.errors import InvalidRequest, Location, Problem
from turnout.heads.questions import Schema
from turnout.heads.questions.problems import problems_in
from turnout.training.episodes import chat, definitions
from turnout.training.episodes.definitions import Tools
from turnout.training.episodes.episode import Episode, Message, ToolCall
from turnout.training.episodes.parts import tool_call
from turnout.training.importing.assembling.results import match_results
from turnout.training.importing.summary import Skips
from turnout.training.state import REPLY

Text = str | list[Any] | dict[str, Any]


class StepBody(Schema):
    """The body of `POST /v1/agent/step`."""

    messages: Annotated[list[Any], Field(min_length=1)] = Field(
        description="The whole conversation so far: OpenAI's chat messages or Responses items, Anthropic's messages, "
        "or any other shape that `turnout import` reads."
    )
    tools: list[Any] | dict[str, Any] | None = Field(
        None, description="The tools on offer, as they are sent to the agent's own model."
    )
    call: dict[str, Any] | None = Field(
        None, description="A call that the agent proposes and has not made. It adds the question `call_works`."
    )
    system: Text | None = Field(None, description="The system prompt, for an API that keeps it out of the messages.")
    model: str = Field("jev-latest", description="A served name. The default is the server's default decider.")
    session_id: str | None = Field(None, description="The run's own id. A recording keeps it.")

    @classmethod
    def parse(cls, data: object) -> "StepBody":
        """Unlike a state, a message may hold any JSON, since only its text goes on to a model."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InvalidRequest(problems_in(data, error)) from None


@dataclass(frozen=True)
class Step:
    messages: list[Message]  # All that the agent knows before the step.
    tools: Tools
    call: ToolCall | None


def read_step(body: StepBody) -> Step:
    messages, defined_in_messages = _read_conversation(body)
    with _refused_if_malformed(("tools",), "a list of tool definitions"):
        tools = definitions.tools(body.tools) | defined_in_messages
    if REPLY in tools:
        raise invalid(("tools",), f"A tool is named {REPLY!r}, which is the option for calling no tool. Rename it")
    hosted = (call.name for message in messages for call in message.calls if call.hosted)
    tools |= {name: None for name in hosted if name not in tools}

    if messages and messages[-1].role == "assistant":
        if body.call is None:
            raise invalid(
                ("messages",),
                "The last message is the agent's own, so it has no step to take yet. Add the tools' results or the "
                "user's answer. To ask about a call that it has not made, send that as `call`",
            )
        messages.pop()  # It is the proposal, which a state never holds.
    if not any(message.role in ("user", "system") for message in messages):
        raise invalid(
            ("messages",), "No message is a user's or a system prompt. Send the whole conversation, with its task"
        )

    if body.call is not None:
        with _refused_if_malformed(("call",), "a tool call with a name and arguments"):
            messages.append(Message("assistant", calls=(tool_call(body.call),)))
    episode = Episode("messages", messages, tools)
    match_results(episode, Skips())  # What it counts are labels that a trace lacks, and a live step needs none.
    call = episode.messages.pop().calls[0] if body.call is not None else None
    return Step(episode.messages, tools, call)


def invalid(place: Location, message: str) -> InvalidRequest:
    return InvalidRequest([Problem(place, message, "value_error")])


def _read_conversation(body: StepBody) -> tuple[list[Message], Tools]:
    place: Location = ("system",)

    def items() -> Iterator[Any]:
        nonlocal place
        if body.system:
            yield {"role": "system", "content": body.system}
        for index, message in enumerate(body.messages):
            place = ("messages", index)
            yield message

    try:
        return chat.conversation(items())
    except chat.MALFORMED as error:
        raise invalid(place, f"This cannot be read as a message: {chat.why_unreadable(error)}") from None


@contextmanager
def _refused_if_malformed(place: Location, expected: str) -> Iterator[None]:
    try:
        yield
    except chat.MALFORMED:
        raise invalid(place, f"This cannot be read as {expected}, in OpenAI's or Anthropic's form") from None
