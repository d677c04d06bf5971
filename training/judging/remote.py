"""Answers to labelled cases from any compatible server."""

import asyncio
import json
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from urllib.parse import urlsplit

import aiohttp

from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import MalformedAnswer
from turnout.heads.urls import TYPESAFE_ROUTE, endpoint_url, proxy_for
from turnout.training.judging.predictions import Answers

REQUESTS_AT_ONCE = 8
ATTEMPTS = 4
TIMEOUT_S = 300
STATUSES_TO_RETRY = (408, 429, 500, 502, 503, 504, 529)
STATUSES_ABOUT_THE_CASE = (400, 413, 422)  # The server refuses this case, and may well answer the others.

Result = Answers | TurnoutError


class Remote:
    """`address` is a server's origin or its whole endpoint, with `#model` after it to name a model."""

    def __init__(self, address: str, key: str | None = None) -> None:
        base, _, model = address.partition("#")
        base = base.rstrip("/")
        is_endpoint = base.endswith(("/systemone", "/decisions"))
        self.url = base if is_endpoint else endpoint_url(base, TYPESAFE_ROUTE)
        self.model = model or "jev-latest"
        # A user and password in the address take the key's place, and stay out of the name, which reports show.
        parts = urlsplit(address)
        login, _, host = parts.netloc.rpartition("@")
        self.name = parts._replace(netloc=host).geturl()
        self._headers = {"authorization": f"Bearer {key}"} if key and not login else {}

    def answer(self, cases: Iterable[Case]) -> Iterator[Result]:
        """The requests run on an event loop on a thread of their own, since this thread may have one already."""
        results = {Future[Result](): case for case in cases}
        thread = threading.Thread(target=asyncio.run, args=[self._answer_all(results)], daemon=True)
        thread.start()
        try:
            for result in results:
                yield result.result()
        finally:  # After a failure, the cases that have not been sent yet never are.
            for result in results:
                result.cancel()
        thread.join()

    async def _answer_all(self, results: dict[Future[Result], Case]) -> None:
        unsent = iter(results.items())

        async def keep_asking(session: aiohttp.ClientSession) -> None:
            for result, case in unsent:
                if result.set_running_or_notify_cancel():
                    try:
                        result.set_result(await self._ask(session, case))
                    except Exception as error:
                        result.set_exception(error)

        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=TIMEOUT_S)) as session:
            await asyncio.gather(*(keep_asking(session) for _ in range(REQUESTS_AT_ONCE)))

    async def _ask(self, session: aiohttp.ClientSession, case: Case) -> Result:
        """An error about this case alone is returned. One that would spoil the whole evaluation is raised."""
        status, text = await self._post_with_retries(session, case)
        failure = TurnoutError(f"{self.name} replied {status}: {text[:300]!r}")
        if status in STATUSES_ABOUT_THE_CASE:
            return failure
        if not 200 <= status < 300:
            raise failure
        try:
            answers = dict(json.loads(text)["answers"])
        except (ValueError, KeyError, TypeError):
            raise failure from None
        try:
            for name, question in case.questions.items():
                question.read_opinion({"type": question.type, **answers[name]})
        except (MalformedAnswer, KeyError, TypeError) as error:
            return TurnoutError(f"{self.name} gave no usable answer ({error!r})")
        return answers

    async def _post_with_retries(self, session: aiohttp.ClientSession, case: Case) -> tuple[int, str]:
        """The status and text of the last reply. Labels, ids and tags never leave this machine."""
        body = {"model": self.model} | case.model_dump(include={"state", "questions"}, exclude_unset=True)
        seen = {id(asset) for question in case.questions.values() for asset in case.assets_seen_by(question)}
        if assets := {name: asset.as_inline_json() for name, asset in case.assets.items() if id(asset) in seen}:
            body["assets"] = assets
        if case.images:
            body["images"] = [
                "data:image/{format};base64,{data_base64}".format(**asset.as_inline_json()) for asset in case.images
            ]
        proxy = proxy_for(self.url)
        for attempt in range(ATTEMPTS):
            await asyncio.sleep(attempt**2)
            try:
                async with session.post(
                    self.url, json=body, headers=self._headers, proxy=proxy, allow_redirects=False
                ) as response:
                    text = await response.text("utf-8", errors="replace")
            except (aiohttp.ClientError, TimeoutError) as error:
                if attempt + 1 < ATTEMPTS:
                    continue
                # Other errors may repeat the URL, with its password.
                cause = error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
                raise TurnoutError(f"{self.name} did not answer in {ATTEMPTS} tries: {cause}") from None
            if response.status not in STATUSES_TO_RETRY:
                break
        return response.status, text
