"""From an episode to one case for each of the agent's steps."""

import re
from collections.abc import Iterator
from dataclasses import asdict
from hashlib import blake2b
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.heads.masking.text import is_secret_name, mask_text
from turnout.training.cases.truth import POST_ERROR
from turnout.training.episodes.episode import Episode, Message, Skips
from turnout.training.state import (
    CALL_WORKS,
    NEXT_TOOL,
    REPLY,
    History,
    StateOptions,
    next_tool_question,
    proposal,
)

FAILED_RUN_WEIGHT = 0.5
TASK_FIELDS = ("group", "task_id", "task", "task_name", "instance_id")


def step_cases(
    episode: Episode, name: str, group_by: str | None, options: StateOptions, skips: Skips
) -> Iterator[dict[str, Any]]:
    history, settings = History(options), asdict(options)
    next_tool = next_tool_question(episode.tools, **settings)
    shared = {"group": _group(episode, group_by)} | ({"weight": FAILED_RUN_WEIGHT} if _run_failed(episode) else {})
    for index, message in enumerate(episode.messages):
        if message.role == "assistant":
            state, outcomes = history.state(), _outcomes(episode.messages, index, options)
            # Calls made together share a state. The first case has next_tool; each has one call.
            parts: list[dict[str, Any]] = [
                {
                    "questions": {CALL_WORKS: proposal(call, options)},
                    "labels": {CALL_WORKS: works},
                }
                for call, works in zip(message.calls, outcomes, strict=True)
                if works is not None
            ]
            right = list(
                dict.fromkeys(c.name for c, ok in zip(message.calls, outcomes, strict=True) if ok is not False)
            )
            right = right if message.calls else [REPLY]
            if not right:
                skips.add("next_tool labels whose call then failed", episode.place)
            elif not set(right) <= next_tool["criteria"].keys():
                skips.add("next_tool labels for a tool that was not on offer", episode.place)
            else:
                first, *rest = parts or [{"questions": {}, "labels": {}}]
                first = {
                    "questions": {NEXT_TOOL: next_tool} | first["questions"],
                    "labels": {NEXT_TOOL: right[0]} | first["labels"],
                }
                soft = {"soft_labels": {NEXT_TOOL: dict.fromkeys(right, 1 / len(right))}} if len(right) > 1 else {}
                parts = [first | soft, *rest]
            tags = {"tags": [POST_ERROR]} if state["after_error"] else {}
            for number, part in enumerate(parts):
                yield {"id": f"{name}-{index}" + f".{number}" * bool(number), "state": state} | part | shared | tags
        history.add(message)


def _outcomes(messages: list[Message], index: int, options: StateOptions) -> list[bool | None]:
    """Whether each call of a step worked, or None where the trace does not show it."""
    stop = next((n for n in range(index + 1, len(messages)) if messages[n].role == "assistant"), len(messages))
    calls, results = messages[index].calls, [message for message in messages[index:stop] if message.role == "tool"]
    by_id = {result.call_id: result for result in results if result.call_id}
    matched = [by_id.get(call.id or "") for call in calls]
    if len(results) == len(calls) and len(by_id) < len(calls) and len({r.call_id for r in results}) == 1:
        matched = list(results)  # With no ids to tell them apart, the order does.
    return [None if result is None else not options.failed(result) for result in matched]


def task_group(fields: dict[str, Any], group_by: str | None, place: str) -> str | None:
    """The task that these fields name, if they do."""
    if group_by:
        values = {name: _field(fields, name) for name in map(str.strip, group_by.split(","))}
        if None in values.values():
            raise TurnoutError(f"{place} has no field {group_by!r} to group by.")
        return "/".join(group_name(name, str(value)) for name, value in values.items())
    named = (_field(fields, name) for name in TASK_FIELDS)
    task = next((str(value) for value in named if value not in (None, "")), None)
    # A field called `task` may hold the whole request, secrets included, so only a short plain id is kept as it is.
    if task is None:
        return None
    return group_name("task", task) if re.fullmatch(r"[\w./:-]{1,60}", task) else _digest(task)


def group_name(field: str, value: str) -> str:
    """A secret is replaced by its digest, since masking it would merge groups."""
    return _digest(value) if is_secret_name(field) or mask_text(value) != value else value


def _group(episode: Episode, group_by: str | None) -> str:
    opening = (message.text for message in episode.messages if message.role == "user")
    return task_group(episode.fields, group_by, episode.place) or _digest(next(opening, episode.place))


def _digest(text: str) -> str:
    return blake2b(" ".join(text.split()).encode(), digest_size=8).hexdigest()


def _run_failed(episode: Episode) -> bool:
    verdicts = (_field(episode.fields, name) for name in ("success", "resolved", "reward"))
    return next((verdict <= 0 for verdict in verdicts if isinstance(verdict, int | float)), False)


def _field(fields: Any, path: str) -> Any:
    """Looks at the top, then in `metadata` and `extra`. Dots go into objects, unless a key has them."""
    if not isinstance(fields, dict):
        return None
    head, _, rest = path.partition(".")
    places = [(fields.get(head), rest)] * bool(rest) + [(fields.get("metadata"), path), (fields.get("extra"), path)]
    if path in fields:
        return fields[path]
    return next((found for inner, key in places if (found := _field(inner, key)) is not None), None)
