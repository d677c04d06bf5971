"""From an episode to one case for each of the agent's steps."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from turnout.training.cases.truth import POST_ERROR
from turnout.training.episodes.episode import Episode, Message
from turnout.training.importing.groups import digest, find_field, task_group
from turnout.training.importing.summary import Skips
from turnout.training.state import (
    CALL_WORKS,
    NEXT_TOOL,
    REPLY,
    History,
    StateOptions,
    next_tool_question,
    question_about_call,
)

FAILED_RUN_WEIGHT = 0.5

Json = dict[str, Any]


def step_cases(
    episode: Episode, episode_id: str, group_by: str | None, options: StateOptions, skips: Skips
) -> Iterator[Json]:
    """Calls made together share a state. Each is a case of its own, and the first of those also has `next_tool`."""
    history = History(options)
    next_tool = next_tool_question(episode.tools, **asdict(options))
    shared: Json = {"group": _group(episode, group_by)}
    if _run_failed(episode):
        shared["weight"] = FAILED_RUN_WEIGHT
    for index, message in enumerate(episode.messages):
        if message.skip_reason:
            skips.add(message.skip_reason, episode.place)
        elif message.role == "assistant":
            worked = _whether_calls_worked(episode.messages, index, options)
            cases = _call_works_cases(message, worked, options)
            right_tools = _right_tools(message, worked)
            if not right_tools:
                skips.add("next_tool labels, where the call that the agent chose failed", episode.place)
            elif not set(right_tools) <= next_tool["criteria"].keys():
                skips.add("next_tool labels, where the agent called a tool that is not in its list", episode.place)
            else:
                cases = _with_next_tool(cases, next_tool, right_tools)
            state = history.state()
            tags = {"tags": [POST_ERROR]} if state["after_error"] else {}
            step_id = f"{episode_id}-{index}"
            for number, case in enumerate(cases):
                case_id = f"{step_id}.{number}" if number else step_id
                yield {"id": case_id, "state": state} | case | shared | tags
        history.add(message)


def _call_works_cases(step: Message, worked: list[bool | None], options: StateOptions) -> list[Json]:
    return [
        {"questions": {CALL_WORKS: question_about_call(call, options)}, "labels": {CALL_WORKS: works}}
        for call, works in zip(step.calls, worked, strict=True)
        if works is not None
    ]


def _right_tools(step: Message, worked: list[bool | None]) -> list[str]:
    """The tools that the agent called, each once, but for calls that are known to have failed."""
    if not step.calls:
        return [REPLY]
    names = [call.name for call, works in zip(step.calls, worked, strict=True) if works is not False]
    return list(dict.fromkeys(names))


def _with_next_tool(cases: list[Json], question: Json, right_tools: list[str]) -> list[Json]:
    first: Json = {"questions": {NEXT_TOOL: question}, "labels": {NEXT_TOOL: right_tools[0]}}
    if cases:
        first["questions"] |= cases[0]["questions"]
        first["labels"] |= cases[0]["labels"]
    if len(right_tools) > 1:
        first["soft_labels"] = {NEXT_TOOL: dict.fromkeys(right_tools, 1 / len(right_tools))}
    return [first, *cases[1:]]


def _whether_calls_worked(messages: list[Message], step_index: int, options: StateOptions) -> list[bool | None]:
    """For each call of a step. None where the trace does not show it."""
    calls = messages[step_index].calls
    results = []
    for index in range(step_index + 1, len(messages)):
        if messages[index].role == "assistant":
            break
        if messages[index].role == "tool":
            results.append(messages[index])
    by_id = {result.call_id: result for result in results if result.call_id}
    ids_tell_nothing = len(by_id) < len(calls) and len({result.call_id for result in results}) == 1
    if ids_tell_nothing and len(results) == len(calls):
        return [not options.failed(result) for result in results]
    matched = [by_id.get(call.id or "") for call in calls]
    return [None if result is None else not options.failed(result) for result in matched]


def _group(episode: Episode, group_by: str | None) -> str:
    """Where no field names the task, runs that open with the same words are taken for one."""
    user_texts = (message.text for message in episode.messages if message.role == "user")
    return task_group(episode.fields, group_by, episode.place) or digest(next(user_texts, episode.place))


def _run_failed(episode: Episode) -> bool:
    for name in ("success", "resolved", "reward"):
        verdict = find_field(episode.fields, name)
        if isinstance(verdict, int | float):
            return verdict <= 0
    return False
