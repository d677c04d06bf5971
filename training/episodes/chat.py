"""Reading chat messages in any of the usual shapes, which turn up inside every trace format and in a live agent."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from turnout.heads.questions import as_text
from turnout.training.episodes.definitions import Tools, is_definition, tools
from turnout.training.episodes.episode import Message, ToolCall
from turnout.training.episodes.items import CALL_ID_FIELDS, OUTPUT_FIELDS
from turnout.training.episodes.parts import (
    RESULT_ENVELOPE,
    Kind,
    Part,
    classify,
    read_part,
    text_of,
    tool_call,
    tool_result,
)
from turnout.training.episodes.shapes import (
    CALLS_FIELDS,
    CONTENT_FIELDS,
    FINISH_FIELDS,
    ROLE_FIELDS,
    has_prompt_parts,
    is_unfinished,
    role_of,
    unwrapped,
)
from turnout.training.episodes.values import Json, decoded, first, first_filled, object_in
from turnout.training.episodes.written_calls import tools_in_prompt, with_written_calls

NOT_UNDERSTOOD = "steps whose reply was not understood"
NO_RESULTS = "stretches of calls and a reply with no results between them, whose steps cannot be told apart"
# What reading a record of the wrong shape raises.
MALFORMED = (KeyError, IndexError, TypeError, AttributeError, ValueError, OverflowError, RecursionError)

RESULT_IN_CALL_FIELDS = ("result", "output")
PLAIN_CALL_FIELDS = {"role", "content", "tool_calls"}
PLAIN_RESULT_FIELDS = {"role", "content", "tool_call_id", "name"}
# In the type of an event that lies among messages, and is no step.
BOOKKEEPING = re.compile(r"^(control|system|session|result$|summary|status|progress)|(level|model|mode)_change")
FIELD_ABOUT_CALLS = re.compile(
    r"tool_?(call|use|request|invo)|function_?call|executable_?code|^actions?$", re.IGNORECASE
)


class UnknownRole(KeyError):
    def __init__(self, role: str) -> None:
        super().__init__(f"role {role}")
        self.role = role


def why_unreadable(error: Exception) -> str:
    """For one of MALFORMED."""
    if isinstance(error, UnknownRole):
        return f"a message has the role {error.role[:30]!r}; rename it to user, assistant, tool or system"
    return f"{str(error)[:30]} is missing or unknown" if isinstance(error, KeyError) else "a field has the wrong type"


def messages(items: Iterable[Any]) -> list[Message]:
    return conversation(items)[0]


def messages_of(item: Any) -> list[Message]:
    """Of one item in the log of an agent that makes proper calls, so that its text is never taken for one."""
    reader = _Reader()
    reader.add(item)
    return reader.messages


def conversation(items: Iterable[Any]) -> tuple[list[Message], Tools]:
    """The messages, and any tools that are defined among them. An item that cannot be read raises an error."""
    reader = _Reader()
    for item in items:
        reader.add(item)
    if reader.called:
        return joined_steps(reader.messages), reader.tools
    read = joined_steps(with_written_calls(reader.messages))
    has_prompt = read and read[0].role == "system"
    return read, reader.tools or (tools_in_prompt(read[0].text) if has_prompt else {})


def joined_steps(read: Iterable[Message]) -> list[Message]:
    """An assistant's consecutive messages are one step, however many pieces the log has for it."""
    steps: list[Message] = []
    pieces: list[Message] = []
    for message in read:
        if message.role == "assistant":
            pieces.append(message)
            continue
        if pieces:
            steps.append(_one_step(pieces, is_answered=message.role == "tool"))
            pieces = []
        steps.append(message)
    return [*steps, _one_step(pieces, is_answered=False)] if pieces else steps


