"""OpenAI's Decisions: messages and tool calls as the state, and questions and answers in lists."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from turnout.heads.errors import BadRequest, InvalidRequest, Location, TurnoutError
from turnout.heads.questions import FIRST_BAD_ITEM_ONLY, MAX_SCORE_LEVELS, Request, Schema, option_text, parse
from turnout.server.dialects.call import ApiCall, Json, extra_fields, refuse_typesafe_fields
from turnout.server.dialects.inline_images import InlineImages
from turnout.server.dialects.openai_input import content_of, state_of
from turnout.server.dialects.remarks import repeated_name
from turnout.server.errors import error_message

Parts = str | Annotated[list[dict[str, Any]], FIRST_BAD_ITEM_ONLY]

EXAMPLE = {
    "model": "jev-latest",
    "input": "I was charged twice for March. Please send one payment back.",
    "questions": [{"type": "predicate", "name": "refund", "instructions": "Does the customer want money back?"}],
}


class Option(Schema):
    value: str | bool
    description: str | None = None


class Level(Schema):
    label: str
    description: str | None = None


class Asked(Schema):
    name: str | None = None
    instructions: Parts


class Predicate(Asked):
    type: Literal["predicate"]


class Choices(Asked):
    type: Literal["choice"]
    choices: Annotated[list[Option], FIRST_BAD_ITEM_ONLY] = Field(min_length=1)


class Levels(Asked):
    type: Literal["score"]
    levels: Annotated[list[Level], FIRST_BAD_ITEM_ONLY] = Field(min_length=1, max_length=MAX_SCORE_LEVELS)


AnyQuestion = Annotated[Predicate | Choices | Levels, Field(discriminator="type")]


class DecisionsRequest(Schema):
    model: str
    input: Parts
    questions: Annotated[list[AnyQuestion], FIRST_BAD_ITEM_ONLY] = Field(min_length=1)


class OpenAICall(ApiCall):
    name = "openai"
    schema = DecisionsRequest
    example = EXAMPLE

    def __init__(self, data: Any, headers: Mapping[str, str]) -> None:
        super().__init__(data, headers)
        refuse_typesafe_fields(data, "OpenAI's API")
        given, images = parse(DecisionsRequest, data), InlineImages(data)
        state = state_of(given.input, images)
        self._asked = dict(zip(_names(given.questions), given.questions, strict=True))
        self._values = {name: _values(asked) for name, asked in self._asked.items() if isinstance(asked, Choices)}
        questions = {name: self._question(name, place, images) for place, name in enumerate(self._asked)}
        self.request = parse(Request, images.added_to({"state": state, "questions": questions}))
        self.model = given.model
        uses = Counter(asked.name for asked in given.questions if asked.name)
        self.remarks += [repeated_name(n) for n, asked in enumerate(given.questions) if uses[asked.name or ""] > 1]

    def envelope(self, model: str, input_tokens: int, request_id: str) -> Json:
        usage = {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": input_tokens,
        }
        return {"model": model, "usage": usage}

    @staticmethod
    def error_body(error: TurnoutError, status: int, kind: str) -> Json:
        param = ".".join(map(str, error.problems[0].loc)) if isinstance(error, InvalidRequest) else None
        error_type = "server_error" if status >= 500 else "invalid_request_error"
        return {
            "error": {"message": error_message(error, kind), "type": error_type, "param": param or None, "code": kind}
        }

    def place_in_body(self, place: Location) -> Location:
        match place:
            case ("questions", str(name), "criteria") if name in self._values:
                return ("questions", list(self._asked).index(name), "choices")
        return place

    def to_wire(self, name: str, answer: Json) -> Json:
        asked = self._asked[name]
        wire: Json = {"type": asked.type, "name": asked.name}
        if isinstance(asked, Predicate):
            return wire | {"probability": answer["noul"]} | extra_fields(answer)
        shares = answer["probabilities"]
        if isinstance(asked, Choices):
            wire["choice"] = self._values[name][answer["choice"]]
            listed = [{"value": value, "probability": shares[key]} for key, value in self._values[name].items()]
        else:
            wire["score"] = answer["score"]
            listed = [
                {"value": number, "label": level.label, "probability": shares[str(number)]}
                for number, level in enumerate(asked.levels)
            ]
        return wire | {"confidence": answer["confidence"], "probabilities": listed} | extra_fields(answer)

    def from_wire(self, name: str, answer: Json) -> Json:
        if answer["type"] == "predicate":
            return {"type": "noul", "noul": answer["probability"]}
        if answer["type"] == "score":
            return answer | {"probabilities": {str(p["value"]): p["probability"] for p in answer["probabilities"]}}
        if answer["type"] == "choice":
            keys = {value: key for key, value in self._values[name].items()}
            shares = {keys[p["value"]]: p["probability"] for p in answer["probabilities"]}
            return answer | {"choice": keys[answer["choice"]], "probabilities": shares}
        return answer

    def with_answers(self, reply: Json, answers: dict[str, Json]) -> Json:
        return super().with_answers(reply, answers) | {"answers": list(answers.values())}

    def answers_in(self, reply: Json, names: Collection[str]) -> dict[str, Json]:
        return dict(zip(names, reply["answers"], strict=True))

    def with_only(self, names: Collection[str]) -> Json:
        as_sent = dict(zip(self._asked, self.data["questions"], strict=True))
        return self.data | {"questions": [as_sent[name] for name in names]}

    def _question(self, name: str, place: int, images: InlineImages) -> Json:
        asked = self._asked[name]
        instructions = content_of(asked.instructions, f"questions.{place}.instructions", images)
        question = {"type": asked.type, "instructions": instructions}
        if isinstance(asked, Choices):
            descriptions = [option.description for option in asked.choices]
            return question | {"criteria": dict(zip(self._values[name], descriptions, strict=True))}
        if isinstance(asked, Levels):
            return question | {"criteria": [option_text(level.label, level.description) for level in asked.levels]}
        return question | {"type": "noul"}


def _names(questions: Collection[Asked]) -> list[str]:
    """Names are optional here, and may repeat. Such a question goes by its place, as `#0`."""
    counts = Counter(asked.name for asked in questions)
    names = []
    for place, asked in enumerate(questions):
        if asked.name and counts[asked.name] == 1 and not asked.name.startswith("#"):
            names.append(asked.name)
        else:
            names.append(f"#{place}")
    return names


def _values(asked: Choices) -> dict[str, str | bool]:
    """By option name. `true` and `"true"` are different values, so the string is quoted where both are given."""
    values = [option.value for option in asked.choices]
    booleans = {json.dumps(value) for value in values if isinstance(value, bool)}
    named = {json.dumps(value) if isinstance(value, bool) or value in booleans else value: value for value in values}
    if len(named) < len(values):
        raise BadRequest("questions: the values of a question's choices must all differ.")
    return named
