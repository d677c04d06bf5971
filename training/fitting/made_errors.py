"""Made-up cases in which an agent's last tool call has failed, because real ones are scarce."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from turnout.heads.cases import Case
from turnout.training.cases.truth import MADE, POST_ERROR, is_post_error
from turnout.training.state import NEXT_TOOL, REPLY

WANTED_SHARE = 0.1  # Cases are made until those after an error, real or made, are this share of next_tool's labels.
PLAIN_ERROR = "Error: this call is not valid here."  # For training cases that hold no error at all.

Step = dict[str, str]  # One entry of a state's "steps", such as a call or its result.


@dataclass(frozen=True)
class _Examples:
    """The distinct arguments and error texts in the training cases, by tool."""

    arguments: dict[str, list[str]]
    errors: dict[str, list[str]]

    @classmethod
    def collect(cls, cases: Sequence[Case]) -> "_Examples":
        arguments: dict[str, list[str]] = defaultdict(list)
        errors: dict[str, list[str]] = defaultdict(list)
        for case in cases:
            for step, result in pairwise(_steps(case) or ()):
                if "call" in step:
                    arguments[step["call"]].append(step.get("arguments", "{}"))
                    if "error" in result:
                        errors[step["call"]].append(result["error"])
        return cls(_without_repeats(arguments), _without_repeats(errors))

    def failed_call(self, tool: str, rng: random.Random) -> list[Step]:
        """A call of `tool` and its error. A tool that never failed borrows another tool's error."""
        arguments = self.arguments.get(tool, ["{}"])
        errors = self.errors.get(tool) or [error for texts in self.errors.values() for error in texts]
        return [{"call": tool, "arguments": rng.choice(arguments)}, {"error": rng.choice(errors or [PLAIN_ERROR])}]


def made_errors(training: Sequence[Case], seed: int) -> list[Case]:
    """New cases, each a good step with a wrong call and its error put ahead of it.

    The failed call changed nothing, so the good step's label is still the right one. Arguments and error texts are
    borrowed from the training split, so that made cases look like real ones.
    """
    labelled = [case for case in training if case.labels.get(NEXT_TOOL) and _steps(case) is not None]
    # The importer gives less weight to steps that it trusts less, such as those of an episode that failed.
    full_weight = max((case.weight for case in labelled), default=1)
    good = [case for case in labelled if case.weight == full_weight and not is_post_error(case) and _wrong_tools(case)]
    missing = int(WANTED_SHARE * len(labelled)) - sum(map(is_post_error, labelled))
    examples = _Examples.collect(training)
    rng = random.Random(seed)
    made = []
    for case in rng.sample(good, max(0, min(missing, len(good)))):
        tool = rng.choice(_wrong_tools(case))
        made.append(_after_failure(case, tool, examples.failed_call(tool, rng)))
    return made


def _after_failure(case: Case, tool: str, failed_call: list[Step]) -> Case:
    """A copy of `case` whose state ends with the failed call, and which asks only for the next tool."""
    assert isinstance(case.state, dict)
    # These two keys are taken out and put back, so that they come last, as they do in a real state.
    state = {key: value for key, value in case.state.items() if key not in ("last_call", "after_error")}
    state |= {"steps": state["steps"] + failed_call, "last_call": tool, "after_error": True}
    changes = {
        "id": f"{case.id}-made",
        "state": state,
        "questions": {NEXT_TOOL: case.questions[NEXT_TOOL]},
        "labels": {NEXT_TOOL: case.labels[NEXT_TOOL]},
        "soft_labels": {name: soft for name, soft in case.soft_labels.items() if name == NEXT_TOOL},
        "tags": [*case.tags, POST_ERROR, MADE],
    }
    return case.model_copy(update=changes)


def _steps(case: Case) -> list[Step] | None:
    """None unless the state is laid out as `turnout import` lays out an agent's."""
    if not isinstance(case.state, dict) or "after_error" not in case.state:
        return None
    steps = case.state.get("steps")
    return steps if isinstance(steps, list) and all(map(_is_step, steps)) else None


def _is_step(step: object) -> bool:
    return isinstance(step, dict) and all(isinstance(value, str) for value in step.values())


def _wrong_tools(case: Case) -> list[str]:
    """The tools that no label gives any share. Replying to the user is no call, so it cannot fail."""
    excluded = {REPLY, case.labels[NEXT_TOOL], *case.soft_labels.get(NEXT_TOOL, ())}
    return [tool for tool in case.questions[NEXT_TOOL].outcomes if tool not in excluded]


def _without_repeats(texts_by_tool: dict[str, list[str]]) -> dict[str, list[str]]:
    return {tool: list(dict.fromkeys(texts)) for tool, texts in texts_by_tool.items()}
