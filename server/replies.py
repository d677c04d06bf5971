"""From replies and failures to HTTP responses."""

from typing import Any

from fastapi import Response
from pydantic_core import to_json

from turnout.heads.errors import InvalidRequest, Problem, TurnoutError
from turnout.server.dialects import ROUTES, ApiCall, TypeSafeCall
from turnout.server.errors import classify
from turnout.server.exchange import Reply, new_id

MAX_NAME_CHARS = 200


def refusal(error: Exception, dialect: type[ApiCall], request_id: str) -> Reply:
    # A traceback holds the body, in a cycle through the failed task. Left to the collector, bodies would pile up.
    error.__traceback__ = error.__context__ = None
    http_error = classify(error)
    status = http_error.status
    if isinstance(error, InvalidRequest):
        status = dialect.invalid_status
        shown: TurnoutError = InvalidRequest([_shortened(problem) for problem in error.problems])
    elif isinstance(error, TurnoutError):
        shown = error
    else:  # Another library's message may hold anything, so it goes only to the log.
        shown = TurnoutError(f"The server failed on request {request_id}.")
    return Reply(to_json(dialect.error_body(shown, status, http_error.kind)), status, http_error.headers)


def refusal_response(path: str, error: TurnoutError) -> Response:
    """For a failure outside a decision. A route that belongs to no dialect words it as TypeSafe does."""
    request_id = new_id()
    return response(request_id, refusal(error, ROUTES.get(path, TypeSafeCall), request_id))


def json_response(content: Any, status: int = 200) -> Response:
    return response(new_id(), Reply(to_json(content), status))


def response(request_id: str, reply: Reply, extra_headers: dict[str, str] | None = None) -> Response:
    ids = {"x-request-id": request_id, "x-typesafe-request-id": request_id}
    return Response(
        reply.body, reply.status, {"content-type": "application/json", **reply.headers, **ids, **(extra_headers or {})}
    )


def _shortened(problem: Problem) -> Problem:
    """A place is named by the caller's own keys, which can be megabytes long."""
    place = tuple(step[:MAX_NAME_CHARS] if isinstance(step, str) else step for step in problem.loc)
    return Problem(place, problem.msg, problem.type)
