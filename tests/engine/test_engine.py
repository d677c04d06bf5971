"""Batching, caches and failures, on segments."""

import gc
import random
import threading

import pytest
import tiny
import torch
from faults import paused, poison_with_huge_allocation, poison_with_nan
from running import until

from turnout.engine.interface import Variant
from turnout.engine.tree.backbone import Backbone
from turnout.engine.tree.budget import Budget, divide
from turnout.engine.tree.cpu import runner as cpu_runner
from turnout.engine.tree.engine import TorchEngine
from turnout.engine.tree.pools import Pools
from turnout.engine.tree.runner import PortableRunner
from turnout.heads.errors import LoadError, NotFinite, OutOfMemory, Overloaded
from turnout.heads.segments import Segment, every_position

POISON = tiny.VOCAB - 1


@pytest.fixture
def start(device, monkeypatch):
    engines, threads = [], torch.get_num_threads()

    def start(kind="dense", pages=200, states=20, batch=256, queue=100, result_bytes=1 << 20, run="singly"):
        backbone = Backbone(tiny.model(kind).to(device))
        budget = Budget(0, result_bytes, pages, states * backbone.recurrent)
        pools = Pools(backbone.footprint, pages, budget.states)
        if run == "paired":
            if device.type != "cpu":
                pytest.skip("only a CPU pairs its passes")
            monkeypatch.setattr(cpu_runner, "LEAST_PAIRED_ROWS", 1)
            torch.set_num_threads(2)
        runner = cpu_runner.CpuRunner(backbone, pools) if run == "paired" else PortableRunner(backbone, pools)
        runner.overlaps |= run == "overlapped"
        engines.append(TorchEngine(runner, budget, batch, queue))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
    torch.set_num_threads(threads)


def submit(engine, *segments, variant=None):
    return engine.submit(variant or Variant(), segments, lambda vectors: vectors)


def tokens(count, seed):
    return random.Random(seed).choices(range(POISON), k=count)


def branch(trunk, seed=0, count=5):
    return Segment(tokens(count, f"branch {seed}"), Segment(trunk), [(count - 1, count)])


@torch.no_grad()
def assert_plain(stock, segments, future):
    for segment, vectors in zip(segments, future.result(60), strict=True):
        torch.testing.assert_close(vectors, tiny.plain_vectors(stock, segment), atol=3e-4, rtol=0)


@pytest.mark.parametrize(("kind", "two_way"), [("dense", 0), ("hybrid", 0), ("hybrid", 1), ("part_sliding", 0)])
@pytest.mark.parametrize(("pages", "states", "batch"), [(9, 5, 32), (20, 10, 70), (300, 60, 400)])
@pytest.mark.parametrize("run", ["singly", "overlapped", "paired"])
def test_any_mix_of_jobs_and_any_cache_size_match_the_plain_path(start, kind, two_way, pages, states, batch, run):
    engine = start(kind, pages, states, batch, result_bytes=0, run=run)
    stock, rng = tiny.model(kind), random.Random(pages)
    forest = tiny.random_forest(rng, reads=40) + tiny.random_forest(rng, reads=40 * two_way, two_way=True)
    for _ in range(3):
        jobs = [rng.sample(forest, rng.randint(1, 4)) for _ in range(12)]
        futures = [submit(engine, *job) for job in jobs]
        futures.pop().cancel()
        for job, future in zip(jobs, futures, strict=False):
            assert_plain(stock, job, future)
    cache = engine._scheduler.cache
    for slots in (cache.pages, cache.states):
        until(lambda slots=slots: sorted([*slots._free, *slots._entries.values()]) == [*range(1, slots.capacity + 1)])


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_repeated_state_or_question_is_not_computed_again(start, kind):
    engine, state = start(kind), tokens(100, 0)
    for question, computed in [(0, 105), (1, 110), (1, 110)]:
        segment = branch(state, question)
        assert_plain(tiny.model(kind), [segment], submit(engine, segment))
        assert engine.statistics().tokens == computed


