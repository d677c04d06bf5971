"""The route that takes the true outcomes of a recorded request."""

import asyncio

from fastapi import FastAPI, Request, Response

from turnout.heads.questions import parse
from turnout.server.answering.service import Service
from turnout.server.errors import NO_RECORDING, NotFound
from turnout.server.intake import body
from turnout.server.intake.access import check_key
from turnout.server.listening.capacity import Intake
from turnout.server.recording.feedback import Feedback
from turnout.server.replies import json_response


def add_routes(app: FastAPI, service: Service, intake: Intake) -> None:
    @app.post("/v1/feedback")
    async def feedback(request: Request) -> Response:
        """Store the true outcomes of a recorded request's questions."""
        check_key(request.headers, service.options.keys)
        async with intake.admit(request) as upload:
            thread = intake.large_body_thread if body.is_large(upload.raw, request.headers) else None
            given = await asyncio.get_running_loop().run_in_executor(
                thread, lambda: parse(Feedback, body.decode(upload.raw, request.headers))
            )
        if not service.recorder:
            raise NotFound(NO_RECORDING)
        await asyncio.wrap_future(service.recorder.add_feedback(given))
        return json_response({"stored": len(given.labels)})
