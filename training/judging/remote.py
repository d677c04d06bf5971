"""Answers to labelled cases from any compatible server."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import httpx

from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import MalformedAnswer
from turnout.training.judging.predictions import Answers

RETRIED, ATTEMPTS, CLIENTS = (408, 429, 500, 502, 503, 504, 529), 4, 8
REFUSED = (400, 413, 422)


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
                if attempt + 1 < ATTEMPTS:
                    continue
                raise TurnoutError(f"{self.name} did not answer in {ATTEMPTS} tries: {error}") from None
            if response.status_code not in RETRIED:
                break
        failure = TurnoutError(f"{self.name} replied {response.status_code}: {response.text[:300]!r}")
        if response.status_code in REFUSED:
            return failure
        try:
            answers = dict(response.raise_for_status().json()["answers"])
        except (httpx.HTTPStatusError, ValueError, KeyError, TypeError):
            raise failure from None
        try:
            for name, question in case.questions.items():
                question.read_opinion({"type": question.type, **answers[name]})
        except (MalformedAnswer, KeyError, TypeError) as error:
            return TurnoutError(f"{self.name} gave no usable answer ({error!r})")
        return answers
