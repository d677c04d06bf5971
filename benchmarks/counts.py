"""What a pass on a GPU's fast path costs, counted with no GPU: launches, bytes of recurrent state, and graphs.

The models are the published shapes on torch's meta device, and the passes come from the engine's own scheduler.
"""

import json
import random
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from shapes import CONFIGS, LONG, SHORT, SHORT_SINGLE, SINGLE, build, request
from torch.utils._python_dispatch import TorchDispatchMode

from turnout.engine.batching.cache import Block, PrefixCache, last_block
from turnout.engine.batching.passes import Pass
from turnout.engine.batching.plan import whole_pass
from turnout.engine.batching.reads import PendingSegment
from turnout.engine.batching.scheduler import Job, Scheduler
from turnout.engine.interface import Variant
from turnout.engine.tree.backbone import Backbone
from turnout.engine.tree.cuda import layout
from turnout.engine.tree.cuda.scan_order import NOTHING
from turnout.engine.tree.pools import Pools
from turnout.engine.tree.tiles import TILE_ROWS
from turnout.heads.segments import Segment

BATCH_TOKENS = 8192
TAPS = 4
STATE_BYTES = 24 * 32 * 128 * 128 * 4  # The 4B shape's: layers, heads, keys, values, and float32.
# Pages and states in the default cache for the 4B shape.
CACHES = {"80 GB card": (11_000, 200), "24 GB card": (2_700, 30)}
NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}


class _ReadsAsZeros(TorchDispatchMode):
    """Lets code bring a meta tensor's values to the host."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation is torch.ops.aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        if operation is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 0
        return operation(*args, **kwargs)


class _CountsOperations(TorchDispatchMode):
    """One launch for each of torch's operations that computes or copies. A library may split a few in two."""

    def __init__(self, launches: Counter[str]) -> None:
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation.__name__.split(".")[0]
        if not operation.is_view and name not in NO_LAUNCH:
            self.launches[name] += 1
        return operation(*args, **kwargs or {})


def meta_runner(name: str, adapter: bool = False) -> Any:
    """The fast path's runner for a shape in `CONFIGS`. It needs Triton."""
    from peft import LoraConfig, get_peft_model

    from turnout.engine.tree.cuda.runner import FastRunner

    model = build(CONFIGS[name](), torch.device("meta"))
    adapters = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).eval() if adapter else None
    if hasattr(model.config, "num_experts"):
        model.set_experts_implementation("batched_mm")  # The others' shapes depend on values.
    with (
        _ReadsAsZeros(),
        patch("turnout.engine.tree.backbone.check_close"),  # There are no values to compare.
        patch.dict(TILE_ROWS, meta=TILE_ROWS["cuda"]),
    ):
        backbone = Backbone(model, adapters)
    return FastRunner(backbone, Pools(backbone.footprint, 4, 2), ExitStack())


@contextmanager
def instead_of_launching(launch: Callable[..., None]) -> Iterator[None]:
    """Each Triton launch becomes `launch(kernel, *args, **options)`, compiled or interpreted."""
    from turnout.engine.tree.cuda.kernels import _rms_norm

    with patch.object(
        type(_rms_norm), "run", lambda kernel, *args, grid, warmup, **named: launch(kernel, *args, **named)
    ):
        yield


@torch.no_grad()  # In inference mode, torch would show a `reshape` without saying whether it copies.
def launches(runner: Any, batch: Pass, variant: Variant) -> Counter[str]:
    """By kernel, from loading the pass's buffer to reading its results, as if the pass had no graph."""
    counted: Counter[str] = Counter()
    buffer = layout.lay_out(batch, layout.needed(batch), runner.taps).to("meta")
    with (
        patch("turnout.engine.tree.cuda.runner.lay_out", return_value=buffer),
        patch.object(runner, "_upload", lambda tensor: tensor.to("meta")),
        instead_of_launching(lambda kernel, *_, **__: counted.update([kernel.__name__])),
        _ReadsAsZeros(),
        _CountsOperations(counted),
    ):
        runner.start(variant, batch)
    return counted


@dataclass(frozen=True)
class Cost:
    has_graph: bool
    tokens: int
    padded_tokens: int
    states_moved: int  # Reads and writes of a whole recurrent state, in the table that the scan's kernel follows.


def cost(batch: Pass) -> Cost:
    graph = layout.cheapest(layout.grid(BATCH_TOKENS), batch)
    shape = graph or layout.needed(batch)
    fields = layout.Layout(layout.lay_out(batch, shape, TAPS), shape, TAPS, None)  # type: ignore[arg-type]
    visited_runs = fields["runs"].view(-1, 4)[: int(fields["leaf_lanes"][-1])]
    return Cost(graph is not None, len(batch.tokens), shape.rows, int((visited_runs[:, 2:] != NOTHING).sum()))


