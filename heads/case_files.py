"""Reading and writing files of cases. docs/formats.md describes them.

A long list of options is not written on every line. A line that has it in full gives it a key in `question_keys`, and
other lines say `{"same_as": KEY}` in the question's place. The key is a digest of the question, so it means the same in
every file, and the order of the lines does not matter.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from pydantic_core import to_json

from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Question, parse
from turnout.heads.textfiles import json_lines

# A line states the first format that has all that it uses, so that an older release refuses what it would misread.
WITH_SAME_AS, WITH_IMAGES = 2, 3
CASE_FORMAT = WITH_IMAGES
MIN_SHARED_BYTES = 1000
# A shared question is written in full again after this many times its own size. That adds a tenth to the file, and
# lets any large part of it stand alone.
RESTATE_AFTER = 10
REMEMBERED_QUESTIONS = 256  # By the writer and the reader alike, so that memory stays level.
# Takes a shared question's place while the rest of its case is checked.
_STAND_IN = {"type": "noul", "instructions": ""}


class CaseEncoder:
    """Makes the lines of one file of cases, in order."""

    def __init__(self, share_questions: bool = True) -> None:
        self._share_questions = share_questions
        self._bytes_written = 0
        self._restate_at: MutableMapping[str, int] = LRUCache(REMEMBERED_QUESTIONS)  # A position, by key.
        self._last_choice: tuple[Any, str, int] = (None, "", 0)  # The question itself, its key and its size.

    def line(self, case: Mapping[str, Any]) -> bytes:
        """`case` holds JSON values. Its questions must not be changed afterwards."""
        fields = self._with_shared_questions(case) if self._share_questions else case
        if case.get("images") or case.get("assets"):
            fields = {**fields, "case_format": WITH_IMAGES}
        line = to_json(fields) + b"\n"
        self._bytes_written += len(line)
        return line

    def _with_shared_questions(self, case: Mapping[str, Any]) -> dict[str, Any]:
        keys, references = {}, {}
        for name, question in case["questions"].items():
            key, size = self._key_and_size(question) if question["type"] == "choice" else ("", 0)
            if size < MIN_SHARED_BYTES:
                continue
            if self._bytes_written < self._restate_at.get(key, 0):
                references[name] = {"same_as": key}
            else:
                keys[name] = key
                self._restate_at[key] = self._bytes_written + RESTATE_AFTER * size
        fields = dict(case)
        if keys:
            fields["question_keys"] = keys
        if references:
            fields |= {"questions": case["questions"] | references, "case_format": WITH_SAME_AS}
        return fields

    def _key_and_size(self, question: Mapping[str, Any]) -> tuple[str, int]:
        """Successive cases mostly hold the very same object."""
        if question is not self._last_choice[0]:
            text = to_json(question)
            self._last_choice = question, blake2b(text, digest_size=8).hexdigest(), len(text)
        return self._last_choice[1:]


def read_cases(path: Path) -> Iterator[Case]:
    """Cases that share a question share one object. A case without an `id` gets its number in the file, from 1.

    An image's `path` starts from the file's folder. No image is opened here.
    """
    shared = _SharedQuestions(path)
    for number, (place, data) in enumerate(json_lines(path), 1):
        if not isinstance(data, dict):
            raise TurnoutError(f"{place}: each line must be one case, as a JSON object with a state and questions.")
        if data.get("case_format") not in (None, *range(1, CASE_FORMAT + 1)):
            raise TurnoutError(
                f"{place} has case format {data['case_format']!r}; this Turnout reads up to {CASE_FORMAT}. Upgrade it."
            )
        fields = {"id": number} | {key: value for key, value in data.items() if value is not None}
        questions = shared.questions_of(place, data)
        if questions and "assets" in data:  # A shared question may hold a reference, so no stand-in will do.
            written = {name: question.model_dump(exclude_unset=True) for name, question in questions.items()}
            fields["questions"], questions = data["questions"] | written, {}
        if not questions:
            yield _parse_case(place, fields, path.parent)
            continue
        fields["questions"] = data["questions"] | dict.fromkeys(questions, _STAND_IN)
        case = _parse_case(place, fields, path.parent)
        yield case.model_copy(update={"questions": case.questions | questions})


@dataclass(frozen=True)
class _Definition:
    place: str
    written: Any  # The question's JSON value.
    question: Question


class _SharedQuestions:
    """The questions that have keys in one file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._by_key: MutableMapping[str, _Definition] = LRUCache(REMEMBERED_QUESTIONS)

    def questions_of(self, place: str, data: dict[str, Any]) -> dict[str, Question]:
        """By name, those of a line's questions that have a key or refer to one."""
        if not isinstance(data.get("questions"), dict):
            return {}
        found = self._define(place, data)
        for name, question in data["questions"].items():
            if isinstance(question, dict) and "same_as" in question and "type" not in question:
                found[name] = self._look_up(place, name, question)
        return found

    def _define(self, place: str, data: Any) -> dict[str, Question]:
        match data:
            case {"question_keys": dict(keys), "questions": dict(questions)}:
                named = [name for name, key in keys.items() if isinstance(key, str) and name in questions]
                return {name: self._remember(place, name, keys[name], questions[name]) for name in named}
        return {}

    def _remember(self, place: str, name: str, key: str, written: Any) -> Question:
        if key not in self._by_key:
            question = _parse_case(place, {"id": 0, "state": "", "questions": {name: written}}).questions[name]
            self._by_key[key] = _Definition(place, written, question)
        known = self._by_key[key]
        if known.written != written:
            raise TurnoutError(
                f"{place}: the question {name!r} has the same key as a different one at {known.place}, so the lines "
                "that refer to it could mean either. Make the same edit on every line that has it in full."
            )
        return known.question

    def _look_up(self, place: str, name: str, reference: dict[str, Any]) -> Question:
        key = reference["same_as"]
        if not isinstance(key, str) or len(reference) > 1:
            raise TurnoutError(f"{place}: questions.{name}: `same_as` takes a key, and no other field beside it.")
        if key not in self._by_key and isinstance(self._by_key, LRUCache):
            # The lines were shuffled or cut, so the question may be anywhere. The file is searched once, for all.
            self._by_key = dict(self._by_key)
            for other_place, data in json_lines(self._path):
                self._define(other_place, data)
        if key not in self._by_key:
            raise TurnoutError(
                f"{place}: the question {name!r} refers to a line that is not in this file: one with {key} in its "
                "`question_keys`. Add such a line from the whole file, or run `turnout import` with "
                "--repeat-questions, which makes every line stand alone."
            )
        return self._by_key[key].question


def _parse_case(place: str, fields: dict[str, Any], image_folder: Path | None = None) -> Case:
    try:
        return parse(Case, fields, image_folder)
    except TurnoutError as error:
        raise TurnoutError(f"{place}: {error}") from None
