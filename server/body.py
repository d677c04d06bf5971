"""Reading a request's body: size limits, compression and JSON."""

import gzip
import io
import sys
import zlib
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json
from starlette.requests import ClientDisconnect, Request

from turnout.heads.errors import BadRequest, InvalidRequest, Problem
from turnout.heads.questions import MAX_NESTING
from turnout.server.errors import BodyTooLarge, Disconnected, UnsupportedEncoding

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BODY_BYTES = 32 << 20
ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}  # 8 MiB.


async def receive(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            _check_size(len(body))
    except ClientDisconnect:
        raise Disconnected("The caller left before it had sent the body.") from None
    return bytes(body)


def decode(body: bytes, headers: Mapping[str, str]) -> Any:
    if headers.get("content-type", "").lower().startswith("multipart/"):
        raise BadRequest("Multipart bodies carry images, and images are not supported. Send JSON.")
    body = _decompress(body, headers.get("content-encoding", "").strip().lower())
    try:
        text = body.decode()
    except UnicodeDecodeError as error:
        raise BadRequest(f"The body is not UTF-8: {error.reason} at byte {error.start}.") from None
    if text.startswith("\ufeff"):
        raise BadRequest("The body starts with a byte order mark. Send UTF-8 without one.")
    try:
        return from_json(text)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise BadRequest(f"The request is nested more than {MAX_NESTING} levels deep.") from None
        raise InvalidRequest([Problem((), f"The body is not JSON: {error}", "json_invalid")]) from None


def _decompress(body: bytes, encoding: str) -> bytes:
    if encoding in ("", "identity"):
        return body
    if encoding not in ("zstd", "gzip", "x-gzip"):
        raise UnsupportedEncoding(f"Content-Encoding {encoding[:40]!r} is not supported. Use zstd, gzip or none.")
    packed = io.BytesIO(body)
    try:
        with zstd.ZstdFile(packed, options=ZSTD_OPTIONS) if encoding == "zstd" else gzip.open(packed) as stream:
            body = stream.read(MAX_BODY_BYTES + 1)
    except (zstd.ZstdError, zlib.error, OSError, EOFError) as error:
        raise BadRequest(f"The body is not valid {encoding}: {error}") from None
    _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise BodyTooLarge(f"The body is at least {size:,} bytes; the limit is {MAX_BODY_BYTES:,}, compressed or not.")
