"""Good inputs, damaged at random. Each must give a result or a message, never another exception.

FUZZ_ROUNDS makes it run for longer.
"""

import json
import os
import random
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import dialects
import pytest
from pydantic_core import to_json

from turnout.heads.errors import TurnoutError
from turnout.heads.questions import MalformedAnswer
from turnout.server.dialects import ROUTES
from turnout.server.exchange import Exchange, Reply
from turnout.server.upstream.answers import read_answers
from turnout.training.cases.truth import read_labelled
from turnout.training.importing.job import Import

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
ROOT = Path(__file__).parents[1]
ODD = [
    None,
    True,
    0,
    -1,
    1.5,
    1e308,
    10**400,
    "",
    " ",
    "null",
    "\0",
    "é",
    "[",
    [],
    {},
    [[]],
    [None],
    [{}],
    {"type": []},
]


def damaged(value, rng):
    """With one to three of its parts replaced, removed or put where another belongs."""
    holder = [deepcopy(value)]
    for _ in range(rng.randint(1, 3)):
        places, stack = [], [holder]
        while stack:
            inner = stack.pop()
            keys = list(inner) if isinstance(inner, dict) else range(len(inner))
            places += [(inner, key) for key in keys]
            stack += [inner[key] for key in keys if isinstance(inner[key], dict | list)]
        (inner, key), (other, other_key), how = rng.choice(places), rng.choice(places), rng.random()
        if how < 0.25 and inner is not holder:
            del inner[key]
        else:
            inner[key] = deepcopy(other[other_key] if how < 0.5 else rng.choice(ODD))
    return holder[0]


def request(path):
    body = dialects.body(path)
    if path == dialects.GEMINI:
        return body | {"input": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}, {"type": "input_json", "data": {}}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "b"}]},
    ]
    parts = [{"type": "json", "value": {"a": 1}}, {"type": "text", "text": "b"}]
    return body | {"input": items, "stateParts": parts, "state": [{"type": "text"}]}


@pytest.mark.parametrize("path", dialects.PATHS)
def test_requests_and_the_upstreams_replies(decider, path):
    rng, answered = random.Random(0), 0
    for _ in range(ROUNDS):
        exchange = Exchange(path, ROUTES[path], {}, raw=to_json(damaged(request(path), rng)))
        with suppress(TurnoutError):
            call = exchange.parse()
            answers = decider.submit(call.request).result().answers
            reply = call.with_answers(call.envelope("m", 1, "id"), {n: call.to_wire(n, a) for n, a in answers.items()})
            answered += 1
            for _ in range(5):
                with suppress(MalformedAnswer):
                    read_answers(call, Reply(to_json(damaged(reply, rng))), list(answers))
    assert 0 < answered < ROUNDS


def first_record(path):
    return json.loads((ROOT / path).read_text().splitlines()[0])


@pytest.mark.parametrize("kind", ["case", "trace", "tools", "table"])
def test_files(tmp_path, kind):
    path, traces, tools = tmp_path / "file.jsonl", tmp_path / "traces.jsonl", ROOT / "examples/tools.json"
    traces.write_text(json.dumps(first_record("examples/traces.jsonl")))
    good, read = {
        "case": (
            first_record("tests/stored/v1/cases.jsonl") | {"soft_labels": {"team": {"sales": 1}}, "weight": 1},
            lambda: read_labelled([path]),
        ),
        "trace": (first_record("examples/traces.jsonl"), lambda: to_json(list(Import(paths=[path]).cases()))),
        "tools": (json.loads(tools.read_text()), lambda: list(Import(paths=[traces], tools=path).cases())),
        "table": ([{"text": "a", "label": "b"}] * 2, lambda: list(Import(paths=[path]).cases())),
    }[kind]
    rng, results = random.Random(0), 0
    for _ in range(ROUNDS):
        content = bytearray(to_json(damaged(good, rng)))
        if rng.random() < 0.2:
            content[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(content)
        with suppress(TurnoutError):
            read()
            results += 1
    assert 0 < results < ROUNDS
