"""The web application: its routes, and what stands in front of all of them."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from starlette.routing import BaseRoute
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
    decisions.add_routes(app, service, intake)
    agent.add_routes(app, service, intake)
    feedback.add_routes(app, service, intake)
    information.add_routes(app, service)
    console.add_routes(app, service, intake)
    app.add_middleware(_past_the_router, app.routes)
    if not (options.keys or options.allow_no_key):
        app.add_middleware(_loopback_names_only)  # Added last, so that every request meets it first.

    @app.exception_handler(TurnoutError)
    async def refuse(request: Request, error: TurnoutError) -> Response:
        return refusal_response(request.scope["path"], error)

    document_requests(app)
    return app


def _past_the_router(app: ASGIApp, routes: Sequence[BaseRoute]) -> ASGIApp:
    """Hands a request for a `DirectRoute` straight to its endpoint, past the layers that have nothing to do for it.

    A path with parameters, or under a prefix, reaches the same endpoint through the router.
    """
    endpoints = {
        (method, route.path): route.endpoint
        for route in routes
        if isinstance(route, decisions.DirectRoute) and not route.param_convertors
        for method in route.methods or ()
    }

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (endpoint := endpoints.get((scope["method"], scope["path"]))):
            response = await endpoint(Request(scope, receive))
            await response(scope, receive, send)
        else:
            await app(scope, receive, send)

    return dispatch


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
