"""What is probably a mistake in a request that is answered all the same, as the hosted APIs would answer it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from turnout.heads.questions.problems import misspelling_of

MAX_REMARKS, MAX_QUESTIONS_EXAMINED, MAX_PLACE_CHARACTERS = 5, 10, 100


@dataclass(frozen=True)
class Remark:
    place: str  # It is the caller's text, so it goes back to the caller and never to the log.
    message: str

    def __str__(self) -> str:
        return f"{self.place[:MAX_PLACE_CHARACTERS]}: {self.message}"


def ignored_fields(questions: Mapping[Any, Mapping[str, Any]], fields: frozenset[str]) -> Iterator[Remark]:
    """Unknown fields that seem to stand for one of `fields` which their question lacks."""
    with_unknown_fields = ((name, asked) for name, asked in questions.items() if not fields.issuperset(asked))
    for name, asked in islice(with_unknown_fields, MAX_QUESTIONS_EXAMINED):
        unknown = [key for key in asked if key not in fields]
        misspelt = {key: field for field in sorted(fields - asked.keys()) if (key := misspelling_of(field, unknown))}
        for key, field in misspelt.items():
            yield Remark(f"questions.{name}.{key}", f"This field is ignored. Is it meant to be '{field}'?")
        if not misspelt and asked.get("instructions") is None:
            yield Remark(
                f"questions.{name}.{unknown[0]}", "This field is ignored, and the question has no 'instructions'."
            )


def repeated_key(where: str) -> Remark:
    return Remark(where, "An object has this key more than once, and only its last value is read.")


def repeated_name(place: int) -> Remark:
    message = "Another question has this name too. Both are answered, but metrics and feedback go by their places."
    return Remark(f"questions.{place}.name", message)
