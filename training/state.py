"""The state and questions of an agent's step. The importer and a live agent both build them here."""

import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from turnout.heads.cases import AgentStateSettings, ImportSettings
from turnout.heads.errors import TurnoutError
from turnout.heads.masking.text import mask_text
from turnout.training.episodes import chat, definitions, failures
from turnout.training.episodes.commands import COMMAND_KINDS
from turnout.training.episodes.episode import Message, ToolCall
from turnout.training.episodes.failures import Verdict
from turnout.training.episodes.values import arguments_text, as_json

# Stored cases and deciders depend on these words and on the state's layout.
NEXT_TOOL, CALL_WORKS, REPLY = "next_tool", "call_works", "reply_to_user"
NEXT_COMMAND, TASK_DONE, RUN_SUCCEEDS = "next_command", "task_done", "run_succeeds"
# Any change to the text of a state or a question needs a new version. 1 is that of Turnout 0.3.0 and earlier.
# 2 finds more failed calls, and tells them from calls that were rejected or never finished.
NEWEST_STATE_VERSION = 2
BYTES_PER_TOKEN = 3  # No tokenizer is at hand here. English and JSON need fewer tokens than this says.
MIN_STATE_TOKENS, STATE_TOKENS = 128, 768
# The most that one piece of text may take, as a share of the state's budget.
TASK_SHARE = 1 / 5
MESSAGE_SHARE = 1 / 7
TOOL_TEXT_SHARE = 1 / 8  # A call's arguments, its result, or a tool's description.
EARLIER_CALLS_SHARE = 1 / 8
PROPOSED_CALL_SHARE = 1 / 4
SHARE_LEFT_AFTER_DROPPING = 0.6  # A state that outgrows its budget drops its oldest steps until it is this small.


