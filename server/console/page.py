"""The page at `/`. It holds no data, so it needs no key; all that it fetches does."""

import re
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

MAX_EXAMPLE_QUESTIONS = 5
PAGE = (files("turnout.server.console") / "page.html").read_text("utf-8")


def _allowed(tag: str) -> str:
    [inside] = re.findall(f"<{tag}>(.*)</{tag}>", PAGE, re.DOTALL)
    return f"{tag}-src 'sha256-{b64encode(sha256(inside.encode()).digest()).decode()}'"


# The browser runs the page's own script and style, talks to this server, and does nothing else.
POLICY = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'", "form-action 'none'"]
HEADERS = {"content-security-policy": "; ".join([*POLICY, _allowed("script"), _allowed("style")])}
