"""A request's images for the page to show."""

import sqlite3
from functools import cache
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.heads.images import Asset
from turnout.heads.questions import Question, Request
from turnout.heads.recording import ImageDigests, read_image

MAX_SIDE_PIXELS = 1280


def with_recorded_images(database: sqlite3.Connection, request: Request, images_json: str | None) -> Request:
    if images_json is None:
        return request
    digests = ImageDigests.model_validate_json(images_json)
    assets = {reference: Asset(read_image(database, digest).data) for reference, digest in digests.assets.items()}
    images = [Asset(read_image(database, digest).data) for digest in digests.images]
    return request.model_copy(update={"assets": assets, "images": images})


def pictures_seen_by(request: Request, question: Question) -> list[dict[str, Any]]:
    return [{"reference": name} | _small_picture(asset) for name, asset in _images_seen_by(request, question)]


def pictures_for_boxes(request: Request) -> dict[str, list[dict[str, Any]]]:
    """By the name of each box question. An image is decoded once, however many questions see it."""
    small_picture = cache(_small_picture)
    return {
        name: [{"reference": reference} | small_picture(asset) for reference, asset in _images_seen_by(request, asked)]
        for name, asked in request.questions.items()
        if asked.type == "box"
    }


def _small_picture(asset: Asset) -> dict[str, Any]:
    """A small copy of the pixels that a model is given, since a browser may rotate a file otherwise, or not open it."""
    from turnout.heads.images.decoding import small_copy

    try:
        return {"url": Asset(small_copy(asset.decode(), MAX_SIDE_PIXELS)).as_data_url()}
    except TurnoutError as error:  # Most files are recorded without being decoded, so one may be damaged.
        return {"problem": str(error)}


def files_seen_by(request: Request, question: Question) -> list[dict[str, Any]]:
    """At their full size, for the playground."""
    return [{"reference": name, "url": asset.as_data_url()} for name, asset in _images_seen_by(request, question)]


def _images_seen_by(request: Request, question: Question) -> list[tuple[str | None, Asset]]:
    references = {id(asset): reference for reference, asset in request.assets.items()}
    return [(references.get(id(asset)), asset) for asset in request.assets_seen_by(question)]
