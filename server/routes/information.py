"""The routes that describe the server: its models, traffic and health."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from turnout.server.answering.service import Service
from turnout.server.console.example import example_request
from turnout.server.dialects import typesafe
from turnout.server.intake.access import check_key
from turnout.server.replies import json_response

MAX_EXAMPLE_QUESTIONS = 5


def add_routes(app: FastAPI, service: Service) -> None:
    decider, options = service.decider, service.options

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
        """This process's traffic since it started."""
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
