"""The JSON records of a trace file, whether it is JSON Lines or one document."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from turnout.heads.errors import TurnoutError
from turnout.heads.textfiles import lines, open_text
from turnout.training.importing.summary import Skips

Record = tuple[str, Any]  # Its place in the file, for messages, and its value.


def read_records(path: Path, skips: Skips) -> Iterator[Record]:
    if _is_one_document(path):
        with open_text(path) as stream:
            try:
                yield from _records_in(str(path), from_json(stream.read()))
                return
            except UnicodeDecodeError:
                raise
            except ValueError as error:
                raise TurnoutError(
                    f"{path} is not JSON: {error}. A table needs a name ending in .csv or .tsv."
                ) from None
    for place, line in lines(path):
        try:
            value = from_json(line)
        except ValueError:
            skips.add("lines that are not JSON", place)
        else:
            yield from _records_in(place, value)


@contextmanager
def skip_if_malformed(place: str, skips: Skips) -> Iterator[None]:
    """A record of the wrong shape is reported, and the rest of the file is still read."""
    try:
        yield
    except (KeyError, IndexError, TypeError, AttributeError, ValueError) as error:
        cause = (
            f"{str(error)[:30]} is missing or unknown" if isinstance(error, KeyError) else "a field has the wrong type"
        )
        skips.add(f"records that cannot be read ({cause})", place)


def _is_one_document(path: Path) -> bool:
    _, first = next(lines(path), ("", "{}"))
    first = first.strip()
    if {".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes)):
        return first in ("[", "{")  # Any other first line that is not JSON is just a bad line.
    try:
        from_json(first)
    except ValueError:
        return True
    return False


def _records_in(place: str, value: Any) -> Iterator[Record]:
    """A list holds several records, unless it is the messages of one conversation."""
    if not isinstance(value, list):
        yield place, value
    elif value and all(isinstance(item, dict) and ("role" in item or "call_id" in item) for item in value):
        yield place, {"messages": value}
    else:
        for index, item in enumerate(value):
            yield from _records_in(f"{place}[{index}]", item)
