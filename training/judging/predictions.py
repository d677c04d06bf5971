"""A decider's answers to labelled cases, from this process or from any compatible server."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
from tqdm import tqdm

from turnout.engine import Decider
from turnout.heads.answers import Outcome
from turnout.heads.calibration.calibrator import Reason
from turnout.heads.calibration.question_set import QuestionSet
from turnout.heads.calibration.scope import OptionList
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Edges, Floats, Question
from turnout.training.cases.titles import Titles
from turnout.training.cases.truth import OPINION, Truth, group_key, labelled_part, sampling_weight, truths
from turnout.training.judging.bounds import Sample

K = TypeVar("K", bound=Hashable)
Answers = dict[str, dict[str, Any]]
NO_LABEL = Truth(None, {})


class Answerer(Protocol):
    name: str

    def answer(self, cases: Iterable[Case]) -> Iterator[Answers | TurnoutError]:
        """In order. A case that is refused gives the reason."""


class Local:
    def __init__(self, decider: Decider) -> None:
        self.decider, self.name = decider, decider.default.name

    def answer(self, cases: Iterable[Case]) -> Iterator[Answers | TurnoutError]:
        return (
            result if isinstance(result, TurnoutError) else result.answers for result in self.decider.outcomes(cases)
        )


@dataclass(frozen=True)
class Prediction:
    case: Case
    name: str
    title: str  # The name, with what tells it from other questions of that name.
    truth: Truth
    probabilities: Floats
    shares: Floats  # The truth, in the same order.
    top: str
    none: float | None
    accept: bool | None
    asked_in: QuestionSet | None = None  # The case's questions, if they swayed each other's answers.
    edges: Edges | None = None  # A box's. If they overlap the true box enough, `top` is the true box itself.
    reason: str | None = None  # Why it was not accepted, if the decider says.
    # The same request's answers to those of `predict`'s `also_ask` that have no label. Their `truth` means nothing.
    unlabelled_beside: tuple["Prediction", ...] = ()

    @property
    def is_foreign(self) -> bool:
        return self.reason == Reason.UNFAMILIAR_STATE

    @property
    def question(self) -> Question:
        return self.case.questions[self.name]

    @cached_property
    def group(self) -> str:
        return group_key(self.case)

    @cached_property
    def listed(self) -> OptionList:
        return OptionList.of(self.question)

    @cached_property
    def outcome(self) -> Outcome:
        return Outcome(np.log(self.probabilities.clip(1e-300)), self.none, self.edges, self.is_foreign)

    @property
    def confidence(self) -> float:
        """The probability that it gives its answer, if any option is right."""
        return float(self.probabilities[-1] if self.edges else self.probabilities.max())

    @property
    def true_edges(self) -> Edges:
        assert self.truth.label is not None
        return Edges.from_text(self.truth.label)

    @property
    def is_opinion(self) -> bool:
        return OPINION in self.case.tags

    @property
    def opinion(self) -> str | None:
        """What the upstream answered, if that is known."""
        said = self.truth.label if self.is_opinion else self.question.outcome_of(self.case.opinions.get(self.name))
        return self.top if self.edges and self.question.agree(self.edges.as_text(), said) else said

    @property
    def weight(self) -> float:
        return sampling_weight(self.case, self.name)

    @property
    def opinion_weight(self) -> float:
        """An outcome is reported whether or not the request was audited, so its opinion has a chance of its own."""
        return self.weight if self.is_opinion else 1 / self.case.opinion_chances.get(self.name, 1.0)


def grouped(predictions: Iterable[Prediction], key: Callable[[Prediction], K]) -> dict[K, list[Prediction]]:
    groups = defaultdict(list)
    for prediction in predictions:
        groups[key(prediction)].append(prediction)
    return dict(groups)


def sample_of(predictions: Sequence[Prediction], events: Iterable[bool]) -> Sample:
    """`events` has one entry for each prediction."""
    numbers: dict[str, int] = {}
    groups = np.array([numbers.setdefault(p.group, len(numbers)) for p in predictions], dtype=np.int64)
    return Sample(np.fromiter(events, bool), groups, np.array([p.weight for p in predictions]))


def predict(
    answerer: Answerer, cases: Sequence[Case], titles: Titles | None = None, also_ask: Collection[str] = ()
) -> tuple[list[Prediction], list[str]]:
    """One prediction for each label, and the reason for each case that was refused.

    The questions named in `also_ask` are asked even where they have no label. That is for joint thresholds, under
    which one doubtful answer defers the others.
    """
    predictions, refusals, titles = [], [], titles or Titles(cases)
    # Where questions sway each other, those with no label are asked too, as they are in a live request.
    asks_all = isinstance(answerer, Local) and answerer.decider.default.format.questions_interact
    replies = answerer.answer(cases if asks_all else (_part_to_ask(case, also_ask) for case in cases))
    results = tqdm(zip(cases, replies, strict=True), f"Asking {answerer.name}", len(cases), unit="case")
    for case, answers in results:
        if isinstance(answers, TurnoutError):
            refusals.append(f"case {case.id!r}: {answers}")
            continue
        try:
            predictions += _predictions_of(case, answers, titles, also_ask)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            refusals.append(f"case {case.id!r}: the reply has no usable probabilities ({error!r})")
    if not predictions:
        raise TurnoutError(f"{answerer.name} answered none of the cases. The first was {refusals[0]}")
    if asks_all:
        predictions = [replace(p, asked_in=QuestionSet.of(p.case.questions)) for p in predictions]
    return predictions, refusals


def _part_to_ask(case: Case, also_ask: Collection[str]) -> Case:
    if not also_ask:
        return labelled_part(case)
    names = {*truths(case), *also_ask}
    return case.model_copy(update={"questions": {name: each for name, each in case.questions.items() if name in names}})


def _predictions_of(case: Case, answers: Answers, titles: Titles, also_ask: Collection[str]) -> list[Prediction]:
    known = truths(case)
    labelled = [prediction(case, name, truth, answers[name], titles) for name, truth in known.items()]
    unlabelled = tuple(
        prediction(case, name, NO_LABEL, answers[name], titles)
        for name in case.questions
        if name in also_ask and name not in known
    )
    return [replace(p, unlabelled_beside=unlabelled) for p in labelled] if unlabelled else labelled


def prediction(case: Case, name: str, truth: Truth, answer: dict[str, Any], titles: Titles) -> Prediction:
    question = case.questions[name]
    outcomes = question.outcomes
    if question.lists_outcomes and "probabilities" not in answer:
        raise KeyError("probabilities")
    probabilities = np.fromiter(question.shares_in(answer).values(), np.float64)
    top, edges = question.top_in(answer), None
    if question.labels_are_outcomes:
        shares = np.zeros(len(outcomes))
        shares[[outcomes.index(outcome) for outcome in truth.shares]] = list(truth.shares.values())
    else:
        edges, is_hit = Edges.from_text(top), question.agree(top, truth.label)
        shares = np.array([not is_hit, is_hit], np.float64)
        top = str(truth.label) if is_hit else top
    return Prediction(
        case=case,
        name=name,
        title=titles.of(name, question),
        truth=truth,
        probabilities=probabilities,
        shares=shares,
        top=top,
        none=answer.get("x_none"),
        accept=answer.get("x_accept"),
        edges=edges,
        reason=answer.get("x_reason"),
    )
