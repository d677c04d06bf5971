"""Leaving out tokens in training."""

import pytest

from turnout.heads.segments import Segment
from turnout.training.fitting.token_dropout import drop_tokens


@pytest.mark.parametrize("seed", range(10))
def test_the_ends_stay_and_each_read_covers_what_is_left_of_its_span(seed):
    spans = [(0, 200), (0, 1), (199, 200), (4, 120), (50, 51)]
    shorter = drop_tokens(Segment(range(200), None, spans), seed)
    assert 150 < len(shorter.tokens) < 190
    assert (shorter.tokens[0], shorter.tokens[-1]) == (0, 199)
    for span, (start, stop) in zip(spans, shorter.reads, strict=True):
        assert list(shorter.tokens[start:stop]) == [token for token in shorter.tokens if token in range(*span)]


def test_segments_that_start_alike_still_do_with_the_same_seed():
    short, long = (list(drop_tokens(Segment(range(length)), seed=1).tokens) for length in (100, 200))
    assert long[: len(short) - 1] == short[:-1]
    assert list(drop_tokens(Segment(range(100)), seed=2).tokens) != short
