"""Questions for published deciders, and a writer of a tiny folder for each format."""

import json
from functools import partial
from importlib.util import find_spec

import checkpoints
import pytest
import tiny
import torch

from turnout.engine import Decider
from turnout.heads.questions import Request, parse

needs_decision = pytest.mark.skipif(find_spec("transformers.decision") is None, reason="needs a newer transformers")
QUESTIONS = {
    "noul": {"type": "noul", "instructions": "Is the parcel late?"},
    "statement": {"type": "noul", "instructions": "The card was charged twice."},
    "sides": {"type": "noul", "instructions": "Refund?", "criteria": {"true": "money back", "false": None}},
    "choice": {
        "type": "choice",
        "instructions": {"ask": "Which team, señor?"},
        "criteria": {"sales": "new  orders.", "billing": {"for": ["cärd"]}, "none of the above": None, "b": ""},
    },
    "score": {"type": "score", "instructions": "How urgent?", "criteria": ["0: not", "a little.", "very"]},
    "digits": {"type": "score", "instructions": "Rate it.", "criteria": list("012345")},
    "many": {"type": "choice", "instructions": "Which?", "criteria": {f"tool {n}": None for n in range(105, 0, -1)}},
}
STRUCTURED_LEVELS = {"levels": {"type": "score", "instructions": "How bad?", "criteria": [{"is": "fine"}, ["bad"]]}}
# Each ends in a way that a tokenizer may join to what follows it.
STATES = [tiny.words(40) + ".", {"ticket": {"text": "café — 请退款", "tags": list(range(9))}, "a": "x"}, "late ", ""]


def in_order(question):
    is_choice = question["type"] == "choice"
    return question | {"criteria": dict(sorted(question["criteria"].items()))} if is_choice else question


def loaded(folder, device="cpu"):
    return Decider(folder, dtype="float32", device=str(device))


@torch.no_grad()
def assert_answers(decider, oracle, request):
    """`oracle` is given the request with its options sorted. By question, it returns probabilities and prompts."""
    [reply] = decider.decide_many([request])
    readouts = decider.default.format.render(parse(Request, request))
    expected = oracle(request | {"questions": {name: in_order(each) for name, each in request["questions"].items()}})
    for name, readout in zip(request["questions"], readouts, strict=True):
        shares, prompts = expected[name]
        segments = readout.segments + (readout.options.segments if readout.options else [])
        assert [list(segment.path()) for segment in segments] == prompts[: len(segments)], name
        assert probabilities(reply["answers"][name]) == pytest.approx([float(p) for p in shares], abs=1e-4), name
        assert max(shares) < 0.9999, "an answer this certain would hide a wrong temperature"
    return reply


def assert_parity(folder, oracle, device="cpu", questions=QUESTIONS | STRUCTURED_LEVELS, states=STATES):
    """All the questions go in one request, and each is held to the oracle's answer to it alone."""

    def each_alone(request):
        return {name: oracle(request["state"], question) for name, question in request["questions"].items()}

    with loaded(folder, device) as decider:
        for state in states:
            assert_answers(decider, each_alone, {"state": state, "questions": questions})


def probabilities(answer):
    if answer["type"] == "box":
        return [*(answer["box"][edge] for edge in ("top", "bottom", "left", "right")), answer["confidence"]]
    if answer["type"] == "noul":
        return [1 - answer["noul"], answer["noul"]]
    return [p for _, p in sorted(answer["probabilities"].items())] + ([answer["x_none"]] if "x_none" in answer else [])


WRITERS = {
    "jev": partial(checkpoints.jev, layout="separate"),
    "jeva": partial(checkpoints.jeva, layout="text"),
    "agent": checkpoints.agent_decision,
    "decider": partial(checkpoints.decider, isolated_levels=True),
    "strands": checkpoints.strands,
    "d3": partial(checkpoints.readout, **checkpoints.D3),
    "joint": partial(checkpoints.readout, format_version=2),
    "intern": checkpoints.intern_decision,
    "jevk5": checkpoints.jevk5,
    "kev": checkpoints.kev,
    "knowline": checkpoints.knowline,
}


def setting(name, **changes):
    return lambda folder: checkpoints.write(folder / name, json.loads((folder / name).read_text()) | changes)
