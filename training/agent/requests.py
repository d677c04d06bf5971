"""The request that one decider gets for an agent's step: a state built with its settings, and its own questions."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from turnout.heads.calibration.keys import question_key
from turnout.heads.calibration.scope import OptionList
from turnout.heads.errors import BadRequest
from turnout.heads.questions import Choice, Noul, Question
from turnout.training.agent.step import Step, StepBody, invalid, read_step
from turnout.training.episodes.episode import ToolCall
from turnout.training.episodes.values import Json, as_json
from turnout.training.state import (
    CALL_WORKS,
    NEXT_COMMAND,
    NEXT_TOOL,
    RUN_SUCCEEDS,
    TASK_DONE,
    History,
    StateOptions,
    next_command_question,
    next_tool_question,
    question_about_call,
    run_succeeds_question,
    task_done_question,
)

if TYPE_CHECKING:
    from turnout.engine import Decider
    from turnout.engine.loading import Served

# Questions are known by their wording, since cases may have named them otherwise.
NEXT_TOOL_KEY = question_key(Choice(**next_tool_question([])))
CALL_WORKS_KEY = question_key(Noul(**question_about_call(ToolCall(None, "tool", "{}"), StateOptions())))
FIXED_QUESTIONS: dict[str, Question] = {
    NEXT_COMMAND: Choice(**next_command_question()),
    TASK_DONE: Noul(**task_done_question()),
    RUN_SUCCEEDS: Noul(**run_succeeds_question()),
}
BUILT_IN_KEYS = {NEXT_TOOL_KEY, CALL_WORKS_KEY, *map(question_key, FIXED_QUESTIONS.values())}


class StepRequests:
    """Builds one decider's requests. It is safe to share between threads, and does not keep the weights alive."""

    def __init__(self, served: "Served") -> None:
        manifest = served.checkpoint.manifest
        stored_settings = manifest.agent_state if manifest else None
        stored_questions = _stored_step_questions(served)
        known_keys = _keys_of_known_questions(served) | set(map(question_key, stored_questions.values()))
        built_in = {name: each for name, each in FIXED_QUESTIONS.items() if question_key(each) in known_keys}
        users_own = {name: each for name, each in stored_questions.items() if question_key(each) not in BUILT_IN_KEYS}
        knows_steps = bool(users_own or known_keys & BUILT_IN_KEYS)

        self._name, self._calibrator = served.name, served.calibrator
        self._fixed_questions = built_in | users_own
        self._asks_next_tool = NEXT_TOOL_KEY in known_keys or not knows_steps

        # As in `options_of`, a decider that learned from steps and kept no settings gets version 1.
        self.assumes_settings = knows_steps and stored_settings is None
        if manifest and stored_settings:
            self.options = StateOptions(**stored_settings.model_dump(), mask_secrets=manifest.masks_secrets)
        else:
            self.options = StateOptions(state_version=1) if knows_steps else StateOptions()

    def request(self, step: Step) -> Json:
        """`state` and `questions`, as `/v1/systemone` takes them."""
        questions = {NEXT_TOOL: self._next_tool_question(step)} if self._asks_next_tool else {}
        if step.call:
            questions[CALL_WORKS] = question_about_call(step.call, self.options)
        questions |= {name: each.model_dump(exclude_unset=True) for name, each in self._fixed_questions.items()}
        if not questions:
            raise invalid(("call",), "This decider answers only about a proposed call. Send one")
        history = History(self.options)
        for message in step.messages:
            history.add(message)
        return {"state": history.state(), "questions": questions}

    def check_can_answer(self, step: Step) -> None:
        """A `set` or `match` head would refuse the request too, but in words about questions that nobody sent."""
        repertoire = self._calibrator.repertoire
        if repertoire is None:
            return
        learned_keys = {learned.key for learned in repertoire.questions}
        if self._asks_next_tool and NEXT_TOOL_KEY not in learned_keys and "choice" not in repertoire.varied_types:
            raise BadRequest(
                f"{self._name} was not trained on an agent's steps, so its answers to one would mean nothing. Train a "
                "decider on cases that `turnout import` made from the agent's traces, or ask this one at /v1/systemone."
            )
        if step.call and CALL_WORKS_KEY not in learned_keys and "noul" not in repertoire.varied_types:
            raise BadRequest(f"call: {self._name} was not trained on {CALL_WORKS}. Leave `call` out.")

    def _next_tool_question(self, step: Step) -> Json:
        """Traces that define no tools give options with no descriptions, and a threshold holds only for those."""
        if not step.tools:
            raise invalid(("tools",), "There is no tool to choose. Send the tools that the agent's own model is sent")
        described, parsed = _question_about_tools(tuple(step.tools.items()), self.options)
        if self._calibrator.calibration is None or self._calibrator.fit_of(NEXT_TOOL, parsed):
            return described
        names_only, parsed = _question_about_tools(tuple((name, None) for name in step.tools), self.options)
        return names_only if self._calibrator.fit_of(NEXT_TOOL, parsed) else described


def _question_about_tools(tools: tuple[tuple[str, str | None], ...], options: StateOptions) -> tuple[Json, Choice]:
    question = next_tool_question(dict(tools), **asdict(options))
    return question, Choice(**question)


def _keys_of_known_questions(served: "Served") -> set[str]:
    """Of those that it was trained or calibrated on."""
    calibration, repertoire = served.calibrator.calibration, served.calibrator.repertoire
    calibrated = {fit.key for fit in calibration.questions} if calibration else set()
    return calibrated | ({learned.key for learned in repertoire.questions} if repertoire else set())


def _stored_step_questions(served: "Served") -> dict[str, Question]:
    """The questions that its cases asked alike at every step, such as a user's own from `--ask`."""
    manifest = served.checkpoint.manifest
    if manifest is None or manifest.agent_state is None:
        return {}
    if manifest.step_questions is not None:
        return manifest.step_questions
    # An earlier folder has only its head's examples. A question whose criteria varied has a stand-in for them there.
    return {
        name: example
        for name, example in served.known_questions().items()
        if name not in (manifest.questions or {})
        and (fit := served.calibrator.fit_of(name, example))
        and OptionList.of(example).key in fit.scope.lists
    }


def step_request(
    decider: "Decider",
    messages: Iterable[Any],
    tools: Iterable[Any] | Mapping[str, Any] | None = None,
    *,
    call: Any = None,
    system: Any = None,
    model: str | None = None,
) -> Json:
    """The `state` and `questions` that `decide_step` asks. The arguments may hold an SDK's own objects."""
    given = {"messages": list(messages), "tools": tools, "call": call, "system": system}
    step = read_step(StepBody.parse(as_json(given)))
    requests = StepRequests(decider.find(model))
    requests.check_can_answer(step)
    return requests.request(step)


def decide_step(
    decider: "Decider",
    messages: Iterable[Any],
    tools: Iterable[Any] | Mapping[str, Any] | None = None,
    *,
    call: Any = None,
    system: Any = None,
    model: str | None = None,
) -> Json:
    """Takes and returns the same values as `POST /v1/agent/step`."""
    request = step_request(decider, messages, tools, call=call, system=system, model=model)
    return decider.decide(request["state"], request["questions"], model)
