"""Which HTTP status each failure gets, whatever dialect words its body."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from turnout.heads.errors import (
    BadRequest,
    ImageTooLarge,
    InvalidRequest,
    NotFinite,
    OutOfMemory,
    Overloaded,
    TooManyTokens,
    TurnoutError,
)

RETRY_HEADERS = ("retry-after", "retry-after-ms", "x-should-retry")
NO_RECORDING = "This server records nothing. Start it with --record."


class Unauthorized(TurnoutError):
    """The API key is missing or wrong."""


class ForeignHost(TurnoutError):
    """A server with no key was called by a name that is not a loopback one."""


class BodyTooSlow(TurnoutError):
    """The body stopped arriving, or only trickles in."""


class BodyTooLarge(TurnoutError):
    """The body is over the limit, before or after decompression."""


class UnsupportedEncoding(TurnoutError):
    """The body is compressed in a way that is not accepted."""


class Disconnected(TurnoutError):
    """The caller left, so nobody reads the reply."""


class NotFound(TurnoutError):
    """Feedback or the console asks for something that this server does not have, such as a recorded request."""


class UpstreamFailed(TurnoutError):
    """The upstream gave no usable answer this time. `headers` are its own, which may say when to retry."""

    def __init__(self, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.retry_headers = {name: value for name, value in (headers or {}).items() if name in RETRY_HEADERS}


class UpstreamUnusable(UpstreamFailed):
    """The upstream will fail in the same way until the server's operator changes something."""

    def __init__(self, message: str) -> None:
        super().__init__(message, {"x-should-retry": "false"})


@dataclass(frozen=True)
class HttpError:
    status: int
    kind: str  # The error's type in the reply's body, which programs branch on.
    headers: Mapping[str, str] = field(default_factory=dict)


HTTP_ERRORS: dict[type[Exception], HttpError] = {
    BadRequest: HttpError(400, "api_usage_error"),
    TooManyTokens: HttpError(400, "max_tokens_exceeded"),
    Unauthorized: HttpError(401, "authentication_error", {"www-authenticate": "Bearer"}),
    ForeignHost: HttpError(403, "permission_error"),
    NotFound: HttpError(404, "not_found_error"),
    BodyTooSlow: HttpError(408, "request_timeout", {"connection": "close"}),
    BodyTooLarge: HttpError(413, "request_too_large"),
    ImageTooLarge: HttpError(413, "request_too_large"),
    OutOfMemory: HttpError(413, "out_of_memory"),  # Not a 5xx: clients would retry it, and fail again.
    UnsupportedEncoding: HttpError(415, "unsupported_encoding"),
    InvalidRequest: HttpError(422, "validation_error"),
    UpstreamUnusable: HttpError(424, "upstream_unusable"),  # Not a 5xx: most SDKs retry those whatever the headers say.
    Disconnected: HttpError(499, "client_closed_request"),
    NotFinite: HttpError(500, "model_error"),
    UpstreamFailed: HttpError(502, "upstream_error"),
    Overloaded: HttpError(529, "overloaded_error", {"retry-after": "1"}),
}
OTHER_TURNOUT_ERROR = HttpError(503, "unavailable_error")
UNEXPECTED_ERROR = HttpError(500, "server_error")


def classify(error: Exception) -> HttpError:
    if not isinstance(error, TurnoutError):
        return UNEXPECTED_ERROR
    http_error = HTTP_ERRORS.get(type(error), OTHER_TURNOUT_ERROR)
    if isinstance(error, UpstreamFailed):
        return replace(http_error, headers=error.retry_headers)
    return http_error


def error_message(error: TurnoutError, kind: str) -> str:
    """The SDKs show only the message, and applications search it for "max_tokens_exceeded" to shorten their state."""
    return f"{kind}: {error}" if isinstance(error, TooManyTokens) else str(error)
