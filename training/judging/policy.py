"""A user's function from a request's answers to an action, and the cases that it can be judged on.

The right action is the function's own, on answers that are certain of the labels. So the user states the workflow once.
"""

import inspect
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from turnout.heads.calibration.calibrator import Reason
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Answer, Edges
from turnout.training.episodes.values import as_json
from turnout.training.judging.bounds import Sample
from turnout.training.judging.predictions import Prediction, sample_of
from turnout.training.user_code import describe_error, load_callable

DEFER = "(defer)"  # The name of the action None.
NEEDS_A_LABEL = "(needs an unlabelled answer)"  # Stands for an action that a case's labels cannot settle.
ACCEPTED = {"x_accept": True}


@dataclass(frozen=True)
class Action:
    name: str  # Two actions are the same if their names are.
    questions_read: frozenset[str]


@dataclass(frozen=True)
class Policy:
    reference: str  # FILE.py:function
    function: Callable[..., Any]
    takes_state: bool = False

    @classmethod
    def load(cls, reference: str) -> Self:
        function = load_callable(reference)
        return cls(reference, function, takes_state="state" in inspect.signature(function).parameters)

    def act(self, case: Case, answers: Mapping[str, Answer]) -> Action:
        watched = _WatchedAnswers(answers, asked=case.questions.keys())
        try:
            returned = self.function(watched, state=case.state) if self.takes_state else self.function(watched)
        except Exception as error:
            if isinstance(error, _NoSuchAnswer) or watched.needed_a_label:
                return Action(NEEDS_A_LABEL, frozenset(watched.names_read))
            message = f"{self.reference} raised an error on case {case.id!r}:\n{describe_error(error)}"
            if isinstance(error, KeyError) and error.args == ("x_accept",):
                message += "\nOnly a calibrated decider's answers have x_accept. Run turnout calibrate first."
            raise TurnoutError(message) from None
        return Action(NEEDS_A_LABEL if watched.needed_a_label else _name_of(returned), frozenset(watched.names_read))


@dataclass(frozen=True)
class PolicyCase:
    """A case whose labels settle the right action."""

    case: Case
    predictions: dict[str, Prediction]  # By question: the labelled ones.
    right: Action

    @property
    def unlabelled(self) -> tuple[Prediction, ...]:
        return next(iter(self.predictions.values())).unlabelled_beside

    @property
    def weight(self) -> float:
        """Each question is audited by a draw of its own, and the case counts only if all that it needs were."""
        return math.prod(p.weight for name, p in self.predictions.items() if name in self.right.questions_read)


def policy_cases(policy: Policy, predictions: Sequence[Prediction]) -> tuple[list[PolicyCase], int]:
    """Also counts the cases that are left out, since the policy reads an answer for which they have no label."""
    by_case: dict[int, dict[str, Prediction]] = {}
    for p in predictions:
        by_case.setdefault(id(p.case), {})[p.name] = p
    settled, names_missing = [], set[str]()
    for by_name in by_case.values():
        case = next(iter(by_name.values())).case
        right = policy.act(case, {name: certain_answer(p, p.truth.label) for name, p in by_name.items()})
        if right.name == NEEDS_A_LABEL:
            names_missing |= right.questions_read - by_name.keys()
        else:
            settled.append(PolicyCase(case, by_name, right))
    if not settled:
        labelled = sorted({p.name for p in predictions})
        raise TurnoutError(
            f"No case has labels for all the answers that {policy.reference} reads. It asked for "
            f"{', '.join(map(repr, sorted(names_missing)))}, and there are labels for {', '.join(map(repr, labelled))}."
        )
    return settled, len(by_case) - len(settled)


def about_cases_left_out(count: int) -> str:
    return (
        f"{count:,} cases are left out, since they lack a label that the policy needs. If they are unlike the others, "
        "as an agent's failed calls are, none of this holds for them."
    )


def given_answer(p: Prediction) -> Answer:
    """As the decider gave it."""
    answer = p.outcome.answer(p.question) | ({"choice": p.top} if p.question.has_options else {})
    verdict = {"x_accept": p.accept, "x_reason": p.reason}
    return answer | {field: value for field, value in verdict.items() if value is not None}


def certain_answer(p: Prediction, outcome: str | None) -> Answer:
    """What a decider that knew this outcome would answer. If no option is right, it would accept none."""
    question = p.question
    if outcome is None:
        even = np.full(question.outcome_count, 1 / question.outcome_count)
        return question.answer(even, none=1.0) | {"x_accept": False, "x_reason": Reason.BELOW_THRESHOLD.value}
    if not question.labels_are_outcomes:
        return question.answer(np.array([0.0, 1.0]), edges=Edges.from_text(outcome)) | ACCEPTED
    shares = np.array([float(each == outcome) for each in question.outcomes])
    return question.answer(shares, none=None if p.none is None else 0.0) | ACCEPTED


def sample_of_cases(cases: Sequence[PolicyCase], events: Sequence[bool]) -> Sample:
    groups = sample_of([next(iter(each.predictions.values())) for each in cases], events).groups
    return Sample(np.array(events, dtype=bool), groups, np.array([each.weight for each in cases], dtype=float))


class _NoSuchAnswer(KeyError):
    """The policy read an answer that the case has no label for, or does not ask for."""


class _WatchedAnswers(Mapping[str, Answer]):
    """Answers by question, which note the ones that the policy looks at."""

    def __init__(self, answers: Mapping[str, Answer], asked: Collection[str]) -> None:
        """`asked` names all of the case's questions, and `answers` has only the labelled ones."""
        self._answers, self._asked = answers, asked
        self.names_read: set[str] = set()

    @property
    def needed_a_label(self) -> bool:
        """True even if the policy went on without the answer, as with `get`, since a live reply would have had it."""
        return any(name in self._asked and name not in self._answers for name in self.names_read)

    def __getitem__(self, name: str) -> Answer:
        self.names_read.add(name)
        if name not in self._answers:
            raise _NoSuchAnswer(name)
        return self._answers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._asked)

    def __len__(self) -> int:
        return len(self._asked)


def _name_of(action: Any) -> str:
    if action is None:
        return DEFER
    value = as_json(sorted(action, key=repr) if isinstance(action, set | frozenset) else action)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
