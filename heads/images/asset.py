"""An image as a request or a case gives it, which is cheap to hold because it is not decoded yet."""

import base64
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic_core import CoreSchema, core_schema

from turnout.heads.errors import BadRequest
from turnout.heads.images import limits
from turnout.heads.images.decoded import DecodedImage, Header


@dataclass(frozen=True)
class Asset:
    """`source` is the bytes of an image's file, or for a case, where that file is."""

    source: bytes | Path = field(repr=False)
    place: str = field(default="image", compare=False)  # Where the caller put it, for messages.
    # A server decodes ahead, off its event loop. Otherwise pixels are never kept, so that many cases fit in memory.
    decoded: DecodedImage | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.source, bytes):
            limits.check_bytes(self.place, len(self.source))

    def read_bytes(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        try:
            if not self.source.is_file():
                raise BadRequest(f"{self.place}: there is no such file.")
            limits.check_bytes(self.place, self.source.stat().st_size)
            return self.source.read_bytes()
        except OSError as error:
            raise BadRequest(f"{self.place}: {error.strerror}.") from None

    def header(self) -> Header:
        """It refuses a file that is not a still image within the limits."""
        if self.decoded:
            return Header(self.decoded.media_type, self.decoded.pixels.width * self.decoded.pixels.height)
        from turnout.heads.images.decoding import read_header

        return read_header(self.read_bytes(), self.place)

    def decode(self) -> DecodedImage:
        from turnout.heads.images.decoding import decode

        return self.decoded or decode(self.read_bytes(), self.place)

    @cached_property
    def digest(self) -> bytes:
        """That of its pixels, which are decoded for it once and not kept."""
        return self.decode().digest

    def as_json(self) -> dict[str, str]:
        """As a file of cases has it. `path` is absolute."""
        return {"path": str(self.source)} if isinstance(self.source, Path) else self.as_inline_json()

    def as_inline_json(self) -> dict[str, str]:
        """As a request has it, with the bytes of its file."""
        image_format = self.header().media_type.removeprefix("image/")
        return {"format": image_format, "data_base64": base64.b64encode(self.read_bytes()).decode()}

    def as_data_url(self) -> str:
        return f"data:{self.header().media_type};base64,{base64.b64encode(self.read_bytes()).decode()}"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        """`parse` has made the instances by the time that pydantic sees them."""
        serialization = core_schema.plain_serializer_function_ser_schema(cls.as_json)
        return core_schema.is_instance_schema(cls, serialization=serialization)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: CoreSchema, handler: Any) -> dict[str, Any]:
        text = {"type": "string"}
        return {
            "description": "An image: a data URL, bare base64, `{url}` with a data URL, or `{format, data_base64}`.",
            "anyOf": [text, {"type": "object", "properties": {"url": text, "format": text, "data_base64": text}}],
        }
