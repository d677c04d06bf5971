"""How large a request's images may be. All of these are checked before any pixel is decoded."""

from turnout.heads.errors import ImageTooLarge

MAX_IMAGES = 32
MAX_IMAGE_BYTES = 20 << 20
MAX_SIDE_PIXELS = 32_768
MAX_IMAGE_PIXELS = 52_000_000  # Room for a phone's 50-megapixel photo. A decoded pixel takes four bytes.
MAX_REQUEST_PIXELS = 100_000_000
MAX_REFERENCE_BYTES = 1024
MAX_REFERENCE_USES = 65_536  # As many as a request may have tokens.


def check_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise ImageTooLarge(f"The request has at least {count:,} images; the limit is {MAX_IMAGES}.")


def check_bytes(place: str, size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ImageTooLarge(f"{place}: the image is {size:,} bytes; the limit is {MAX_IMAGE_BYTES:,}. Scale it down.")


def check_size(place: str, width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS or max(width, height) > MAX_SIDE_PIXELS:
        raise too_many_pixels(place, f"{width:,} by {height:,} pixels")


def too_many_pixels(place: str, size: str) -> ImageTooLarge:
    return ImageTooLarge(
        f"{place}: the image is {size}; the limit is {MAX_IMAGE_PIXELS:,} pixels, and {MAX_SIDE_PIXELS:,} on a side. "
        "Scale it down."
    )


def check_request_pixels(pixels: int) -> None:
    if pixels > MAX_REQUEST_PIXELS:
        raise ImageTooLarge(
            f"The request's images come to {pixels:,} pixels; the limit is {MAX_REQUEST_PIXELS:,}. "
            "Scale them down, or send fewer."
        )
