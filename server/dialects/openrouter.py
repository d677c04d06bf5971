"""OpenRouter's dialect: TypeSafe's questions and answers, with its own envelope and errors."""

from collections.abc import Mapping
from typing import Any

from turnout.heads.errors import BadRequest, TurnoutError
from turnout.server.dialects.call import Json
from turnout.server.dialects.typesafe import TypeSafeCall
from turnout.server.errors import error_message

MEDIA = ("image_url", "input_audio", "video_url")


class OpenRouterCall(TypeSafeCall):
    name = "openrouter"
    invalid_status = 400

    def __init__(self, data: Any, headers: Mapping[str, str]) -> None:
        super().__init__(data, headers)
        parts = self.request.state if isinstance(self.request.state, list) else []
        for part in parts:
            if isinstance(part, dict) and part.get("type") in MEDIA and part["type"] in part:
                raise BadRequest(f"state: {part['type']} parts are not supported; Turnout reads text and JSON only.")

    def envelope(self, model: str, input_tokens: int, request_id: str) -> Json:
        return {"id": request_id, "provider": "Turnout"} | super().envelope(model, input_tokens, request_id)

    @staticmethod
    def error_body(error: TurnoutError, status: int, kind: str) -> Json:
        return {"error": {"code": status, "message": error_message(error, kind), "metadata": {"error_type": kind}}}
