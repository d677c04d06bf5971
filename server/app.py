"""The routes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import Field
from starlette.types import ASGIApp, Receive, Scope, Send

from turnout.engine import Decider
from turnout.heads.cases import Label
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import FIRST_BAD_ITEM_ONLY, parse
from turnout.server.console.example import example_request
from turnout.server.console.page import HEADERS, MAX_EXAMPLE_QUESTIONS, PAGE
from turnout.server.dialects import ROUTES, Call, typesafe
from turnout.server.errors import Disconnected, NotFound
from turnout.server.exchange import Exchange, Reply, new_id
from turnout.server.intake import body
from turnout.server.intake.access import ForeignHost, check_host, check_key
from turnout.server.listening.capacity import Intake
from turnout.server.openapi import document_requests
from turnout.server.options import ServerOptions
from turnout.server.recording.recorder import Feedback
from turnout.server.replies import json_response, refusal, response
from turnout.server.service import Service

log = logging.getLogger(__name__)


class FeedbackRequest(Feedback):
    labels: Annotated[dict[str, Label], FIRST_BAD_ITEM_ONLY] = Field(min_length=1)


class DirectRoute(APIRoute):
    """For an endpoint that takes the request and returns a response. It skips FastAPI's work on parameters."""

    def get_route_handler(self) -> Callable[..., Any]:
        return self.endpoint


def create_app(decider: Decider, options: ServerOptions) -> FastAPI:
    service, intake = Service(decider, options), Intake(options)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        intake.large_body_thread.shutdown(wait=False, cancel_futures=True)
        await service.close()

    app = FastAPI(title="Turnout", version=version("turnout"), redoc_url=None, lifespan=lifespan)
    app.state.options = options
    if not (options.keys or options.allow_no_key):
        app.add_middleware(_loopback_names_only)
    for path, dialect in ROUTES.items():
        replies: Any = {200: {"model": typesafe.SystemOneReply}, "default": {"model": typesafe.ErrorReply}}
        app.router.add_api_route(
            path,
            _decision_route(service, intake, path, dialect),
            methods=["POST"],
            name=dialect.name,
            responses=replies if dialect is typesafe.TypeSafeCall else None,
            route_class_override=DirectRoute,
        )

    @app.post("/v1/feedback")
    async def feedback(request: Request) -> Response:
        """Store the true outcomes of a recorded request's questions."""
        check_key(request.headers, options.keys)
        async with intake.admit(request) as upload:
            thread = intake.large_body_thread if body.is_large(upload.raw, request.headers) else None
            given = await asyncio.get_running_loop().run_in_executor(
                thread, lambda: parse(FeedbackRequest, body.decode(upload.raw, request.headers))
            )
        if not service.recorder:
            raise NotFound("This server records nothing. Start it with --record.")
        await asyncio.wrap_future(service.recorder.add_feedback(given))
        return json_response({"stored": len(given.labels)})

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
        return json_response({"models": entries, "object": "list", "data": listed})

    @app.get("/v1/stats")
    async def stats(request: Request) -> Response:
        """Traffic since the start, as the console shows it."""
        check_key(request.headers, options.keys)
        mode = options.upstream_mode if options.upstream else "local"
        return json_response({"model": decider.default.description, "mode": mode} | service.metrics.stats())

    @app.get("/v1/example")
    async def example(request: Request) -> Response:
        """A body for /v1/systemone. It needs the key, since it may hold a trained decider's own questions."""
        check_key(request.headers, options.keys)
        return json_response(example_request(decider.default, max_questions=MAX_EXAMPLE_QUESTIONS))

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        """For Prometheus. It needs the key, since its labels hold the names of questions."""
        check_key(request.headers, options.keys)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/health")
    async def health() -> Response:
        """200 once a real decision has come out finite, and while the engine runs. It needs no key."""
        engine = decider.engine
        healthy = engine.health().ok
        return json_response({"status": "ok" if healthy else "stopped"} | engine.facts, 200 if healthy else 503)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return Response(PAGE, headers=HEADERS, media_type="text/html")

    @app.exception_handler(TurnoutError)
    async def refuse(request: Request, error: TurnoutError) -> Response:
        return _refuse(request.scope["path"], error)

    document_requests(app)
    return app


def _decision_route(
    service: Service, intake: Intake, path: str, dialect: type[Call]
) -> Callable[[Request], Awaitable[Response]]:
    async def decide(request: Request) -> Response:
        """Answer typed questions about a state. The body may be compressed with zstd or gzip."""
        exchange, started = Exchange(path, dialect, request.headers), time.perf_counter()
        try:
            check_key(request.headers, service.options.keys)
            async with intake.admit(request) as upload:
                exchange.raw = upload.raw
                await intake.parse_if_large(exchange, upload)
                reply = await _unless_abandoned(service.answer(exchange), request)
        except Exception as error:
            if not isinstance(error, TurnoutError):
                log.exception("request=%s failed", exchange.id)
            exchange.source, reply = "none", refusal(error, dialect, exchange.id)
        seconds, source = time.perf_counter() - started, exchange.source
        service.metrics.count_request(exchange, reply.status, seconds)
        log.info(
            "request=%s route=%s status=%d source=%s ms=%.1f", exchange.id, path, reply.status, source, 1e3 * seconds
        )
        return response(exchange.id, reply, {"x-turnout-source": source})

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


def _loopback_names_only(app: ASGIApp) -> ASGIApp:
    """In front of every route, the console and the API's description among them."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            for name, value in scope.get("headers", ()):
                if name == b"host":
                    check_host(value)
        except ForeignHost as error:
            log.warning("Refused a request: %s", error)
            await _refuse(scope["path"], error)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return guarded


def _refuse(path: str, error: TurnoutError) -> Response:
    request_id = new_id()
    return response(request_id, refusal(error, ROUTES.get(path, typesafe.TypeSafeCall), request_id))
