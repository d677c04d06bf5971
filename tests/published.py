"""Questions for published deciders, and a writer of a tiny folder for each format."""

import json
from functools import partial
from importlib.util import find_spec

import checkpoints
import pytest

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


def probabilities(answer):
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
}


def setting(name, **changes):
    return lambda folder: checkpoints.write(folder / name, json.loads((folder / name).read_text()) | changes)
