"""Boxes in photos that their files say to rotate.

Our boxes are in the upright photo. TypeSafe ignores the rotation, so its boxes are in the photo as it is stored.
"""

from contextlib import suppress
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.heads.images import Asset
from turnout.heads.images.forms import read_asset
from turnout.heads.questions import Request
from turnout.server.dialects.call import Json


def boxes_in_rotated_photos(request: Request) -> list[str]:
    """The names of the box questions, if any of the request's images is rotated."""
    boxes = [name for name, question in request.questions.items() if question.needs_image]
    return boxes if boxes and any(map(_is_rotated, request.all_assets)) else []


def with_upright_images(body: Json) -> Json:
    """For a body of TypeSafe's shape, since no other has boxes. Each image keeps its form."""
    upright = dict(body)
    if body.get("assets"):
        upright["assets"] = {name: _upright_asset(given) for name, given in body["assets"].items()}
    if body.get("images"):
        upright["images"] = [_upright_url(given) for given in body["images"]]
    if isinstance(body["state"], list):
        upright["state"] = [_upright_item(item) for item in body["state"]]
    return upright


def _upright_asset(given: Any) -> Any:
    asset = read_asset(given, "assets")
    return _upright(asset).as_inline_json() if _is_rotated(asset) or isinstance(given, bytes) else given


def _upright_url(given: Any) -> Any:
    asset = read_asset(given, "images")
    return _upright(asset).as_data_url() if _is_rotated(asset) else given


def _upright_item(item: Any) -> Any:
    match item:
        case {"type": "image_url", "image_url": {"url": str(url)}} if url.startswith("data:image/"):
            return item | {"image_url": item["image_url"] | {"url": _upright_url(url)}}
    return item


def _is_rotated(asset: Asset) -> bool:
    from turnout.heads.images.decoding import is_rotated

    with suppress(TurnoutError):  # The upstream may be able to read what we cannot.
        return is_rotated(asset.read_bytes(), asset.place)
    return False


def _upright(asset: Asset) -> Asset:
    from turnout.heads.images.decoding import upright_file

    return Asset(upright_file(asset.read_bytes(), asset.place), asset.place) if _is_rotated(asset) else asset
