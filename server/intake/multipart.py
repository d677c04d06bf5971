"""A `multipart/form-data` body, as TypeSafe's SDKs send images: a part for the JSON, and one for each image."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from turnout.heads.errors import BadRequest
from turnout.heads.images.limits import check_count
from turnout.server.errors import BodyTooLarge

REQUEST_PART = "request"


def is_multipart(headers: Mapping[str, str]) -> bool:
    return headers.get("content-type", "").lower().startswith("multipart/")


def read_parts(body: bytes, headers: Mapping[str, str]) -> tuple[bytes, dict[str, bytes]]:
    """The request's JSON, and the other parts by name."""
    boundary = parse_options_header(headers["content-type"])[1].get(b"boundary")
    if not boundary:
        raise BadRequest("The Content-Type of a multipart body must name its boundary.")
    reader = _PartReader()
    try:
        reader.read(body, boundary)
    except FormParserError:  # Its message may quote the body.
        raise BadRequest("The multipart body is malformed.") from None
    if not reader.has_ended:
        raise BadRequest("The multipart body ends before its closing boundary.")
    if REQUEST_PART not in reader.parts:
        raise BadRequest(f"A multipart body needs a part named `{REQUEST_PART}`, which holds the JSON.")
    return reader.parts.pop(REQUEST_PART), reader.parts


def with_parts(data: Any, parts: Mapping[str, bytes], max_bytes: int) -> Any:
    """The request's JSON, with a part's bytes in the place of each asset that names one."""
    assets = data.get("assets") if isinstance(data, dict) else None
    filled, used = {}, set()
    for reference, asset in assets.items() if isinstance(assets, dict) else ():
        match asset:
            case {"part": str(name)} if name in parts:
                filled[reference] = parts[name]
                used.add(name)
    # A part is sent once, but an upstream gets it in base64 for each asset that names it.
    if (size := sum(map(len, filled.values()))) > max_bytes:
        raise BodyTooLarge(
            f"The assets come to {size:,} bytes, since several name the same part; the limit is {max_bytes:,}. "
            "Give each image one reference, and use that as often as you need."
        )
    if unused := sorted(parts.keys() - used):
        raise BadRequest(f'No asset names the part {unused[0][:80]!r}. Add {{"part": NAME}} for it to `assets`.')
    return data | {"assets": data["assets"] | filled} if filled else data


@dataclass
class _Part:
    header_name: bytearray = field(default_factory=bytearray)
    header_value: bytearray = field(default_factory=bytearray)
    name: str | None = None
    content: bytearray = field(default_factory=bytearray)


class _PartReader:
    """Collects in memory what the library's parser finds. Its own readers of forms put large parts on the disk."""

    def __init__(self) -> None:
        self.parts: dict[str, bytes] = {}
        self.has_ended = False
        self._part = _Part()

    def read(self, body: bytes, boundary: bytes) -> None:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._part.header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._part.header_value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_data": lambda data, start, end: self._part.content.extend(memoryview(data)[start:end]),
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )
        parser.write(body)

    def _end_header(self) -> None:
        part = self._part
        if part.header_name.lower() == b"content-disposition":
            name = parse_options_header(bytes(part.header_value))[1].get(b"name")
            part.name = name.decode(errors="replace") if name else None
        part.header_name.clear()
        part.header_value.clear()

    def _end_part(self) -> None:
        name = self._part.name
        if name is None or name in self.parts:
            raise BadRequest("Each part of a multipart body needs a name of its own.")
        self.parts[name] = bytes(self._part.content)
        self._part = _Part()
        check_count(len(self.parts.keys() - {REQUEST_PART}))

    def _end(self) -> None:
        self.has_ended = True
