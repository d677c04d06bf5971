"""OpenHands' events: each is an action or an observation, in the form of its first versions or of its SDK."""

from collections.abc import Iterable, Iterator
from typing import Any

from turnout.training.episodes import chat
from turnout.training.episodes.episode import Episode, Message, ToolCall
from turnout.training.episodes.parts import text_of
from turnout.training.episodes.values import Json, arguments_text, first, object_in
from turnout.training.importing.readers.coding_agents import mark_last_step_rejected
from turnout.training.importing.readers.containers import describing_fields
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.summary import Skips

NAME = "OpenHands events"

# Of an evaluation's output, of the server's replies, and of a bare list that was taken for a conversation.
LIST_FIELDS = ("history", "events", "items", "messages")
SDK_KINDS = ("SystemPromptEvent", "MessageEvent", "ActionEvent", "ObservationEvent")
ACTIONS_OF_THE_PROGRAM = ("system", "change_agent_state", "recall", "condensation", "summarize", "null")
EVENTS_TO_RECOGNISE_BY = 20
ROLE_BY_SOURCE: dict[str, Any] = {"agent": "assistant", "user": "user", "environment": "user"}
STILL_RUNNING = -1  # As an exit code.


def recognises(record: Json) -> bool:
    return any(map(_is_event, _events_in(record)[:EVENTS_TO_RECOGNISE_BY] or [record]))


def read(records: Iterable[Record], skips: Skips) -> Iterator[Episode]:
    """A record is a whole run, or else one event of the run that the file holds."""
    loose: Run | None = None
    for place, record in records:
        with skip_if_malformed(place, skips):
            if events := _events_in(record):
                run = Run(place, describing_fields(record))
                for event in events:
                    with skip_if_malformed(place, skips):
                        run.add(event)
                yield run.episode()
            elif "source" in record or "kind" in record:
                loose = loose or Run(place, {})
                loose.add(record)
            else:
                skips.add("records that hold no events", place)
    if loose:
        yield loose.episode()


class Run:
    def __init__(self, place: str, fields: Json) -> None:
        self._place, self._fields = place, fields
        self._messages: list[Message] = []
        self._call_ids: set[str] = set()  # A call's id here is that of its event, which its observation names.
        self._step_by_reply: dict[str, int] = {}  # Where the calls of each of the model's replies are.

    def add(self, event: Json) -> None:
        if "kind" in event:
            self._add_sdk_event(event)
        elif "action" in event:
            self._add_action(event)
        elif event["observation"] == "user_rejected":
            mark_last_step_rejected(self._messages)
        elif event["observation"] != "null":
            extras = object_in(event.get("extras"))
            exit_code = _exit_code(object_in(extras.get("metadata")) | extras)
            failed = True if event["observation"] == "error" or extras.get("error") else _failed(exit_code)
            self._add_result(event.get("cause"), event.get("content"), failed, exit_code)

    def episode(self) -> Episode:
        return Episode(self._place, chat.joined_steps(self._messages), fields=self._fields)

    def _add_action(self, event: Json) -> None:
        if event["action"] == "message":
            self._add_text(event["source"], event["args"]["content"])
        elif ROLE_BY_SOURCE[event["source"]] != "assistant" or event["action"] in ACTIONS_OF_THE_PROGRAM:
            return
        elif metadata := event.get("tool_call_metadata"):
            reply = metadata["model_response"]
            made = (call for choice in reply["choices"] for call in choice["message"].get("tool_calls") or ())
            sent = {call["id"]: call["function"]["arguments"] for call in made}
            self._add_call(event, metadata["function_name"], sent.get(metadata["tool_call_id"]), reply.get("id"))
        else:  # The model wrote the action as text.
            arguments = {name: value for name, value in event["args"].items() if name != "thought"}
            self._add_call(event, event["action"], arguments, None)

    def _add_sdk_event(self, event: Json) -> None:
        match event["kind"]:
            case "MessageEvent":
                self._add_text(event["source"], event["llm_message"]["content"])
            case "ActionEvent":
                call = object_in(event.get("tool_call"))
                arguments = object_in(call.get("function") or call).get("arguments") or event.get("action")
                self._add_call(event, event["tool_name"], arguments, event.get("llm_response_id"))
            case "ObservationEvent":
                seen = event["observation"]
                failed = True if seen.get("is_error") else _failed(_exit_code(seen))
                content = first(seen, ("content", "output"))
                self._add_result(event.get("action_id"), content, failed, _exit_code(seen))
            case "AgentErrorEvent":  # It names no event, so it is matched by the tool's name or by order.
                self._messages.append(Message("tool", event["error"], failed=True, name=event.get("tool_name")))
            case "UserRejectObservation":
                mark_last_step_rejected(self._messages)
                self._messages.append(Message("user", event.get("rejection_reason") or ""))
            case _ if event.keys() & {"llm_message", "action", "observation"}:  # The program's own events have none.
                raise ValueError("an event of an unknown kind holds a step")

    def _add_text(self, source: str, content: Any) -> None:
        self._messages.append(Message(ROLE_BY_SOURCE[source], text_of(content)))

    def _add_call(self, event: Json, name: str, arguments: Any, reply_id: str | None) -> None:
        """Calls that were made together run one by one. The model had not seen the first one's result."""
        call = ToolCall(str(event["id"]), name, arguments_text(arguments))
        self._call_ids.add(str(event["id"]))
        index = self._step_by_reply.setdefault(reply_id, len(self._messages)) if reply_id else len(self._messages)
        if index < len(self._messages):
            self._messages[index].calls += (call,)
        else:
            self._messages.append(Message("assistant", calls=(call,)))

    def _add_result(self, cause: Any, content: Any, failed: bool | None, exit_code: Any) -> None:
        if str(cause) in self._call_ids:
            text = text_of(content)
            if exit_code == STILL_RUNNING:
                text, failed = f"[Tool call did not complete]\n{text}", None  # Words that mark it as unfinished.
            self._messages.append(Message("tool", text, call_id=str(cause), failed=failed))


def _events_in(record: Json) -> list[Any]:
    listed = first(record, LIST_FIELDS)
    return listed if isinstance(listed, list) else []


def _is_event(event: Any) -> bool:
    if not isinstance(event, dict) or not {"id", "timestamp", "source"} <= event.keys():
        return False
    return event.get("kind") in SDK_KINDS or {"action", "args"} <= event.keys()


def _exit_code(fields: Json) -> int | None:
    """An export may hold it as text."""
    stated = fields.get("exit_code")
    return None if stated is None or stated == "" else int(stated)


def _failed(exit_code: int | None) -> bool | None:
    return None if exit_code is None else exit_code != 0
