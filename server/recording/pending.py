"""One write that waits its turn for the recording, and the masking of its secrets on the way to the disk."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Self

from pydantic_core import from_json, to_json

from turnout.heads.images import Asset
from turnout.heads.masking.requests import MaskedRequest, mask_request
from turnout.heads.masking.text import mask_text
from turnout.heads.questions import Request
from turnout.server.dialects import ApiCall
from turnout.server.exchange import Exchange
from turnout.server.profiles import Profile

Columns = dict[str, Any]  # Of the `requests` table.


@dataclass(frozen=True)
class PendingWrite:
    """A new row, or answers for a row that is already there. It is held as JSON, so that its size is known."""

    is_new: bool
    unmasked: Columns
    profile: Profile | None
    assets: Mapping[str, Asset]
    images: Sequence[Asset]

    @classmethod
    def of_request(cls, exchange: Exchange, call: ApiCall, chances: Mapping[str, float]) -> Self:
        """With whichever answers there are so far."""
        session = call.data.get("session_id")
        columns = {
            "time": time.time(),
            "dialect": call.name,
            "session": session if isinstance(session, str) else None,
            "request": _as_json(call.request),
            "chances": to_json(chances).decode(),
            "agent_state": exchange.agent_state.model_dump_json() if exchange.agent_state else None,
        }
        return cls._with_answers(exchange, call, columns, is_new=True)

    @classmethod
    def of_late_answers(cls, exchange: Exchange, call: ApiCall) -> Self:
        """The questions come along only because masking the answers needs them."""
        questions = _as_json(call.request.model_copy(update={"state": ""}))
        return cls._with_answers(exchange, call, {"request": questions}, is_new=False)

    @classmethod
    def _with_answers(cls, exchange: Exchange, call: ApiCall, columns: Columns, is_new: bool) -> Self:
        profile = exchange.decider.profile if exchange.decider else None
        assets, images = call.request.assets, call.request.images
        if not is_new and call.request.has_images:  # Masking needs the references, and the files are stored already.
            assets, images = dict.fromkeys(assets, Asset(b"")), []
        return cls(is_new, columns | _answer_columns(exchange, call), profile, assets, images)

    @property
    def has_images_to_store(self) -> bool:
        return self.is_new and bool(self.assets or self.images)

    @property
    def size_bytes(self) -> int:
        """Of the row alone."""
        return sum(len(value.encode()) for value in self.unmasked.values() if isinstance(value, str))

    @property
    def held_bytes(self) -> int:
        return self.size_bytes + sum(len(asset.read_bytes()) for asset in (*self.assets.values(), *self.images))

    def masked_columns(self) -> Columns:
        """The columns as they may go to the disk."""
        unmasked = Request.model_validate_json(self.unmasked["request"])
        request = mask_request(unmasked.model_copy(update={"assets": self.assets}) if self.assets else unmasked)
        columns = dict(self.unmasked)
        if request.request is not request.original:
            columns |= _masked_json_columns(request, columns)
        if session := columns.get("session"):  # Sessions must stay apart, so one named by a secret goes by a digest.
            columns["session"] = session if mask_text(session) == session else sha256(session.encode()).hexdigest()[:16]
        return columns


def _answer_columns(exchange: Exchange, call: ApiCall) -> Columns:
    decider, ours, theirs = exchange.decider, exchange.decision, exchange.opinions
    calibrated_as = decider.calibrated_names(call.request.with_numbered_references().questions) if decider else {}
    return {
        "id": exchange.id,
        "decider": decider.profile.key if decider else None,
        "calibrated_as": to_json(calibrated_as).decode() if calibrated_as else None,
        "upstream_tokens": exchange.upstream_tokens,
        "model": ours.model if ours else None,
        "answers": to_json(ours.answers).decode() if ours else None,
        "upstream_id": exchange.upstream_id,
        "upstream_model": exchange.upstream_model if theirs else None,
        "upstream_answers": to_json(theirs).decode() if theirs else None,
    }


def _masked_json_columns(request: MaskedRequest, unmasked: Columns) -> Columns:
    columns = {"request": _as_json(request.request)}
    for column in ("answers", "upstream_answers"):
        if answers := unmasked[column]:
            columns[column] = to_json(request.mask_answers(from_json(answers))).decode()
    names = request.question_names()
    for column in ("chances", "calibrated_as"):
        if by_question := unmasked.get(column):
            columns[column] = to_json({names[name]: value for name, value in from_json(by_question).items()}).decode()
    return columns


def _as_json(request: Request) -> str:
    return request.model_dump_json(include={"state", "questions"}, exclude_unset=True)
