"""How cases are grouped for training: into packs, packs into optimizer steps, and a step into passes of the model."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from turnout.engine.batching.cache import Block, last_block
from turnout.heads.cases import Case
from turnout.heads.questions import as_text
from turnout.heads.segments import Segment
from turnout.training.cases.truth import group_key, is_post_error

PASS_TOKENS = 2048  # About how many tokens go through the model at once, which bounds the memory.
MAX_PACK_CASES = 6  # More would share more tokens, but leave a step with too few episodes.
MIN_SHARED_CHARS = 40
POST_ERROR_SHARE = 0.15  # Cases that follow an error are repeated until they are about this share of all,
MAX_POST_ERROR_COPIES = 4  # or until each appears this many times.


@dataclass(frozen=True)
class Pack:
    """Cases whose states start alike. They stay together, so that the tokens they share are computed once."""

    cases: list[int]  # Indices into the list of cases.
    tokens: int  # With shared tokens counted once.


def make_packs(cases: Sequence[Case], segments_by_case: Sequence[Sequence[Segment]]) -> list[Pack]:
    """Only neighbours are packed together, since an importer writes an episode's steps in order."""
    members: list[list[int]] = []
    for index, case in enumerate(cases):
        if members and len(members[-1]) < MAX_PACK_CASES and _starts_like(case, cases[index - 1]):
            members[-1].append(index)
        else:
            members.append([index])
    packs = []
    for indices in members:
        segments = [segment for index in indices for segment in segments_by_case[index]]
        packs.append(Pack(indices, distinct_tokens(segments)))
    return packs


def _starts_like(case: Case, previous: Case) -> bool:
    """Whether the two are of one group, and this state starts with the first half of the previous one."""
    if group_key(case) != group_key(previous):
        return False
    previous_text = as_text(previous.state)
    opening = previous_text[: len(previous_text) // 2]
    return len(opening) >= MIN_SHARED_CHARS and as_text(case.state).startswith(opening)


def with_post_error_repeats(cases: Sequence[Case], packs: Sequence[Pack]) -> list[Pack]:
    """Adds copies of the cases that follow an error, which are scarce.

    A state shows whether it follows an error, so the copies bias the answers for neither kind of state.
    """
    scarce = []
    for pack in packs:
        post_error = [index for index in pack.cases if is_post_error(cases[index])]
        if post_error:
            scarce.append(Pack(post_error, pack.tokens))
    copies = min(int(POST_ERROR_SHARE * len(cases) / max(count_cases(scarce), 1)), MAX_POST_ERROR_COPIES)
    repeated = list(packs)
    for _ in range(copies - 1):
        repeated += scarce
    return repeated


def sample_packs(packs: Sequence[Pack], max_cases: float, max_tokens: float, seed: int) -> list[Pack]:
    """Random packs, until they reach either limit."""
    chosen, cases, tokens = [], 0, 0
    for pack in random.Random(seed).sample(packs, len(packs)):
        if cases >= max_cases or tokens >= max_tokens:
            break
        chosen.append(pack)
        cases += len(pack.cases)
        tokens += pack.tokens
    return chosen


def plan_steps(packs: Sequence[Pack], step_cases: int, epochs: float, seed: int) -> list[list[Pack]]:
    """The packs of each optimizer step. Every step but the last has at least `step_cases` cases."""
    steps: list[list[Pack]] = []
    cases_left = epochs * count_cases(packs)
    for pack in _reshuffled_for_ever(packs, seed):
        if not steps or count_cases(steps[-1]) >= step_cases:
            steps.append([])
        steps[-1].append(pack)
        cases_left -= len(pack.cases)
        if cases_left <= 0:
            break
    return steps


def _reshuffled_for_ever(packs: Sequence[Pack], seed: int) -> Iterator[Pack]:
    rng = random.Random(seed)
    while packs:
        yield from rng.sample(packs, len(packs))


def in_passes(packs: Iterable[Pack]) -> Iterator[list[int]]:
    """The packs' cases, in passes of up to PASS_TOKENS. A longer pack gets a pass to itself."""
    cases: list[int] = []
    tokens = 0
    for pack in packs:
        if cases and tokens + pack.tokens > PASS_TOKENS:
            yield cases
            cases, tokens = [], 0
        cases += pack.cases
        tokens += pack.tokens
    if cases:
        yield cases


def count_cases(packs: Iterable[Pack]) -> int:
    return sum(len(pack.cases) for pack in packs)


def count_tokens(packs: Iterable[Pack]) -> int:
    return sum(pack.tokens for pack in packs)


def distinct_tokens(segments: Sequence[Segment]) -> int:
    """How many tokens a pass over these segments and their ancestors computes."""
    known: dict[bytes, Block] = {}
    blocks = {block.key: block for segment in segments for block in last_block(segment, known).lineage()}
    return sum(len(block.tokens) for block in blocks.values())
