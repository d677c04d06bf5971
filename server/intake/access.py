"""Who may reach the server."""

import hmac
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import sha256

from turnout.heads.errors import TurnoutError
from turnout.heads.urls import is_loopback
from turnout.server.errors import ForeignHost, Unauthorized

HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]+?)\.?)(?::\d*)?")


def require_key(where: str, keys: Sequence[str], allow_no_key: bool) -> None:
    """Before starting a server that other machines can reach. `where` names its place in the error."""
    if not (keys or allow_no_key):
        raise TurnoutError(
            f"Other machines can reach {where}, and with no API key anyone there could use this server. "
            "Set TURNOUT_API_KEY, or pass --allow-no-key if something in front of Turnout checks callers."
        )


def check_host(header: bytes) -> None:
    """For a server with no key. Anyone can point a name of theirs at 127.0.0.1, and a browser then treats this server
    as part of their site. Only the `Host` header gives that away."""
    if not _names_loopback(header):
        raise ForeignHost(
            "This server has no API key, so it answers only to localhost, 127.0.0.1 and [::1], and not to "
            f"{header[:80].decode('latin-1')!r}. Set TURNOUT_API_KEY, or pass --allow-no-key if something in front of "
            "Turnout checks callers."
        )


@lru_cache(16)  # Every request has one, and it is nearly always the same.
def _names_loopback(header: bytes) -> bool:
    if not (found := HOST_HEADER.fullmatch(header.decode("latin-1").lower())):
        return False
    host = found["ipv6"] or found["name"]
    return is_loopback(host) or host.endswith(".localhost")  # That domain is reserved, so nobody can own a name in it.


def check_key(headers: Mapping[str, str], keys: Sequence[str]) -> None:
    """With no key set, any header passes: the SDKs always send one."""
    if not keys:
        # Or any web page that the user opens could spend the upstream's key, and write to the recording.
        if headers.get("sec-fetch-site") == "cross-site" and "origin" in headers:
            raise Unauthorized("A server with no API key does not answer other sites' pages.")
        return
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if not scheme:  # Gemini's clients have a header of their own.
        scheme, given = "bearer", headers.get("x-goog-api-key", "")
    # Digests have one length and every key is tried, so the time tells nothing of any key.
    digest = sha256(given.strip().encode("latin-1")).digest()
    matches = sum(hmac.compare_digest(digest, sha256(key.encode()).digest()) for key in keys)
    if scheme.lower() != "bearer" or not matches:
        raise Unauthorized("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
