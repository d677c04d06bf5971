"""What passes cost on a GPU's fast path, counted without one by `benchmarks/counts.py`."""

import random

import counts
import pytest
import shapes
import tiny

from turnout.engine.batching.plan import whole_pass
from turnout.engine.interface import Variant
from turnout.engine.tree.cuda import layout, scan_order
from turnout.engine.tree.runs import runs_of
from turnout.heads.segments import Segment


def questions(rng, state, count, length=40):
    return [Segment(rng.choices(range(2000), k=length), state, [(length - 1, length)]) for _ in range(count)]


@pytest.mark.triton
@pytest.mark.parametrize(
    ("name", "adapter", "most"), [("4B", None, 600), ("4B", "default", 899), ("35B-A3B", None, 1400)]
)
def test_a_pass_takes_few_launches_whatever_its_tree(name, adapter, most):
    runner, rng = counts.meta_runner(name, adapter=bool(adapter)), random.Random(0)
    passes = [shapes.request(rng, shapes.SHORT), shapes.request(rng, shapes.LONG), tiny.random_forest(rng, reads=30)]
    runner._select_adapter(Variant(adapter))  # Changing adapters is one more.
    first, *others = (counts.launches(runner, whole_pass(segments, True), Variant(adapter)) for segments in passes)
    layers = len(runner.backbone.layers)
    assert first["_scan_runs"] == 2 * 3 * layers // 4 and first["mm"] >= 4 * layers  # Both kinds are counted.
    assert first.total() <= most
    assert others == [first, first]


@pytest.mark.parametrize("cache", counts.CACHES)
def test_mixed_traffic_runs_on_graphs_with_little_padding(cache):
    costs = counts.replay(7, *counts.CACHES[cache], passes_per_load=12)
    assert min(cost.tokens for cost in costs) < 200 and max(cost.tokens for cost in costs) > 8000
    assert sum(cost.has_graph for cost in costs) >= 0.95 * len(costs)
    assert sum(cost.padded_tokens for cost in costs) < 1.05 * sum(cost.tokens for cost in costs)


@pytest.mark.parametrize("state_tokens", [1, 30, 64, 700, 9000])
@pytest.mark.parametrize(("requests", "asked"), [(1, 1), (1, 6), (1, 9), (1, 64), (5, 6), (6, 6), (40, 1)])
def test_a_cache_hit_never_costs_more_than_a_miss(state_tokens, requests, asked):
    rng = random.Random(0)
    count = requests if state_tokens < 9000 else 1
    states = [Segment([100 + number, *rng.choices(range(2000), k=state_tokens - 1)]) for number in range(count)]
    planner = counts.Planner(*counts.CACHES["80 GB card"])
    miss, hit = (planner.run([questions(rng, state, asked) for state in states]) for _ in range(2))
    assert all(cost.has_graph for cost in miss + hit)
    assert sum(cost.tokens for cost in hit) == count * asked * 40
    assert sum(cost.padded_tokens for cost in hit) <= sum(cost.padded_tokens for cost in miss)
    # Each question reads its state once, and nothing else moves.
    assert sum(cost.states_moved for cost in hit) == count * asked < sum(cost.states_moved for cost in miss)


@pytest.mark.parametrize("seed", range(5))
def test_a_state_that_is_partly_cached_costs_no_more_rows_and_at_most_three_more_states(seed):
    """It reads the state that it resumes from. If the shared part goes further, it writes and reads one there."""
    rng, warm, ids = random.Random(seed), counts.Planner(*counts.CACHES["80 GB card"]), []
    for _ in range(12):
        ids = ids[: rng.choice([len(ids), 45])] + rng.choices(range(2000), k=rng.randint(1, 300))
        request = questions(rng, Segment(ids), rng.randint(1, 9))
        (hit,), (miss,) = warm.run([request]), counts.Planner(*counts.CACHES["80 GB card"]).run([request])
        assert hit.has_graph and hit.padded_tokens <= miss.padded_tokens
        assert hit.states_moved <= miss.states_moved + 3


def test_the_grid_is_small_and_pads_little():
    grid = layout.grid(8192)
    assert len(grid) <= 40
    for rows in range(1, 8193, 37):
        shape = layout.cheapest(grid, whole_pass([Segment([0] * rows, None, [(0, 1)])], True))
        assert rows <= shape.rows < max(rows + 64, 1.125 * rows)


@pytest.mark.parametrize("max_rows", [32, 100, 1025, 5000, 20_000])
def test_a_full_pass_has_a_graph_under_any_budget(max_rows):
    assert max_rows <= layout.grid(max_rows)[-1].rows < max(max_rows + 64, 1.125 * max_rows)


@pytest.mark.parametrize("seed", range(20))
def test_each_run_is_scanned_once_and_after_the_state_that_it_needs(seed):
    batch = whole_pass(tiny.random_forest(random.Random(seed), reads=40), True)
    trunks, leaves = scan_order.trunks_and_leaves(runs_of(batch), scan_order.unkept_forks(batch))
    runs = sorted(run for lane in trunks + leaves for run in lane)
    assert [row for run in runs for row in range(run.start, run.stop)] == list(range(len(batch.tokens)))
    written = [run.destination for run in runs if run.destination != scan_order.NOTHING]
    assert sorted(written) == list(range(layout.needed(batch).scratch_states))
    for lane in trunks:  # Lanes run side by side, so a trunk can rely only on its own lane's earlier runs.
        for place, run in enumerate(lane):
            assert run.source in (scan_order.NOTHING, *(earlier.destination for earlier in lane[:place]))
    assert all(run.destination == scan_order.NOTHING for lane in leaves for run in lane)
