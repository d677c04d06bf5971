"""The hosted API behind this server. It is called in the caller's own dialect, with its own key."""

import asyncio
import logging
import os
import re
from collections.abc import Callable, Collection
from functools import cached_property
from http.client import responses
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
from pydantic_core import to_json

from turnout.server.dialects import ROUTES
from turnout.server.dialects.gateway import MODEL_HEADER, GatewayCall
from turnout.server.errors import RETRY_HEADERS, UpstreamFailed, UpstreamUnusable
from turnout.server.exchange import Exchange, Reply
from turnout.server.intake.access import is_loopback
from turnout.server.options import ServerOptions

log = logging.getLogger(__name__)

# Nothing else crosses, in either direction. Above all, the caller's key does not.
SENT_HEADERS = re.compile(
    "content-(type|encoding)|openai-beta|typesafe-danger-zone-.*"
    "|ai-(model-id|gateway-protocol-version|.*-specification-version)"
)
RETURNED_HEADERS = ("content-type", *RETRY_HEADERS)
HOPS_HEADER = "x-turnout-hops"
MAX_HOPS = 3

# These are about our key, our URL or our proxy, so the caller can do nothing about them, and must not read them.
ABOUT_OUR_SETTINGS = {*range(300, 400), 401, 403, 404, 405, 407}
NEVER_WORKS = {501, 505}  # "Not implemented" and "version not supported".
CHECK_SETTINGS = "A retry would not help: check the server's --upstream and its key."


class Upstream:
    def __init__(self, options: ServerOptions, count_failure: Callable[[str], None]) -> None:
        assert options.upstream
        self.options = options
        self._count_failure = count_failure
        self._urls = {route: address(options.upstream, route) for route in ROUTES}

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made on first use, since it needs the running event loop."""
        options, url = self.options, urlsplit(self.options.upstream or "")
        direct = is_loopback(url.hostname or "") or proxy_bypass(url.netloc)
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # Many servers drop an idle one at 5 s.
            timeout=aiohttp.ClientTimeout(),  # None of its own, since it rounds them up to a whole second.
            headers={"authorization": f"Bearer {options.upstream_key}"} if options.upstream_key else {},
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=None if direct else getproxies().get(url.scheme),
        )

    async def post(self, exchange: Exchange, names: Collection[str] | None = None) -> Reply:
        """Send the request as it came, or with only these questions. Refusals that a caller may see are replies."""
        reply = await self._send(exchange, names)
        if reply.status == 200:
            return reply
        what = _describe_status(reply)
        self.report(exchange, str(reply.status), what)
        if reply.status in ABOUT_OUR_SETTINGS:
            raise UpstreamUnusable(f"The upstream {what}. {CHECK_SETTINGS}")
        # In shadow mode the caller sees what it would see without us.
        if self.options.upstream_mode == "shadow" or 400 <= reply.status < 500:
            return reply
        if reply.status in NEVER_WORKS or reply.headers.get("x-should-retry") == "false":
            raise UpstreamUnusable(f"The upstream {what}, and a retry would not help.")
        raise UpstreamFailed(f"The upstream {what}. Retry.", reply.headers)

    def report(self, exchange: Exchange, cause: str, what: str) -> None:
        """Log and count a failure. `what` finishes the sentence "The upstream ...", and holds no text of a caller's."""
        log.warning("request=%s The upstream %s.", exchange.id, what)
        self._count_failure(cause)

    async def _send(self, exchange: Exchange, names: Collection[str] | None) -> Reply:
        headers = {name: value for name, value in exchange.headers.items() if SENT_HEADERS.fullmatch(name)}
        headers[HOPS_HEADER] = exchange.headers.get(HOPS_HEADER, "") + "+"
        if len(headers[HOPS_HEADER]) > MAX_HOPS:
            self.report(exchange, "loop", "leads back to this server")
            raise UpstreamUnusable("The request is going round in a loop: --upstream leads back to this server.")
        content = self._body(exchange, names, headers)
        url, timeout_s = self._urls[exchange.path], self.options.upstream_timeout_s
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._session.post(url, data=content, headers=headers, allow_redirects=False) as response,
            ):
                body = await response.read()
        except TimeoutError:
            what = f"did not answer within {timeout_s:g} seconds"
            self.report(exchange, "timeout", what)
            raise UpstreamFailed(f"The upstream {what}. Retry.") from None
        except aiohttp.ClientError as error:
            what = f"could not be reached ({_describe_error(error)})"
            self.report(exchange, "unreachable", what)
            if isinstance(error, aiohttp.ClientSSLError):  # A certificate that is not trusted, or no TLS at all.
                raise UpstreamUnusable(f"The upstream {what}. {CHECK_SETTINGS}") from None
            raise UpstreamFailed(f"The upstream {what}. Retry.") from None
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


def _describe_status(reply: Reply) -> str:
    """With the error's code, if the body has one. Its message may repeat our key or a caller's text, so is left out."""
    code = re.search(rb'"(?:error_type|code|type)": ?"([a-z]+(?:_[a-z]+){1,5})"', reply.body[:2000])
    phrase = responses.get(reply.status, "")
    return f"replied {reply.status} {phrase}".rstrip() + (f" ({code[1][:60].decode()})" if code else "")


def _describe_error(error: aiohttp.ClientError) -> str:
    """Only the system's own words are kept, since the other errors may repeat a URL's password or the reply."""
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, ConnectionError) and cause.errno:
        return os.strerror(cause.errno)
    return cause.strerror if isinstance(cause, OSError) and cause.strerror else type(error).__name__
