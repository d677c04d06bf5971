"""Reading a request's body: the wait for it, its size, and its JSON."""

import asyncio
import re
from collections.abc import Callable, Mapping
from typing import Any

from jiter import from_json
from starlette.requests import Request

from turnout.heads.errors import BadRequest, InvalidRequest, Problem, TooManyTokens, TurnoutError
from turnout.heads.questions import MAX_NESTING
from turnout.server.errors import BodyTooLarge, BodyTooSlow, Disconnected
from turnout.server.intake.compression import decompress
from turnout.server.intake.multipart import is_multipart, read_parts, with_parts

MAX_BODY_BYTES = 32 << 20
LARGE_BODY_BYTES = 512 << 10  # About twice the text that the limit on tokens allows.
MIN_BYTES_PER_S = 1024
# Parsing holds the interpreter's lock, and so the event loop, for a time that grows with the number of values.
# This allows 16 bytes for each token that a request may have; the wordiest dialect needs about half of that.
MAX_STRUCTURE_BYTES = 1 << 20
SLICE_BYTES = 128 << 10  # Other threads can run between slices.
NO_MULTIPART_HERE = "This route takes no multipart body. Send JSON."
REPEATED_KEY = re.compile("Detected duplicate key (?P<key>.*) (?P<position>at line .*)", re.DOTALL)


async def receive(request: Request, timeout_s: float, keep: Callable[[bytes], None]) -> None:
    """Pass each chunk of the body to `keep`.

    The caller starts with `timeout_s` in hand, and earns a second for each `MIN_BYTES_PER_S` that it sends. It never
    has more than `timeout_s` in hand, so a fast start does not pay for a long stall.
    """
    _check_size(int(request.headers.get("content-length", 0)))
    now = asyncio.get_running_loop().time
    size, deadline, more = 0, now() + timeout_s, True
    while more:
        try:
            async with asyncio.timeout_at(deadline):
                message = await request.receive()
        except TimeoutError:
            raise BodyTooSlow(
                f"The body stalled after {size:,} bytes. It must arrive at {MIN_BYTES_PER_S:,} bytes a second or more, "
                f"with no pause of {timeout_s:g} seconds."
            ) from None
        if message["type"] == "http.disconnect":
            raise Disconnected("The caller left before it had sent the body.")
        chunk, more = message.get("body", b""), message.get("more_body", False)
        size += len(chunk)
        _check_size(size)
        keep(chunk)
        deadline = min(deadline + len(chunk) / MIN_BYTES_PER_S, now() + timeout_s)


def is_large(body: bytes, headers: Mapping[str, str]) -> bool:
    """Whether it is large before or after decompression. This check is quick enough for the event loop."""
    if len(body) > LARGE_BODY_BYTES:
        return True
    try:
        return len(decompress(body, _encoding(headers), LARGE_BODY_BYTES)) > LARGE_BODY_BYTES
    except TurnoutError:  # `unpack` will raise it again, and the caller hears of it then.
        return False


def decode(body: bytes, headers: Mapping[str, str]) -> Any:
    if is_multipart(headers):
        raise BadRequest(NO_MULTIPART_HERE)
    data, _ = read_json(unpack(body, headers))
    return data


def unpack(body: bytes, headers: Mapping[str, str]) -> bytes:
    body = decompress(body, _encoding(headers), MAX_BODY_BYTES)
    _check_size(len(body))
    return body


def read_request(body: bytes, headers: Mapping[str, str], takes_multipart: bool) -> tuple[Any, str | None]:
    """As `read_json`, for a body that may also have images in parts of their own."""
    if not is_multipart(headers):
        return read_json(body)
    if not takes_multipart:
        raise BadRequest(NO_MULTIPART_HERE)
    json, parts = read_parts(body, headers)
    data, repeated = read_json(json)
    return with_parts(data, parts, MAX_BODY_BYTES), repeated


def read_json(body: bytes) -> tuple[Any, str | None]:
    """The value, and the first key that an object has twice, with its position. Such a key's last value is read."""
    if len(body) > MAX_STRUCTURE_BYTES and structure_exceeds(body, MAX_STRUCTURE_BYTES):
        # The state is all but always the cause, and applications shorten theirs when they see this kind of error.
        raise TooManyTokens(
            f"The body holds too many values: its JSON is over {MAX_STRUCTURE_BYTES:,} bytes without its spaces "
            "and the text inside its strings. Send a smaller state, or fewer questions or options."
        )
    try:
        return from_json(body, catch_duplicate_keys=True), None
    except ValueError as error:
        repeated = REPEATED_KEY.fullmatch(str(error))
        if not repeated:
            raise _why_unreadable(body, error) from None
    try:
        return from_json(body), f"{repeated['key'][:50]} {repeated['position']}"
    except ValueError as error:
        raise _why_unreadable(body, error) from None


def structure_exceeds(json: bytes, max_bytes: int) -> bool:
    """Whether it is longer than that with every string emptied and no whitespace. Nothing is parsed."""
    size, in_string, open_escape = 0, False, b""
    for start in range(0, len(json), SLICE_BYTES):
        piece = (open_escape + json[start : start + SLICE_BYTES]).replace(b"\\\\", b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        # With the escaped ones gone, every quotation mark opens or closes a string.
        runs = piece.replace(b'\\"', b"").split(b'"')
        quotation_marks = len(runs) - 1
        outside = runs[1::2] if in_string else runs[::2]
        size += quotation_marks + len(b"".join(outside).translate(None, delete=b" \t\r\n"))
        if size > max_bytes:
            return True
        if quotation_marks % 2:
            in_string = not in_string
    return False


def _why_unreadable(body: bytes, parser_error: ValueError) -> TurnoutError:
    try:
        text = body.decode()
    except UnicodeDecodeError as error:
        return BadRequest(f"The body is not UTF-8: {error.reason} at byte {error.start}.")
    if text.startswith("\ufeff"):
        return BadRequest("The body starts with a byte order mark. Send UTF-8 without one.")
    if "recursion limit" in str(parser_error):
        return BadRequest(f"The request is nested more than {MAX_NESTING} levels deep.")
    return InvalidRequest([Problem((), f"The body is not JSON: {parser_error}", "json_invalid")])


def _encoding(headers: Mapping[str, str]) -> str:
    return headers.get("content-encoding", "").strip().lower()


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise BodyTooLarge(f"The body is at least {size:,} bytes; the limit is {MAX_BODY_BYTES:,}, compressed or not.")