@dataclass(frozen=True, kw_only=True)
class StateOptions:
    """A live agent must use the options that its cases were imported with."""

    state_tokens: int = STATE_TOKENS
    error_pattern: str | None = None  # None is the built-in rule.
    mask_secrets: bool = True
    state_version: int = NEWEST_STATE_VERSION

    def __post_init__(self) -> None:
        if not 1 <= self.state_version <= NEWEST_STATE_VERSION:
            raise TurnoutError(
                f"This Turnout builds states of versions 1 to {NEWEST_STATE_VERSION}, and not {self.state_version}. "
                "For a later one, upgrade it."
            )
        if self.state_tokens < MIN_STATE_TOKENS:
            raise TurnoutError(
                f"A budget of {self.state_tokens} tokens is too small for a state. Give {MIN_STATE_TOKENS} or more."
            )
        try:
            re.compile(self.error_pattern or "")
        except re.error as error:
            raise TurnoutError(f"The error pattern is not a regular expression: {error}.") from None

    def as_stored(self) -> ImportSettings:
        """What a case records of these options."""
        settings = AgentStateSettings(
            state_version=self.state_version, state_tokens=self.state_tokens, error_pattern=self.error_pattern
        )
        return ImportSettings(mask_secrets=self.mask_secrets, agent_state=settings)

    def verdict(self, result: Message) -> Verdict:
        rule = failures.verdict_of_version_1 if self.state_version == 1 else failures.verdict
        return rule(result, self.error_pattern)

    def clean(self, text: str, share: float) -> str:
        """Masked, then cut in the middle to a share of the budget. The cut is marked."""
        text = self._masked(text)
        max_bytes = int(share * self.state_tokens * BYTES_PER_TOKEN)
        if len(text) <= max_bytes and _text_size(text) <= max_bytes:
            return text
        kept_chars = max_bytes
        while True:
            kept_chars = min(kept_chars * 9 // 10, len(text) - 1)
            head, tail = text[: kept_chars * 2 // 3], text[len(text) - kept_chars // 3 :]
            shown = f"{head} [...] {tail}"
            # A cut may leave what reads as a secret, and that would be masked again on its way to the model.
            if _text_size(shown) <= max_bytes and self._masked(shown) == shown:
                return shown

    def _masked(self, text: str) -> str:
        return mask_text(text) if self.mask_secrets else text


class History:
    """An episode so far.

    Past the budget, the oldest steps go half a budget at a time, not one by one. Successive states
    then mostly extend each other, and share their tokens in training and in the server's cache.
    """

    def __init__(self, options: StateOptions) -> None:
        self.options = options
        self._task: str | None = None
        self._system = ""  # It stands in for the task until a user has spoken.
        self._earlier_calls: list[str] = []  # The tools called in steps that were dropped, the newest last.
        self._steps: list[dict[str, str]] = []
        self._step_sizes: list[int] = []
        self._steps_size = 0  # Their sum.
        self._size_without_steps: int | None = None  # None when that part of the state has changed.
        self._last_call: dict[str, str] = {}  # Said again at the end, where a small model finds it.
        self._after_error = False

    def add(self, message: Message, verdict: Verdict | None = None) -> None:
        """`verdict` is that of a tool's result, if the caller has it already."""
        clean = self.options.clean
        before = (self._task, self._system, self._last_call, self._after_error)
        if message.role == "system":
            self._system = self._system or message.text
        elif message.role == "user" and self._task is None:
            self._task = clean(message.text, TASK_SHARE)
        elif message.role == "tool":
            verdict = verdict or self.options.verdict(message)
            self._after_error |= verdict is Verdict.FAILED
            text = failures.reason_for_rejecting(message.text) if verdict is Verdict.REJECTED else message.text
            self._append({verdict.value: clean(text, TOOL_TEXT_SHARE)})
        elif message.calls:  # Text beside a call is the agent thinking aloud, which logs keep only sometimes.
            self._after_error = False
            self._last_call = {"last_call": message.calls[-1].name}
            for call in message.calls:
                self._append({"call": call.name, "arguments": clean(call.arguments, TOOL_TEXT_SHARE)})
        else:
            if message.role == "assistant":  # The agent has reacted to the error. A user's message leaves it open.
                self._after_error = False
            self._append({message.role: clean(message.text, MESSAGE_SHARE)})
        if before != (self._task, self._system, self._last_call, self._after_error):
            self._size_without_steps = None
        self._fit_budget()

    def state(self) -> dict[str, Any]:
        return self._state_with(list(self._steps))

    def _state_with(self, steps: list[dict[str, str]]) -> dict[str, Any]:
        earlier = {"earlier_calls": list(self._earlier_calls)} if self._earlier_calls else {}
        task = self.options.clean(self._system, TASK_SHARE) if self._task is None else self._task
        return {"task": task, **earlier, "steps": steps, **self._last_call, "after_error": self._after_error}

    def _append(self, step: dict[str, str]) -> None:
        self._steps.append(step)
        spaces = 2 * len(step) - 1  # After its colons and commas. For an object of texts, this is quicker than `_size`.
        size = len(to_json(step)) + spaces
        self._step_sizes.append(size)
        self._steps_size += size

    def _state_size(self) -> int:
        if self._size_without_steps is None:
            self._size_without_steps = _size(self._state_with([]))
        return self._size_without_steps + self._steps_size + len(", ") * (len(self._steps) - 1)

    def _fit_budget(self) -> None:
        budget = self.options.state_tokens * BYTES_PER_TOKEN
        if len(self._steps) < 2 or self._state_size() <= budget:
            return
        while len(self._steps) > 1 and self._state_size() > budget * SHARE_LEFT_AFTER_DROPPING:
            self._steps_size -= self._step_sizes.pop(0)
            if name := self._steps.pop(0).get("call"):
                self._size_without_steps = None
                self._earlier_calls = [*(other for other in self._earlier_calls if other != name), name]
                while _size(self._earlier_calls) > budget * EARLIER_CALLS_SHARE:
                    self._earlier_calls.pop(0)


class _StoredOptions(BaseModel):
    """The part of a decider's manifest that matters here. Reading the whole of it would load torch."""

    masks_secrets: bool = False
    agent_state: AgentStateSettings | None = None


def options_of(decider: str | Path) -> dict[str, Any]:
    """The keywords with which the functions below build what the decider in this folder was trained on.

    A decider that kept no settings gets version 1, which is that of every release that kept none.
    """
    path = Path(decider) / "turnout.json"
    try:
        stored = _StoredOptions.model_validate_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise TurnoutError(f"Cannot read a decider's settings from {path}: {error}") from None
    if stored.agent_state is None:
        return {"state_version": 1}
    return stored.agent_state.model_dump() | {"mask_secrets": stored.masks_secrets}


def agent_state(messages: Iterable[Mapping[str, Any]], **options: Any) -> dict[str, Any]:
    """The state that `turnout import` would give the step after `messages`, in any form that it reads.

    The keywords are the fields of `StateOptions`, and `options_of` has a decider's own. Without a `state_version`
    the state is of version 1, since programs that name none were written for deciders of that version.
    """
    defaults: dict[str, Any] = {"state_version": 1}
    settings = StateOptions(**defaults | options)
    history = History(settings)
    for message in chat.messages(as_json(list(messages))):
        history.add(message)
        if "state_version" not in options and message.role == "tool":
            _warn_if_versions_differ(message, settings)
    return history.state()


def _warn_if_versions_differ(result: Message, settings: StateOptions) -> None:
    if settings.verdict(result) is not failures.verdict(result, settings.error_pattern):
        warnings.warn(
            "agent_state judged a tool's result as Turnout 0.3.0 did, and `turnout import` now judges it otherwise. "
            "Pass **options_of(DECIDER_FOLDER), or the state_version of your cases, so that the state suits your "
            "decider.",
            stacklevel=3,
        )


def next_tool_question(tools: Any, **options: Any) -> dict[str, Any]:
    """`tools` is a list of definitions in OpenAI's or Anthropic's form, or descriptions by name."""
    settings, offered = StateOptions(**options), definitions.tools(as_json(tools))
    if REPLY in offered:
        raise TurnoutError(f"A tool is named {REPLY!r}, which is the option for calling no tool. Rename it.")
    criteria = {name: _description(settings, text) if text else None for name, text in offered.items()}
    return {
        "type": "choice",
        "instructions": "What should the agent do next?",
        "criteria": criteria | {REPLY: "Call no tool, and write to the user."},
    }


@lru_cache(4096)  # The same tools come with every episode.
def _description(options: StateOptions, text: str) -> str:
    return options.clean(text, TOOL_TEXT_SHARE)


def call_works_question(name: str, arguments: Any, **options: Any) -> dict[str, Any]:
    """The yes/no question of whether a call that the agent proposes will work."""
    return question_about_call(ToolCall(None, name, arguments_text(arguments)), StateOptions(**options))


def question_about_call(call: ToolCall, options: StateOptions) -> dict[str, Any]:
    """The call is in the criteria, since a threshold belongs to the instructions, and they must stay the same."""
    proposed = f"{call.name} {options.clean(call.arguments, PROPOSED_CALL_SHARE)}"
    return {"type": "noul", "instructions": "Will this call work?", "criteria": {"true": proposed}}


def next_command_question() -> dict[str, Any]:
    """What kind of shell command comes next."""
    return {
        "type": "choice",
        "instructions": "What should the agent's next command do?",
        "criteria": dict(COMMAND_KINDS),
    }


def task_done_question() -> dict[str, Any]:
    return {"type": "noul", "instructions": "Is the task done, so that the agent can stop now?"}


def run_succeeds_question() -> dict[str, Any]:
    return {"type": "noul", "instructions": "Will this run succeed?"}


def _size(value: dict[str, Any] | list[str]) -> int:
    """Of `json.dumps(value, ensure_ascii=False)` in bytes, which has a space after each colon and comma."""
    items = value.values() if isinstance(value, dict) else ()
    commas = sum(len(part) - 1 for part in (value, *items) if part and isinstance(part, dict | list))
    return len(to_json(value)) + len(items) + commas


def _text_size(text: str) -> int:
    return len(to_json(text))
