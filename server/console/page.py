"""The page at `/` and its files. They hold no data, so they need no key; all that they fetch does."""

from importlib.resources import files
from pathlib import PurePath

MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
PAGE = "index.html"

# By name: the content and its media type.
FILES = {
    file.name: (file.read_bytes(), media_type)
    for file in (files("turnout.server.console") / "static").iterdir()
    if (media_type := MEDIA_TYPES.get(PurePath(file.name).suffix))
}

# The browser runs these files, talks to this server, and does nothing else. It refuses to parse any string as markup.
POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "frame-ancestors 'none'",
    "form-action 'none'",
    "require-trusted-types-for 'script'",
]
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
