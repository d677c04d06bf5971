"""Rewriting the images in a valid body of TypeSafe's shape, for an upstream."""

from collections.abc import Collection
from typing import Any

from turnout.heads.errors import BadRequest
from turnout.heads.images import references_in, replace_references
from turnout.heads.images.forms import read_asset
from turnout.heads.questions.request import WORDING_FIELDS
from turnout.server.dialects.call import Json
from turnout.server.dialects.inline_images import numbered_reference


def without_unused_assets(body: Json) -> Json:
    """For a body that has lost some of its questions. The hosted APIs refuse an asset that nothing refers to."""
    assets = body.get("assets") or {}
    used = {name: assets[name] for name in references_in(_texts(body), assets)}
    return _without(body, "assets") | ({"assets": used} if used else {})


def with_assets_in_base64(body: Json) -> Json:
    """Each asset as the hosted APIs take it in JSON, whether it came as a part of a multipart body or as a data URL."""
    if not body.get("assets"):
        return body
    return body | {"assets": {name: _in_base64(given, f"assets.{name[:80]}") for name, given in body["assets"].items()}}


def with_list_as_assets(body: Json) -> Json:
    """The `images` list becomes assets, with their references ahead of the state."""
    assets, references = dict(body.get("assets") or {}), []
    for index, given in enumerate(body.get("images") or ()):
        references.append(numbered_reference(len(assets) + 1, _texts(body), assets))
        assets[references[-1]] = _in_base64(given, f"images.{index}")
    if not references:
        return body
    # Only TypeSafe's own models find a reference inside longer text, but all find one that is an item of the state.
    state = body["state"] if isinstance(body["state"], list) else [body["state"]] if body["state"] else []
    return _without(body, "images") | {"state": [*references, *state], "assets": assets}


def with_assets_as_list(body: Json) -> Json:
    """The assets join the `images` list, and each reference becomes the image's number in it."""
    assets, listed = body.get("assets") or {}, list(body.get("images") or ())
    used = references_in(_texts(body), assets)
    if not used:
        return body
    if len(references_in(body["state"], assets)) < len(used) and len(body["questions"]) > 1:
        raise BadRequest(
            "assets: the upstream shows every image to every question, so it cannot take one that only some questions "
            "refer to. Refer to it in the state, or ask those questions in a request of their own."
        )
    names = {name: f"[image {number}]" for number, name in enumerate(used, len(listed) + 1)}
    listed += [read_asset(assets[name], f"assets.{name[:80]}").as_data_url() for name in used]
    return _without(_with_references_replaced(body, names), "assets") | {"images": listed}


def _texts(body: Json) -> list[Any]:
    """Where references count."""
    return [
        body["state"],
        *([asked.get("instructions"), asked.get("criteria")] for asked in body["questions"].values()),
    ]


def _with_references_replaced(body: Json, replacements: dict[str, str]) -> Json:
    def replaced(fields: Json, names: Collection[str]) -> Json:
        return fields | {name: replace_references(fields[name], replacements) for name in names if name in fields}

    questions = {name: replaced(asked, WORDING_FIELDS) for name, asked in body["questions"].items()}
    return replaced(body, ["state"]) | {"questions": questions}


def _without(body: Json, field: str) -> Json:
    return {name: value for name, value in body.items() if name != field}


def _in_base64(given: Any, place: str) -> Any:
    is_ready = isinstance(given, dict) and "data_base64" in given
    return given if is_ready else read_asset(given, place).as_inline_json()
