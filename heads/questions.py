"""The one request type: a state and typed questions."""

import json
import math
import reprlib
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from turnout.heads.errors import BadRequest, InvalidRequest, Problem

MAX_NESTING = 64
MAX_SCORE_LEVELS = 10
MAX_PROBLEMS = 20

# Without a custom error, a bad value is reported three times, once for each member of the union.
Content = Annotated[
    str | dict[str, Any] | list[Any],
    GetPydanticSchema(
        lambda source, handler: {
            **handler(source),
            "custom_error_type": "content_type",
            "custom_error_message": "Input should be a string, an object or an array",
        }
    ),
]

# For a list or a dict. Listing a problem for each of 100,000 bad items takes seconds and hundreds of megabytes.
# pydantic's own `FailFast` does this for lists only.
FIRST_BAD_ITEM_ONLY = GetPydanticSchema(lambda source, handler: {**handler(source), "fail_fast": True})


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)


class Noul(Schema):
    """A yes/no question."""

    type: Literal["noul"]
    instructions: Content | None = None
    criteria: Annotated[dict[Literal["true", "false"], Content | None], FIRST_BAD_ITEM_ONLY] | None = None

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if self.instructions is None and not self.sides:
            raise PydanticCustomError("empty_noul", "A noul needs instructions, or a true or false criterion")
        return self

    @property
    def outcomes(self) -> list[str]:
        return ["false", "true"]

    @property
    def sides(self) -> dict[str, Any]:
        """The criteria that are given, as prompts word them."""
        given = self.criteria or {}
        return {
            word: side for word, side in (("Yes", given.get("true")), ("No", given.get("false"))) if side is not None
        }


class Choice(Schema):
    """One of several named options."""

    type: Literal["choice"]
    instructions: Content | None = None
    criteria: Annotated[dict[str, Content | None], FIRST_BAD_ITEM_ONLY] = Field(min_length=1)

    @property
    def outcomes(self) -> list[str]:
        """Sorted, so that the caller's order never reaches the model."""
        return sorted(self.criteria)


class Score(Schema):
    """A position on ordered levels, lowest first."""

    type: Literal["score"]
    instructions: Content | None = None
    criteria: Annotated[list[Content], FIRST_BAD_ITEM_ONLY] = Field(min_length=1, max_length=MAX_SCORE_LEVELS)

    @property
    def outcomes(self) -> list[str]:
        return [str(level) for level in range(len(self.criteria))]


# Logits and probabilities are always in the order of the question's `outcomes`.
Question = Annotated[Noul | Choice | Score, Field(discriminator="type")]


class Request(Schema):
    state: Content
    questions: Annotated[dict[Annotated[str, Field(min_length=1)], Question], FIRST_BAD_ITEM_ONLY] = Field(min_length=1)


S = TypeVar("S", bound=BaseModel)


def parse(schema: type[S], data: object) -> S:
    """Validate decoded JSON as a request, or as a schema that extends one."""
    _check_json([data], depth=0)
    _refuse_images(data)
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise InvalidRequest([_problem(details) for details in error.errors()[:MAX_PROBLEMS]]) from None


def as_text(content: Any) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def option_text(name: str, description: Any) -> str:
    return name if description in (None, "", name) else f"{name}: {as_text(description)}"


def _problem(details: ErrorDetails) -> Problem:
    got = "" if details["type"] == "missing" else f" (got {reprlib.repr(details['input'])})"
    return Problem(details["loc"], details["msg"][:300] + got, details["type"])


_ALWAYS_VALID = {str, int, bool, type(None)}


def _check_json(values: Any, depth: int) -> None:
    if depth > MAX_NESTING:
        raise BadRequest(f"The request is nested more than {MAX_NESTING} levels deep.")
    if _ALWAYS_VALID.issuperset(map(type, values)):
        return
    for value in values:
        if isinstance(value, dict | list | tuple):
            _check_json(value.values() if isinstance(value, dict) else value, depth + 1)
        elif isinstance(value, float):
            if not math.isfinite(value):
                raise BadRequest(f"The request holds the number {value}; numbers must be finite.")
        elif not isinstance(value, str | int | None):
            raise BadRequest(f"The request holds a {type(value).__name__}, which is not a JSON value.")


def _refuse_images(data: object) -> None:
    if not isinstance(data, dict):
        return
    if data.get("assets") is not None:
        raise BadRequest("assets: images are not supported; Turnout reads text and JSON only.")
    questions = data.get("questions")
    for name, question in questions.items() if isinstance(questions, dict) else ():
        if isinstance(question, dict) and question.get("type") == "box":
            raise BadRequest(f"questions.{str(name)[:80]}: box questions need an image, and images are not supported.")
