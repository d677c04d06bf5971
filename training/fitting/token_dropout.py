"""Leaving out some of a state's tokens in training, so that a model cannot learn its cases by heart."""

import random
from itertools import accumulate, compress

from turnout.heads.segments import Segment

DROPPED_SHARE = 0.15


def drop_tokens(segment: Segment, seed: int) -> Segment:
    """The segment without a random DROPPED_SHARE of its tokens. Each read covers what is left of its span.

    The first and last tokens stay, since they may be special ones, and so does the last of each read.
    The same seed drops the same positions, so segments that start alike still do, and can share their work.
    """
    rng = random.Random(seed)
    is_kept = [rng.random() >= DROPPED_SHARE for _ in segment.tokens]
    for position in (0, -1, *(stop - 1 for _, stop in segment.reads)):
        is_kept[position] = True
    kept_before = [0, *accumulate(is_kept)]
    reads = [(kept_before[start], kept_before[stop]) for start, stop in segment.reads]
    return Segment(list(compress(segment.tokens, is_kept)), segment.parent, reads, segment.two_way)
