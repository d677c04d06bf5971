import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnout.heads.answers import softmax
from turnout.heads.questions import Choice, Score


def choice(*probabilities):
    criteria = {f"{n:03}": None for n in range(len(probabilities))}
    return Choice(type="choice", criteria=criteria).answer(np.array(probabilities))


def score(*probabilities):
    return Score(type="score", criteria=[{"level": n} for n in range(len(probabilities))]).answer(
        np.array(probabilities)
    )


def test_confidence_and_score_follow_the_hosted_formulas():
    assert choice(0.8, 0.1, 0.1)["confidence"] == pytest.approx(0.7)
    rated = score(0.05, 0.15, 0.6, 0.2)
    assert (rated["score"], rated["confidence"]) == pytest.approx((1.95, 0.55))
    assert rated["legend"]["3"] == {"level": 3}
    assert score(0.5, 0.0, 0.5)["confidence"] == 0


def test_one_outcome_is_certain():
    assert choice(1.0) == {"type": "choice", "choice": "000", "confidence": 1, "probabilities": {"000": 1}}
    assert (score(1.0)["score"], score(1.0)["confidence"]) == (0, 1)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.floats(-1e4, 1e4), min_size=1, max_size=255))
def test_any_logits_give_a_coherent_answer(logits):
    picked, rated = choice(*softmax(np.array(logits))), score(*softmax(np.array(logits[:10])))
    for result in (picked, rated):
        assert math.fsum(result["probabilities"].values()) == pytest.approx(1, abs=1e-12)
        assert 0 <= result["confidence"] <= 1
    assert picked["probabilities"][picked["choice"]] == max(picked["probabilities"].values())
    assert rated["score"] == pytest.approx(sum(int(level) * p for level, p in rated["probabilities"].items()))
