"""The file of `--questions`: a JSON object of questions by name, as in a request."""

import json
from collections import Counter
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Question, Request, parse
from turnout.heads.textfiles import open_text


def read_questions(path: Path) -> dict[str, Question]:
    """The file may also be a whole request, whose other fields are then not read."""
    with open_text(path) as stream:
        text = stream.read()
    try:
        written = json.loads(text, object_pairs_hook=_without_repeats)
        match written:
            case {"questions": dict(inner)} if not isinstance(inner.get("type"), str):
                written = inner
        json.dumps(written, ensure_ascii=False).encode()  # Half of a surrogate pair could not be written later.
        questions = parse(Request, {"state": "", "questions": written}).questions
    except (ValueError, RecursionError) as error:
        raise TurnoutError(f"{path} is not a JSON object of questions: {error}") from None
    except TurnoutError as error:
        raise TurnoutError(f"{path}: {error}") from None
    for name, question in questions.items():
        # The file is edited by hand, and a misspelt `instructions` would leave a question with no wording.
        if unknown := written[name].keys() - type(question).model_fields.keys():
            raise TurnoutError(
                f"{path}: the question {name!r} has a field {min(unknown)!r}. "
                "Its fields are type, instructions and criteria."
            )
    return questions


def write_questions(questions: Mapping[str, Question], cases: Path) -> list[str]:
    """Writes them beside the file of cases, but never over a file that differs. Returns lines for the user."""
    written = {name: question.model_dump(exclude_unset=True) for name, question in questions.items()}
    content = (json.dumps(written, indent=2, ensure_ascii=False) + "\n").encode()
    stem = Path(cases.name.removesuffix(".gz")).stem
    usual = path = cases.with_name(f"{stem}.questions.json")
    numbers = count(2)
    while path.exists() and not (path.is_file() and path.read_bytes() == content):
        path = cases.with_name(f"{stem}.questions-{next(numbers)}.json")
    path.write_bytes(content)
    lines = [f"These questions are in {path}. To change them, edit it, and import again with --questions {path}"]
    if path != usual:
        lines.append(f"{usual} has other questions, and was neither used nor changed. To use it, pass --questions.")
    return lines


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, uses in Counter(name for name, _ in pairs).items():
        if uses > 1:
            raise ValueError(f"the name {name!r} is used twice")
    return dict(pairs)
