"""The box question: its label, its answer, and what calibration makes of it."""

import numpy as np
import pytest

from turnout.heads.answers import Outcome
from turnout.heads.calibration.keys import listed_texts, question_key
from turnout.heads.questions import Box, Edges, MalformedAnswer, box_logits

BOX = Box(type="box", instructions="the mug")
MUG = {"top": 0.25, "bottom": 0.75, "left": 0.1, "right": 0.5}


def outcome(edges, confidence):
    return Outcome.of(BOX, np.array(box_logits(edges, confidence)))


@pytest.mark.parametrize("confidence", [0, 0.02, 0.9, 1])
def test_logits_become_jevs_answer_and_the_certainty_is_the_confidence(confidence):
    found = outcome(MUG.values(), confidence)
    answer = found.answer(BOX)
    assert answer == {"type": "box", "box": MUG, "confidence": pytest.approx(confidence, abs=1e-8)}
    assert found.certainty() == answer["confidence"] == pytest.approx(BOX.probability_in(answer))
    assert BOX.label_of(BOX.top_in(BOX.read_opinion(answer))) == MUG


def test_a_temperature_changes_the_confidence_and_not_the_edges():
    answer = outcome(MUG.values(), 0.9).answer(BOX, temperature=2)
    assert (answer["box"], answer["confidence"]) == (MUG, pytest.approx(0.75))


def test_any_edges_become_a_rectangle_in_the_image():
    for edges in [*np.random.default_rng(0).uniform(-0.5, 1.5, (200, 4)), np.zeros(4), np.ones(4)]:
        assert Edges.read(outcome(edges, 0.5).answer(BOX)["box"])


def test_the_overlap_is_that_of_counted_pixels():
    def pixels(top, bottom, left, right):
        return {(row, column) for row in range(top, bottom) for column in range(left, right)}

    random = np.random.default_rng(0)
    for _ in range(100):
        a, b = (np.concatenate([np.sort(random.choice(21, 2, replace=False)) for _ in "yx"]) for _ in "ab")
        counted = len(pixels(*a) & pixels(*b)) / len(pixels(*a) | pixels(*b))
        assert Edges(*a / 20).overlap(Edges(*b / 20)) == pytest.approx(counted)


def test_two_boxes_agree_from_an_overlap_of_a_half():
    whole, half, less = (BOX.outcome_of({"top": 0, "bottom": end, "left": 0, "right": 1}) for end in (1, 0.5, 0.49))
    assert (BOX.agree(whole, half), BOX.agree(whole, less), BOX.agree(whole, None)) == (True, False, False)


@pytest.mark.parametrize(
    "bad", ["hit", None, {}, MUG | {"right": 320}, MUG | {"top": 0.75}, MUG | {"top": False}, MUG | {"width": 1}]
)
def test_what_is_no_rectangle_is_neither_a_label_nor_an_opinion(bad):
    assert BOX.outcome_of(bad) is None
    with pytest.raises(MalformedAnswer):
        BOX.read_opinion({"type": "box", "box": bad})


def test_other_instructions_are_calibrated_as_other_options_are():
    other = Box(type="box", instructions="the spoon")
    assert question_key(other) == question_key(BOX)
    assert listed_texts(other) != listed_texts(BOX)
