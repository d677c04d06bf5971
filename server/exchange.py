"""One HTTP request, and all that is learnt about it on the way to its reply."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from turnout.heads.answers import Decision
from turnout.heads.cases import AgentStateSettings
from turnout.heads.errors import TooManyTokens, TurnoutError
from turnout.server.dialects import ApiCall
from turnout.server.dialects.remarks import repeated_key
from turnout.server.intake import body
from turnout.server.profiles import ProfiledDecider

# 128 bytes for each token that a request may have. Building a prompt copies its text several times, at up to four
# bytes a character, before the tokens are counted.
MAX_PROMPT_BYTES = 8 << 20


def new_id() -> str:
    return os.urandom(16).hex()


@dataclass(eq=False)
class Exchange:
    path: str
    dialect: type[ApiCall]
    headers: Mapping[str, str]
    id: str = field(default_factory=new_id)
    raw: bytes = b""  # The body as it came, which may be compressed.
    unpacked_bytes: int = 0  # Known once it is parsed.
    call: ApiCall | None = None  # None until it is parsed, and for a request that we cannot read.
    agent_state: AgentStateSettings | None = None  # How this server built the state, if it is an agent's step.
    decider: ProfiledDecider | None = None  # The one that the request is for. Known once it is read.
    decision: Decision | None = None  # The local model's answers.
    opinions: dict[str, dict[str, Any]] = field(default_factory=dict)  # The upstream's answers, in our words.
    upstream_model: str | None = None
    upstream_id: str | None = None
    upstream_tokens: int | None = None  # The input tokens that the upstream charged for.
    not_comparable: Collection[str] = ()  # Questions for which the upstream's answer means something else than ours.
    source: str = "none"  # Who answered the caller: local, upstream or mixed.
    _refusal_to_raise: TurnoutError | None = None

    def decode(self) -> Any:
        return body.decode(self.raw, self.headers)

    def parse_ahead(self) -> None:
        """Parse on this thread, but leave any refusal for the next `parse` to raise: an upstream may still answer."""
        try:
            self.parse()
        except TurnoutError as error:
            error.__traceback__ = error.__context__ = None  # They hold all that was parsed.
            self._refusal_to_raise = error

    def parse(self) -> ApiCall:
        """The request, read in its dialect. The work is done once."""
        if self._refusal_to_raise:
            try:
                raise self._refusal_to_raise
            finally:
                self._refusal_to_raise = None  # Its traceback holds this exchange, which would make a cycle.
        if self.call is None:
            unpacked = body.unpack(self.raw, self.headers)
            data, repeated = body.read_request(unpacked, self.headers, self.dialect.takes_multipart)
            call = self.dialect(data, self.headers)
            if repeated:
                call.remarks.insert(0, repeated_key(repeated))
            # Only a large body is measured again, this time without the fields that no model reads.
            if len(unpacked) > MAX_PROMPT_BYTES and (size := _prompt_bytes(call)) > MAX_PROMPT_BYTES:
                raise TooManyTokens(
                    f"state and questions come to {size:,} bytes, far more than the limit on tokens allows. "
                    "Send a smaller state."
                )
            self.call, self.unpacked_bytes = call, len(unpacked)
        return self.call


def _prompt_bytes(call: ApiCall) -> int:
    return len(to_json(call.request, include={"state", "questions"}))


@dataclass(frozen=True)
class Reply:
    body: bytes
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
