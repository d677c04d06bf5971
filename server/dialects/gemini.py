"""Gemini's Decisions: the state and the instructions come in blocks, and the key has a header of its own."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from turnout.heads.errors import BadRequest, TurnoutError
from turnout.heads.questions import FIRST_BAD_ITEM_ONLY, Request, Schema, parse
from turnout.server.dialects.call import QUESTION_FIELDS, ApiCall, Json, refuse_typesafe_fields
from turnout.server.dialects.inline_images import InlineImages
from turnout.server.dialects.remarks import ignored_fields
from turnout.server.errors import error_message

KEY_HEADER = "x-goog-api-key"
# Google's APIs name each HTTP status in the body of an error.
STATUS_NAMES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    408: "DEADLINE_EXCEEDED",
    424: "FAILED_PRECONDITION",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
}
EXAMPLE = {
    "model": "jev-latest",
    "input": "I was charged twice for March. Please send one payment back.",
    "questions": {"refund": {"type": "noul", "instructions": "Does the customer want money back?"}},
}

Blocks = str | dict[str, Any] | Annotated[list[dict[str, Any]], FIRST_BAD_ITEM_ONLY]


class NoulCriteria(Schema):
    model_config = ConfigDict(extra="forbid")  # TypeSafe's `true` and `false` must not be dropped in silence.

    true_description: str | None = None
    false_description: str | None = None


class GeminiNoul(Schema):
    type: Literal["noul"]
    instructions: Blocks
    criteria: NoulCriteria | None = None

    def own_criteria(self) -> Json | None:
        given = self.criteria or NoulCriteria()
        both = {"true": given.true_description, "false": given.false_description}
        return {side: description for side, description in both.items() if description} or None


class GeminiChoice(Schema):
    type: Literal["choice"]
    instructions: Blocks
    criteria: Annotated[dict[str, str], FIRST_BAD_ITEM_ONLY] = Field(description='`""` is no description.')

    def own_criteria(self) -> Json:
        return {name: description or None for name, description in self.criteria.items()}


class GeminiScore(Schema):
    type: Literal["score"]
    instructions: Blocks
    criteria: Annotated[list[str], FIRST_BAD_ITEM_ONLY]

    def own_criteria(self) -> list[str]:
        return self.criteria


GeminiQuestion = Annotated[GeminiNoul | GeminiChoice | GeminiScore, Field(discriminator="type")]


class GeminiRequest(Schema):
    model: str
    input: Blocks = Field(description="Text, or blocks of the types `text` and `image`.")
    questions: Annotated[dict[str, GeminiQuestion], FIRST_BAD_ITEM_ONLY]


class GeminiCall(ApiCall):
    name = "gemini"
    schema = GeminiRequest
    example = EXAMPLE
    key_header = KEY_HEADER

    def __init__(self, data: Any, headers: Mapping[str, str]) -> None:
        super().__init__(data, headers)
        refuse_typesafe_fields(data, "Gemini's API")
        given, images = parse(GeminiRequest, data), InlineImages(data)
        questions = {
            name: {
                "type": asked.type,
                "instructions": _joined(asked.instructions, f"questions.{name[:80]}.instructions", images=None),
                "criteria": asked.own_criteria(),
            }
            for name, asked in given.questions.items()
        }
        request = {"state": _joined(given.input, "input", images), "questions": questions}
        self.request = parse(Request, images.added_to(request))
        self.model = given.model.removeprefix("models/")
        self.remarks += ignored_fields(data["questions"], QUESTION_FIELDS)

    def envelope(self, model: str, input_tokens: int, request_id: str) -> Json:
        usage = {"total_input_tokens": input_tokens, "total_output_tokens": 0, "total_tokens": input_tokens}
        return {"model": model, "usage": usage}

    @staticmethod
    def error_body(error: TurnoutError, status: int, kind: str) -> Json:
        name = STATUS_NAMES.get(status, "UNAVAILABLE" if status > 500 else "INVALID_ARGUMENT")
        return {"error": {"code": status, "message": error_message(error, kind), "status": name}}

    def to_wire(self, name: str, answer: Json) -> Json:
        """Here every answer has a `confidence`, and it is the highest probability."""
        return answer | {"confidence": self.request.questions[name].probability_in(answer)}


def _joined(blocks: str | Json | list[Json], place: str, images: InlineImages | None) -> str:
    """One line for each block. Instructions have no `images`, since the API takes only text there."""
    if isinstance(blocks, str):
        return blocks
    if isinstance(blocks, dict):
        return _text_of(blocks, place, images)
    return "\n".join(_text_of(block, f"{place}.{index}", images) for index, block in enumerate(blocks))


def _text_of(block: Json, place: str, images: InlineImages | None) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "data": str(image)} | {"type": "image", "uri": str(image)} if images:
            return images.add(image, place)
    takes = "a `text` block with `text`" + (", or an `image` block with `data`" if images else "")
    raise BadRequest(f"{place}: this must be {takes}. Audio, video and documents are not supported.")
