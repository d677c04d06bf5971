"""Choosing the fast path, and trusting it only once it has matched the portable one on this very machine."""

import logging
import random
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from turnout.engine.backbone import Backbone, check_close, span_lengths
from turnout.engine.cache import BLOCK_TOKENS, PrefixCache, last_block
from turnout.engine.interface import Variant
from turnout.engine.plan import Plan, Target
from turnout.engine.pools import Pools
from turnout.engine.runner import PortableRunner, Runner
from turnout.heads.errors import LoadError
from turnout.heads.segments import Segment

log = logging.getLogger(__name__)

# The shape on which other servers' kernels have gone wrong: a long cached state, then a long question.
STATE_TOKENS, QUESTION_TOKENS = 4000, 230


def choose_runner(backbone: Backbone, pools: Pools, variants: Sequence[Variant], max_rows: int) -> Runner:
    if torch.cuda.get_device_capability(backbone.device) < (8, 0):
        return _portable(backbone, pools, "the GPU is older than Ampere")
    if backbone.dtype == torch.float32:
        return _portable(backbone, pools, "the fast path does not run in float32")
    return checked_runner(backbone, pools, variants, max_rows)


@torch.inference_mode()
def checked_runner(backbone: Backbone, pools: Pools, variants: Sequence[Variant], max_rows: int) -> Runner:
    requests = _requests(
        backbone, min(STATE_TOKENS, max_rows // 2, pools.token_slots // 2, backbone.max_positions // 2)
    )
    expected = {}
    for variant in variants:
        backbone.select(variant)
        # The plain way: each question alone, as one sequence, with no cache.
        alone = [Segment(s.path(), None, [(s.start + a, s.start + b) for a, b in s.reads]) for r in requests for s in r]
        expected[variant] = torch.cat([backbone.vectors([segment])[0] for segment in alone]).cpu()

    def check(runner: Runner) -> None:
        for variant, vectors in expected.items():
            check_close(
                _run(runner, variant, requests, backbone.recurrent), vectors, backbone.dtype, "the portable path's"
            )

    try:
        with ExitStack() as undo:
            from turnout.engine.cuda import layout, modules, runner

            with torch.inference_mode(False), torch.no_grad():
                modules.speed_up(backbone, undo)
            fast = runner.FastRunner(backbone, pools)
            check(fast)
            if _can_capture(backbone, modules.has_experts(backbone)):
                log.info("Capturing CUDA graphs")
                try:
                    fast.capture(variants, layout.grid(max_rows, backbone.recurrent), runner.graph_recorder())
                except RuntimeError as error:  # Out of memory, most likely. The kernels alone are still a gain.
                    fast.description += f" without CUDA graphs ({_reason(error)})"
                    log.warning("Serving on %s.", fast.description)
                    torch.cuda.empty_cache()
                check(fast)
            undo.pop_all()
            return fast
    except ImportError as error:
        return _portable(backbone, pools, f"{error.name} is missing; install turnout[gpu]")
    except Exception as error:  # A kernel may fail to build or to launch in any number of ways.
        log.debug("The fast path failed", exc_info=True)
        return _portable(backbone, pools, _reason(error))


def _reason(error: Exception) -> str:
    return (str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}").splitlines()[0][:200]


def _can_capture(backbone: Backbone, has_experts: bool) -> bool:
    """Only on Hopper and data-centre Blackwell does torch multiply grouped matrices without asking the host."""
    if backbone.device.type != "cuda":
        return False
    major, _ = torch.cuda.get_device_capability(backbone.device)
    return not has_experts or (major in (9, 10) and backbone.dtype == torch.bfloat16)


def _portable(backbone: Backbone, pools: Pools, reason: str) -> Runner:
    log.warning("Serving on the portable path, which is slower: %s.", reason)
    return PortableRunner(backbone, pools, f"portable kernels ({reason})")


def _requests(backbone: Backbone, state_tokens: int) -> list[list[Segment]]:
    """A new state with two questions, then that state from the cache, then a short one."""
    rng, size = random.Random(0), backbone.decoder.config.vocab_size

    def tokens(count: int) -> list[int]:
        return rng.choices(range(size // 32, size // 8), k=count)  # Ordinary tokens, which are well trained.

    def question(state: Segment, count: int) -> Segment:
        return Segment(tokens(count), state, [(0, 4), (count - 4, count)])

    long, short = Segment(tokens(state_tokens)), Segment(tokens(BLOCK_TOKENS // 2))
    asked = [question(long, max(4, min(QUESTION_TOKENS, state_tokens // 2))) for _ in range(4)]
    return [asked[:2], asked[2:], [question(short, 20)]]


def _run(runner: Runner, variant: Variant, requests: list[list[Segment]], recurrent: bool) -> Tensor:
    cache, vectors = PrefixCache(runner.pools.token_slots // BLOCK_TOKENS, 2 * recurrent, recurrent), []
    for segments in requests:
        cache.begin([])
        plan = Plan(cache)
        for target in (Target.of(segment, last_block(segment, {})) for segment in segments):
            plan.add(target, plan.missing(target))
        vectors.append(runner.start(variant, plan.build())() / span_lengths(segments))
        plan.commit()
    return torch.cat(vectors)
