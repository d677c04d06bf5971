"""What a released Turnout wrote still opens, and gives the answers that it gave then."""

import json
from pathlib import Path

import pytest

from turnout.engine import Decider
from turnout.heads.cases import read_cases

STORED = Path(__file__).parent / "stored"


def test_a_version_1_decider_and_its_cases():
    folder = STORED / "v1"
    with Decider(folder / "base", adapters={"old": folder / "decider"}, dtype="float32", device="cpu") as decider:
        assert decider.served["old"].calibrator.applies
        answers = [decision.answers for decision in decider.outcomes(read_cases(folder / "cases.jsonl"), "old")]
    for now, then in zip(answers, json.loads((folder / "answers.json").read_text()), strict=True):
        for name, fields in (("team", "probabilities x_none"), ("billing", "noul"), ("rank", "probabilities")):
            for field in [*fields.split(), "x_accept"]:
                assert now[name][field] == pytest.approx(then[name][field], abs=1e-4)
