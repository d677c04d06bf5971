"""Decompressing a body, in time and memory that are bounded whatever it holds."""

import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from turnout.heads.errors import BadRequest
from turnout.server.errors import UnsupportedEncoding

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Both formats allow one frame after another. The libraries' file readers take seconds over a million empty ones.
MAX_FRAMES = 4096
SLICE_BYTES = 64 << 10  # What follows a frame is copied, so the input is given a little at a time.
ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}  # 8 MiB.
GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS

DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": partial(zstd.ZstdDecompressor, options=ZSTD_OPTIONS),
    "gzip": partial(zlib.decompressobj, GZIP_WINDOW_BITS),
    "x-gzip": partial(zlib.decompressobj, GZIP_WINDOW_BITS),
}


def decompress(packed: bytes, encoding: str, max_bytes: int) -> bytes:
    """It stops early, and returns more than `max_bytes`, if there is more."""
    if encoding in ("", "identity"):
        return packed
    if encoding not in DECOMPRESSORS:
        raise UnsupportedEncoding(f"Content-Encoding {encoding[:40]!r} is not supported. Use zstd, gzip or none.")
    pieces, room, position = [], max_bytes + 1, 0
    for _ in range(MAX_FRAMES):
        frame = DECOMPRESSORS[encoding]()
        while room and not frame.eof:
            if not (given := packed[position : position + SLICE_BYTES]):
                raise BadRequest(f"The body is not valid {encoding}: it ends in the middle of a frame.")
            try:
                pieces.append(frame.decompress(given, room))
            except (zstd.ZstdError, zlib.error) as error:
                raise BadRequest(f"The body is not valid {encoding}: {error}") from None
            room -= len(pieces[-1])
            position += len(given) - len(frame.unused_data)
        if not room or position == len(packed):
            return b"".join(pieces)
    raise BadRequest(f"The body has more than {MAX_FRAMES:,} {encoding} frames. Compress it in one piece.")
