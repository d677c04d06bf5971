"""The console's page, and the routes that it calls. Those are for the page alone, and may change with it."""

import asyncio
import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import Any, Literal, TypeVar

from fastapi import APIRouter, FastAPI, Query, Request, Response
from pydantic_core import to_json

from turnout.heads.errors import BadRequest, TurnoutError
from turnout.heads.questions import Schema, parse
from turnout.heads.recording import LabelSource, open_to_read
from turnout.server.answering.service import Service
from turnout.server.console import browsing, totals
from turnout.server.console.example import playground_start
from turnout.server.console.operator_key import ConsoleAccess
from turnout.server.console.overview import overview
from turnout.server.console.page import FILES, HEADERS, PAGE
from turnout.server.console.pictures import pictures_for_boxes
from turnout.server.dialects import TypeSafeCall
from turnout.server.errors import NO_RECORDING, NotFound
from turnout.server.exchange import Exchange
from turnout.server.intake import body
from turnout.server.listening.capacity import Intake
from turnout.server.recording.feedback import Feedback

PAST_THE_END = 1 << 62

S = TypeVar("S", bound=Schema)


class ConsoleLabel(Feedback):
    view: browsing.ViewName  # Where the operator found the request.


class Restoration(Schema):
    decider: str
    question: str


def add_routes(app: FastAPI, service: Service, intake: Intake) -> None:
    options, access = service.options, ConsoleAccess(service.options)
    router = APIRouter(include_in_schema=False)

    async def from_recording(read: Callable[[sqlite3.Connection], Any]) -> Any:
        """On a thread and a connection apart from the recorder's, so that no decision waits for a view."""

        def run() -> Any:
            if not options.record:
                raise NotFound(NO_RECORDING)
            try:
                with closing(open_to_read(options.record)) as database:
                    return read(database)
            except sqlite3.Error as error:
                raise TurnoutError(f"Cannot read the recording: {error}.") from None

        return await asyncio.get_running_loop().run_in_executor(service.console_thread, run)

    async def read_body(request: Request, schema: type[S]) -> S:
        async with intake.admit(request) as upload:
            return await asyncio.to_thread(lambda: parse(schema, body.decode(upload.raw, request.headers)))

    @router.get("/")
    async def page() -> Response:
        return await static_file(PAGE)

    @router.get("/console/static/{name}")
    async def static_file(name: str) -> Response:
        if name not in FILES:
            raise NotFound("The console has no such file.")
        content, media_type = FILES[name]
        return Response(content, headers=HEADERS, media_type=media_type)

    @router.get("/console/overview")
    async def show_overview(request: Request, decider: str | None = None) -> Response:
        access.check_caller(request.headers)

        def read(database: sqlite3.Connection | None) -> dict[str, Any]:
            return overview(database, service.watch, service.local.served_profiles(), decider)

        server = {
            "mode": options.upstream_mode if options.upstream else "local",
            "audit_share": options.audit_share,
        }
        return _private(server | (await from_recording(read) if options.record else read(None)))

    @router.get("/console/history")
    async def history(
        request: Request, decider: str, question: str, period: Literal["minute", "hour", "day"] | None = None
    ) -> Response:
        access.check_caller(request.headers)
        return _private(await from_recording(lambda database: totals.history(database, decider, question, period)))

    @router.get("/console/requests")
    async def requests(
        request: Request,
        decider: str,
        question: str,
        view: browsing.ViewName,
        before: int = Query(PAST_THE_END, ge=0, le=PAST_THE_END),
    ) -> Response:
        access.check_operator(request.headers)
        return _private(await from_recording(lambda database: browsing.page(database, decider, question, view, before)))

    @router.get("/console/request")
    async def one_request(request: Request, id: str, name: str) -> Response:
        access.check_operator(request.headers)
        return _private(await from_recording(lambda database: browsing.detail(database, id, name)))

    @router.get("/console/images")
    async def images(request: Request, id: str, name: str) -> Response:
        access.check_operator(request.headers)
        return _private(await from_recording(lambda database: browsing.image_files(database, id, name)))

    @router.post("/console/label")
    async def label(request: Request) -> Response:
        access.check_operator(request.headers)
        given = await read_body(request, ConsoleLabel)
        if not service.recorder:
            raise NotFound(NO_RECORDING)
        source = LabelSource.SAMPLE if given.view == "sample" else LabelSource.PICKED
        await asyncio.wrap_future(service.recorder.add_feedback(given, source))
        return _private({"stored": len(given.labels)})

    @router.post("/console/restore")
    async def restore(request: Request) -> Response:
        access.check_operator(request.headers)
        given = await read_body(request, Restoration)
        if not service.watch.restore(given.decider, given.question):
            raise BadRequest("That question has not been sent back to the upstream.")
        return _private({"restored": given.question})

    @router.get("/console/playground")
    async def playground(request: Request) -> Response:
        access.check_caller(request.headers)
        return _private(playground_start(service.decider.default) | {"needs_key": bool(options.keys)})

    @router.post("/console/try")
    async def try_request(request: Request) -> Response:
        """A body as for /v1/systemone. Only the local model sees it, and nothing counts or records it."""
        access.check_caller(request.headers)
        exchange = Exchange(request.url.path, TypeSafeCall, request.headers)
        async with intake.admit(request) as upload:
            exchange.raw = upload.raw
            await intake.parse_if_large(exchange, upload)
            await service.local.decide(exchange)
        assert exchange.decision
        asked = exchange.parse().request
        questions = asked.questions
        pictures = await asyncio.wrap_future(service.console_thread.submit(pictures_for_boxes, asked))
        answers = [
            {
                "name": name,
                "answer": answer,
                "pictures": pictures.get(name, []),
                "outcomes": browsing.outcome_rows(questions[name], answer),
                "why_not_accepted": browsing.why_not_accepted(answer),
            }
            for name, answer in exchange.decision.answers.items()
        ]
        return _private({"model": exchange.decision.model, "answers": answers})

    app.include_router(router)


def _private(content: Any) -> Response:
    headers = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    return Response(to_json(content), headers=headers, media_type="application/json")
