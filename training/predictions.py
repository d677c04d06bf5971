"""A decider's answers to labelled cases, from this process or from any compatible server."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import httpx
import numpy as np
from tqdm import tqdm

from turnout.engine import Decider
from turnout.heads.answers import Floats, Outcome, shares_of, top_of
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Question
from turnout.training.truth import OPINION, Truth, truths

Answers = dict[str, dict[str, Any]]
RETRIED, ATTEMPTS, CLIENTS = (408, 429, 500, 502, 503, 504, 529), 4, 8
REFUSED = (400, 413, 422)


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


class Remote:
    """`address` is a server's origin or its whole endpoint, with `#model` after it to name a model."""

    def __init__(self, address: str, key: str | None = None) -> None:
        url, _, model = address.partition("#")
        url = url.rstrip("/")
        self.url = url if url.endswith(("/systemone", "/decisions")) else f"{url.removesuffix('/v1')}/v1/systemone"
        self.name, self.model = str(httpx.URL(address).copy_with(userinfo=b"")), model or "jev-latest"
        self._client = httpx.Client(headers={"authorization": f"Bearer {key}"} if key else {}, timeout=300)

    def answer(self, cases: Iterable[Case]) -> Iterator[Answers | TurnoutError]:
        with ThreadPoolExecutor(CLIENTS) as pool:
            yield from pool.map(self._post, cases)

    def _post(self, case: Case) -> Answers | TurnoutError:
        """Labels, ids and tags never leave this machine."""
        body = {"model": self.model} | case.model_dump(include={"state", "questions"}, exclude_unset=True)
        for attempt in range(ATTEMPTS):
            time.sleep(attempt**2)
            try:
                response = self._client.post(self.url, json=body)
            except httpx.TransportError as error:
                raise TurnoutError(f"{self.name} did not answer: {error}") from None
            if response.status_code not in RETRIED:
                break
        failure = TurnoutError(f"{self.name} replied {response.status_code}: {response.text[:300]!r}")
        if response.status_code in REFUSED:
            return failure
        try:
            return dict(response.raise_for_status().json()["answers"])
        except (httpx.HTTPStatusError, ValueError, KeyError, TypeError):
            raise failure from None


@dataclass(frozen=True)
class Prediction:
    case: Case
    name: str
    truth: Truth
    probabilities: Floats
    shares: Floats  # The truth, in the same order.
    top: str
    none: float | None
    accept: bool | None

    @property
    def question(self) -> Question:
        return self.case.questions[self.name]

    @property
    def outcome(self) -> Outcome:
        return Outcome(np.log(self.probabilities.clip(1e-300)), self.none)

    @property
    def is_opinion(self) -> bool:
        return OPINION in self.case.tags


def predict(answerer: Answerer, cases: Sequence[Case]) -> tuple[list[Prediction], list[str]]:
    """One prediction for each label, and the reason for each case that was refused."""
    predictions, refusals = [], []
    results = tqdm(zip(cases, answerer.answer(cases), strict=True), answerer.name, len(cases), unit="case")
    for case, answers in results:
        if isinstance(answers, TurnoutError):
            refusals.append(f"case {case.id!r}: {answers}")
            continue
        try:
            predictions += [prediction(case, name, truth, answers[name]) for name, truth in truths(case).items()]
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            refusals.append(f"case {case.id!r}: the reply has no usable probabilities ({error!r})")
    if not predictions:
        raise TurnoutError(f"{answerer.name} answered none of the cases. The first was {refusals[0]}")
    return predictions, refusals


def prediction(case: Case, name: str, truth: Truth, answer: dict[str, Any]) -> Prediction:
    question = case.questions[name]
    outcomes = question.outcomes
    if question.type != "noul" and "probabilities" not in answer:
        raise KeyError("probabilities")
    probabilities = np.fromiter(shares_of(question, answer).values(), np.float64)
    shares = np.zeros(len(outcomes))
    shares[[outcomes.index(outcome) for outcome in truth.shares]] = list(truth.shares.values())
    top = top_of(question, answer)
    return Prediction(case, name, truth, probabilities, shares, top, answer.get("x_none"), answer.get("x_accept"))
