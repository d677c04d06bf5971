"""Completing the OpenAPI document. The routes read their own bodies and keys, so FastAPI cannot describe those."""

from fastapi import FastAPI

from turnout.server.dialects import ROUTES
from turnout.server.dialects.typesafe import EXAMPLE, SystemOneRequest
from turnout.server.recording.feedback import Feedback


def document_requests(app: FastAPI) -> None:
    document = app.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}, {}]
    models = {path: dialect.schema for path, dialect in ROUTES.items()} | {"/v1/feedback": Feedback}
    for path, model in models.items():
        schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
        document["components"]["schemas"] |= schema.pop("$defs", {})
        content = {"schema": schema}
        if model is SystemOneRequest:
            content["example"] = EXAMPLE
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": {"application/json": content}}
