"""What is wrong with a caller's JSON, in JSON's own terms and at a path that is in it."""

import json
import reprlib
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from turnout.heads.errors import Location, Problem

MAX_PROBLEMS = 20
MAX_KEYS_COMPARED, MAX_KEY_CHARACTERS = 20, 40

# By pydantic's type of error. Its other messages are plain already.
EXPECTED = {
    "dict_type": "an object",
    "model_type": "an object",
    "model_attributes_type": "an object",
    "list_type": "an array",
    "string_type": "a string",
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
}
ABOUT_THE_TYPE_FIELD = ("union_tag_not_found", "union_tag_invalid")


def problems_in(data: Any, error: ValidationError) -> list[Problem]:
    """A value that may be of several kinds fails as each. It is reported once, as the kind that it came nearest."""
    by_place: dict[Location, list[ErrorDetails]] = {}
    for details in error.errors()[:MAX_PROBLEMS]:
        by_place.setdefault(_place_in(data, details), []).append(details)
    outer_places = {place[:length] for place in by_place for length in range(len(place))}
    return [
        Problem(place, _message(failures), failures[0]["type"])
        for place, failures in by_place.items()
        if place not in outer_places
    ]


def misspelling_of(field: str, keys: Iterable[Any]) -> str | None:
    """The key that was probably meant to be `field`."""
    short = [key for key in islice(keys, MAX_KEYS_COMPARED) if isinstance(key, str) and len(key) <= MAX_KEY_CHARACTERS]
    by_lower_case = {key.lower(): key for key in short if key != field}
    close = get_close_matches(field.lower(), by_lower_case, n=1, cutoff=0.75)
    return by_lower_case[close[0]] if close else None


def _place_in(data: Any, details: ErrorDetails) -> Location:
    """pydantic's path also has a step for each kind of value that it tried, such as `score` in `a.score.criteria`."""
    steps, place, value = details["loc"], [], data
    is_inside_a_kind = False
    for number, step in enumerate(steps):
        is_missing = details["type"] == "missing" and number == len(steps) - 1
        if isinstance(value, dict) and step == value.get("type") and not is_inside_a_kind and not is_missing:
            is_inside_a_kind = True
        elif (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            place.append(step)
            value, is_inside_a_kind = value[step], False  # type: ignore[index]
        elif is_missing:
            place.append(step)
    return (*place, "type") if details["type"] in ABOUT_THE_TYPE_FIELD else tuple(place)


def _message(failures: list[ErrorDetails]) -> str:
    details = failures[0]
    kind, given, context = details["type"], details["input"], details.get("ctx", {})
    if kind == "union_tag_not_found":
        return "Field required" + _spelling_hint("type", given)
    if kind == "union_tag_invalid":
        return f"Input should be one of {context['expected_tags']} (got {_shown(given.get('type'))})"
    if kind == "missing":
        field = details["loc"][-1] if details["loc"] else None
        return details["msg"] + (_spelling_hint(field, given) if isinstance(field, str) else "")
    if kind == "empty_noul":
        return details["msg"] + (_spelling_hint("instructions", given) or _spelling_hint("criteria", given))
    if kind in ("too_short", "too_long") and (count := context.get("actual_length")) is not None:
        limit = f"at least {context['min_length']}" if kind == "too_short" else f"at most {context['max_length']}"
        return f"The number of items should be {limit}, not {count:,}"
    if all(each["type"] in EXPECTED for each in failures):
        message = "Input should be " + " or ".join(dict.fromkeys(EXPECTED[each["type"]] for each in failures))
    else:
        message = details["msg"][:300]
    if details["loc"][-1:] == ("[key]",):
        message = message.replace("Input", "This key", 1).replace("String", "This key", 1)
    return f"{message} (got {_shown(given)})"


def _spelling_hint(field: str, given: Any) -> str:
    misspelt = misspelling_of(field, given) if isinstance(given, dict) and field not in given else None
    return f". Is {misspelt!r} meant to be {field!r}?" if misspelt else ""


def _shown(value: Any) -> str:
    return json.dumps(value) if value is None or isinstance(value, bool) else reprlib.repr(value)
