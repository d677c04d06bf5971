"""From an episode to cases: one or more for each of the agent's steps."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache

from turnout.heads.cases import RunOutcome
from turnout.heads.errors import TurnoutError
from turnout.training.cases.truth import POST_ERROR
from turnout.training.episodes.episode import Episode, Message
from turnout.training.episodes.failures import Verdict
from turnout.training.episodes.values import Json
from turnout.training.importing.groups import digest, task_group
from turnout.training.importing.runs import OutcomesFile, run_id, run_outcome
from turnout.training.importing.step_questions import Asker, Step, ask_next_command, choice_case, only_finishes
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


@dataclass(frozen=True, kw_only=True)
class Asking:
    """What `--ask` and `--outcomes` add to an import."""

    askers: Sequence[Asker] = ()
    outcomes: OutcomesFile | None = None


def step_cases(
    episode: Episode, episode_id: str, group_by: str | None, options: StateOptions, skips: Skips, asking: Asking
) -> Iterator[Json]:
    """Calls made together share a state. Each is a case of its own, and the first of those also has `next_tool`."""
    outcome = _outcome(episode, asking.outcomes, skips)
    next_tool = _question_about_tools(tuple(episode.tools.items()), options)
    of_run: Json = {"group": _group(episode, group_by)}
    if known := outcome.model_dump(exclude_defaults=True):
        of_run["run_outcome"] = known
    source = {"place": episode.place} | ({"run": run} if (run := run_id(episode.fields)) else {})
    weight = {"weight": FAILED_RUN_WEIGHT} if outcome.succeeded is False else {}
    for step in _steps(episode, outcome, options, skips):
        step_id = f"{episode_id}-{step.index}"
        shared = of_run | {"imported_from": source | {"step": step.index}}
        if step.state["after_error"]:
            shared["tags"] = [POST_ERROR]
        choice = ask_next_command(step, skips) if episode.shell_only else _ask_next_tool(step, next_tool, skips)
        cases = _call_works_cases(step, options)
        if choice:
            cases[:1] = [_joined([choice, cases[0]]) if cases else choice]
        for number, case in enumerate(cases):
            case_id = f"{step_id}.{number}" if number else step_id
            yield {"id": case_id, "state": step.state} | case | shared | weight
        if not asking.askers:
            continue
        # These have a case of their own with no weight: a weight that follows the outcome would skew its forecast.
        askers = [ask for ask in asking.askers if not (episode.shell_only and ask is ask_next_command)]
        if asked := list(filter(None, (ask(step, skips) for ask in askers))):
            yield {"id": f"{step_id}.asked", "state": step.state} | _joined(asked) | shared


@lru_cache(16)  # Most episodes have the same tools as the one before.
def _question_about_tools(tools: tuple[tuple[str, str | None], ...], options: StateOptions) -> Json:
    return next_tool_question(dict(tools), **asdict(options))


def _steps(episode: Episode, outcome: RunOutcome, options: StateOptions, skips: Skips) -> Iterator[Step]:
    """Each state is built before its step's message is added, so it holds nothing of that step or of later ones."""
    messages = episode.messages
    own_indexes = [index for index, message in enumerate(messages) if message.role == "assistant"]
    working = (index for index in reversed(own_indexes) if not all(map(only_finishes, messages[index].calls)))
    last_working_index = next(working, -1)
    verdicts = [options.verdict(message) if message.role == "tool" else None for message in messages]
    history = History(options)
    for index, message in enumerate(messages):
        if message.skip_reason:
            skips.add(message.skip_reason, episode.place)
        elif message.role == "assistant":
            yield Step(
                state=history.state(),
                messages=messages,
                index=index,
                verdicts=_verdicts_of_calls(messages, verdicts, index) if message.calls else [],
                last_working_index=last_working_index,
                is_last=index == own_indexes[-1],
                outcome=outcome,
                fields=episode.fields,
                place=episode.place,
            )
        history.add(message, verdicts[index])


def _verdicts_of_calls(
    messages: list[Message], verdicts: list[Verdict | None], step_index: int
) -> list[Verdict | None]:
    """For each call of a step, or None where the trace does not show it. Assembly gave each result its call's id."""
    by_call_id: dict[str | None, Verdict | None] = {}
    for index in range(step_index + 1, len(messages)):
        if messages[index].role == "assistant":
            break
        if messages[index].call_id:
            by_call_id[messages[index].call_id] = verdicts[index]
    return [by_call_id.get(call.id) for call in messages[step_index].calls]


def _ask_next_tool(step: Step, question: Json, skips: Skips) -> Json | None:
    right_tools = [call.name for call in step.sound_calls()] if step.calls else [REPLY]
    if not right_tools:
        cause = (
            "the user rejected the call"
            if Verdict.REJECTED in step.verdicts
            else "the call that the agent chose failed"
        )
        skips.add(f"next_tool labels, where {cause}", step.place)
    elif not set(right_tools) <= question["criteria"].keys():
        skips.add("next_tool labels, where the agent called a tool that is not in its list", step.place)
    else:
        return choice_case(NEXT_TOOL, question, right_tools)
    return None


def _call_works_cases(step: Step, options: StateOptions) -> list[Json]:
    return [
        {
            "questions": {CALL_WORKS: question_about_call(call, options)},
            "labels": {CALL_WORKS: verdict is Verdict.WORKED},
        }
        for call, verdict in zip(step.calls, step.verdicts, strict=True)
        if verdict in (Verdict.WORKED, Verdict.FAILED)
    ]


def _joined(cases: list[Json]) -> Json:
    """One case with the questions and labels of all these."""
    joined: Json = {"questions": {}}
    for case in cases:
        if repeated := case["questions"].keys() & joined["questions"].keys():
            raise TurnoutError(f"--ask gives one step two questions named {min(repeated)!r}. Rename one.")
        for field, by_question in case.items():
            joined[field] = joined.get(field, {}) | by_question
    return joined


def _group(episode: Episode, group_by: str | None) -> str:
    """Where no field names the task, runs that open with the same words are taken for one."""
    user_texts = (message.text for message in episode.messages if message.role == "user")
    return task_group(episode.fields, group_by, episode.place) or digest(next(user_texts, episode.place))


def _outcome(episode: Episode, listed: OutcomesFile | None, skips: Skips) -> RunOutcome:
    """What `--outcomes` says of the run comes before what its trace says."""
    own = run_outcome(episode.fields) or RunOutcome()
    if listed is None:
        return own
    if (given := listed.outcome_of(episode)) is None:
        skips.add("outcomes of runs that --outcomes does not list", episode.place)
        return own
    return given.model_copy(update={"exit_status": given.exit_status or own.exit_status})
