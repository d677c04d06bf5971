"""Choosing the fast path, and trusting it only once it has matched the portable one on this very machine."""

import logging
import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from turnout.engine.batching.cache import BLOCK_TOKENS, PrefixCache, last_block
from turnout.engine.batching.plan import Plan
from turnout.engine.batching.reads import PendingSegment
from turnout.engine.interface import Variant
from turnout.engine.tree.backbone import Backbone, span_lengths
from turnout.engine.tree.closeness import check_close_in_some_draw
from turnout.engine.tree.cuda.layout import TILE_ROWS, grid
from turnout.engine.tree.pools import Pools
from turnout.engine.tree.runner import PortableRunner, Runner
from turnout.heads.errors import LoadError
from turnout.heads.segments import Segment

if TYPE_CHECKING:  # Importing it needs Triton, which a machine with no GPU lacks.
    from turnout.engine.tree.cuda.runner import FastRunner

log = logging.getLogger(__name__)

# The shape on which other servers' kernels have gone wrong: a long cached state, then a long question.
STATE_TOKENS, QUESTION_TOKENS = 4000, 256
DRAWS = 3  # Of the tokens, for the same shapes. A later one is run only if the earlier ones leave doubt.


def choose_runner(backbone: Backbone, pools: Pools, variants: Sequence[Variant], max_rows: int) -> Runner:
    if torch.cuda.get_device_capability(backbone.device) < (8, 0):
        return _portable(backbone, pools, "the GPU is older than Ampere")
    if backbone.dtype == torch.float32:
        return _portable(backbone, pools, "the fast path does not run in float32")
    return checked_runner(backbone, pools, variants, max_rows)


@torch.inference_mode()
def checked_runner(backbone: Backbone, pools: Pools, variants: Sequence[Variant], max_rows: int) -> Runner:
    """The fast runner if it matches the portable path on a few requests. Otherwise the portable one, with a warning."""
    most_state_tokens = min(STATE_TOKENS, max_rows // 2, pools.token_slots // 2, backbone.max_positions // 2)
    draws = [check_requests(backbone, most_state_tokens, seed) for seed in range(DRAWS)]
    expected = {variant: [_run_plainly(backbone, variant, requests) for requests in draws] for variant in variants}

    def check(runner: Runner) -> None:
        for variant, vectors in expected.items():
            found = (_run_with_cache(runner, variant, requests) for requests in draws)
            check_close_in_some_draw(zip(found, vectors, strict=True), backbone.dtype, "the portable path's")

    try:
        with ExitStack() as undo:
            from turnout.engine.tree.cuda.runner import FastRunner

            fast = FastRunner(backbone, pools, undo)
            check(fast)
            _add_graphs(fast, variants, max_rows, check)
            undo.pop_all()  # The kernels stay in.
            return fast
    except ImportError as error:
        return _portable(backbone, pools, f"{error.name} is missing; install turnout[gpu]")
    except Exception as error:  # A kernel may fail to build or to launch in any number of ways.
        log.debug("The fast path failed", exc_info=True)
        return _portable(backbone, pools, _reason(error))


def _reason(error: Exception) -> str:
    """One short line, for a runner's description."""
    text = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
    return text.splitlines()[0][:200]


def _add_graphs(
    fast: "FastRunner", variants: Sequence[Variant], max_rows: int, check: Callable[[Runner], None]
) -> None:
    """Without graphs the kernels alone are still a gain, so a failure here does not give up the fast path."""
    from turnout.engine.tree.cuda.modules import has_other_experts
    from turnout.engine.tree.cuda.runner import graph_recorder

    backbone = fast.backbone
    if has_other_experts(backbone) and not _has_grouped_kernel(backbone):
        fast.drop_graphs("experts of this kind need bfloat16 on Hopper or data-centre Blackwell")
    else:
        log.info("Capturing CUDA graphs")
        try:
            fast.capture(variants, grid(max_rows), graph_recorder(backbone.device))
            check(fast)
            return
        except (RuntimeError, LoadError) as error:  # Out of memory, most likely.
            fast.drop_graphs(_reason(error))
    log.warning("Short requests will be slower than they could be: serving on %s.", fast.description)
    torch.cuda.empty_cache()
    check(fast)


def _has_grouped_kernel(backbone: Backbone) -> bool:
    """Only on Hopper and data-centre Blackwell does torch multiply grouped matrices without asking the host."""
    if backbone.device.type != "cuda" or backbone.dtype != torch.bfloat16:
        return False
    major, _ = torch.cuda.get_device_capability(backbone.device)
    return major in (9, 10)


def _portable(backbone: Backbone, pools: Pools, reason: str) -> Runner:
    log.warning("Serving on the portable path (plain torch), which is slower than the GPU kernels: %s.", reason)
    return PortableRunner(backbone, pools, f"portable kernels ({reason})")


def check_requests(backbone: Backbone, most_state_tokens: int, seed: int = 0) -> list[list[Segment]]:
    """A new state with two questions, then that state from the cache with two more, then a short request.

    Kernels work in tiles of 32 or 64 rows, and have gone wrong where the last tile holds a single row. So states,
    questions, whole prompts and whole passes all come in lengths that are one more than a multiple of those.
    """
    rng, size = random.Random(seed), backbone.decoder.config.vocab_size

    def tokens(count: int) -> list[int]:
        return rng.choices(range(size // 32, size // 8), k=count)  # Ordinary tokens, which are well trained.

    def question(state: Segment, ids: list[int]) -> Segment:
        return Segment(ids, state, [(0, 4), (len(ids) - 1, len(ids))])

    whole_tiles = max(1, (most_state_tokens - 1) // TILE_ROWS)
    long = Segment(tokens(whole_tiles * TILE_ROWS + 1))
    question_tokens = QUESTION_TOKENS if long.end > 2 * QUESTION_TOKENS else TILE_ROWS
    opening = tokens(BLOCK_TOKENS)  # Questions that share it fork at a recurrent state that the cache does not keep.
    return [
        [question(long, tokens(count)) for count in (question_tokens, TILE_ROWS)],
        [question(long, opening + tokens(count - len(opening))) for count in (question_tokens + 1, TILE_ROWS)],
        [question(Segment(tokens(BLOCK_TOKENS // 2)), tokens(BLOCK_TOKENS // 2 + 1))],
    ]


def _run_plainly(backbone: Backbone, variant: Variant, requests: list[list[Segment]]) -> Tensor:
    """[all reads, width] on the host. Each question runs alone, as one sequence, with no cache."""
    backbone.select(variant)
    vectors = []
    for question in chain.from_iterable(requests):
        reads = [(question.start + start, question.start + stop) for start, stop in question.reads]
        vectors += backbone.vectors([Segment(question.path(), None, reads)])
    return torch.cat(vectors).cpu()


def _run_with_cache(runner: Runner, variant: Variant, requests: list[list[Segment]]) -> Tensor:
    """The same from one pass for each request. It overwrites the start of the runner's pools."""
    recurrent = runner.backbone.recurrent
    cache = PrefixCache(runner.pools.token_slots // BLOCK_TOKENS, 2 if recurrent else 0, recurrent)
    vectors = []
    for segments in requests:
        cache.begin([])
        plan = Plan(cache)
        for target in (PendingSegment.of(segment, last_block(segment, {})) for segment in segments):
            plan.add(target, plan.missing(target))
        vectors.append(runner.start(variant, plan.build())() / span_lengths(segments))
        plan.commit()
    return torch.cat(vectors)
