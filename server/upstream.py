"""The hosted API behind this server. It is called in the caller's own dialect, with its own key."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from pydantic_core import from_json, to_json

from turnout.heads.answers import shares_of
from turnout.server.access import is_loopback
from turnout.server.dialects import ROUTES
from turnout.server.dialects.call import Json
from turnout.server.dialects.gateway import MODEL_HEADER, GatewayCall
from turnout.server.errors import UpstreamFailed
from turnout.server.exchange import Exchange, Reply
from turnout.server.options import ServerOptions

# Nothing else crosses, in either direction. Above all, the caller's key does not.
SENT_HEADERS = re.compile(
    "content-(type|encoding)|openai-beta|typesafe-danger-zone-.*"
    "|ai-(model-id|gateway-protocol-version|.*-specification-version)"
)
RETURNED_HEADERS = ("content-type", "retry-after", "retry-after-ms", "x-should-retry")
HOPS_HEADER = "x-turnout-hops"
MAX_HOPS = 3


class Upstream:
    def __init__(self, options: ServerOptions) -> None:
        assert options.upstream
        self.options = options
        self._urls = {route: address(options.upstream, route) for route in ROUTES}

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made on first use, since it needs the running event loop."""
        options, url = self.options, urlsplit(self.options.upstream or "")
        direct = is_loopback(url.hostname or "") or proxy_bypass(url.netloc)
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # Many servers drop an idle one at 5 s.
            timeout=aiohttp.ClientTimeout(total=options.upstream_timeout_s),
            headers={"authorization": f"Bearer {options.upstream_key}"} if options.upstream_key else {},
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=None if direct else getproxies().get(url.scheme),
        )

    async def post(self, exchange: Exchange, names: Collection[str] | None = None) -> Reply:
        """The request as it came, or with only these questions. Its refusals come back as replies."""
        headers = {name: value for name, value in exchange.headers.items() if SENT_HEADERS.fullmatch(name)}
        headers[HOPS_HEADER] = exchange.headers.get(HOPS_HEADER, "") + "+"
        if len(headers[HOPS_HEADER]) > MAX_HOPS:
            raise UpstreamFailed("The request is going round in a loop: --upstream leads back to this server.")
        content = self._body(exchange, names, headers)
        url = self._urls[exchange.path]
        try:
            async with self._session.post(url, data=content, headers=headers, allow_redirects=False) as response:
                body = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UpstreamFailed(f"The upstream did not answer ({type(error).__name__}). Retry.") from None
        # These are about our key or our URL, so the caller can do nothing about them, and must not read them.
        if response.status in (401, 403, 404, 405) or 300 <= response.status < 400:
            raise UpstreamFailed(f"The upstream replied {response.status}. Check the server's --upstream and its key.")
        returned = {name: response.headers[name] for name in RETURNED_HEADERS if name in response.headers}
        return Reply(body, response.status, returned)

    async def close(self) -> None:
        await self._session.close()

    def _body(self, exchange: Exchange, names: Collection[str] | None, headers: dict[str, str]) -> bytes:
        model = self.options.upstream_model
        if model and exchange.dialect is GatewayCall:
            headers[MODEL_HEADER], model = model, None
        if names is None and (not model or headers.get("content-type", "").lower().startswith("multipart/")):
            return exchange.raw
        data = exchange.decode() if names is None else exchange.parse().only(names)
        headers.pop("content-encoding", None)
        headers["content-type"] = "application/json"
        return to_json(data | {"model": model} if model and isinstance(data, dict) else data)


def address(base: str, route: str) -> str:
    """`base` may be what any of the clients would be given: an origin, a prefix of the route, or a whole endpoint."""
    url = urlsplit(base)
    path = url.path.rstrip("/")
    if path.endswith(route):
        return url._replace(path=path).geturl()
    path = next((path.removesuffix(whole) for whole in sorted(ROUTES, key=len)[::-1] if path.endswith(whole)), path)
    if route.startswith("/api/alpha"):
        path = path.removesuffix("/v1")
    overlaps = (route[: slash.start()] for slash in re.finditer("/", route))
    return url._replace(path=path.removesuffix(max(filter(path.endswith, overlaps), key=len)) + route).geturl()


@contextmanager
def well_formed() -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError):
        raise UpstreamFailed("The upstream's reply does not answer the questions that it was asked. Retry.") from None


def read_reply(exchange: Exchange, reply: Reply, names: Collection[str]) -> tuple[Json, dict[str, Json]]:
    """The reply and its answers by name. Its opinions are noted in `exchange`."""
    call, opinions = exchange.parse(), {}
    with well_formed():
        envelope: Any = from_json(reply.body, allow_inf_nan=False)
        answers = call.answers_in(envelope, names)
        for name, wire in answers.items():
            answer, question = call.from_wire(name, wire), call.request.questions[name]
            if answer["type"] not in (question.type, "refusal"):
                raise ValueError(name)
            if answer.keys() & {"noul", "probabilities", "choice"}:
                shares_of(question, answer)
                opinions[name] = answer
            elif answer["type"] != "refusal" and "score" not in answer:
                raise ValueError(name)
        exchange.opinions = opinions
        exchange.upstream_model, exchange.upstream_id = (envelope.get(k) and str(envelope[k]) for k in ("model", "id"))
    return envelope, answers
