"""Removing what an image's file says beside its pixels, such as where, when and by whom a photo was taken.

Pillow writes a file only by encoding it again, which would change a photo's pixels. So JPEG, PNG and WebP files are
copied piece by piece. Only the pieces that are known to be needed are kept, since makers put their notes anywhere.
"""

import re
import zlib
from collections.abc import Iterator

from turnout.heads.images import limits
from turnout.heads.images.decoding import as_png, decode, orientation_as_exif, read_header

EXIF_PREFIX = b"Exif\0\0"

# Inside a scan, 0xFF is also followed by 0 (an escape), by 0xD0 to 0xD7 (a restart) or by 0xFF (padding).
JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
JPEG_START, JPEG_END, JPEG_EXIF, JPEG_COMMENT = b"\xff\xd8", b"\xff\xd9", b"\xff\xe1", b"\xff\xfe"
JPEG_COLOUR_NOTES = {b"\xff\xe0": b"JFIF", b"\xff\xe2": b"ICC_PROFILE", b"\xff\xee": b"Adobe"}  # How each one starts.

PNG_SIGNATURE_BYTES, PNG_HEADER_BYTES = 8, 33  # The header is the signature and the first chunk.
PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL", b"fdAT", b"IEND"}
PNG_COLOUR_CHUNKS = {b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"sBIT"}
PNG_ORIENTATION_CHUNKS = {b"eXIf", b"tEXt", b"zTXt", b"iTXt"}  # The three for text may hold EXIF or XMP.
ONE_PIXEL_PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010100000000376ef924"
    "0000000a49444154789c636800000082008177cd72b60000000049454e44ae426082"
)

WEBP_HEADER_BYTES = 12
WEBP_KEPT_CHUNKS = {b"VP8X", b"VP8 ", b"VP8L", b"ALPH", b"ANIM", b"ANMF", b"ICCP"}
WEBP_HAS_EXIF, WEBP_HAS_XMP = 0x08, 0x04  # Flags in the first byte of the chunk VP8X.


def without_metadata(data: bytes, place: str) -> bytes:
    """A file that decodes to the same upright pixels. Of its notes, only the orientation and the colours' are left.

    It is a PNG of those pixels unless `data` is a JPEG, PNG or WebP file, and is refused if that makes it too large.
    """
    match read_header(data, place).media_type:
        case "image/jpeg":
            bare = _bare_jpeg(data, orientation_as_exif(data, place))
        case "image/png":
            bare = _bare_png(data, place)
        case "image/webp":
            bare = _bare_webp(data, orientation_as_exif(data, place))
        case _:
            bare = as_png(decode(data, place).pixels)
    limits.check_bytes(place, len(bare))
    return bare


def _bare_jpeg(data: bytes, exif: bytes) -> bytes:
    """It stops at the end of the photo. Phones append previews and videos, which have notes of their own."""
    bare, position = bytearray(JPEG_START), len(JPEG_START)
    if exif:
        bare += JPEG_EXIF + (2 + len(exif)).to_bytes(2) + exif
    while found := JPEG_MARKER.search(data, position):
        marker, start = found.group(), found.start()
        bare += data[position:start]  # The coded pixels, if the last segment began a scan.
        if marker == JPEG_END:
            return bytes(bare + JPEG_END)
        position = found.end() + int.from_bytes(data[found.end() : found.end() + 2])  # The length counts itself.
        is_note = b"\xff\xe0" <= marker <= b"\xff\xef" or marker == JPEG_COMMENT
        if not is_note or (marker in JPEG_COLOUR_NOTES and data.startswith(JPEG_COLOUR_NOTES[marker], start + 4)):
            bare += data[start:position]
    return bytes(bare + data[position:])


def _bare_png(data: bytes, place: str) -> bytes:
    bare, notes = bytearray(data[:PNG_SIGNATURE_BYTES]), bytearray()
    for kind, chunk in _png_chunks(data):
        if kind in PNG_PIXEL_CHUNKS or kind in PNG_COLOUR_CHUNKS:
            bare += chunk
        elif kind in PNG_ORIENTATION_CHUNKS:
            notes += chunk
    # Pillow decodes a whole PNG to look for its orientation, so it is shown the notes on an image of one pixel.
    if notes and (exif := orientation_as_exif(_after_png_header(ONE_PIXEL_PNG, bytes(notes)), place)):
        content = exif.removeprefix(EXIF_PREFIX)
        chunk = len(content).to_bytes(4) + b"eXIf" + content + zlib.crc32(b"eXIf" + content).to_bytes(4)
        return _after_png_header(bytes(bare), chunk)
    return bytes(bare)


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each one's kind, and all of it: a length, the kind, the content and a checksum."""
    position, kind = PNG_SIGNATURE_BYTES, b""
    while position < len(data) and kind != b"IEND":
        size, kind = int.from_bytes(data[position : position + 4]), data[position + 4 : position + 8]
        yield kind, data[position : position + 12 + size]
        position += 12 + size


def _after_png_header(png: bytes, chunks: bytes) -> bytes:
    return png[:PNG_HEADER_BYTES] + chunks + png[PNG_HEADER_BYTES:]


def _bare_webp(data: bytes, exif: bytes) -> bytes:
    chunks, position = bytearray(), WEBP_HEADER_BYTES
    end = min(len(data), 8 + int.from_bytes(data[4:8], "little"))
    while position < end:
        kind, size = data[position : position + 4], int.from_bytes(data[position + 4 : position + 8], "little")
        if kind in WEBP_KEPT_CHUNKS:
            chunks += _webp_chunk(kind, data[position + 8 : position + 8 + size])
        position += 8 + size + size % 2
    if chunks.startswith(b"VP8X"):  # Only a file that starts with it can have notes.
        chunks[8] &= ~(WEBP_HAS_EXIF | WEBP_HAS_XMP)
        if exif:
            chunks[8] |= WEBP_HAS_EXIF
            chunks += _webp_chunk(b"EXIF", exif.removeprefix(EXIF_PREFIX))
    return _webp_chunk(b"RIFF", b"WEBP" + bytes(chunks))


def _webp_chunk(kind: bytes, content: bytes) -> bytes:
    return kind + len(content).to_bytes(4, "little") + content + bytes(len(content) % 2)
