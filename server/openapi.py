"""Completing the OpenAPI document. The routes read their own bodies and keys, so FastAPI cannot describe those."""

from fastapi import FastAPI

from turnout.heads.urls import AGENT_STEP_ROUTE
from turnout.server.dialects import ROUTES
from turnout.server.dialects.agent import AgentStepCall
from turnout.server.recording.feedback import Feedback

FEEDBACK_EXAMPLE = {"request_id": "the x-request-id of a recorded request", "labels": {"refund": True}}


def document_requests(app: FastAPI) -> None:
    document = app.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["info"]["description"] = (
        "A trained decider may know only its own questions, and refuse those of these examples. "
        "`GET /v1/example` gives a request that it can answer."
    )
    document["security"] = [{"key": []}, {}]
    bodies = {path: (dialect.schema, dialect.example) for path, dialect in ROUTES.items()}
    bodies[AGENT_STEP_ROUTE] = (AgentStepCall.schema, AgentStepCall.example)
    bodies["/v1/feedback"] = (Feedback, FEEDBACK_EXAMPLE)
    for path, (model, example) in bodies.items():
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= schema.pop("$defs", {})
        content = {"schema": schema, "example": example}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": {"application/json": content}}
