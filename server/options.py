"""What a server is asked to do, apart from running the model. docs/serving.md and docs/upstream.md describe each."""

from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from turnout.heads.errors import TurnoutError


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    keys: tuple[str, ...] = field(default=(), repr=False)
    operator_key: str | None = field(default=None, repr=False)  # It opens recorded requests in the console.
    allow_no_key: bool = False  # Something in front of the server checks its callers.
    echo_model: bool = False
    upstream: str | None = None
    upstream_key: str | None = field(default=None, repr=False)
    upstream_mode: str = "shadow"
    upstream_model: str | None = None
    upstream_images: str = "as-sent"  # Or the one form of images that the upstream reads: "assets" or "list".
    upstream_timeout_s: float = 8.0  # TypeSafe's SDKs give up after 10, and should get our reply first.
    audit_share: float = 0.02
    answer_when_down: bool = False  # If the upstream fails, the deferred questions get our answers, unaccepted.
    record: Path | None = None
    record_gib: float = 2.0
    read_timeout_s: float = 20.0  # For a request's headers, and for a pause in its body.
    idle_timeout_s: float = 75.0  # Longer than the minute for which most clients and proxies keep a connection.
    drain_timeout_s: float = 25.0  # Kubernetes kills a process 30 seconds after SIGTERM.

    @property
    def operator_key_file(self) -> Path | None:
        """Where a server that records, and was given no operator's key, keeps the one that it makes."""
        return Path(f"{self.record}.key") if self.record and not self.operator_key else None

    def __post_init__(self) -> None:
        if self.operator_key in self.keys:
            raise TurnoutError(
                "The operator's key is also an API key, so callers could read each other's requests. Choose another."
            )
        if self.upstream_mode not in ("shadow", "fallback"):
            raise TurnoutError(f"--upstream-mode is {self.upstream_mode!r}. Choose shadow or fallback.")
        if self.upstream_images not in ("as-sent", "assets", "list"):
            raise TurnoutError(f"--upstream-images is {self.upstream_images!r}. Choose as-sent, assets or list.")
        if self.answer_when_down and self.upstream_mode != "fallback":
            raise TurnoutError("--answer-when-down needs --upstream-mode fallback.")
        if self.upstream is None:
            if self.upstream_mode == "fallback":
                raise TurnoutError("--upstream-mode fallback needs a server to fall back on. Give --upstream URL.")
            return
        url = urlsplit(self.upstream)
        if url.scheme not in ("http", "https") or not url.hostname or url.username or url.query or url.fragment:
            raise TurnoutError(
                "--upstream must be a plain http or https URL, such as https://api.typesafe.ai. "
                "Its key goes in TURNOUT_UPSTREAM_KEY."
            )


def all_keys(api_key: str | None, comma_separated: str) -> tuple[str, ...]:
    further = [key.strip() for key in comma_separated.split(",")]
    return tuple(key for key in [api_key, *further] if key)
