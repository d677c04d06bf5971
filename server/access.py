"""Who may reach the server."""

import hmac
import ipaddress

from turnout.heads.errors import TurnoutError
from turnout.server.errors import Unauthorized


def check_exposure(host: str, api_key: str | None, allow_no_key: bool) -> None:
    if not (api_key or allow_no_key or _is_loopback(host)):
        raise TurnoutError(
            f"Other machines can reach the address {host!r}. Set TURNOUT_API_KEY, "
            "or pass --allow-no-key if something in front of Turnout checks callers."
        )


def check_key(authorization: str, api_key: str | None) -> None:
    """With no key set, any header passes: the SDKs always send one."""
    if not api_key:
        return
    scheme, _, given = authorization.partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode()):
        raise Unauthorized("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
