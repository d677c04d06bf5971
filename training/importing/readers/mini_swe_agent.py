"""mini-swe-agent's `.traj.json` files. Its only tool is a shell, and it never replies to the user.

Version 1 writes a command in a block of its text, and gets the output as a user's message. Version 2 notes each
command and each return code under `extra`, whether or not the model calls a function.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import re2

from turnout.training.episodes import chat
from turnout.training.episodes.episode import Episode, Message, ToolCall
from turnout.training.episodes.parts import text_of
from turnout.training.episodes.values import Json, first, object_in
from turnout.training.importing.readers.coding_agents import mark_last_step_rejected
from turnout.training.importing.readers.containers import describing_fields
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.readers.swe_agent import NOT_RUN, SHELL, issue_in, shell_call
from turnout.training.importing.summary import Skips

NAME = "mini-swe-agent trajectory"

SUBMIT_WORDS = ("COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", "MINI_SWE_AGENT_FINAL_OUTPUT")
FORMAT_ERROR = "Please always provide EXACTLY ONE action"
COMMAND_BLOCK = re2.compile(
    r"(?s)```(?:bash|mswea_bash_command)\s*\n(.*?)\n```"
    r"|<(?:mswea_bash_command|bash_code)>(.*?)</(?:mswea_bash_command|bash_code)>"
)


def recognises(record: Json) -> bool:
    if str(record.get("trajectory_format")).startswith("mini-swe-agent"):
        return True
    # The earliest files are just the messages. A log of requests to a model has those too, but with other fields.
    messages = record.get("messages")
    if not isinstance(messages, list) or {"model", "response", "tools"} & record.keys():
        return False
    prompts = [str(object_in(message).get("content")) for message in messages[:2]]
    return any(word in prompt for word in SUBMIT_WORDS for prompt in prompts)


def read(records: Iterable[Record], skips: Skips) -> Iterator[Episode]:
    for place, record in records:
        with skip_if_malformed(place, skips):
            entries = [entry for entry in record["messages"] if entry.get("role") not in ("system", "exit")]
            # Version 2 keeps only the complaint about such a reply.
            if refused := sum(_extra(entry).get("interrupt_type") == "FormatError" for entry in entries):
                skips.add(NOT_RUN, place, refused)
            yield Episode(place, _messages(entries), {SHELL: None}, describing_fields(record), shell_only=True)


def _messages(entries: list[Json]) -> list[Message]:
    messages: list[Message] = []
    waiting: list[ToolCall] = []  # The calls whose results have not come yet.
    for entry, following in zip(entries, [*entries[1:], {}], strict=False):
        interruption = _extra(entry).get("interrupt_type")
        if entry.get("role") == "assistant" or entry.get("object") == "response":
            messages.append(_step(entry, following))
            waiting = list(messages[-1].calls)
        elif waiting and not interruption:
            code = _extra(entry).get("returncode")
            failed = code != 0 if isinstance(code, int) else None
            messages.append(Message("tool", _text(entry), call_id=waiting.pop(0).id, failed=failed))
        else:
            if interruption == "UserRejection":
                mark_last_step_rejected(messages)
            messages.append(Message("user", _text(entry) if messages else issue_in(_text(entry))))
    return messages


def _step(entry: Json, following: Json) -> Message:
    if actions := _extra(entry).get("actions"):
        calls = tuple(shell_call(action["command"], action.get("tool_call_id")) for action in actions)
        return Message("assistant", calls=calls)
    if entry.get("tool_calls"):
        return chat.joined_steps(chat.messages_of(entry))[0]
    text = _text(entry)
    commands = ["".join(filter(None, block.groups())).strip() for block in COMMAND_BLOCK.finditer(text)]
    if FORMAT_ERROR in _text(following)[:200]:
        return Message("assistant", text, skip_reason=NOT_RUN)
    if len(commands) != 1:
        return Message("assistant", text, skip_reason=chat.NOT_UNDERSTOOD)
    return Message("assistant", calls=(shell_call(commands[0]),))


def _extra(entry: Json) -> dict[str, Any]:
    return object_in(entry.get("extra"))


def _text(entry: Json) -> str:
    return text_of(first(entry, ("content", "output")))