class _Reader:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.tools: Tools = {}
        self.called: set[str] = set()
        self._users_call_ids: set[str | None] = set()  # A simulated user may have tools, which the agent never sees.
        self._results_from_calls: dict[str | None, int] = {}  # By id, where each result is that its own call held.

    def add(self, item: Any) -> None:
        if not (type(item) is dict and self._added_quickly(item)):
            self.add_any_shape(item)

    def _added_quickly(self, item: Json) -> bool:
        """OpenAI's plainest form, which most messages have. A log repeats each of them in every later request."""
        role, text = item.get("role"), item.get("content")
        if role == "assistant" and item.get("tool_calls") and item.keys() <= PLAIN_CALL_FIELDS:
            is_plain = text is None or (type(text) is str and not text.startswith("[{"))
            listed = _listed_calls(item) if is_plain else []
            if not listed or any(map(_holds_its_result, listed)):
                return False
            self._add_step(text or "", [tool_call(call) for call in listed])
            return True
        if type(text) is not str or not text:
            return False
        if role == "tool":
            call_id = item.get("tool_call_id")
            is_plain = bool(call_id) and item.keys() <= PLAIN_RESULT_FIELDS and RESULT_ENVELOPE not in text[:40]
            if is_plain:
                self._add_results([Message("tool", text, call_id=call_id, name=item.get("name"))])
            return is_plain
        if role in ("user", "assistant", "system") and len(item) == 2 and not text.startswith("[{"):
            self.messages.append(Message(role, text))
            return True
        return False

    def add_any_shape(self, item: Any) -> None:
        if isinstance(item, list):  # LangChain's shorthand.
            role, content = item
            item = {"role": role, "content": content}
        item = unwrapped(decoded(item))
        role = role_of(item) or self._implied_role(item)
        if role == "tool":
            self._add_tool_message(item)
        elif role == "call":
            written = decoded(first(item, CONTENT_FIELDS)) or item
            self._add_step("", [tool_call(call) for call in (written if isinstance(written, list) else [written])])
        elif role:
            self._add_message(role, item)
        elif has_prompt_parts(item):
            self._add_prompt_parts(item["parts"])
        elif item.get("type") in ("mcp_list_tools", "additional_tools"):
            self.tools |= tools(item["tools"])
        else:
            self._add_lone_part(item)

    def _implied_role(self, item: Json) -> str | None:
        named = first(item, ROLE_FIELDS)
        if first_filled(item, CALLS_FIELDS) or item.get("kind") == "response":
            return "assistant"
        if named is not None:
            if named in self.called or first(item, CALL_ID_FIELDS):  # LangChain.js puts the tool's name there.
                return "tool"
            raise UnknownRole(str(named))
        if isinstance(item.get("source"), str) and "content" in item:  # AutoGen names the speaker.
            return "user" if item["source"] == "user" else "assistant"
        if isinstance(item.get("parts"), list) and not has_prompt_parts(item):  # Gemini's default role.
            return "user"
        return None

    def _add_tool_message(self, item: Json) -> None:
        content = first(item, CONTENT_FIELDS)
        if isinstance(content, list):
            parts = [part for part in content if isinstance(part, dict) and classify(part)[0] == Kind.RESULT]
            if parts:
                self._add_results([result for part in parts for result in read_part(part).results])
                return
        elif is_definition(content) and not first(item, CALL_ID_FIELDS):  # As Langfuse logs LangChain's tools.
            self.tools |= tools([content])
            return
        named = {"name": item["role"]} if str(item.get("role")) in self.called else {}
        self._add_results([tool_result(named | item | {"content": content})])

    def _add_message(self, role: Any, item: Json) -> None:
        listed_calls = [_listed_part(call) for call in _listed_calls(item)]
        listed_ids = {part.call.id for part in listed_calls if part.call}
        if role == "user" and listed_calls:
            self._users_call_ids.update(listed_ids)
            listed_calls = []
        elif role == "user" and first(item, CONTENT_FIELDS) is None:
            raise ValueError("a user's message has no content")
        content = _content_of(item)
        if isinstance(content, str):
            parts = [Part(Kind.TEXT, content)]
        else:
            parts = [read_part(part) for part in content]
            if role != "assistant" and all(part.kind == Kind.UNKNOWN for part in parts):  # Data, and not parts.
                parts = [Part(Kind.TEXT, text_of(first(item, CONTENT_FIELDS)))]
        if role != "assistant":
            self._add_results([result for part in parts for result in part.results])
            if text := "\n".join(part.text for part in parts if part.text):
                self.messages.append(Message(role, text))
        elif listed_calls:  # Some frameworks repeat these among the parts.
            others = [part for part in parts if not part.call or (part.call.id and part.call.id not in listed_ids)]
            self._add_steps(others + [replace(part, results=[]) for part in listed_calls])
            for result in (result for part in listed_calls for result in part.results):
                self._results_from_calls[result.call_id] = len(self.messages)
                self.messages.append(result)
        else:
            self._add_steps(parts, doubtful=len(item) > 2 and _may_be_no_reply(item))

    def _add_steps(self, parts: list[Part], doubtful: bool = False) -> None:
        """One message holds several steps when results come between its parts."""
        held_results: list[Message] = []  # Of calls that were made together, so that none saw another's result.
        for part in parts:
            if part.kind != Kind.CALL_WITH_RESULT and held_results:
                self._add_results(held_results)
                held_results = []
            self._add_step(part.text, [part.call] if part.call else [], doubtful or part.kind == Kind.UNKNOWN)
            if part.kind == Kind.CALL_WITH_RESULT:
                held_results += part.results
            elif part.results:
                self._add_results(part.results)
        self._add_results(held_results)

    def _add_step(self, text: str, calls: list[ToolCall], doubtful: bool = False) -> None:
        if calls:
            self.called.update([call.name for call in calls])
            self._results_from_calls.clear()  # An id may be used again.
        if text or calls:
            skip_reason = NOT_UNDERSTOOD if doubtful and not calls else None
            self.messages.append(Message("assistant", text, tuple(calls), skip_reason=skip_reason))

    def _add_results(self, results: list[Message]) -> None:
        for result in results:
            if result.call_id in self._users_call_ids:
                self._users_call_ids.remove(result.call_id)
            elif result.call_id in self._results_from_calls:  # It is logged twice, and this is what the model saw.
                self.messages[self._results_from_calls.pop(result.call_id)] = result
            else:
                self.messages.append(result)

    def _add_prompt_parts(self, parts: list[Json]) -> None:
        """Pydantic AI's requests have no role. Each of their parts has its own."""
        for part in parts:
            if part.get("tool_name"):
                self._add_results([tool_result(part)])
            else:
                self._add_message("system" if part["part_kind"] == "system-prompt" else "user", part)

    def _add_lone_part(self, item: Json) -> None:
        part = read_part(item)
        if part.kind == Kind.UNKNOWN:
            type_name = item.get("type") or item["message"]["type"]
            if BOOKKEEPING.search(type_name):
                return
            part.text = f"[{type_name}]"
        self._add_steps([part])


