"""TypeSafe's dialect: the schemas of `/v1/systemone` and `/v1/models`, and their error bodies."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from turnout.heads.answers import Decision
from turnout.heads.errors import BadRequest, InvalidRequest, TurnoutError
from turnout.heads.questions import Content, Request, parse
from turnout.server.dialects import typesafe_images
from turnout.server.dialects.call import QUESTION_FIELDS, ApiCall, Json
from turnout.server.dialects.remarks import ignored_fields
from turnout.server.errors import error_message

EXAMPLE: Json = {
    "model": "jev-latest",
    "state": "I was charged twice for March. Please send one payment back.",
    "questions": {
        "refund": {"type": "noul", "instructions": "Does the customer want money back?"},
        "team": {
            "type": "choice",
            "instructions": "Which team should handle this?",
            "criteria": {"billing": None, "sales": None, "shipping": None},
        },
    },
}


class SystemOneRequest(Request):
    model: str = Field(description="A served name. Hosted names such as `jev-latest` mean the default decider.")


# The replies are built as plain dicts. These models describe them, and the tests hold the two together.
class Answer(BaseModel):
    x_accept: bool = Field(False, description="Only from a calibrated decider: whether this clears its threshold.")
    x_reason: str = Field("", description="Why we did not accept or did not answer, as a code like `below_threshold`.")
    x_source: Literal["local", "upstream"] = Field("local", description="Only in fallback mode: who answered.")
    x_upstream_failed: bool = Field(False, description="Only with --answer-when-down: this stands in for the upstream.")


class NoulAnswer(Answer):
    type: Literal["noul"]
    noul: float = Field(description="The probability of yes.")


class ChoiceAnswer(Answer):
    type: Literal["choice"]
    choice: str
    confidence: float
    probabilities: dict[str, float]
    x_none: float = Field(0, description="Only from a trained head: the probability that no option is right.")


class ScoreAnswer(Answer):
    type: Literal["score"]
    score: float = Field(description="The expected level, counting from 0.")
    confidence: float
    legend: dict[str, Content]
    probabilities: dict[str, float]


class BoxEdges(BaseModel):
    """Fractions of the image's height and width, from its top left corner once it is upright."""

    top: float
    bottom: float
    left: float
    right: float


class BoxAnswer(Answer):
    type: Literal["box"]
    box: BoxEdges
    confidence: float | None = Field(description="The probability that its IoU with the true box is 0.5 or more.")


class Usage(BaseModel):
    input_tokens: int
    output_tokens: int


class SystemOneReply(BaseModel):
    model: str
    answers: dict[str, Annotated[NoulAnswer | ChoiceAnswer | ScoreAnswer | BoxAnswer, Field(discriminator="type")]]
    usage: Usage
    x_warnings: list[str] = Field([], description="Only if the request seems to have a mistake, such as a misspelling.")


class ModelEntry(BaseModel):
    name: str
    description: str
    release_date: str


class ModelList(BaseModel):
    models: list[ModelEntry]
    object: Literal["list"]
    data: list[dict[str, Any]] = Field(description="The same names, as OpenAI's clients read them.")


class FieldError(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class OtherError(BaseModel):
    error_type: str
    message: str


class ErrorReply(BaseModel):
    detail: list[FieldError] | OtherError


class TypeSafeCall(ApiCall):
    name = "typesafe"
    schema = SystemOneRequest
    example = EXAMPLE
    invalid_status = 422
    takes_multipart = True

    def __init__(self, data: Any, headers: Mapping[str, str]) -> None:
        super().__init__(data, headers)
        self.request = request = parse(SystemOneRequest, self._as_request(data))
        self.model = request.model
        self.remarks += ignored_fields(data["questions"], QUESTION_FIELDS)

    def _as_request(self, data: Any) -> Any:
        match data:
            case {"files": [str(first), *_]} if first.startswith("data:image/"):  # llama.cpp's other name for the list.
                raise BadRequest("files: no model would see these images. Call the list `images`.")
        return data

    def body_for_upstream(self, names: Collection[str] | None, images_as: str) -> Json | None:
        if not self.request.has_images or (names is None and images_as == "as-sent"):
            return super().body_for_upstream(names, images_as)
        body = self.data if names is None else typesafe_images.without_unused_assets(self.with_only(names))
        if images_as == "list":
            return typesafe_images.with_assets_as_list(body)
        body = typesafe_images.with_assets_in_base64(body)
        return typesafe_images.with_list_as_assets(body) if images_as == "assets" else body

    def envelope(self, model: str, input_tokens: int, request_id: str) -> Json:
        return Decision(model, {}, input_tokens).reply()

    @staticmethod
    def error_body(error: TurnoutError, status: int, kind: str) -> Json:
        if isinstance(error, InvalidRequest):
            return {"detail": [{"loc": ["body", *p.loc], "msg": p.msg, "type": p.type} for p in error.problems]}
        return {"detail": {"error_type": kind, "message": error_message(error, kind)}}
