"""The hosted API behind this server. It is called in the caller's own dialect, with its own key."""

import asyncio
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from http.client import responses

import aiohttp
from pydantic_core import to_json

from turnout.heads.errors import TurnoutError
from turnout.heads.questions import MalformedAnswer
from turnout.heads.urls import endpoint_url, proxy_for
from turnout.server.dialects import ROUTES, TypeSafeCall
from turnout.server.dialects.call import ApiCall, Json
from turnout.server.errors import RETRY_HEADERS, UpstreamFailed, UpstreamUnusable
from turnout.server.exchange import Exchange, Reply
from turnout.server.intake.multipart import is_multipart
from turnout.server.options import ServerOptions
from turnout.server.upstream.answers import UpstreamAnswers, read_answers, well_formed
from turnout.server.upstream.rotation import boxes_in_rotated_photos, with_upright_images

log = logging.getLogger(__name__)

# Nothing else crosses, in either direction. Above all, the caller's key does not.
SENT_HEADERS = re.compile(
    "content-(type|encoding)|openai-beta|typesafe-danger-zone-.*"
    "|ai-(model-id|gateway-protocol-version|.*-specification-version)"
)
RETURNED_HEADERS = ("content-type", *RETRY_HEADERS)
HOPS_HEADER = "x-turnout-hops"  # It holds one "+" for each Turnout that the request has passed through.
MAX_HOPS = 3
IMAGES_HEADER = "typesafe-danger-zone-images"  # TypeSafe refuses images without it, but our callers need not send it.
ERROR_CODE = re.compile(rb'"(?:error_type|code|type)": ?"(?P<code>[a-z]+(?:_[a-z]+){1,5})"')  # As in "no_credit".

# These statuses are about our key, our URL or our proxy, so the caller can do nothing, and must not read why.
ABOUT_OUR_SETTINGS = {*range(300, 400), 401, 403, 404, 405, 407}
NEVER_WORKS = {501, 505}  # "Not implemented" and "version not supported".
# A web page with one of these is from a gateway that is passing on a real limit. With another 4xx, the URL is wrong.
LIMITS = {402, 408, 413, 429}
CHECK_SETTINGS = "A retry would not help: check the server's --upstream and its key."


