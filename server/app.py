"""The web application: its routes, and what stands in front of all of them."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp, Receive, Scope, Send

from turnout.engine import Decider
from turnout.heads.errors import TurnoutError
from turnout.server.answering.service import Service
from turnout.server.errors import ForeignHost
from turnout.server.intake.access import check_host
from turnout.server.listening.capacity import Intake
from turnout.server.openapi import document_requests
from turnout.server.options import ServerOptions
from turnout.server.replies import refusal_response
from turnout.server.routes import agent, console, decisions, feedback, information

log = logging.getLogger(__name__)


def create_app(decider: Decider, options: ServerOptions) -> FastAPI:
    service = Service(decider, options)
    intake = Intake(options)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        intake.close()
        await service.close()

    app = FastAPIOffline(title="Turnout", version=version("turnout"), redoc_url=None, lifespan=lifespan)
    app.state.options = options
    if not (options.keys or options.allow_no_key):
        app.add_middleware(_loopback_names_only)
    decisions.add_routes(app, service, intake)  # First, since routes are tried in order.
    agent.add_routes(app, service, intake)
    feedback.add_routes(app, service, intake)
    information.add_routes(app, service)
    console.add_routes(app, service, intake)

    @app.exception_handler(TurnoutError)
    async def refuse(request: Request, error: TurnoutError) -> Response:
        return refusal_response(request.scope["path"], error)

    document_requests(app)
    return app


def _loopback_names_only(app: ASGIApp) -> ASGIApp:
    """For a server with no key. It guards every route, the console and the API's description among them."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            for name, value in scope.get("headers", ()):
                if name == b"host":
                    check_host(value)
        except ForeignHost as error:
            log.warning("Refused a request: %s", error)
            await refusal_response(scope["path"], error)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return guarded
