"""Which HTTP status each failure gets, whatever dialect words its body."""

from turnout.heads.errors import (
    BadRequest,
    InvalidRequest,
    NotFinite,
    OutOfMemory,
    Overloaded,
    TooManyTokens,
    TurnoutError,
)


class Unauthorized(TurnoutError):
    """The API key is missing or wrong."""


class BodyTooLarge(TurnoutError):
    """The body is over the limit, before or after decompression."""


class UnsupportedEncoding(TurnoutError):
    """The body is compressed in a way that is not accepted."""


class Disconnected(TurnoutError):
    """The caller left, so nobody reads the reply."""


KINDS: dict[type[TurnoutError], tuple[int, str]] = {
    BadRequest: (400, "api_usage_error"),
    TooManyTokens: (400, "max_tokens_exceeded"),
    Unauthorized: (401, "authentication_error"),
    BodyTooLarge: (413, "request_too_large"),
    OutOfMemory: (413, "out_of_memory"),  # Not a 5xx: clients would retry it, and fail again.
    UnsupportedEncoding: (415, "unsupported_encoding"),
    InvalidRequest: (422, "validation_error"),
    Disconnected: (499, "client_closed_request"),
    NotFinite: (500, "model_error"),
    Overloaded: (529, "overloaded_error"),
}


def classify(error: TurnoutError) -> tuple[int, str, dict[str, str]]:
    """The status, the error type, and the headers that go with them."""
    status, kind = KINDS.get(type(error), (503, "unavailable_error"))
    headers = {401: {"www-authenticate": "Bearer"}, 529: {"retry-after": "1"}}.get(status, {})
    return status, kind, headers
