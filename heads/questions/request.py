"""The one request type: a state, typed questions, and any images."""

import math
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError

from turnout.heads.errors import BadRequest, InvalidRequest
from turnout.heads.images import Asset, RequestImage, references_in, replace_references
from turnout.heads.images.forms import read_image_fields
from turnout.heads.images.limits import check_request_pixels
from turnout.heads.questions.base import QuestionType
from turnout.heads.questions.box import Box
from turnout.heads.questions.choice import Choice
from turnout.heads.questions.content import FIRST_BAD_ITEM_ONLY, Content, Schema
from turnout.heads.questions.noul import Noul
from turnout.heads.questions.problems import problems_in
from turnout.heads.questions.score import Score

MAX_NESTING = 64
IMAGE_FIELDS = ("assets", "images")
WORDING_FIELDS = {"instructions", "criteria"}

Question = Annotated[Noul | Choice | Score | Box, Field(discriminator="type")]
QUESTION_TYPES: dict[str, type[QuestionType]] = {"noul": Noul, "choice": Choice, "score": Score, "box": Box}


class Request(Schema):
    state: Content
    questions: Annotated[dict[Annotated[str, Field(min_length=1)], Question], FIRST_BAD_ITEM_ONLY] = Field(min_length=1)
    # Empty ones are never written out, so that a request without images has the same JSON and digests as ever.
    assets: dict[str, Asset] = Field(
        default_factory=dict,
        exclude_if=not_,
        description="Images by reference. Each is seen where the state or a question has the text of its reference.",
    )
    images: list[Asset] = Field(default_factory=list, exclude_if=not_, description="Images that precede the state.")

    @property
    def has_images(self) -> bool:
        return bool(self.assets or self.images)

    def read_images(self) -> list[RequestImage]:
        """The `images` list, then the state's assets, then the questions' own, each once and in order of first use.

        Every call decodes them, unless a server has done that already.
        """
        shared, questions_own = self._used_references()
        used = [(None, asset) for asset in self.images] + [(name, self.assets[name]) for name in shared + questions_own]
        check_request_pixels(sum(asset.header().pixel_count for _, asset in used))
        return [RequestImage(asset.decode(), name, is_shared=name not in questions_own) for name, asset in used]

    def references_of(self, question: QuestionType) -> list[str]:
        """The references that a question's own text has, in order."""
        return references_in([question.instructions, getattr(question, "criteria", None)], self.assets)

    @property
    def all_assets(self) -> list[Asset]:
        return [*self.images, *self.assets.values()]

    def assets_seen_by(self, question: QuestionType) -> list[Asset]:
        """Those that all questions see, and then its own."""
        references = dict.fromkeys(references_in(self.state, self.assets) + self.references_of(question))
        return [*self.images, *(self.assets[name] for name in references)]

    def without_references(self, content: Any) -> Any:
        """The words of its state or of a question. A reference is no word: clients make up a new one for each image."""
        return replace_references(content, dict.fromkeys(self.assets, ""))

    def with_numbered_references(self) -> Self:
        """With `<image 1>` and so on for the references in its questions, whose wording then stays the same."""
        if not self.assets:
            return self
        used = dict.fromkeys(name for question in self.questions.values() for name in self.references_of(question))
        numbered = {name: f"<image {number}>" for number, name in enumerate(used, 1)}
        if not numbered:
            return self
        written = {name: question.model_dump(include=WORDING_FIELDS) for name, question in self.questions.items()}
        # A new name that is in use already, for another image or as plain text, would show the model the wrong thing.
        plain_text = self.without_references([self.state, written])
        if references_in([plain_text, [name for name in self.assets if name not in used]], numbered.values()):
            return self
        renamed = {name: numbered.get(name, name) for name in self.assets}
        changes = {
            "state": replace_references(self.state, renamed),
            "questions": {
                name: question.model_copy(update=replace_references(written[name], renamed))
                for name, question in self.questions.items()
            },
            "assets": {renamed[name]: asset for name, asset in self.assets.items()},
        }
        return self.model_copy(update=changes)

    def _used_references(self) -> tuple[list[str], list[str]]:
        """Those in the state, and those that only questions have."""
        shared = references_in(self.state, self.assets)
        in_questions = (name for question in self.questions.values() for name in self.references_of(question))
        return shared, [name for name in dict.fromkeys(in_questions) if name not in shared]

    def check_assets_are_used(self) -> None:
        """No model would see an image that nothing refers to."""
        shared, questions_own = self._used_references()
        for name in self.assets:
            if name not in shared and name not in questions_own:
                raise BadRequest(
                    f"assets.{name[:80]}: nothing refers to this image. Put the text of its reference in a string "
                    "of the state or of a question (a key does not count), or send it in `images`."
                )


S = TypeVar("S", bound=BaseModel)


def parse(schema: type[S], data: object, image_folder: Path | None = None) -> S:
    """Validate decoded JSON as a request, or as a schema that extends one.

    An image may give a `path` only if there is an `image_folder`, which paths start from. Only readers of the user's
    own files pass one. No image is decoded here, and no file is opened.
    """
    if isinstance(data, dict) and ("assets" in data or "images" in data) and issubclass(schema, Request):
        return _parse_with_images(schema, data, image_folder)
    _check_json([data], depth=0)
    return _validated(schema, data)


def _parse_with_images(schema: type[S], data: dict[str, Any], image_folder: Path | None) -> S:
    rest = {key: value for key, value in data.items() if key not in IMAGE_FIELDS}
    _check_json([rest], depth=0)
    request = _validated(schema, rest | read_image_fields(data, image_folder))
    assert isinstance(request, Request)
    request.check_assets_are_used()
    return request


def _validated(schema: type[S], data: object) -> S:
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
