"""Files of cases."""

from collections.abc import Iterator
from pathlib import Path

from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import parse
from turnout.heads.textfiles import json_lines


def read_cases(path: Path) -> Iterator[Case]:
    """A case without an `id` gets its number in the file, counting from 1."""
    for number, (place, data) in enumerate(json_lines(path), 1):
        if not isinstance(data, dict):
            raise TurnoutError(f"{place}: each line must be one case, as a JSON object with a state and questions.")
        try:
            case = parse(Case, {"id": number} | {key: value for key, value in data.items() if value is not None})
        except TurnoutError as error:
            raise TurnoutError(f"{place}: {error}") from None
        yield case
