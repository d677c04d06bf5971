"""The routes that answer questions: one for each path of each dialect."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.background import BackgroundTask

from turnout.heads.errors import InvalidRequest, Problem, TurnoutError
from turnout.server.answering.service import Service
from turnout.server.dialects import ROUTES, ApiCall, dialect_of_caller, typesafe
from turnout.server.dialects.agent import AgentStepCall
from turnout.server.errors import Disconnected
from turnout.server.exchange import Exchange, Reply
from turnout.server.intake.access import check_key
from turnout.server.listening.capacity import Intake, Upload
from turnout.server.replies import refusal, response

log = logging.getLogger(__name__)

BodyReader = Callable[[Exchange, Upload], Awaitable[None]]  # What is done to a body before the service gets it.
LOOKOUT_DELAY_S = 0.05  # Most answers are ready sooner, and need no task that looks out for their caller's leaving.
TYPESAFE_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {"model": typesafe.SystemOneReply},
    "default": {"model": typesafe.ErrorReply},
}


class DirectRoute(APIRoute):
    """For an endpoint that takes the request and returns a response. It skips FastAPI's work on parameters.

    The endpoint must word its own refusals, since `app.py` also takes it past the handlers of exceptions.
    """

    def get_route_handler(self) -> Callable[..., Any]:
        return self.endpoint


def add_routes(app: FastAPI, service: Service, intake: Intake) -> None:
    for path, dialect in ROUTES.items():
        add_decision_route(app, service, intake, path, dialect, intake.parse_if_large)


def add_decision_route(
    app: FastAPI, service: Service, intake: Intake, path: str, dialect: type[ApiCall], read_body: BodyReader
) -> None:
    app.router.add_api_route(
        path,
        _decision_route(service, intake, path, dialect, read_body),
        methods=["POST"],
        name=dialect.name,
        responses=TYPESAFE_REPLIES if dialect in (typesafe.TypeSafeCall, AgentStepCall) else None,
        route_class_override=DirectRoute,
    )


def _decision_route(
    service: Service, intake: Intake, path: str, dialect: type[ApiCall], read_body: BodyReader
) -> Callable[[Request], Awaitable[Response]]:
    logged_remarks: set[str] = set()

    async def decide(request: Request) -> Response:
        """Answer typed questions about a state. The body may be compressed with zstd or gzip."""
        started = time.perf_counter()
        exchange = Exchange(path, dialect_of_caller(dialect, request.headers), request.headers)
        try:
            check_key(request.headers, service.options.keys)
            async with intake.admit(request) as upload:
                exchange.raw = upload.raw
                await read_body(exchange, upload)
                reply = await _unless_abandoned(service.answer(exchange), request)
        except Exception as error:
            if not isinstance(error, TurnoutError):
                log.exception("request=%s failed", exchange.id)
            exchange.source = "none"
            reply = refusal(_placed_in_body(error, exchange.call), exchange.dialect, exchange.id)
        seconds, source = time.perf_counter() - started, exchange.source
        service.metrics.count_request(exchange, reply.status, seconds)
        headers = {"x-turnout-source": source}
        if exchange.call and exchange.call.remarks:
            headers["x-turnout-warnings"] = json.dumps(exchange.call.warnings)  # Escaped, so it is all ASCII.
            # SDKs show neither the header nor the field, so each kind of remark is also logged, once.
            for message in {remark.message for remark in exchange.call.remarks} - logged_remarks:
                logged_remarks.add(message)
                log.warning("request=%s has a field that its x-turnout-warnings header names. %s", exchange.id, message)
        answered = response(exchange.id, reply, headers)
        answered.background = BackgroundTask(_log_request, exchange.id, path, reply.status, source, seconds)
        return answered

    return decide


async def _log_request(request_id: str, path: str, status: int, source: str, seconds: float) -> None:
    """It runs once the reply is sent. As a coroutine, it stays on the event loop and needs no thread."""
    log.info("request=%s route=%s status=%d source=%s ms=%.1f", request_id, path, status, source, 1e3 * seconds)


def _placed_in_body(error: Exception, call: ApiCall | None) -> Exception:
    """The decider names a place in the request as it sees it, which a dialect may have rearranged."""
    if isinstance(error, InvalidRequest) and call:
        error.problems = [Problem(call.place_in_body(p.loc), p.msg, p.type) for p in error.problems]
    return error


async def _unless_abandoned(work: Awaitable[Reply], request: Request) -> Reply:
    """Cancel `work` if the caller leaves. Once the body is read, the only message left to receive says so."""
    lookout: asyncio.Handle | asyncio.Task[None]  # First a timer, and then the task that it starts.

    async def end_when_caller_leaves() -> None:
        await request.receive()
        deadline.reschedule(0)

    def start_looking() -> None:
        nonlocal lookout
        lookout = asyncio.create_task(end_when_caller_leaves())

    lookout = asyncio.get_running_loop().call_later(LOOKOUT_DELAY_S, start_looking)
    try:
        async with asyncio.timeout(None) as deadline:
            return await work
    except TimeoutError:
        if not deadline.expired():
            raise
        raise Disconnected("The caller left before the answer was ready.") from None
    finally:
        lookout.cancel()
