"""An image once it has been read."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # A request without images must not wait for Pillow.
    from PIL.Image import Image


@dataclass(frozen=True)
class Header:
    """What the start of an image's file says. Reading it decodes no pixel."""

    media_type: str  # Decided by the bytes, whatever the caller called them.
    pixel_count: int


@dataclass(frozen=True)
class DecodedImage:
    """Two are equal if they have the same size and pixels, whatever files they came from."""

    # RGB and upright, as a viewer shows the image. Requests share it, so it must never be changed in place.
    pixels: "Image" = field(compare=False, repr=False)
    digest: bytes  # SHA-256 of the size and the pixels. Any key that names a request must hold it.
    data: bytes = field(compare=False, repr=False)  # The file as it was sent.
    media_type: str = field(compare=False)  # That file's.


@dataclass(frozen=True)
class RequestImage:
    """One of a request's images, and how the request uses it."""

    image: DecodedImage
    reference: str | None  # The text that stands for it. None for one from the `images` list, which precedes the state.
    is_shared: bool  # Whether all questions see it. If not, only those whose own text has its reference do.
