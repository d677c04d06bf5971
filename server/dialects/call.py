"""What a dialect is: a subclass of `ApiCall`, which reads one hosted API's requests and words its replies.

The defaults suit an API whose questions and answers are maps by name, as TypeSafe's are. "Wire" means the API's own
JSON, as opposed to Turnout's.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel

from turnout.heads.errors import BadRequest, Location, TurnoutError
from turnout.heads.questions import Request
from turnout.heads.questions.request import IMAGE_FIELDS
from turnout.server.dialects.remarks import MAX_REMARKS, Remark

Json = dict[str, Any]

QUESTION_FIELDS = frozenset({"type", "instructions", "criteria"})


class ApiCall(ABC):
    """One caller's request. Making one validates it, and sets `request` and `model`."""

    name: ClassVar[str]
    schema: ClassVar[type[BaseModel]]
    example: ClassVar[Json]  # A body for /docs.
    invalid_status: ClassVar[int] = 400  # For a body that does not fit the schema.
    model_header: ClassVar[str | None] = None  # Set if the model is named in a header, and not in the body.
    key_header: ClassVar[str | None] = None  # Set if the key has a header of its own, and is no bearer token.
    takes_multipart: ClassVar[bool] = False
    request: Request
    model: str

    def __init__(self, data: Any, headers: Mapping[str, str]) -> None:
        self.data = data  # The body's JSON, as it came.
        self.remarks: list[Remark] = []

    @abstractmethod
    def envelope(self, model: str, input_tokens: int, request_id: str) -> Json:
        """A reply with no answers yet."""

    @staticmethod
    @abstractmethod
    def error_body(error: TurnoutError, status: int, kind: str) -> Json: ...

    def place_in_body(self, place: Location) -> Location:
        """Where the caller's JSON has what is at this place in `request`."""
        return place

    @property
    def warnings(self) -> list[str]:
        return [str(remark) for remark in self.remarks[:MAX_REMARKS]]

    def to_wire(self, name: str, answer: Json) -> Json:
        """One of our answers, as this dialect words it."""
        return answer

    def from_wire(self, name: str, answer: Json) -> Json:
        """The reverse, as far as `type`, `noul`, `choice` and `probabilities` go."""
        return answer

    def with_answers(self, reply: Json, answers: dict[str, Json]) -> Json:
        """`answers` are in the dialect's words, and in the request's order."""
        return reply | {"answers": answers} | ({"x_warnings": self.warnings} if self.remarks else {})

    def answers_in(self, reply: Json, names: Collection[str]) -> dict[str, Json]:
        """From an upstream's reply to `with_only(names)`."""
        return {name: reply["answers"][name] for name in names}

    def with_only(self, names: Collection[str]) -> Json:
        """The request as it came, with just these questions."""
        return self.data | {"questions": {name: self.data["questions"][name] for name in names}}

    def body_for_upstream(self, names: Collection[str] | None, images_as: str) -> Json | None:
        """With just these questions, or with all. None if the caller's own bytes will do.

        `images_as` is the server's `upstream_images`. Only TypeSafe's API has more than one form for images.
        """
        return None if names is None else self.with_only(names)


def refuse_typesafe_fields(data: Any, api: str) -> None:
    """For an API whose clients cannot read a box, and which would ignore images in fields that it lacks."""
    if not isinstance(data, dict):
        return
    for field in IMAGE_FIELDS:
        if data.get(field):
            raise BadRequest(f"{field}: {api} has no such field. Put images in the state, or use /v1/systemone.")
    questions = data.get("questions")
    if not isinstance(questions, dict | list):
        return
    for place, asked in questions.items() if isinstance(questions, dict) else enumerate(questions):
        if isinstance(asked, dict) and asked.get("type") == "box":
            raise BadRequest(f"questions.{str(place)[:80]}: {api} has no box questions. Ask it at /v1/systemone.")


def extra_fields(answer: Json) -> Json:
    """Those that Turnout adds to the hosted APIs' answers, such as `x_accept`."""
    return {key: value for key, value in answer.items() if key.startswith("x_")}
