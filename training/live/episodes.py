"""An episode of a task, as a record, and the checks on what the task says at each step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Answer, LabelValue, Request, parse
from turnout.training.live.processes import TaskBroke
from turnout.training.live.worker import shown

Labels = dict[str, LabelValue]  # What `step()` takes, by question.
RightLabels = dict[str, list[LabelValue]]  # All that the teacher holds right, by question. It plays the first.
# The first two are the task's own. "unanswered" broke while an answer was sought, and "broke" in the task itself.
Ending = Literal["terminated", "truncated", "max_steps", "stopped", "unanswered", "broke"]
StepRecord = TypeVar("StepRecord")


@dataclass
class Episode(Generic[StepRecord]):
    seed: int
    steps: list[StepRecord] = field(default_factory=list)
    ending: Ending = "max_steps"
    succeeded: bool = False
    reward: float = 0.0
    error: str | None = None  # Why it broke. The first line stands alone, and a traceback may follow.


def group_of(seed: int) -> str:
    """The same for any task and controller. So a trial knows a decider's training seeds even after a renaming."""
    return f"seed {seed}"


def first_choices(right: RightLabels) -> Labels:
    return {name: labels[0] for name, labels in right.items()}


def top_labels(request: Request, answers: Mapping[str, Answer]) -> Labels:
    """A decider's likeliest outcome for each question."""
    return {name: question.label_of(question.top_in(answers[name])) for name, question in request.questions.items()}


def disagreements(request: Request, played: Labels, right: RightLabels) -> list[str]:
    """The questions that were answered with something that the teacher does not hold right."""

    def is_right(name: str) -> bool:
        question = request.questions[name]
        outcome = question.outcome_of(played[name])
        return any(question.agree(outcome, question.outcome_of(label)) for label in right[name])

    return [name for name in right if name in played and not is_right(name)]


def checked_request(returned: Any, method: str) -> Request:
    try:
        if not isinstance(returned, dict):
            raise TurnoutError("it must be a dict with `state` and `questions`")
        return parse(Request, returned)
    except TurnoutError as error:
        raise TaskBroke(f"{method}() returned an invalid request ({error}): {shown(returned)}.") from None


def checked_labels(returned: Mapping[str, Any], request: Request) -> RightLabels:
    """A question that is missing, None or an empty list has no label."""
    right: RightLabels = {}
    for name, given in returned.items():
        if name not in request.questions:
            raise TaskBroke(
                f"teacher() returned a label for {name!r}, but the request asks {shown(list(request.questions))}."
            )
        question = request.questions[name]
        if given is None:
            continue
        for label in given if isinstance(given, list) else [given]:
            outcome = question.outcome_of(int(label) if isinstance(label, float) and label.is_integer() else label)
            if outcome is None:
                raise TaskBroke(
                    f"teacher() returned {shown(label)} for {name!r}, which is not {question.describe_labels()}."
                )
            if question.label_of(outcome) not in right.setdefault(name, []):
                right[name].append(question.label_of(outcome))
    return right


def describe_broken(errors: Mapping[int, str], most_causes: int = 5) -> list[str]:
    """A line for each cause, with its seeds, and then the first traceback. `errors` is by seed."""
    seeds_by_cause: dict[str, list[int]] = {}
    for seed, error in sorted(errors.items()):
        seeds_by_cause.setdefault(error.partition("\n")[0][:400], []).append(seed)
    causes = list(seeds_by_cause.items())
    lines = [f"  {describe_seeds(seeds)}: {cause}" for cause, seeds in causes[:most_causes]]
    if others := sorted(seed for _, seeds in causes[most_causes:] for seed in seeds):
        lines.append(f"  {describe_seeds(others)}: other errors.")
    tracebacks = (error.partition("\n")[2] for _, error in sorted(errors.items()))
    return lines + [f"    {line}" for line in next(filter(None, tracebacks), "").splitlines()]


def describe_seeds(seeds: list[int], most: int = 20) -> str:
    more = f" and {len(seeds) - most:,} more" if len(seeds) > most else ""
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds[:most]))}{more}"
