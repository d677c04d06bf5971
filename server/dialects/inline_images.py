"""Images that a dialect writes in place, as parts of a message. Each becomes an asset and a reference to it."""

import uuid
from collections.abc import Collection
from typing import Any

from turnout.heads.errors import BadRequest
from turnout.heads.images import Asset, references_in
from turnout.heads.images.forms import read_asset
from turnout.heads.images.limits import check_count


class InlineImages:
    """`body` is the caller's JSON, and `taken` any references that it has. `assets` gains each image that is added."""

    def __init__(self, body: Any, taken: Collection[str] = ()) -> None:
        self._body = body
        self._taken = taken
        self.assets: dict[str, Asset] = {}

    def add(self, given: Any, place: str, reference: str | None = None) -> str:
        """Returns the reference, which is made up unless the caller chose one."""
        taken = [*self._taken, *self.assets]
        check_count(len(taken) + 1)
        if reference in taken:
            raise BadRequest(f"{place}: another image has the same reference.")
        reference = reference or numbered_reference(len(taken) + 1, self._body, taken)
        self.assets[reference] = read_asset(given, place)
        return reference

    def added_to(self, request: dict[str, Any]) -> dict[str, Any]:
        return request | {"assets": self.assets} if self.assets else request


def numbered_reference(number: int, body: Any, taken: Collection[str] = ()) -> str:
    """One that the caller's text does not hold already, since that text must stay text."""
    reference = f"<image:{number}>"
    return f"<image:{uuid.uuid4().hex}>" if reference in taken or references_in(body, [reference]) else reference
