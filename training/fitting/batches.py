"""The order in which cases are trained on. Cases whose states start alike go together, and share those tokens."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from turnout.engine.batching.cache import Block, last_block
from turnout.heads.cases import Case
from turnout.heads.questions import as_text
from turnout.heads.segments import Segment
from turnout.training.cases.truth import group_key, is_post_error

MAX_PACK_CASES = 6  # More would share more, but leave a batch with too few episodes.
MIN_SHARED_CHARS = 40
POST_ERROR_SHARE, MAX_REPEATS = 0.15, 4


@dataclass(frozen=True)
class Pack:
    cases: list[int]
    tokens: int


def packs(cases: Sequence[Case], segments: Sequence[Sequence[Segment]]) -> list[Pack]:
    """Neighbours in a group, as an importer writes an episode's steps."""
    runs: list[list[int]] = []
    previous = ("", "")
    for index, case in enumerate(cases):
        group, text = group_key(case), as_text(case.state)
        opening = previous[1][: len(previous[1]) // 2]
        alike = group == previous[0] and len(opening) >= MIN_SHARED_CHARS and text.startswith(opening)
        if not alike or len(runs[-1]) == MAX_PACK_CASES:
            runs.append([])
        runs[-1].append(index)
        previous = group, text
    return [Pack(run, distinct_tokens([s for index in run for s in segments[index]])) for run in runs]


def oversampled(cases: Sequence[Case], given: Sequence[Pack]) -> list[Pack]:
    """Repeats post-error cases towards POST_ERROR_SHARE. A state says which kind it is, so this biases neither."""
    scarce = [Pack(post, pack.tokens) for pack in given if (post := [n for n in pack.cases if is_post_error(cases[n])])]
    count = sum(len(pack.cases) for pack in scarce)
    repeats = min(int(POST_ERROR_SHARE * len(cases) / max(count, 1)), MAX_REPEATS)
    return [*given, *scarce * max(repeats - 1, 0)]


def schedule(given: Sequence[Pack], batch_cases: int, epochs: float, seed: int) -> list[list[Pack]]:
    """Every step's packs."""
    rng, steps = random.Random(seed), list[list[Pack]]()
    remaining, size = epochs * sum(len(pack.cases) for pack in given), batch_cases
    while remaining > 0:
        for pack in rng.sample(given, len(given)):
            if remaining <= 0:
                break
            if size >= batch_cases:
                steps.append([])
                size = 0
            steps[-1].append(pack)
            size, remaining = size + len(pack.cases), remaining - len(pack.cases)
    return steps


def by_tokens(given: Sequence[Pack], max_tokens: int) -> Iterator[list[int]]:
    """The cases, in passes of about `max_tokens`. A longer pack gets a pass to itself."""
    cases: list[int] = []
    tokens = 0
    for pack in given:
        if cases and tokens + pack.tokens > max_tokens:
            yield cases
            cases, tokens = [], 0
        cases += pack.cases
        tokens += pack.tokens
    if cases:
        yield cases


def distinct_tokens(segments: Sequence[Segment]) -> int:
    known: dict[bytes, Block] = {}
    blocks = {block.key: block for segment in segments for block in last_block(segment, known).lineage()}
    return sum(len(block.tokens) for block in blocks.values())
