"""From replies and failures to HTTP responses."""

from typing import Any

from fastapi import Response
from pydantic_core import to_json

from turnout.heads.errors import InvalidRequest, Problem, TurnoutError
from turnout.server.dialects import Call
from turnout.server.errors import classify
from turnout.server.exchange import Reply, new_id
from turnout.server.intake.access import ForeignHost
from turnout.server.intake.body import BodyTooSlow

MAX_NAME_CHARS = 200
# Refusals of a request that never got as far as the service: their status, error type and headers.
TURNED_AWAY: dict[type[Exception], tuple[int, str, dict[str, str]]] = {
    ForeignHost: (403, "permission_error", {}),
    BodyTooSlow: (408, "request_timeout", {"connection": "close"}),
}


def refusal(error: Exception, dialect: type[Call], request_id: str) -> Reply:
    # A traceback holds the body, in a cycle through the failed task. Left to the collector, bodies would pile up.
    error.__traceback__ = error.__context__ = None
    status, kind, headers = TURNED_AWAY.get(type(error)) or classify(error)
    if isinstance(error, InvalidRequest):
        status, error = dialect.invalid_status, InvalidRequest([_shortened(problem) for problem in error.problems])
    shown = error if isinstance(error, TurnoutError) else TurnoutError(f"The server failed on request {request_id}.")
    return Reply(to_json(dialect.error_body(shown, status, kind)), status, headers)


def json_response(content: Any, status: int = 200) -> Response:
    return response(new_id(), Reply(to_json(content), status))


def response(request_id: str, reply: Reply, extra: dict[str, str] | None = None) -> Response:
    ids = {"x-request-id": request_id, "x-typesafe-request-id": request_id}
    return Response(
        reply.body, reply.status, {"content-type": "application/json", **reply.headers, **ids, **(extra or {})}
    )


def _shortened(problem: Problem) -> Problem:
    """A place is named by the caller's own keys, which can be megabytes long."""
    place = tuple(step[:MAX_NAME_CHARS] if isinstance(step, str) else step for step in problem.loc)
    return Problem(place, problem.msg, problem.type)
