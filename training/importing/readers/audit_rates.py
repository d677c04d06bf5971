"""Working out the audit rate in a recording of format version 1, which does not state it.

The file shows which questions were accepted, and which of those have the upstream's answer all the same. It may hold
several runs, in shadow mode or at other rates, with nothing to mark where one ends. So the accepted questions are cut
into stretches wherever the audited share changes by more than chance explains.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

# A cut must raise the log-likelihood by this much more than the log of the number of places where it could be.
CUT_EVIDENCE = 5.0


def infer_chances(accepted: Sequence[bool], answered: Sequence[bool]) -> list[float]:
    """Each question's chance of going upstream, given in order whether it was accepted and the upstream answered it."""
    is_accepted, is_answered = np.array(accepted, dtype=bool), np.array(answered, dtype=bool)
    places = np.flatnonzero(is_accepted)
    chances = np.ones(len(is_accepted))
    for start, stop in _stretches(is_answered[places]):
        # Where the upstream failed now and then, it did so for deferred questions too. That is not sampling.
        period = slice(places[start], places[stop - 1] + 1)
        deferred = is_answered[period][~is_accepted[period]]
        success_rate = deferred.mean() if deferred.any() else 1.0
        chances[places[start:stop]] = min(1.0, is_answered[places[start:stop]].mean() / success_rate)
    return chances.tolist()


def _stretches(audited: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Binary segmentation: make the best cut, and go on in both parts."""
    if not len(audited):
        return []
    evidence_needed = CUT_EVIDENCE + math.log(len(audited))
    cuts, unfinished = [0, len(audited)], [(0, len(audited))]
    while unfinished:
        start, stop = unfinished.pop()
        hits, counts = np.cumsum(audited[start:stop], dtype=np.int64), np.arange(1, stop - start + 1)
        before = _log_likelihood(hits, counts)
        after = _log_likelihood(hits[-1] - hits[:-1], counts[-1] - counts[:-1])
        gains = before[:-1] + after - before[-1]
        if len(gains) and gains.max() > evidence_needed:
            cut = start + int(gains.argmax()) + 1
            cuts.append(cut)
            unfinished += [(start, cut), (cut, stop)]
    return list(pairwise(sorted(cuts)))


def _log_likelihood(hits: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.float64]:
    """Of `hits` audits in `counts` questions, at the rate that fits them best."""
    return xlogy(hits, hits / counts) + xlogy(counts - hits, 1 - hits / counts)
