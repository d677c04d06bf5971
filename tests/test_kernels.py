"""The GPU's fast path. With no GPU its kernels run in Triton's interpreter: `TRITON_INTERPRET=1 pytest -m triton`."""

import logging
import os
import random
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from turnout.engine import fp8
from turnout.engine.backbone import Backbone
from turnout.engine.budget import Budget
from turnout.engine.cuda import layout, setup
from turnout.engine.cuda.runner import FastRunner, graph_recorder
from turnout.engine.interface import Variant
from turnout.engine.plan import whole_pass
from turnout.engine.pools import Pools
from turnout.engine.torch_engine import TorchEngine
from turnout.heads.segments import Segment

ON_GPU = torch.cuda.is_available()
# The interpreter has no bfloat16, and flash-linear-attention's compiled kernels are made for it.
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 0.1) if ON_GPU else ("cpu", torch.float32, 1e-3)
SHAPES = [layout.Shape(64, (2, 4)), layout.Shape(128, (2, 4, 4))]
WIDE_HEADS = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


def model_of(kind):
    return tiny.model(kind, num_attention_heads=2, num_key_value_heads=1, **WIDE_HEADS if "hybrid" in kind else {})


def backbone_of(kind):
    return Backbone(model_of(kind).to(DEVICE, DTYPE))


@pytest.fixture
def interpreted(monkeypatch):
    """The interpreter cannot time a kernel, so each takes its first configuration. Its loop counters lack `.to`."""
    if not ON_GPU:
        assert os.environ.get("TRITON_INTERPRET") == "1"
        import triton.language as tl
        from fla.ops.common import chunk_delta_h
        from triton.runtime.autotuner import Autotuner

        monkeypatch.setattr(Autotuner, "prune_configs", lambda tuner, _: tuner.configs[:1])
        monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0])
        counters = lambda *bounds: (tl.full([], n, tl.int32) for n in range(*bounds))  # noqa: E731
        monkeypatch.setattr(chunk_delta_h, "range", counters, raising=False)


@pytest.mark.triton
@pytest.mark.parametrize(
    ("kind", "two_way"), [("dense", False), ("part_sliding", False), ("hybrid", False), ("hybrid_moe", True)]
)
@torch.no_grad()
def test_graphs_and_single_kernels_match_the_plain_path_cached_and_uncached(interpreted, kind, two_way):
    from turnout.engine.cuda.modules import speed_up

    backbone, rng = backbone_of(kind), random.Random(1)
    forest = tiny.random_forest(rng, reads=12, longest=70, two_way=two_way)
    stock = model_of(kind)
    speed_up(backbone, ExitStack())
    runner = FastRunner(backbone, Pools(backbone.footprint, 30, 8 * backbone.recurrent))
    shapes = [shape if backbone.recurrent else layout.Shape(shape.rows, ()) for shape in SHAPES]
    # With no GPU, a step that is simply run again shows that it depends on nothing but its buffer.
    runner.capture([Variant()], shapes, graph_recorder() if ON_GPU else lambda step: step)
    engine = TorchEngine(runner, Budget(0, 0, 30, 8 * backbone.recurrent), 200, 100)
    try:
        for _ in range(3):
            jobs = [rng.sample(forest, rng.randint(1, 3)) for _ in range(3)]
            for job, future in [(job, engine.submit(Variant(), job, list)) for job in jobs]:
                for segment, vectors in zip(job, future.result(600), strict=True):
                    expected = tiny.plain_vectors(stock, segment)
                    assert (vectors - expected).norm() < TOLERANCE * expected.norm()
    finally:
        engine.close()
    assert engine.counters.cached_tokens > 0


@pytest.mark.triton
def test_a_kernel_that_misreads_the_cache_is_caught_at_start_up(interpreted, monkeypatch, caplog):
    from turnout.engine.cuda import attention

    def start():
        backbone = backbone_of("dense")
        return setup.checked_runner(backbone, Pools(backbone.footprint, 10, 0), [Variant()], 128)

    assert start().description.startswith("Triton kernels")
    monkeypatch.setattr(attention, "move_rows", lambda pool, *_, **__: pool.zero_())
    with caplog.at_level(logging.WARNING):
        runner = start()
    assert "portable kernels (on a test input its results differ" in runner.description
    assert "portable path" in caplog.text
    assert_runs_plainly(runner)


def assert_runs_plainly(runner):
    segment = Segment(range(50, 70), None, [(19, 20)])
    with torch.inference_mode():
        found = runner.start(Variant(), whole_pass([segment], False))()
        expected = tiny.plain_vectors(model_of("dense"), segment)
    assert (found - expected).norm() < TOLERANCE * expected.norm()


