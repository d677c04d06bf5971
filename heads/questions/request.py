"""The one request type: a state and typed questions."""

import math
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from turnout.heads.errors import BadRequest, InvalidRequest
from turnout.heads.questions.base import QuestionType
from turnout.heads.questions.choice import Choice
from turnout.heads.questions.content import FIRST_BAD_ITEM_ONLY, Content, Schema
from turnout.heads.questions.noul import Noul
from turnout.heads.questions.problems import problems_in
from turnout.heads.questions.score import Score

MAX_NESTING = 64

Question = Annotated[Noul | Choice | Score, Field(discriminator="type")]
QUESTION_TYPES: dict[str, type[QuestionType]] = {"noul": Noul, "choice": Choice, "score": Score}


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
        raise InvalidRequest(problems_in(data, error)) from None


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
