"""OpenRouter's dialect: TypeSafe's questions and answers, with its own envelope and errors."""

from collections.abc import Collection
from typing import Any

from turnout.heads.errors import BadRequest, TurnoutError
from turnout.server.dialects.call import Json
from turnout.server.dialects.inline_images import InlineImages
from turnout.server.dialects.typesafe import TypeSafeCall
from turnout.server.errors import error_message

MEDIA = ("image_url", "input_audio", "video_url")


class OpenRouterCall(TypeSafeCall):
    name = "openrouter"
    invalid_status = 400

    def _as_request(self, data: Any) -> Any:
        """Each `image_url` item of the state becomes an asset, and its reference takes the item's place."""
        data = super()._as_request(data)
        if not isinstance(data, dict) or not isinstance(data.get("state"), list):
            return data
        assets = data.get("assets") or {}
        if not isinstance(assets, dict) or not any(map(_is_media, data["state"])):
            return data
        images, state = InlineImages(data, taken=assets), list(data["state"])
        for index, item in enumerate(state):
            if _is_media(item) and item["type"] == "image_url":
                state[index] = images.add(item["image_url"], f"state.{index}")
            elif _is_media(item):
                raise BadRequest(f"state.{index}: Turnout reads text, JSON and images, but no {item['type']}.")
        return data | {"state": state, "assets": assets | images.assets}

    def body_for_upstream(self, names: Collection[str] | None, images_as: str) -> Json | None:
        """OpenRouter has neither an `images` list nor multipart bodies."""
        return super().body_for_upstream(names, "assets")

    def envelope(self, model: str, input_tokens: int, request_id: str) -> Json:
        return {"id": request_id, "provider": "Turnout"} | super().envelope(model, input_tokens, request_id)

    @staticmethod
    def error_body(error: TurnoutError, status: int, kind: str) -> Json:
        return {"error": {"code": status, "message": error_message(error, kind), "metadata": {"error_type": kind}}}


def _is_media(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in MEDIA and item["type"] in item
