"""Vercel's AI Gateway: the model is in a header, the state may come in parts, and a noul is a `boolean`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError, to_json

from turnout.heads.errors import BadRequest, InvalidRequest, Problem, TurnoutError
from turnout.heads.images import references_in
from turnout.heads.questions import FIRST_BAD_ITEM_ONLY, Content, Request, Schema, parse
from turnout.server.dialects.call import QUESTION_FIELDS, ApiCall, Json, extra_fields, refuse_typesafe_fields
from turnout.server.dialects.inline_images import InlineImages
from turnout.server.dialects.remarks import ignored_fields
from turnout.server.errors import error_message

MODEL_HEADER = "ai-model-id"
ERROR_TYPES = {401: "authentication_error", 529: "rate_limit_exceeded"}
EXAMPLE = {
    "stateParts": [{"type": "text", "text": "I was charged twice for March. Please send one payment back."}],
    "questions": {"refund": {"type": "boolean", "instructions": "Does the customer want money back?"}},
}


class TextPart(Schema):
    type: Literal["text"]
    text: str


class JsonPart(Schema):
    type: Literal["json"]
    value: Any


class ReferenceOptions(Schema):
    """What the SDK's own TypeSafe provider lets a caller say of an image."""

    reference: str | None = None
    is_inserted: bool | None = Field(default=None, alias="insertReference")  # If unset: unless the state has it.


class ProviderOptions(Schema):
    typesafe: ReferenceOptions = ReferenceOptions()


class FilePart(Schema):
    type: Literal["file"]
    media_type: str = Field("image", alias="mediaType")
    data: Any = Field(None, description='An image, as `{"type": "data", "data": BASE64}`.')
    options: ProviderOptions = Field(ProviderOptions(), alias="providerOptions")


StatePart = Annotated[TextPart | JsonPart | FilePart, Field(discriminator="type")]


class GatewayRequest(Schema):
    parts: Annotated[list[StatePart], FIRST_BAD_ITEM_ONLY] | None = Field(None, alias="stateParts")
    state: Content | None = Field(None, description="What older clients send in place of `stateParts`.")
    questions: Annotated[dict[str, dict[str, Any]], FIRST_BAD_ITEM_ONLY] = Field(
        description="As in /v1/systemone, with `boolean` for `noul`."
    )

    @model_validator(mode="after")
    def _has_a_state(self) -> Self:
        if self.parts is None and self.state is None:
            raise PydanticCustomError("missing", "The request needs stateParts, or state")
        return self


class GatewayCall(ApiCall):
    name = "gateway"
    schema = GatewayRequest
    example = EXAMPLE
    model_header = MODEL_HEADER

    def __init__(self, data: Any, headers: Mapping[str, str]) -> None:
        super().__init__(data, headers)
        refuse_typesafe_fields(data, "the gateway's API")
        given, images = parse(GatewayRequest, data), InlineImages(data)
        state = given.state if given.parts is None else _joined(given.parts, images)
        questions = {
            name: question | {"type": "noul"} if question.get("type") == "boolean" else question
            for name, question in given.questions.items()
        }
        try:
            self.request = parse(Request, images.added_to({"state": state, "questions": questions}))
        except InvalidRequest as error:
            in_own_words = [Problem(p.loc, p.msg.replace("'noul'", "'boolean'"), p.type) for p in error.problems]
            raise InvalidRequest(in_own_words) from None
        self.remarks += ignored_fields(given.questions, QUESTION_FIELDS)
        self.model = headers.get(MODEL_HEADER, "typesafe-ai/jev")

    def envelope(self, model: str, input_tokens: int, request_id: str) -> Json:
        return {"model": model, "usage": {"inputTokens": input_tokens, "outputTokens": 0}, "warnings": []}

    @staticmethod
    def error_body(error: TurnoutError, status: int, kind: str) -> Json:
        usual = "internal_server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": error_message(error, kind), "type": ERROR_TYPES.get(status, usual)}}

    def to_wire(self, name: str, answer: Json) -> Json:
        if answer["type"] == "noul":
            return {"type": "boolean", "probability": answer["noul"]} | extra_fields(answer)
        return {key: value for key, value in answer.items() if key != "legend"}

    def from_wire(self, name: str, answer: Json) -> Json:
        return {"type": "noul", "noul": answer["probability"]} if answer["type"] == "boolean" else answer

    def with_answers(self, reply: Json, answers: dict[str, Json]) -> Json:
        """The client drops an answer's unknown fields, so those are repeated in the metadata, which it keeps."""
        metadata = reply.get("providerMetadata") or {}
        typesafe = metadata.get("typesafe") or {}
        confidence = {name: answer["confidence"] for name, answer in answers.items() if "confidence" in answer}
        metadata |= {
            "typesafe": typesafe | {"confidence": (typesafe.get("confidence") or {}) | confidence},
            "turnout": {name: extra_fields(answer) for name, answer in answers.items()},
        }
        return super().with_answers(reply, answers) | {"providerMetadata": metadata}


def _joined(parts: list[StatePart], images: InlineImages) -> Any:
    """As the SDK's own TypeSafe provider joins them, so that both routes give one answer."""
    written = [_value_of(part) for part in parts if not isinstance(part, FilePart)]
    values = []
    for index, part in enumerate(parts):
        if not isinstance(part, FilePart):
            values.append(_value_of(part))
            continue
        place, options = f"stateParts.{index}", part.options.typesafe
        reference = images.add(_base64_of(part, place), place, options.reference)
        if options.is_inserted or (options.is_inserted is None and not references_in(written, [reference])):
            values.append(reference)
    if len(values) == 1 and isinstance(values[0], dict | list):
        return values[0]
    return "\n".join(value if isinstance(value, str) else to_json(value).decode() for value in values)


def _value_of(part: TextPart | JsonPart) -> Any:
    return part.text if isinstance(part, TextPart) else part.value


def _base64_of(part: FilePart, place: str) -> str:
    match part.data:
        case {"data": str(text)} | {"url": str(text)} if part.media_type.startswith("image"):
            return text
    raise BadRequest(f'{place}: a file must be an image, with its bytes as {{"type": "data", "data": BASE64}}.')
