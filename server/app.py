"""The routes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic_core import to_json

from turnout.engine import Decider
from turnout.heads.errors import InvalidRequest, TurnoutError
from turnout.heads.questions import parse
from turnout.server import body, console
from turnout.server.access import check_key
from turnout.server.dialects import ROUTES, Call, typesafe
from turnout.server.errors import Disconnected, NotFound, classify
from turnout.server.exchange import Exchange, Reply, new_id
from turnout.server.openapi import document_requests
from turnout.server.options import ServerOptions
from turnout.server.recorder import Feedback
from turnout.server.service import Service

log = logging.getLogger(__name__)


def create_app(decider: Decider, options: ServerOptions) -> FastAPI:
    service = Service(decider, options)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await service.close()

    app = FastAPI(title="Turnout", version=version("turnout"), redoc_url=None, lifespan=lifespan)
    for path, dialect in ROUTES.items():
        replies: Any = {200: {"model": typesafe.SystemOneReply}, "default": {"model": typesafe.ErrorReply}}
        route = _decision_route(service, path, dialect)
        app.post(path, name=dialect.name, responses=replies if dialect is typesafe.TypeSafeCall else None)(route)

    @app.post("/v1/feedback")
    async def feedback(request: Request) -> Response:
        """Store the true outcomes of a recorded request's questions."""
        check_key(request.headers, options.keys)
        raw = await body.receive(request)
        given = await asyncio.to_thread(lambda: parse(Feedback, body.decode(raw, request.headers)))
        if not service.recorder:
            raise NotFound("This server records nothing. Start it with --record.")
        await service.noted(given.request_id)
        await asyncio.wrap_future(service.recorder.add_feedback(given))
        return _json({"stored": len(given.labels)})

    @app.get("/v1/models", responses={200: {"model": typesafe.ModelList}})
    async def models(request: Request) -> Response:
        """The names that a request's `model` may have, for TypeSafe's clients and for OpenAI's."""
        check_key(request.headers, options.keys)
        named = {**decider.served, "jev-latest": decider.default}
        entries = [
            {"name": name, "description": served.description, "release_date": served.checkpoint.date.isoformat()}
            for name, served in named.items()
        ]
        listed = [{"id": name, "object": "model", "created": 0, "owned_by": "turnout"} for name in named]
        return _json({"models": entries, "object": "list", "data": listed})

    @app.get("/v1/stats")
    async def stats(request: Request) -> Response:
        """Traffic since the start, as the console shows it."""
        check_key(request.headers, options.keys)
        mode = options.upstream_mode if options.upstream else "local"
        return _json({"model": decider.default.description, "mode": mode} | service.metrics.stats())

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        """For Prometheus. It needs the key, since its labels hold the names of questions."""
        check_key(request.headers, options.keys)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/health")
    async def health() -> Response:
        """200 once a real decision has come out finite, and while the engine runs. It needs no key."""
        engine = decider.engine
        return _json({"status": "ok" if engine.alive else "stopped"} | engine.facts, 200 if engine.alive else 503)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return Response(console.PAGE, headers=console.HEADERS, media_type="text/html")

    @app.exception_handler(TurnoutError)
    async def refuse(request: Request, error: TurnoutError) -> Response:
        exchange = Exchange(request.url.path, typesafe.TypeSafeCall, request.headers)
        return _respond(exchange.id, _refusal(exchange, error))

    document_requests(app)
    return app


def _decision_route(service: Service, path: str, dialect: type[Call]) -> Callable[[Request], Awaitable[Response]]:
    async def decide(request: Request) -> Response:
        """Answer typed questions about a state. The body may be compressed with zstd or gzip."""
        exchange, started = Exchange(path, dialect, request.headers), time.perf_counter()
        try:
            check_key(request.headers, service.options.keys)
            exchange.raw = await body.receive(request)
            reply = await _unless_abandoned(service.answer(exchange), request)
        except Exception as error:
            if not isinstance(error, TurnoutError):
                log.exception("request=%s failed", exchange.id)
            exchange.source, reply = "none", _refusal(exchange, error)
        seconds, source = time.perf_counter() - started, exchange.source
        service.metrics.count_request(exchange, reply.status, seconds)
        log.info(
            "request=%s route=%s status=%d source=%s ms=%.1f", exchange.id, path, reply.status, source, 1e3 * seconds
        )
        return _respond(exchange.id, reply, {"x-turnout-source": source})

    return decide


async def _unless_abandoned(work: Awaitable[Reply], request: Request) -> Reply:
    """Once the body is read, the only message left to receive is that the caller has gone."""
    answer = asyncio.ensure_future(work)
    gone: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise Disconnected("The caller left before the answer was ready.")
        return answer.result()
    finally:
        answer.cancel()
        gone.cancel()


def _refusal(exchange: Exchange, error: Exception) -> Reply:
    status, kind, headers = classify(error)
    status = exchange.dialect.invalid_status if isinstance(error, InvalidRequest) else status
    shown = error if isinstance(error, TurnoutError) else TurnoutError(f"The server failed on request {exchange.id}.")
    return Reply(to_json(exchange.dialect.error_body(shown, status, kind)), status, headers)


def _json(content: Any, status: int = 200) -> Response:
    return _respond(new_id(), Reply(to_json(content), status))


def _respond(request_id: str, reply: Reply, extra: dict[str, str] | None = None) -> Response:
    ids = {"x-request-id": request_id, "x-typesafe-request-id": request_id}
    return Response(
        reply.body, reply.status, {"content-type": "application/json", **reply.headers, **ids, **(extra or {})}
    )
