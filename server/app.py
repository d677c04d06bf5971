"""The routes."""

import asyncio
import uuid
from concurrent.futures import Future
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic_core import to_json

from turnout.engine import Decider
from turnout.heads.answers import Decision
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import parse
from turnout.server import body, typesafe
from turnout.server.access import check_key
from turnout.server.errors import Disconnected, classify

# Up to this size, parsing and tokenising take a few milliseconds. Anything larger must not stall the event loop.
INLINE_BYTES = 64 << 10


def create_app(decider: Decider, api_key: str | None = None) -> FastAPI:
    app = FastAPI(title="Turnout", version=version("turnout"), redoc_url=None)

    def submit(raw: bytes, encoding: str) -> Future[Decision]:
        request = parse(typesafe.SystemOneRequest, body.decode(raw, encoding))
        return decider.submit(request, request.model)

    @app.post(
        "/v1/systemone",
        responses={200: {"model": typesafe.SystemOneReply}, "default": {"model": typesafe.ErrorReply}},
    )
    async def systemone(request: Request) -> Response:
        """Answer typed questions about a state. The body may be compressed with zstd or gzip."""
        check_key(request.headers.get("authorization", ""), api_key)
        raw, encoding = await body.receive(request), request.headers.get("content-encoding", "")
        if encoding or len(raw) > INLINE_BYTES:
            pending = await asyncio.to_thread(submit, raw, encoding)
        else:
            pending = submit(raw, encoding)
        return _json((await _unless_abandoned(pending, request)).reply())

    @app.get("/v1/models", responses={200: {"model": typesafe.ModelList}})
    async def models(request: Request) -> Response:
        """The names that a request's `model` may have."""
        check_key(request.headers.get("authorization", ""), api_key)
        named = {**decider.served, "jev-latest": decider.default}
        entries = [
            {"name": name, "description": served.description, "release_date": served.checkpoint.date.isoformat()}
            for name, served in named.items()
        ]
        return _json({"models": entries})

    @app.get("/health")
    async def health() -> Response:
        """200 once a real decision has come out finite, and while the engine runs. It needs no key."""
        return _json({"status": "ok"}) if decider.engine.alive else _json({"status": "stopped"}, 503)

    @app.exception_handler(TurnoutError)
    async def refuse(_: Request, error: TurnoutError) -> Response:
        status, kind, headers = classify(error)
        return _json(typesafe.error_body(error, kind), status, headers)

    _document_request(app)
    return app


async def _unless_abandoned(pending: Future[Decision], request: Request) -> Decision:
    """Once the body is read, the only message left to receive is that the caller has gone."""
    answer = asyncio.wrap_future(pending)
    gone: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise Disconnected("The caller left before the answer was ready.")
        return answer.result()
    finally:
        answer.cancel()
        gone.cancel()


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    headers = {typesafe.REQUEST_ID_HEADER: uuid.uuid4().hex, **(headers or {})}
    return Response(to_json(content), status, headers, "application/json")


def _document_request(app: FastAPI) -> None:
    """The route reads its own body, so FastAPI cannot infer that schema or the key's."""
    document = app.openapi()
    schema = typesafe.SystemOneRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    document["components"]["schemas"] |= schema.pop("$defs")
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}, {}]
    document["paths"]["/v1/systemone"]["post"]["requestBody"] = {
        "required": True,
        "content": {"application/json": {"schema": schema, "example": typesafe.EXAMPLE}},
    }