class Upstream:
    def __init__(self, options: ServerOptions, count_failure: Callable[[str], None]) -> None:
        assert options.upstream
        self.options = options
        self._count_failure = count_failure
        self._proxy = proxy_for(options.upstream)
        self._urls = {route: endpoint_url(options.upstream, route) for route in ROUTES}
        self._image_thread = ThreadPoolExecutor(1, "turnout-upstream-images")  # One, since it may decode a photo.

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made on first use, since it needs the running event loop."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # Many servers drop an idle one at 5 s.
            timeout=aiohttp.ClientTimeout(),  # None of its own, since it rounds them up to a whole second.
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=self._proxy,
        )

    async def post(self, exchange: Exchange, names: Collection[str] | None = None) -> Reply:
        """Send the request as it came, or with only these questions. Refusals that a caller may see are replies."""
        reply = await self._send(exchange, names)
        is_page = _is_web_page(reply)
        if reply.status == 200 and not is_page:
            return reply
        what = _describe_status(reply) + (" with a web page, and not JSON" if is_page else "")
        self._report(exchange, "malformed" if reply.status == 200 else str(reply.status), what)
        if reply.status in ABOUT_OUR_SETTINGS or (is_page and 400 <= reply.status < 500 and reply.status not in LIMITS):
            raise UpstreamUnusable(f"The upstream {what}. {CHECK_SETTINGS}")
        if is_page and reply.status < 400:
            raise UpstreamFailed(f"The upstream {what}. Retry, and if it goes on, check the server's --upstream.")
        if is_page:  # A caller's own JSON parser would fail on it, which reads as a fault in the request.
            body = exchange.dialect.error_body(TurnoutError(f"The upstream {what}."), reply.status, "upstream_error")
            reply = Reply(to_json(body), reply.status, {**reply.headers, "content-type": "application/json"})
        # In shadow mode the caller sees what it would see without us.
        if self.options.upstream_mode == "shadow" or 400 <= reply.status < 500:
            return reply
        if reply.status in NEVER_WORKS or reply.headers.get("x-should-retry") == "false":
            raise UpstreamUnusable(f"The upstream {what}, and a retry would not help.")
        raise UpstreamFailed(f"The upstream {what}. Retry.", reply.headers)

    def take_answers(
        self, exchange: Exchange, reply: Reply, asked: Collection[str], needed: Collection[str]
    ) -> UpstreamAnswers:
        """Read a reply, and note its answers in `exchange.opinions`. One with any malformed answer gives no opinions.

        It fails only for a fault in a `needed` answer, so that an audit cannot fail the request that it travels with.
        """
        with self.malformed_as_failure(exchange):
            theirs = read_answers(exchange.parse(), reply, asked)
            exchange.upstream_model, exchange.upstream_id = theirs.field("model"), theirs.field("id")
            exchange.upstream_tokens = theirs.input_tokens
            for name, fault in theirs.faults.items():
                if name in needed:
                    raise fault
        if theirs.faults:
            first_fault = next(iter(theirs.faults.values()))
            self._report(exchange, "malformed", _describe_fault(first_fault))
        else:
            exchange.opinions = {
                name: opinion for name, opinion in theirs.opinions.items() if name not in exchange.not_comparable
            }
        return theirs

    @contextmanager
    def malformed_as_failure(self, exchange: Exchange) -> Iterator[None]:
        """Around code that reads a reply: one of the wrong shape is logged, counted and raised as `UpstreamFailed`."""
        try:
            with well_formed():
                yield
        except MalformedAnswer as fault:
            what = _describe_fault(fault)
            self._report(exchange, "malformed", what)
            raise UpstreamFailed(f"The upstream {what}. Retry.") from None

    def _report(self, exchange: Exchange, cause: str, what: str) -> None:
        """Log and count a failure. `what` finishes the sentence "The upstream ...", and holds no text of a caller's."""
        log.warning("request=%s The upstream %s.", exchange.id, what)
        self._count_failure(cause)

    async def _send(self, exchange: Exchange, names: Collection[str] | None) -> Reply:
        headers = {name: value for name, value in exchange.headers.items() if SENT_HEADERS.fullmatch(name)}
        headers[HOPS_HEADER] = exchange.headers.get(HOPS_HEADER, "") + "+"
        if len(headers[HOPS_HEADER]) > MAX_HOPS:
            self._report(exchange, "loop", "leads back to this server")
            raise UpstreamUnusable("The request is going round in a loop: --upstream leads back to this server.")
        headers |= self._key_headers(exchange)
        if exchange.call and exchange.call.request.has_images:
            if exchange.dialect is TypeSafeCall:
                headers.setdefault(IMAGES_HEADER, "true")
            content = await asyncio.wrap_future(self._image_thread.submit(self._body_to_send, exchange, names, headers))
        else:
            content = self._body_to_send(exchange, names, headers)
        url, timeout_s = self._urls[exchange.path], self.options.upstream_timeout_s
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._session.post(url, data=content, headers=headers, allow_redirects=False) as response,
            ):
                body = await response.read()
        except TimeoutError:
            what = f"did not answer within {timeout_s:g} seconds"
            self._report(exchange, "timeout", what)
            raise UpstreamFailed(f"The upstream {what}. Retry.") from None
        except aiohttp.ClientError as error:
            what = f"could not be reached ({_describe_error(error)})"
            self._report(exchange, "unreachable", what)
            if isinstance(error, aiohttp.ClientSSLError):  # A certificate that is not trusted, or no TLS at all.
                raise UpstreamUnusable(f"The upstream {what}. {CHECK_SETTINGS}") from None
            raise UpstreamFailed(f"The upstream {what}. Retry.") from None
        returned = {name: response.headers[name] for name in RETURNED_HEADERS if name in response.headers}
        return Reply(body, response.status, returned)

    async def close(self) -> None:
        self._image_thread.shutdown(wait=False, cancel_futures=True)
        await self._session.close()

    def _key_headers(self, exchange: Exchange) -> dict[str, str]:
        key, own_header = self.options.upstream_key, exchange.dialect.key_header
        if not key:
            return {}
        return {own_header: key} if own_header else {"authorization": f"Bearer {key}"}

    def _body_to_send(self, exchange: Exchange, names: Collection[str] | None, headers: dict[str, str]) -> bytes:
        """The caller's own bytes, unless its questions, images or model must change. It edits `headers` to match."""
        model_in_body, call = self.options.upstream_model, exchange.call
        if model_in_body and exchange.dialect.model_header:
            headers[exchange.dialect.model_header] = model_in_body
            model_in_body = None
        if call and model_in_body and names is None:
            names = call.request.questions
        data = self._rewritten(exchange, call, names) if call else None
        if data is None:
            if not model_in_body or is_multipart(headers):
                return exchange.raw
            data = exchange.decode()
        if model_in_body and isinstance(data, dict):
            data = data | {"model": model_in_body}
        headers.pop("content-encoding", None)
        headers["content-type"] = "application/json"
        return to_json(data)

    def _rewritten(self, exchange: Exchange, call: ApiCall, names: Collection[str] | None) -> Json | None:
        data = call.body_for_upstream(names, self.options.upstream_images)
        if not call.request.has_images or not (boxes := boxes_in_rotated_photos(call.request)):
            return data
        if self.options.upstream_mode == "shadow":  # The caller gets what it would get without us.
            exchange.not_comparable = boxes
            return data
        return with_upright_images(data or call.data)


def _is_web_page(reply: Reply) -> bool:
    return reply.body[:200].lstrip().startswith(b"<")


def _describe_fault(fault: MalformedAnswer) -> str:
    return f"sent a malformed reply: {fault}"


def _describe_status(reply: Reply) -> str:
    """With the error's code, if the body has one. Its message may repeat our key or a caller's text, so is left out."""
    description = f"replied {reply.status} {responses.get(reply.status, '')}".rstrip()
    if found := ERROR_CODE.search(reply.body[:2000]):
        description += f" ({found['code'][:60].decode()})"
    return description


def _describe_error(error: aiohttp.ClientError) -> str:
    """Only the system's own words are kept, since the other errors may repeat a URL's password or the reply."""
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, ConnectionError) and cause.errno:
        return os.strerror(cause.errno)
    return cause.strerror if isinstance(cause, OSError) and cause.strerror else type(error).__name__
