"""SWE-agent's `.traj` files. An action is a line for a shell, in which the agent's own tools are commands."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from turnout.training.episodes import chat
from turnout.training.episodes.episode import Episode, Message, ToolCall
from turnout.training.episodes.parts import text_of
from turnout.training.episodes.values import Json, arguments_text, decoded, object_in
from turnout.training.importing.readers.containers import describing_fields
from turnout.training.importing.readers.json_records import Record, skip_if_malformed
from turnout.training.importing.summary import Skips

NAME = "SWE-agent trajectory"

NOT_RUN = "steps whose reply the agent's own harness could not run"
SHELL = "bash"
# The tools that SWE-agent ships. Others are found in the system prompt, which documents each.
OWN_COMMANDS = set(
    "open goto scroll_up scroll_down create edit insert find_file search_dir search_file filemap str_replace_editor "
    "view_image submit exit_forfeit".split()
)
DOCUMENTED_COMMAND = re.compile(r"^(\w+):\r?\n +docstring:", re.MULTILINE)
# The harness writes one of these in the agent's place when it ends a run.
FORCED_EXITS = ("", "exit_cost", "exit_context", "exit_error", "exit_api", "exit_format")
# What the stock prompts of SWE-agent and mini-swe-agent put before and after the issue.
AROUND_THE_ISSUE = (
    ("<pr_description>\n", "</pr_description>"),
    ("ISSUE:\n", "\nINSTRUCTIONS:"),
    ("Please solve this issue:", "\nYou can execute bash commands"),
)


def recognises(record: Json) -> bool:
    return any(map(_is_attempt, _attempts(record)))


def read(records: Iterable[Record], skips: Skips) -> Iterator[Episode]:
    for place, record in records:
        with skip_if_malformed(place, skips):
            for attempt in _attempts(record):
                yield Episode(place, list(_messages(attempt)), fields=_fields(record) | _fields(attempt))


def issue_in(prompt: str) -> str:
    """The task alone. A state has room for only a little of it, and the rest of the prompt is the same in every run."""
    text = prompt.replace("\r\n", "\n")
    for before, after in AROUND_THE_ISSUE:
        issue, closed, _ = text.partition(before)[2].partition(after)
        if closed and issue.strip():
            return issue.strip().removeprefix("Consider the following PR description:").lstrip()
    return prompt


def shell_call(command: str, call_id: str | None = None) -> ToolCall:
    return ToolCall(call_id, SHELL, arguments_text({"command": command}))


def _attempts(record: Json) -> list[Any]:
    """With a retry loop, the file holds every attempt, and repeats the best one at its top."""
    attempts = record.get("attempts")
    return attempts if attempts and isinstance(attempts, list) else [record]


def _is_attempt(attempt: Any) -> bool:
    if not isinstance(attempt, dict) or not isinstance(history := attempt.get("history"), list):
        return False
    return "agent" in object_in(history[0] if history else None) or {"trajectory", "info"} <= attempt.keys()


def _fields(attempt: Json) -> Json:
    problem = object_in(object_in(attempt.get("replay_config")).get("problem_statement"))
    return ({"instance_id": problem["id"]} if problem.get("id") else {}) | describing_fields(attempt)


def _messages(attempt: Json) -> Iterator[Message]:
    history = [entry for entry in attempt["history"] if not entry.get("is_demo")]
    system_prompt, task = (_first_text(history, role) for role in ("system", "user"))
    yield Message("user", issue_in(task))
    own_commands = OWN_COMMANDS | set(DOCUMENTED_COMMAND.findall(system_prompt))
    # The history has only the actions that ran, and the trajectory has their results without the prompt's additions.
    that_ran = {entry["action"].strip(): entry for entry in history if entry.get("action")}
    steps = attempt.get("trajectory") or list(_steps_in_history(history))
    for number, step in enumerate(steps, 1):
        action, is_last = (step["action"] or "").strip(), number == len(steps)
        if is_last and action in FORCED_EXITS:
            break
        if not action or (that_ran and action not in that_ran and not is_last):
            yield Message("assistant", text_of(step.get("response")), skip_reason=NOT_RUN)
            continue
        call = _call(action, that_ran.get(action, {}), own_commands)
        yield Message("assistant", calls=(call,))
        if step.get("observation") is not None:
            yield Message("tool", text_of(step["observation"]), call_id=call.id)


def _first_text(history: list[Json], role: str) -> str:
    return next((text_of(entry["content"]) for entry in history if entry["role"] == role), "")


def _steps_in_history(history: list[Json]) -> Iterator[Json]:
    """For a file that has no trajectory, such as a demonstration."""
    for entry, following in zip(history, [*history[1:], None], strict=True):
        if entry["role"] == "assistant":
            shown = text_of(following["content"]).removeprefix("OBSERVATION:\n") if following else None
            yield {"action": entry.get("action"), "response": entry["content"], "observation": shown}


def _call(action: str, entry: Json, own_commands: set[str]) -> ToolCall:
    if made := decoded(entry.get("tool_calls")):  # The model called a function, which the harness wrote as a command.
        return chat.messages_of({"role": "assistant", "tool_calls": made[:1]})[0].calls[0]
    name, *arguments = action.split(maxsplit=1)
    return ToolCall(None, name, "".join(arguments) or "{}") if name in own_commands - {SHELL} else shell_call(action)