def _one_step(pieces: list[Message], is_answered: bool) -> Message:
    """A piece that was not understood does not matter beside a call, since that call is the label."""
    if len(pieces) == 1:
        return pieces[0]
    calls = tuple(call for piece in pieces for call in piece.calls)
    reasons = (piece.skip_reason for piece in pieces if piece.calls or not calls)
    text = "\n".join(piece.text for piece in pieces if piece.text)
    skip_reason = next(filter(None, reasons), None)
    ends_in_text = not pieces[-1].calls and not pieces[-1].skip_reason
    if len(calls) > 1 and ends_in_text and not is_answered:  # Probably several steps, whose results are left out.
        skip_reason = skip_reason or NO_RESULTS
    return replace(pieces[-1], text=text, calls=calls, skip_reason=skip_reason)


def _content_of(item: Json) -> str | list[Any]:
    """Its text, or its parts."""
    if invocations := item.get("toolInvocations"):  # Vercel's interface messages, from before they had parts.
        calls = [{"type": "tool-invocation", "toolInvocation": invocation} for invocation in invocations]
        return item.get("parts") or [*calls, item.get("content") or ""]
    content = (item.get("parts") if item.get("id") else None) or first_filled(item, CONTENT_FIELDS)
    if isinstance(content, str):
        if content.startswith("[{"):  # Spans can hold only text, so parts arrive as JSON.
            parts = decoded(content)
            if isinstance(parts, list) and all(_is_known_part(part) for part in parts):
                return parts
        return content
    if isinstance(content, dict):
        if isinstance(content.get("parts"), list):
            return content["parts"]
        return [content]
    return content if isinstance(content, list) else as_text(content or item.get("refusal") or "")


def _is_known_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    kind, type_name, _ = classify(part)
    return kind != Kind.UNKNOWN and (bool(type_name) or len(part) == 1)


def _listed_calls(item: Json) -> list[Json]:
    listed = first_filled(item, CALLS_FIELDS)
    if not listed and item.get("additional_kwargs"):
        listed = first_filled(object_in(item["additional_kwargs"]), CALLS_FIELDS)
    listed = decoded(listed)
    if not listed:
        return []
    calls = [decoded(call) for call in (listed if isinstance(listed, list) else [listed])]
    return [call.get("tool_call") or call for call in calls]


def _holds_its_result(call: Json) -> bool:
    return first(call, RESULT_IN_CALL_FIELDS) is not None


def _listed_part(call: Json) -> Part:
    """Some logs write a call's result into the call, and have no message for it."""
    part = Part(Kind.CALL, call=tool_call(call))
    if _holds_its_result(call):
        output = first(call, RESULT_IN_CALL_FIELDS)
        if isinstance(output, list) and output and isinstance(output[0], dict):  # Gemini's parts.
            kind, _, body = classify(output[0])
            output = first(body, OUTPUT_FIELDS) if kind == Kind.RESULT else output
        part.results = [tool_result(call | {"content": output})]
    return part


def _may_be_no_reply(item: Json) -> bool:
    """For a message with no list of calls: whether it broke off, or has calls under a name that we do not know."""
    if is_unfinished(first(item, FINISH_FIELDS)):
        return True
    return any(value and FIELD_ABOUT_CALLS.search(field) for field, value in item.items() if field != "toolInvocations")
