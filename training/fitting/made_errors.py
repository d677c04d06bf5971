"""Post-error cases made from good steps, because real ones are scarce."""

import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from turnout.heads.cases import Case
from turnout.training.cases.truth import MADE, POST_ERROR, is_post_error
from turnout.training.state import NEXT_TOOL, REPLY

WANTED_SHARE = 0.1  # Of the next_tool cases, real and made together.
PLAIN_ERROR = "Error: this call is not valid here."


def made_errors(training: Sequence[Case], seed: int) -> list[Case]:
    """A wrong call and its error go ahead of a good step. It changed nothing, so that step is still the right one.

    Arguments and error texts are borrowed from the training split, so that made cases look like real ones.
    """
    rng = random.Random(seed)
    labelled = [case for case in training if case.labels.get(NEXT_TOOL) and _steps(case) is not None]
    arguments: dict[str, dict[str, None]] = defaultdict(dict)
    errors: dict[str, dict[str, None]] = defaultdict(dict)
    for case in training:
        for step, result in pairwise(_steps(case) or ()):
            if "call" in step:
                arguments[step["call"]][step.get("arguments", "{}")] = None
                if "error" in result:
                    errors[step["call"]][result["error"]] = None
    any_error = [error for texts in errors.values() for error in texts] or [PLAIN_ERROR]
    heaviest = max((case.weight for case in labelled), default=1)
    good = [case for case in labelled if case.weight == heaviest and not is_post_error(case) and _wrong_tools(case)]
    count = int(WANTED_SHARE * len(labelled)) - sum(map(is_post_error, labelled))
    made = []
    for case in rng.sample(good, max(0, min(count, len(good)))):
        tool = rng.choice(_wrong_tools(case))
        mistake = [
            {"call": tool, "arguments": rng.choice(list(arguments[tool]) or ["{}"])},
            {"error": rng.choice(list(errors[tool]) or any_error)},
        ]
        assert isinstance(case.state, dict)
        opening = {key: value for key, value in case.state.items() if key not in ("last_call", "after_error")}
        changes = {
            "id": f"{case.id}-made",
            "state": opening | {"steps": opening["steps"] + mistake, "last_call": tool, "after_error": True},
            "questions": {NEXT_TOOL: case.questions[NEXT_TOOL]},
            "labels": {NEXT_TOOL: case.labels[NEXT_TOOL]},
            "soft_labels": {name: soft for name, soft in case.soft_labels.items() if name == NEXT_TOOL},
            "tags": [*case.tags, POST_ERROR, MADE],
        }
        made.append(case.model_copy(update=changes))
    return made


def _steps(case: Case) -> list[dict[str, Any]] | None:
    """None unless the state has the importer's layout."""
    steps = case.state.get("steps") if isinstance(case.state, dict) and "after_error" in case.state else None
    if isinstance(steps, list) and all(
        isinstance(s, dict) and all(isinstance(v, str) for v in s.values()) for s in steps
    ):
        return steps
    return None


def _wrong_tools(case: Case) -> list[str]:
    right = {REPLY, case.labels[NEXT_TOOL], *case.soft_labels.get(NEXT_TOOL, ())}
    return [tool for tool in case.questions[NEXT_TOOL].outcomes if tool not in right]