def test_without_triton_the_portable_path_serves_and_says_so(monkeypatch):
    for name in ("attention", "kernels", "modules"):
        monkeypatch.delitem(sys.modules, f"turnout.engine.cuda.{name}", raising=False)
        monkeypatch.delattr(f"turnout.engine.cuda.{name}", raising=False)
    backbone = backbone_of("dense")
    monkeypatch.setitem(sys.modules, "triton", None)
    runner = setup.checked_runner(backbone, Pools(backbone.footprint, 10, 0), [Variant()], 128)
    assert "triton is missing" in runner.description
    assert_runs_plainly(runner)


@pytest.mark.triton
@torch.inference_mode()
def test_a_pass_never_asks_the_host_for_a_value(interpreted):
    from turnout.engine.cuda.modules import speed_up

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            assert operation.__name__.split(".")[0] not in (
                "item",
                "_local_scalar_dense",
                "nonzero",
                "is_nonzero",
                "equal",
            )
            return operation(*args, **kwargs or {})

    for kind in ("dense", "hybrid_moe"):
        backbone = backbone_of(kind)
        speed_up(backbone, ExitStack())
        runner, steps = FastRunner(backbone, Pools(backbone.footprint, 4, 2)), []
        runner.capture([Variant()], [layout.Shape(64, (1, 2) * backbone.recurrent)], steps.append)
        with Watch():
            steps[0]()


@pytest.mark.triton
def test_the_kernels_compile_for_real_cards_within_their_shared_memory():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-3000:]
    kernels = {"_attend", "_move_rows", "_rms_norm", "_swiglu", "_to_fp8", "_convolve", "_rates", "_gated_norm"}
    assert {line.split()[0] for line in run.stdout.splitlines()} == kernels


@pytest.mark.triton
def test_the_fp8_kernel_matches_torch():
    from turnout.engine.cuda.kernels import to_fp8

    x = torch.randn(5, 200, generator=torch.Generator().manual_seed(0)).to(DEVICE, DTYPE)
    (ours, our_scales), (plain, scales) = to_fp8(x), fp8.to_fp8(x)
    torch.testing.assert_close(our_scales, scales)
    assert (ours.float() == plain.float()).float().mean() > 0.95  # The interpreter rounds a few differently.


@torch.no_grad()
def test_fp8_layers_stay_near_the_plain_ones():
    model = tiny.model("dense", hidden_size=128, intermediate_size=256, initializer_range=0.03).to(DEVICE, DTYPE)
    segment = Segment(range(50, 90), None, [(39, 40)])
    expected, backbone = tiny.plain_vectors(model, segment).float(), Backbone(model)
    fp8.quantise(backbone)
    assert 0.001 < (backbone.vectors([segment])[0] - expected).norm() / expected.norm() < 0.1


def test_the_grid_is_small_and_pads_little():
    shapes = layout.grid(8192, recurrent=True)
    assert len(shapes) <= 100
    for state, questions, requests in [(30, 6, 1), (2200, 5, 1), (500, 1, 1), (30, 6, 4), (30, 6, 29), (7000, 2, 1)]:
        trunks = [Segment([n] * state) for n in range(requests)]
        batch = whole_pass([Segment([n] * 40, t, [(39, 40)]) for t in trunks for n in range(questions)], True)
        shape = next(shape for shape in shapes if shape.holds(layout.needed(batch)))
        assert len(batch.tokens) <= shape.rows < 1.25 * len(batch.tokens)


@pytest.mark.parametrize("seed", range(20))
def test_a_tiles_key_range_holds_every_key_that_it_sees(seed):
    batch = whole_pass(tiny.random_forest(random.Random(seed), reads=10, two_way=seed % 2 == 0), False)
    shape = layout.Shape(layout.needed(batch).rows + 64, ())
    fields = layout.Layout(layout.lay_out(batch, shape, 0), shape, 0, None)
    ranges = fields["key_ranges"].view(-1, 4).tolist()
    for key, _, seen_from, seen_until in fields["own_keys"].view(-1, 4).tolist():
        assert seen_from <= key < seen_until
        assert all(ranges[tile][2] <= key < ranges[tile][3] for tile in range(seen_from // 64, -(-seen_until // 64)))


def test_the_gpu_benchmark_runs_through_on_tiny_shapes():
    script = Path(__file__).parents[1] / "benchmarks/gpu.py"
    run = subprocess.run([sys.executable, script, "--rehearse"], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-3000:]
    assert all(f'"{key}"' in run.stdout for key in ("short_6q_ms", "long_5q_ms", "requests_per_s", "moe_1q_ms"))
