"""One HTTP request, and all that is learnt about it on the way to its reply."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from turnout.heads.answers import Decision
from turnout.server import body
from turnout.server.dialects import Call


def new_id() -> str:
    return uuid.uuid4().hex


def is_ours(request_id: str) -> bool:
    return len(request_id) == len(new_id()) and request_id.isalnum()


@dataclass(eq=False)
class Exchange:
    path: str
    dialect: type[Call]
    headers: Mapping[str, str]
    id: str = field(default_factory=new_id)
    raw: bytes = b""
    call: Call | None = None  # None until it is parsed, and for a request that we cannot read.
    decision: Decision | None = None
    opinions: dict[str, dict[str, Any]] = field(default_factory=dict)  # The upstream's answers, in our words.
    upstream_model: str | None = None
    upstream_id: str | None = None
    source: str = "none"  # Who answered the caller: local, upstream or mixed.

    def decode(self) -> Any:
        return body.decode(self.raw, self.headers)

    def parse(self) -> Call:
        self.call = self.call or self.dialect(self.decode(), self.headers)
        return self.call


@dataclass(frozen=True)
class Reply:
    body: bytes
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
