"""The questions that `--ask` adds to each step: the built-in ones, and the user's own functions."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from turnout.heads.cases import Case, RunOutcome
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import parse
from turnout.training.cases.truth import truths
from turnout.training.episodes.commands import kind_of_command, shell_command
from turnout.training.episodes.episode import Message, ToolCall
from turnout.training.episodes.failures import Verdict
from turnout.training.episodes.values import Json
from turnout.training.importing.summary import Skips
from turnout.training.state import (
    NEXT_COMMAND,
    RUN_SUCCEEDS,
    TASK_DONE,
    next_command_question,
    run_succeeds_question,
    task_done_question,
)
from turnout.training.user_code import describe_error, load_callable

# Calls that only hand in the work. They stand where other agents have a last reply.
FINISHING_TOOLS = {"submit", "finish", "final_answer", "mark_task_complete", "attempt_completion", "done"}
CASE_FIELDS_OF_A_QUESTION = ("questions", "labels", "soft_labels")


@dataclass(frozen=True, kw_only=True)
class Step:
    """One of an agent's steps, as a function that asks about it sees it. A decider will see only `state`."""

    state: Json
    messages: Sequence[Message]  # Of the whole run, its future included.
    index: int  # Of this step's message.
    verdicts: Sequence[Verdict | None]  # For each call. None where the trace has no result.
    last_working_index: int  # Of the run's last step that calls a tool other than to finish. -1 if none does.
    is_last: bool  # Whether the agent takes no step after this one.
    outcome: RunOutcome
    fields: Json  # What else the trace says of the run.
    place: str

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return self.messages[self.index].calls

    @property
    def text(self) -> str:
        """What the agent wrote."""
        return self.messages[self.index].text

    def sound_calls(self) -> list[ToolCall]:
        """Without those that are known to have been wrong: they failed, or the user rejected them."""
        wrong = (Verdict.FAILED, Verdict.REJECTED)
        return [call for call, verdict in zip(self.calls, self.verdicts, strict=True) if verdict not in wrong]


# Returns `questions` and `labels` as a case has them, or None to ask nothing. It counts what it has to leave out.
Asker = Callable[[Step, Skips], Json | None]


def asker(name: str) -> Asker:
    """`name` is that of a built-in question, or FILE.py:function."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ".py" not in name:
        raise TurnoutError(f"--ask takes {', '.join(BUILT_IN)} or FILE.py:function, and not {name!r}.")
    return UsersAsker(name, load_callable(name))


def only_finishes(call: ToolCall) -> bool:
    command = shell_command(call)
    return call.name in FINISHING_TOOLS or (command is not None and kind_of_command(command) == "submit")


def ask_next_command(step: Step, skips: Skips) -> Json | None:
    """It asks nothing of a step that does not use the shell."""
    if all(shell_command(call) is None for call in step.calls):
        return None
    commands = [command for call in step.sound_calls() if (command := shell_command(call)) is not None]
    kinds = [kind for command in commands if (kind := kind_of_command(command))]
    if not kinds:
        cause = "only prepares the shell, as cd does" if commands else "failed or was rejected"
        skips.add(f"{NEXT_COMMAND} labels, where the command {cause}", step.place)
        return None
    return choice_case(NEXT_COMMAND, next_command_question(), kinds)


def ask_task_done(step: Step, skips: Skips) -> Json | None:
    """A run that succeeded was done by its last step, and not while it still worked. One that failed never was."""
    if step.outcome.succeeded is None:
        skips.add(f"{TASK_DONE} labels, in runs that are not known to have succeeded or failed", step.place)
        return None
    done = step.outcome.succeeded and step.index > step.last_working_index
    if done and not step.is_last:
        skips.add(f"{TASK_DONE} labels, between a run's last call and its last reply", step.place)
        return None
    return {"questions": {TASK_DONE: task_done_question()}, "labels": {TASK_DONE: done}}


def ask_run_succeeds(step: Step, skips: Skips) -> Json | None:
    if step.outcome.succeeded is None:
        skips.add(f"{RUN_SUCCEEDS} labels, in runs that are not known to have succeeded or failed", step.place)
        return None
    return {"questions": {RUN_SUCCEEDS: run_succeeds_question()}, "labels": {RUN_SUCCEEDS: step.outcome.succeeded}}


BUILT_IN: dict[str, Asker] = {TASK_DONE: ask_task_done, RUN_SUCCEEDS: ask_run_succeeds, NEXT_COMMAND: ask_next_command}


def choice_case(name: str, question: Json, right_options: list[str]) -> Json:
    """The first option is the label. If there are several, they share a soft label."""
    distinct = list(dict.fromkeys(right_options))
    case: Json = {"questions": {name: question}, "labels": {name: distinct[0]}}
    if len(distinct) > 1:
        case["soft_labels"] = {name: dict.fromkeys(distinct, 1 / len(distinct))}
    return case


@dataclass(frozen=True)
class UsersAsker:
    reference: str
    function: Callable[[Step], Any]

    def __call__(self, step: Step, skips: Skips) -> Json | None:
        where = f"{self.reference}, at step {step.index} of {step.place}"
        try:
            # A copy, so that a function that knows the future cannot write it into the state.
            asked = self.function(replace(step, state=deepcopy(step.state)))
        except Exception as error:
            raise TurnoutError(f"{where}, raised an error:\n{describe_error(error)}") from None
        if asked is None:
            return None
        if not isinstance(asked, dict) or asked.keys() - set(CASE_FIELDS_OF_A_QUESTION):
            raise TurnoutError(
                f"{where}, must return None, or a dict of `questions` and `labels` or `soft_labels` as a case has them."
            )
        try:
            case = parse(Case, {"id": step.index, "state": ""} | asked)
            unlabelled = case.questions.keys() - truths(case).keys()
        except TurnoutError as error:
            raise TurnoutError(f"{where}: {error}") from None
        if unlabelled:
            raise TurnoutError(f"{where}, gave no label for {min(unlabelled)!r}. To skip a step, return None.")
        return case.model_dump(include=set(asked), exclude_unset=True)