@pytest.mark.parametrize(("kind", "costs"), [("dense", [121, 25, 25]), ("hybrid", [121, 121, 25])])
def test_a_shared_opening_is_reused(start, kind, costs):
    """A hybrid learns where the opening ends from the second state that has it."""
    engine = start(kind)
    for seed, cost in enumerate(costs):
        before, segment = engine.statistics().tokens, branch(tokens(96, "opening") + tokens(20, seed))
        assert_plain(tiny.model(kind), [segment], submit(engine, segment))
        assert engine.statistics().tokens - before == cost


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.parametrize("batch", [32, 70, 400])
@torch.no_grad()
def test_every_position_of_a_span_is_the_plain_hidden_state_cached_or_not_and_in_any_number_of_passes(
    start, kind, batch
):
    engine, stock, state = start(kind, batch=batch), tiny.model(kind), Segment(tokens(75, "state"))
    texts = [tokens(64, "opening") + tokens(86, seed) for seed in range(2)]  # They fork inside the span.
    segments = [Segment(ids, state, [(3, 140), *every_position(20, 131), (149, 150)]) for ids in texts]

    def expected(segment):
        hidden = tiny.plain_hidden(stock, segment.path())[75:]
        return torch.cat([hidden[3:140].mean(0, keepdim=True), hidden[20:131], hidden[149:]])

    def assert_right(found, segments):
        torch.testing.assert_close([each.cpu() for each in found], list(map(expected, segments)), atol=3e-4, rtol=0)

    assert_right(engine.backbone.vectors(segments), segments)
    assert_right(first := submit(engine, *segments).result(60), segments)
    assert first[0].shape == (113, engine.width)

    before = engine.statistics()
    assert_right(submit(engine, *segments).result(60), segments)
    assert engine.statistics().tokens == before.tokens
    assert engine.statistics().cached_results == before.cached_results + 2

    on_cached_state = Segment(tokens(150, "new"), state, segments[0].reads)
    assert_right(submit(engine, on_cached_state).result(60), [on_cached_state])
    assert engine.statistics().tokens == before.tokens + 150


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_gradients_flow_through_every_position_as_on_the_plain_path(kind):
    ours, stock, ids = tiny.model(kind), tiny.model(kind), tokens(90, 0)
    weights = torch.randn(40, ours.config.hidden_size, generator=torch.Generator().manual_seed(0))
    (found,) = Backbone(ours).vectors([Segment(ids[40:], Segment(ids[:40]), every_position(5, 45))])
    (found * weights).sum().backward()
    (tiny.plain_hidden(stock, ids)[45:85] * weights).sum().backward()
    found, expected = (model.get_input_embeddings().weight.grad for model in (ours, stock))
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_a_part_with_no_row_to_read_is_still_checked_and_not_cached(start):
    engine, segment = start(batch=64), branch([POISON, *tokens(200, 0)])
    with engine.backbone.model.get_input_embeddings().register_forward_hook(poison_with_nan(POISON)):
        assert isinstance(submit(engine, segment).exception(60), NotFinite)
    assert_plain(tiny.model("dense"), [segment], submit(engine, segment))


def test_caches_keep_variants_and_reads_apart(start):
    engine, shallow = start(), tiny.model("dense")
    shallow.model.layers = shallow.model.layers[:1]
    segment = branch(tokens(64, 0))
    other_read = Segment(segment.tokens, segment.parent, [(0, 3)])
    assert_plain(shallow, [segment], submit(engine, segment, variant=Variant(depth=1)))
    assert_plain(tiny.model("dense"), [segment, other_read], submit(engine, segment, other_read))


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_long_state_gives_the_same_answer_from_the_cache_every_time(start, kind):
    engine, stock, state = start(kind, batch=1024, result_bytes=0), tiny.model(kind), tokens(4000, 0)
    segments = [branch(state, seed, 230) for seed in range(2)]
    assert_plain(stock, segments, first := submit(engine, *segments))
    for _ in range(20):
        torch.testing.assert_close(submit(engine, *segments).result(), first.result(), atol=1e-4, rtol=0)
    assert engine.statistics().tokens <= 4000 + 21 * 460


def test_nothing_accumulates_over_many_varied_jobs(start):
    engine, rng = start("hybrid", pages=30, states=8, result_bytes=20_000), random.Random(0)

    def live_tensors(jobs):
        for _ in range(jobs):
            submit(engine, branch(tokens(rng.randint(1, 400), rng.random()))).result()
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    full = live_tensors(30)
    assert live_tensors(100) <= full + 20
    for slots in (engine._scheduler.cache.pages, engine._scheduler.cache.states):
        assert sorted([*slots._free, *slots._entries.values()]) == list(range(1, slots.capacity + 1))


