"""Which HTTP status each failure gets, whatever dialect words its body."""

from collections.abc import Mapping

from turnout.heads.errors import (
    BadRequest,
    InvalidRequest,
    NotFinite,
    OutOfMemory,
    Overloaded,
    TooManyTokens,
    TurnoutError,
)

RETRY_HEADERS = ("retry-after", "retry-after-ms", "x-should-retry")


class Unauthorized(TurnoutError):
    """The API key is missing or wrong."""


class BodyTooLarge(TurnoutError):
    """The body is over the limit, before or after decompression."""


class UnsupportedEncoding(TurnoutError):
    """The body is compressed in a way that is not accepted."""


class Disconnected(TurnoutError):
    """The caller left, so nobody reads the reply."""


class NotFound(TurnoutError):
    """Feedback names a request that is not in the recording."""


class UpstreamFailed(TurnoutError):
    """The upstream gave no usable answer this time. `headers` are its own, which may say when to retry."""

    def __init__(self, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.retry = {name: value for name, value in (headers or {}).items() if name in RETRY_HEADERS}


class UpstreamUnusable(UpstreamFailed):
    """The upstream will fail in the same way until the server's operator changes something."""

    def __init__(self, message: str) -> None:
        super().__init__(message, {"x-should-retry": "false"})


KINDS: dict[type[Exception], tuple[int, str]] = {
    BadRequest: (400, "api_usage_error"),
    TooManyTokens: (400, "max_tokens_exceeded"),
    Unauthorized: (401, "authentication_error"),
    NotFound: (404, "not_found_error"),
    BodyTooLarge: (413, "request_too_large"),
    OutOfMemory: (413, "out_of_memory"),  # Not a 5xx: clients would retry it, and fail again.
    UnsupportedEncoding: (415, "unsupported_encoding"),
    InvalidRequest: (422, "validation_error"),
    UpstreamUnusable: (424, "upstream_unusable"),  # Not a 5xx: most SDKs retry those whatever the headers say.
    Disconnected: (499, "client_closed_request"),
    NotFinite: (500, "model_error"),
    UpstreamFailed: (502, "upstream_error"),
    Overloaded: (529, "overloaded_error"),
}


def classify(error: Exception) -> tuple[int, str, dict[str, str]]:
    """The status, the error type, and the headers that go with them."""
    other = (503, "unavailable_error") if isinstance(error, TurnoutError) else (500, "server_error")
    status, kind = KINDS.get(type(error), other)
    headers = {401: {"www-authenticate": "Bearer"}, 529: {"retry-after": "1"}}.get(status, {})
    return status, kind, error.retry if isinstance(error, UpstreamFailed) else headers


def message(error: TurnoutError, kind: str) -> str:
    # The SDKs show only the message, and applications search it for this word.
    return f"{kind}: {error}" if isinstance(error, TooManyTokens) else str(error)
