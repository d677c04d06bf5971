"""Who may reach the server."""

import hmac
import ipaddress
from collections.abc import Mapping, Sequence
from hashlib import sha256

from turnout.heads.errors import TurnoutError
from turnout.server.errors import Unauthorized


def check_exposure(host: str, keys: Sequence[str], allow_no_key: bool) -> None:
    if not (keys or allow_no_key or is_loopback(host)):
        raise TurnoutError(
            f"Other machines can reach the address {host!r}. Set TURNOUT_API_KEY, "
            "or pass --allow-no-key if something in front of Turnout checks callers."
        )


def check_key(headers: Mapping[str, str], keys: Sequence[str]) -> None:
    """With no key set, any header passes: the SDKs always send one."""
    if not keys:
        # Or any web page that the user opens could spend the upstream's key, and write to the recording.
        if headers.get("sec-fetch-site") == "cross-site" and "origin" in headers:
            raise Unauthorized("A server with no API key does not answer other sites' pages.")
        return
    scheme, _, given = headers.get("authorization", "").partition(" ")
    # Digests have one length and every key is tried, so the time tells nothing of any key.
    digest = sha256(given.strip().encode("latin-1")).digest()
    matches = sum(hmac.compare_digest(digest, sha256(key.encode()).digest()) for key in keys)
    if scheme.lower() != "bearer" or not matches:
        raise Unauthorized("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