def test_waiting_jobs_share_a_pass(start):
    engine = start()
    with paused(engine):
        futures = [submit(engine, branch(tokens(20, seed))) for seed in range(8)]
    for future in futures:
        future.result()
    assert engine.statistics().passes == 2


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_two_passes_at_once_keep_to_their_own_rows_and_cached_states(start, kind):
    """The cache has one state, which the second pass would like to overwrite before the first has read it."""
    engine, state = start(kind, states=1, batch=64, run="paired"), tokens(40, 0)
    submit(engine, branch(state)).result()
    segments, written, threads = [branch(state, 1, 50), branch(tokens(35, 1))], threading.Event(), set()

    def wait_for_the_other(_, inputs):
        threads.add(threading.get_ident())
        assert inputs[0].shape[1] != 50 or written.wait(60)

    decoder = engine.backbone.decoder
    with paused(engine):
        futures = [submit(engine, segment) for segment in segments]
        decoder.layers[0].register_forward_pre_hook(wait_for_the_other)
        decoder.norm.register_forward_pre_hook(lambda _, inputs: written.set() if inputs[0].shape[1] == 40 else None)
    for segment, future in zip(segments, futures, strict=True):
        assert_plain(tiny.model(kind), [segment], future)
    assert len(threads) == 2


@pytest.mark.parametrize("run", ["overlapped", "paired"])
def test_a_pass_does_not_repeat_what_the_one_beside_it_computes(start, run):
    engine, state = start(batch=128, run=run), tokens(100, 0)
    with paused(engine):
        futures = [submit(engine, branch(state, seed, 20)) for seed in range(2)]
    for future in futures:
        future.result()
    assert engine.statistics().tokens == 1 + 100 + 2 * 20


def test_a_short_job_waits_for_one_pass_of_a_long_one(start):
    engine = start(batch=64)
    with paused(engine, branch(tokens(2000, 0))) as long:
        short = engine.submit(Variant(), [branch(tokens(10, 1))], lambda _: engine.statistics().passes)
    assert short.result() == 2
    long.result()
    assert engine.statistics().tokens == 2005 + 15


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_long_jobs_that_cannot_share_the_cache_take_turns(start, kind):
    engine, segments = start(kind, pages=20, batch=64), [branch(tokens(500, seed)) for seed in range(3)]
    with paused(engine):
        futures = [submit(engine, segment) for segment in segments]
    for segment, future in zip(segments, futures, strict=True):
        assert_plain(tiny.model(kind), [segment], future)
    assert engine.statistics().tokens == 1 + 3 * 505


def test_an_abandoned_job_is_dropped_even_part_way(start):
    engine = start(batch=64)
    with paused(engine, branch(tokens(2000, 0))) as long:
        assert submit(engine, branch(tokens(30, 1))).cancel()
        assert long.cancel()
    submit(engine, branch(tokens(10, 2))).result()
    assert engine.statistics().tokens == 64 + 15


def test_a_full_queue_refuses_and_then_recovers(start):
    engine = start(queue=2)
    with paused(engine):
        waiting = submit(engine, branch([1]))
        with pytest.raises(Overloaded):
            submit(engine, branch([2]))
    waiting.result()
    assert_plain(tiny.model("dense"), [branch([2])], submit(engine, branch([2])))


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
@pytest.mark.parametrize(("hook", "error"), [(poison_with_nan, NotFinite), (poison_with_huge_allocation, OutOfMemory)])
@pytest.mark.parametrize(("batch", "run"), [(256, "singly"), (50, "paired")])
def test_a_failure_fails_only_its_own_job_and_is_not_cached(start, kind, hook, error, batch, run):
    engine, stock = start(kind, batch=batch, run=run), tiny.model(kind)
    good, bad = [branch(tokens(20, seed)) for seed in range(4)], branch([*tokens(20, 9), POISON])
    with engine.backbone.model.get_input_embeddings().register_forward_hook(hook(POISON)):
        with paused(engine):
            futures = [submit(engine, segment) for segment in [*good[:2], bad, *good[2:]]]
        with pytest.raises(error):
            futures.pop(2).result()
        for segment, future in zip(good, futures, strict=True):
            assert_plain(stock, [segment], future)
    assert_plain(stock, [bad], submit(engine, bad))


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_the_caches_stay_within_their_budget(kind):
    footprint, cpu = Backbone(tiny.model(kind)).footprint, torch.device("cpu")
    budget = divide(0.01, footprint, 4096, cpu)
    pools = (budget.pages + 1) * footprint.page_bytes + (budget.states + 1) * footprint.state_bytes
    assert 0.99 * budget.total_bytes < pools + budget.result_bytes <= budget.total_bytes == int(0.01 * 2**30)
    with pytest.raises(LoadError, match="--cache-gib"):
        divide(0.0001, footprint, 4096, cpu)
