"""OpenAI's Decisions: messages and tool calls as the state, and questions and answers in lists."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from turnout.heads.errors import BadRequest, InvalidRequest, TurnoutError
from turnout.heads.questions import FIRST_BAD_ITEM_ONLY, MAX_SCORE_LEVELS, Request, Schema, option_text, parse
from turnout.server.dialects.call import Call, Json, additions
from turnout.server.errors import message

# For each kind of part or item, the fields that the model reads.
PART_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal", "input_json": "data"}
CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}
OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output")
ROLES = ("user", "assistant", "system", "developer")

Parts = str | Annotated[list[dict[str, Any]], FIRST_BAD_ITEM_ONLY]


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


class OpenAICall(Call):
    name = "openai"
    schema = DecisionsRequest

    def __init__(self, data: Any, headers: Mapping[str, str]) -> None:
        super().__init__(data, headers)
        given = parse(DecisionsRequest, data)
        self._asked = dict(zip(_names(given.questions), given.questions, strict=True))
        self._values = {name: _values(asked) for name, asked in self._asked.items() if isinstance(asked, Choices)}
        questions = {name: self._question(name) for name in self._asked}
        self.request = parse(Request, {"state": _state(given.input), "questions": questions})
        self.model = given.model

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
        broad = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message(error, kind), "type": broad, "param": param or None, "code": kind}}

    def to_wire(self, name: str, answer: Json) -> Json:
        asked = self._asked[name]
        wire: Json = {"type": asked.type, "name": asked.name}
        if isinstance(asked, Predicate):
            return wire | {"probability": answer["noul"]} | additions(answer)
        shares = answer["probabilities"]
        if isinstance(asked, Choices):
            wire["choice"] = self._values[name][answer["choice"]]
            listed = [{"value": value, "probability": shares[key]} for key, value in self._values[name].items()]
        else:
            wire["score"] = answer["score"]
            listed = [
                {"value": n, "label": at.label, "probability": shares[str(n)]} for n, at in enumerate(asked.levels)
            ]
        return wire | {"confidence": answer["confidence"], "probabilities": listed} | additions(answer)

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
        return reply | {"answers": list(answers.values())}

    def answers_in(self, reply: Json, names: Collection[str]) -> dict[str, Json]:
        return dict(zip(names, reply["answers"], strict=True))

    def only(self, names: Collection[str]) -> Json:
        as_sent = dict(zip(self._asked, self.data["questions"], strict=True))
        return self.data | {"questions": [as_sent[name] for name in names]}

    def _question(self, name: str) -> Json:
        asked = self._asked[name]
        question = {"type": asked.type, "instructions": _content(asked.instructions)}
        if isinstance(asked, Choices):
            return question | {
                "criteria": {k: o.description for k, o in zip(self._values[name], asked.choices, strict=True)}
            }
        if isinstance(asked, Levels):
            return question | {"criteria": [option_text(level.label, level.description) for level in asked.levels]}
        return question | {"type": "noul"}


def _names(questions: Collection[Asked]) -> list[str]:
    """Names are optional here, and may repeat. Such a question goes by its place, as `#0`."""
    counts = Counter(asked.name for asked in questions)
    usable = [(name := asked.name) and counts[name] == 1 and not name.startswith("#") and name for asked in questions]
    return [name or f"#{n}" for n, name in enumerate(usable)]


def _values(asked: Choices) -> dict[str, str | bool]:
    """By option name. `true` and `"true"` are different values, so the string is quoted where both are given."""
    values = [option.value for option in asked.choices]
    booleans = {json.dumps(value) for value in values if isinstance(value, bool)}
    named = {json.dumps(value) if isinstance(value, bool) or value in booleans else value: value for value in values}
    if len(named) < len(values):
        raise BadRequest("questions: the values of a question's choices must all differ.")
    return named


def _state(given: Parts) -> Any:
    """A user's message alone is just its content, so that it gets the same answer in every dialect."""
    if isinstance(given, str):
        return given
    items = [_item(item) for item in given]
    return items[0]["content"] if len(items) == 1 and items[0].get("role") == "user" else items


def _item(item: Json) -> Json:
    match item:
        case {"type": str(kind), "call_id": str(id_), "name": str(name)} if CALL_FIELDS.get(kind) in item:
            return {"call_id": id_, "call": name, "arguments": item[CALL_FIELDS[kind]]}
        case {"type": kind, "call_id": str(id_), "output": str() | list() as output} if kind in OUTPUT_TYPES:
            return {"call_id": id_, "output": _content(output)}
        case {"role": role, "content": str() | list() as content} if role in ROLES:
            return {"role": role, "content": _content(content)}
    raise BadRequest("input: each item must be a message, a tool call or a tool call's output, with all its fields.")


def _content(parts: str | list[Any]) -> Any:
    if isinstance(parts, str):
        return parts
    values = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str) or not isinstance(part.get(PART_FIELDS.get(kind)), str | dict | list):
            raise BadRequest(f"A part of type {str(kind)[:40]!r} is incomplete, or is not text or JSON, like images.")
        values.append(part[PART_FIELDS[kind]])
    return values[0] if len(values) == 1 else values
