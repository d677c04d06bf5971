"""Reading users' text files, gzipped or not, with errors that name the file and line."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from pydantic_core import from_json

from turnout.heads.errors import TurnoutError

UTF_8 = "utf-8-sig"  # With or without a byte-order mark.


class WrongEncoding(TurnoutError):
    """A file's bytes are not text in the encoding that it was opened with."""


def check_is_file(path: Path) -> None:
    if not path.is_file():  # Files are read more than once, and a pipe would be empty the second time.
        raise TurnoutError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    check_is_file(path)
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as stream:
            yield stream
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise TurnoutError(f"{path} is not a whole gzip file: {error}") from None


@contextmanager
def open_text(path: Path, encoding: str = UTF_8) -> Iterator[TextIO]:
    with open_bytes(path) as raw:
        try:
            stream = io.TextIOWrapper(raw, encoding, newline="")
        except LookupError:
            raise TurnoutError(f"There is no text encoding named {encoding!r}. Names are like cp1251.") from None
        try:
            with stream:
                yield stream
        except UnicodeError as error:
            if encoding != UTF_8:
                raise WrongEncoding(f"{path} is not {encoding} text: {error}") from None
            raise WrongEncoding(
                f"{path} is not UTF-8 text. Save it as UTF-8, or name it .gz if it is gzipped."
            ) from None


def lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its `file:number`."""
    with open_text(path) as stream:
        for number, line in enumerate(stream, 1):
            if not line.isspace():
                yield f"{path}:{number}", line


def json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    for place, line in lines(path):
        try:
            value = from_json(line)
        except ValueError as error:
            raise TurnoutError(f"{place}: each line must be one whole JSON value, and this is not ({error}).") from None
        yield place, value
