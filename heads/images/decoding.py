"""From the bytes of a file to the pixels that a person would see. This is the only module that imports Pillow."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from io import BytesIO

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from turnout.heads.errors import BadRequest, OutOfMemory, TurnoutError
from turnout.heads.images import limits
from turnout.heads.images.decoded import DecodedImage, Header

# Pillow knows dozens more, and hands some of them to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
SEND_INSTEAD = "Send PNG, JPEG, WebP, GIF, BMP, TIFF or AVIF."
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
PIXELS_HASHED_AT_ONCE = 1 << 20


def read_header(data: bytes, place: str) -> Header:
    with _opened(data, place) as image:
        return Header(_media_type(image), image.width * image.height)


def decode(data: bytes, place: str) -> DecodedImage:
    with _opened(data, place) as image:
        media_type = _media_type(image)
        ImageOps.exif_transpose(image, in_place=True)
        pixels = _as_rgb(image, place)
        pixels.info = {}  # So that nothing further on rotates it again, or copies where a photo was taken.
        return DecodedImage(pixels, _digest(pixels), data, media_type)


def is_rotated(data: bytes, place: str) -> bool:
    """Whether the file says that its pixels must be turned or mirrored. A PNG file has to be decoded to find out."""
    return bool(orientation_as_exif(data, place))


def orientation_as_exif(data: bytes, place: str) -> bytes:
    """EXIF data that says only how the file's pixels must be turned or mirrored. Empty if they are upright."""
    with _opened(data, place) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if orientation not in range(2, 9):
        return b""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = int(orientation)
    return exif.tobytes()


def upright_file(data: bytes, place: str) -> bytes:
    """The same image in a file that needs no turning."""
    image = decode(data, place)
    return _in_like_format(image, image.pixels)


def small_copy(image: DecodedImage, max_side: int) -> bytes:
    is_small = max(image.pixels.size) <= max_side
    scale = max_side / max(image.pixels.size)
    width, height = (max(1, round(side * scale)) for side in image.pixels.size)
    return _in_like_format(image, image.pixels if is_small else image.pixels.resize((width, height), reducing_gap=2))


def _in_like_format(original: DecodedImage, pixels: Image.Image) -> bytes:
    """A photo stays a JPEG, since a PNG would be far larger."""
    if original.media_type != "image/jpeg":
        return as_png(pixels)
    file = BytesIO()
    pixels.save(file, "JPEG", quality=95)
    return file.getvalue()


def as_png(pixels: Image.Image) -> bytes:
    file = BytesIO()
    upright = ImageOps.exif_transpose(pixels)
    (upright.convert("RGB") if upright.mode in ("CMYK", "YCbCr") else upright).save(file, "PNG", compress_level=1)
    return file.getvalue()


@contextmanager
def _opened(data: bytes, place: str) -> Iterator[Image.Image]:
    """An image that is within the limits, and not decoded yet. Any failure inside the block becomes a refusal."""
    try:
        image = Image.open(BytesIO(data), formats=FORMATS)
        limits.check_size(place, image.width, image.height)
        # A phone's JPEG may have a preview or a depth map after the photo, which Pillow counts as frames.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise BadRequest(f"{place}: this {image.format} file has several frames or pages. Send one still image.")
        yield image
    except TurnoutError:
        raise
    except Image.DecompressionBombError:
        raise limits.too_many_pixels(place, "far too large") from None
    except UnidentifiedImageError:
        raise BadRequest(f"{place}: {_what_it_is(data)} {SEND_INSTEAD}") from None
    except MemoryError:
        raise OutOfMemory(f"{place}: there is not enough memory to decode this image. Scale it down.") from None
    except Exception:  # Pillow's decoders raise many kinds, and some of their messages quote the file's bytes.
        raise BadRequest(f"{place}: the image is damaged or cut short, and cannot be decoded.") from None


def _what_it_is(data: bytes) -> str:
    if not data:
        return "the image is empty."
    if data[4:8] == b"ftyp" and data[8:12] in HEIC_BRANDS:
        return "this is a HEIC photo, as iPhones save them, and Turnout cannot decode HEIC."
    if data.startswith(b"%PDF"):
        return "this is a PDF, so its page must be rendered as an image first."
    if b"<svg" in data[:1024]:
        return "this is an SVG drawing, so it must be rendered as pixels first."
    return "these bytes are damaged, or are not an image of a known format."


def _media_type(image: Image.Image) -> str:
    return "image/jpeg" if image.format == "MPO" else f"image/{str(image.format).lower()}"


def _as_rgb(image: Image.Image, place: str) -> Image.Image:
    if image.mode in ("I", "F"):
        raise BadRequest(f"{place}: the image has 32-bit or signed samples, with no set range. Save it with 8 or 16.")
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips at 255, which turns nearly all of such an image white.
        return image.convert("I").point(lambda value: value / 257 + 0.5).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")  # Even from RGB: the copy holds neither the file's decoder nor its notes.
    # Dropping the alpha channel would show whatever colour the hidden pixels have, which is usually black.
    with_alpha = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(with_alpha, mask=with_alpha)
    return page


def _digest(pixels: Image.Image) -> bytes:
    """It goes strip by strip, so that a large image is never copied whole."""
    digest = sha256(f"{pixels.width}x{pixels.height}\n".encode())
    rows = PIXELS_HASHED_AT_ONCE // pixels.width
    for top in range(0, pixels.height, rows):
        digest.update(pixels.crop((0, top, pixels.width, min(top + rows, pixels.height))).tobytes())
    return digest.digest()
