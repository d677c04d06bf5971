"""Images as the files that callers send."""

import base64
import struct
import zlib
from io import BytesIO

from PIL import ExifTags, Image


def saved(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def in_base64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{in_base64(data)}"


def sideways(upright, kind="PNG", **options):
    """As a phone that is held upright saves a photo: on its side, with a note to turn it."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


def blank_png(width, height):
    """A whole and valid file of black pixels, which is tiny however large the image is."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = zlib.compress(bytes((1 + (width + 7) // 8) * height))
    header = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
