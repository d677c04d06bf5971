"""The paths of the decision APIs, and how to reach a server that speaks one of them."""

import ipaddress
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

TYPESAFE_ROUTE = "/v1/systemone"
AGENT_STEP_ROUTE = "/v1/agent/step"  # Our own. What it asks of an upstream goes to TYPESAFE_ROUTE.
# Each route, with the name of the dialect that is spoken there.
DIALECT_BY_ROUTE = {
    TYPESAFE_ROUTE: "typesafe",
    "/api/alpha/decisions": "openrouter",
    "/api/v1/systemone": "openrouter",
    "/v1/decisions": "openai",
    "/v4/ai/decision-model": "gateway",
    "/v4/ai/evaluation-model": "gateway",  # Where @ai-sdk/gateway posts before 4.0.104.
    "/typesafe/v1/systemone": "typesafe",  # Where Vercel's gateway has it.
    "/v1beta/decisions": "gemini",
}


def endpoint_url(base: str, route: str) -> str:
    """The URL of `route` on a server.

    `base` may be what any of the vendors' clients would be given: an origin, the start of the route, as in
    `https://host/v1`, or a whole endpoint, even that of another route.
    """
    url = urlsplit(base)
    path = url.path.rstrip("/")
    if not path.endswith(route):
        path = _mount_point(path, route) + route
    return url._replace(path=path).geturl()


def _mount_point(path: str, route: str) -> str:
    """What is left of `path` without the part that belongs to a route."""
    whole_routes = [known for known in DIALECT_BY_ROUTE if path.endswith(known)]
    path = path.removesuffix(max(whole_routes, key=len, default=""))
    if route.startswith("/api/alpha"):  # OpenRouter's clients are given /api/v1, which this route is not under.
        path = path.removesuffix("/v1")
    start_of_route = route.rpartition("/")[0]
    while not path.endswith(start_of_route):
        start_of_route = start_of_route.rpartition("/")[0]
    return path.removesuffix(start_of_route)


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names for `url`. A server on this machine is always reached directly."""
    parts = urlsplit(url)
    if is_loopback(parts.hostname or "") or proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    return getproxies().get(parts.scheme)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
