"""The ways in which callers write an image, each read as an `Asset`."""

import base64
import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any

from turnout.heads.errors import BadRequest, TooManyTokens
from turnout.heads.images import limits
from turnout.heads.images.asset import Asset
from turnout.heads.images.decoded import DecodedImage
from turnout.heads.images.references import each_use

DATA_URL_START = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
URL_SCHEME = re.compile(r"[a-z][a-z0-9+.-]{0,30}:", re.IGNORECASE)
URL_SAFE_LETTERS_AND_LINE_BREAKS = str.maketrans("-_", "+/", "\r\n")
SEND_BYTES = "Send the image's bytes, as base64 or as a data URL."


def read_image_fields(data: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    """A request's `assets` and `images`, with an `Asset` for each image. One that is null or empty is left out."""
    assets, images = data.get("assets"), data.get("images")
    if not isinstance(assets, dict | None):
        raise BadRequest("assets: this must be an object, from each reference to its image.")
    if not isinstance(images, list | tuple | None):
        raise BadRequest("images: this must be an array of images.")
    limits.check_count(len(assets or ()) + len(images or ()))
    fields: dict[str, Any] = {}
    if assets:
        for reference in assets:
            _check_reference(reference)
        _check_uses([data.get("state"), data.get("questions")], assets)
        fields["assets"] = {name: read_asset(given, f"assets.{name[:80]}", folder) for name, given in assets.items()}
    if images:
        fields["images"] = [read_asset(given, f"images.{index}", folder) for index, given in enumerate(images)]
    return fields


def _check_reference(reference: object) -> None:
    if not isinstance(reference, str) or not reference.strip():
        raise BadRequest("assets: a reference must be text that is not blank.")
    if (size := len(reference.encode(errors="replace"))) > limits.MAX_REFERENCE_BYTES:
        raise BadRequest(f"assets: a reference is {size:,} bytes long; the limit is {limits.MAX_REFERENCE_BYTES:,}.")


def _check_uses(content: Any, references: Collection[str]) -> None:
    """A reference such as "A" can match millions of times, and each use takes memory long before tokens are counted."""
    if any(islice(each_use(content, references), limits.MAX_REFERENCE_USES, None)):
        raise TooManyTokens(
            f"assets: the text has references in more than {limits.MAX_REFERENCE_USES:,} places. Choose references "
            "that ordinary text cannot contain, such as <photo>."
        )


def read_asset(given: Any, place: str, folder: Path | None = None) -> Asset:
    """`{"path": ...}` is read only if there is a `folder`, which it is relative to. A request's reader has none."""
    match given:
        case str(text) | {"data_base64": str(text)} | {"url": str(text)}:
            return Asset(_bytes_in(text, place), place)
        case {"path": str(path)} if folder:
            return read_asset(folder / path, place)
        case {"path": _}:
            raise BadRequest(f"{place}: only a file of cases may give a `path`. {SEND_BYTES}")
        case {"part": _}:
            raise BadRequest(f"{place}: `part` names a part of a multipart body, and this body has no such part.")
        # JSON cannot hold the rest, so they come from the caller's own Python.
        case Asset():
            return given
        case bytes():
            return Asset(given, place)
        case Path():
            return Asset(given.absolute(), f"{place} ({given})")
        case DecodedImage():
            return Asset(given.data, place, given)
        case _ if hasattr(given, "getexif"):  # A Pillow image, which this module does not import.
            from turnout.heads.images.decoding import as_png

            return Asset(as_png(given), place)
    raise BadRequest(
        f'{place}: an image must be base64, a data URL, {{"url": DATA_URL}} or {{"format": ..., "data_base64": ...}}.'
    )


def _bytes_in(text: str, place: str) -> bytes:
    if start := DATA_URL_START.match(text):
        text = text[start.end() :]
    elif text.startswith("data:"):
        raise BadRequest(f"{place}: a data URL must be in base64, as in `data:image/png;base64,...`.")
    elif URL_SCHEME.match(text):
        raise BadRequest(f"{place}: Turnout never fetches a URL or opens a file. {SEND_BYTES}")
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        return _unusual_base64(text, place)


def _unusual_base64(text: str, place: str) -> bytes:
    """The `base64` command breaks its lines, and Google's clients use the URL-safe alphabet."""
    letters = text.translate(URL_SAFE_LETTERS_AND_LINE_BREAKS).rstrip("=")
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise BadRequest(f"{place}: this is not base64, and Turnout never opens a file by name. {SEND_BYTES}") from None