class Planner:
    """The engine's scheduler and cache, with no model behind them."""

    def __init__(self, pages: int, states: int) -> None:
        self.scheduler = Scheduler[Job](PrefixCache(pages, states, recurrent=True), BATCH_TOKENS)

    def submit(self, segments: list[Segment]) -> None:
        known: dict[bytes, Block] = {}
        targets = deque(PendingSegment.of(segment, last_block(segment, known)) for segment in segments)
        self.scheduler.admit([Job(Variant(), targets)])

    @property
    def waiting(self) -> int:
        return sum(not job.future.done() for job in self.scheduler.queue)

    def run_pass(self) -> Cost:
        scheduled = self.scheduler.schedule()
        assert scheduled is not None
        batch = scheduled.plan.build()
        self.scheduler.complete(scheduled)
        for job in scheduled.jobs:
            if not job.pending:
                job.future.set_result(None)
        self.scheduler.admit([])
        return cost(batch)

    def run(self, requests: list[list[Segment]]) -> list[Cost]:
        for segments in requests:
            self.submit(segments)
        costs = []
        while self.waiting:
            costs.append(self.run_pass())
        return costs


class MixedTraffic:
    """Requests behind one system prompt. Most states are new; some come again, and some grow, as an agent's do."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)
        self.opening = self._tokens(45)
        self.option_list = Segment(self.opening + self._tokens(700))
        self.recent: deque[list[int]] = deque([self.opening], maxlen=50)

    def _tokens(self, count: int) -> list[int]:
        return self.rng.choices(range(100, 2000), k=count)

    def request(self) -> list[Segment]:
        rng = self.rng
        kind = rng.choices(["new", "again", "grown", "long list"], [55, 20, 15, 10])[0]
        if kind == "long list":  # Such a list goes ahead of the state.
            state = Segment(self._tokens(rng.randint(5, 60)), self.option_list)
        else:
            ids = self.opening if kind == "new" else rng.choice(self.recent)
            if kind != "again":
                ids = ids + self._tokens(min(int(rng.lognormvariate(4.6, 1.4)) + 1, 12_000))
            self.recent.append(ids)
            state = Segment(ids)
        count = rng.choices([1, 2, 3, 6, 9, 20, 60], [40, 15, 15, 18, 7, 4, 1])[0]
        preamble = self._tokens(rng.choice([0, 0, 0, 40]))  # Some requests' questions all begin alike.
        questions = [preamble + self._tokens(rng.randint(8, 80)) for _ in range(count)]
        return [Segment(ids, state, [(len(ids) - 1, len(ids))]) for ids in questions]


def replay(seed: int, pages: int, states: int, passes_per_load: int = 25) -> list[Cost]:
    """From one client up to a full queue. Each client sends its next request as soon as it has an answer."""
    planner, traffic, costs = Planner(pages, states), MixedTraffic(seed), []
    for clients in (1, 2, 4, 8, 16, 64, 256):
        for _ in range(passes_per_load):
            for _ in range(clients - planner.waiting):
                planner.submit(traffic.request())
            costs.append(planner.run_pass())
    return costs


def main() -> None:
    rng = random.Random(0)
    for name, workloads, adapter in (
        ("4B", (SHORT_SINGLE, SHORT, LONG), False),
        ("4B", (SHORT,), True),
        ("35B-A3B", (SINGLE,), False),
    ):
        runner, variant = meta_runner(name, adapter), Variant("default" if adapter else None)
        counts = [launches(runner, whole_pass(request(rng, each), True), variant).total() for each in workloads]
        print(json.dumps({"shape": name, "unmerged_adapter": adapter, "launches": counts}))

    planner, first = Planner(*CACHES["80 GB card"]), request(rng, SHORT)
    again = [Segment(segment.tokens[::-1], segment.parent, segment.reads) for segment in first]
    for title, segments in (("new state, 6 questions", first), ("cached state, 6 questions", again)):
        (found,) = planner.run([segments])
        print(
            json.dumps({"pass": title, "rows": found.padded_tokens, "state_gb": found.states_moved * STATE_BYTES / 1e9})
        )

    for title, (pages, states) in CACHES.items():
        costs = [found for seed in range(4) for found in replay(seed, pages, states)]
        with_graph = sum(found.has_graph for found in costs) / len(costs)
        padding = sum(found.padded_tokens for found in costs) / sum(found.tokens for found in costs) - 1
        print(json.dumps({"replay": title, "passes": len(costs), "with_graph": with_graph, "padding": padding}))


if __name__ == "__main__":
    main()
