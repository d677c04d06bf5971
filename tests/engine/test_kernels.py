"""The GPU's fast path. With no GPU its kernels run in Triton's interpreter: `TRITON_INTERPRET=1 pytest -m triton`."""

import logging
import os
import random
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import tiny
import tiny_vision
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from turnout.engine.batching.plan import whole_pass
from turnout.engine.interface import Variant
from turnout.engine.models.adapters import attach_adapters
from turnout.engine.models.towers import load_tower
from turnout.engine.models.weights import load_base
from turnout.engine.tree import fp8
from turnout.engine.tree.backbone import Backbone
from turnout.engine.tree.budget import Budget
from turnout.engine.tree.cuda import layout, setup
from turnout.engine.tree.engine import TorchEngine
from turnout.engine.tree.pools import Pools
from turnout.heads.segments import Segment, join

ON_GPU = torch.cuda.is_available()
# The interpreter has no bfloat16.
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 0.1) if ON_GPU else ("cpu", torch.float32, 1e-3)
SHAPES = [layout.Shape(64, 2), layout.Shape(128, 2)]
# No width is a power of two, and the values take more than one of the scan's blocks.
ODD_HEADS = {
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


def model_of(kind, **overrides):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1} | (ODD_HEADS if "hybrid" in kind else {})
    if ON_GPU:  # The usual weights magnify bfloat16's rounding past any tolerance that would still catch a fault.
        sizes["initializer_range"] = 0.05
    return tiny.model(kind, **sizes | overrides)


def backbone_of(kind):
    return Backbone(model_of(kind).to(DEVICE, DTYPE))


def fast_runner(backbone, pages=4, states=2):
    from turnout.engine.tree.cuda.runner import FastRunner

    return FastRunner(backbone, Pools(backbone.footprint, pages, states * backbone.recurrent), ExitStack())


def recorder():
    from turnout.engine.tree.cuda.runner import graph_recorder

    return graph_recorder(torch.device(DEVICE))


def assert_near(found, expected, tolerance=TOLERANCE):
    assert (found.cpu().float() - expected).norm() < tolerance * expected.norm()


@torch.inference_mode()
def assert_runs_plainly(runner, stock, segments, variant=None, tolerance=TOLERANCE):
    """Each segment has one read, of one row."""
    found = runner.start(variant or Variant(), whole_pass(segments, runner.backbone.recurrent))()
    for vector, segment in zip(found, segments, strict=True):
        assert_near(vector, tiny.plain_vectors(stock, segment)[0], tolerance)


def read_at_end(tokens, parent=None):
    return Segment(tokens, parent, [(len(tokens) - 1, len(tokens))])


@pytest.mark.triton
@pytest.mark.parametrize(
    ("kind", "two_way", "states"),
    [("moe", False, 0), ("part_sliding", False, 0), ("hybrid", False, 8), ("hybrid_moe", True, 6)],
)
@torch.no_grad()
def test_graphs_and_single_kernels_match_the_plain_path_cached_and_uncached(kind, two_way, states):
    runner, stock, rng = fast_runner(backbone_of(kind), 30, states), model_of(kind), random.Random(1)
    forest = tiny.random_forest(rng, reads=12, longest=70, two_way=two_way)
    runner.capture([Variant()], SHAPES, recorder())
    engine = TorchEngine(runner, Budget(0, 0, 30, states), 200, 100)
    try:
        for _ in range(3):
            jobs = [rng.sample(forest, rng.randint(1, 3)) for _ in range(3)]
            for job, future in [(job, engine.submit(Variant(), job, list)) for job in jobs]:
                for segment, vectors in zip(job, future.result(600), strict=True):
                    assert_near(vectors, tiny.plain_vectors(stock, segment))
    finally:
        engine.close()
    assert engine.statistics().cached_tokens > 0


@pytest.mark.triton
@pytest.mark.parametrize("kind", ["qwen", "smolvlm"])
def test_an_image_runs_on_the_kernels_and_text_after_it_on_a_graph(vision_folder_of, kind):
    album, device, replays = tiny_vision.Album(vision_folder_of(kind)), torch.device(DEVICE), []
    backbone = Backbone(load_base(album.base, device, DTYPE), tower=load_tower(album.base, device, DTYPE))
    runner = fast_runner(backbone, 8, 5)
    runner.capture([Variant()], SHAPES[:1], lambda step: lambda: replays.append(step()))
    image = Segment(join([5, 6, 7], album.passage(tiny_vision.picture(0, *{"qwen": (256, 160)}.get(kind, (70, 30))))))
    with closing(TorchEngine(runner, Budget(0, 0, 8, 5 * backbone.recurrent), 2000, 100)) as engine:
        for tokens, graphs_so_far in (([8, 9, 10], 0), ([11, 12], 1)):
            question = read_at_end(tokens, image)
            assert_near(engine.submit(Variant(), [question], torch.cat).result(600), album.plain_vectors(question))
            assert len(replays) == graphs_so_far


@pytest.mark.triton
def test_the_scan_takes_a_deep_tree_of_short_runs_with_more_leaves_than_lanes():
    rng, trunk, leaves = random.Random(0), None, []
    for length in (1, 2, 1, 3, 33, 1):
        trunk = Segment(rng.choices(range(tiny.VOCAB), k=length), trunk)
        leaves += [read_at_end(rng.choices(range(tiny.VOCAB), k=count), trunk) for count in (1, 2, 4)]
    assert_runs_plainly(fast_runner(backbone_of("hybrid")), model_of("hybrid"), leaves)


@pytest.mark.triton
@torch.no_grad()
def test_the_scan_keeps_its_precision_in_16_bits_where_every_key_is_the_same():
    """Equal keys, full writes and no decay make a chunk's triangular system as hard as it gets."""
    model, stock = (model_of("hybrid", initializer_range=0.05) for _ in range(2))
    for name, weight in (*model.named_parameters(), *stock.named_parameters()):
        if name.endswith("A_log"):
            weight.fill_(-12)
        elif name.endswith("in_proj_b.weight"):
            weight.mul_(30)
    runner = fast_runner(Backbone(model.to(DEVICE, torch.float16)))
    assert_runs_plainly(runner, stock, [read_at_end([60] * 127 + [61, 60])], tolerance=0.01)


@pytest.mark.triton
@pytest.mark.parametrize("rows", [1, 300])
@torch.no_grad()
def test_the_experts_match_transformers_own_when_one_is_popular_and_one_idle(rows):
    from turnout.engine.tree.cuda.modules import KernelExperts

    sizes = {"hidden_size": 80, "moe_intermediate_size": 72, "num_experts": 6, "num_experts_per_tok": 4}
    experts = model_of("hybrid_moe", **sizes).model.layers[0].mlp.experts
    scores = torch.rand(rows, 6) + torch.tensor([0, 9, 0, -9, 0, 0])
    x, (weights, chosen) = torch.randn(rows, 80), scores.topk(4)
    expected = experts(x, chosen, weights)
    found = KernelExperts(experts.to(DEVICE, DTYPE))(x.to(DEVICE, DTYPE), chosen.to(DEVICE), weights.to(DEVICE, DTYPE))
    assert_near(found, expected)


@pytest.mark.triton
def test_experts_with_another_activation_stay_on_transformers_own_product():
    from turnout.engine.tree.cuda.modules import has_other_experts

    backbone = Backbone(model_of("moe", hidden_act="gelu").to(DEVICE, DTYPE))
    assert has_other_experts(backbone)
    assert_runs_plainly(fast_runner(backbone), model_of("moe", hidden_act="gelu"), [read_at_end(range(50, 70))])


@pytest.mark.triton
@pytest.mark.parametrize(
    ("kind", "last_options", "sets_of_graphs"),
    [
        ("hybrid", {"r": 2, "use_rslora": True, "target_modules": ["v_proj", "in_proj_z", "down_proj"]}, 2),
        ("biased", {"r": 9, "lora_alpha": 3}, 2),
        ("dense", {"use_dora": True}, 3),
        ("dense", {"target_modules": ["embed_tokens", "up_proj"]}, 3),
    ],
)
def test_adapters_match_peft_and_plain_ones_share_their_graphs(tmp_path, kind, last_options, sets_of_graphs):
    from peft import PeftModel

    model_of(kind).save_pretrained(base := tmp_path / "base")
    folders = {
        "first": tiny.save_adapter(tmp_path / "first", base, 1),
        "last": tiny.save_adapter(tmp_path / "last", base, 2, **last_options),
    }
    stocks = {
        name: PeftModel.from_pretrained(tiny.stock(base), path).base_model.model for name, path in folders.items()
    }
    stocks[None] = model_of(kind)
    model = model_of(kind).to(DEVICE, DTYPE)
    runner, recorded = fast_runner(Backbone(model, attach_adapters(model, folders))), []

    def record(step):
        """A real graph keeps what Python had selected when it was captured, but not what tensors then held."""
        recorded.append(step)
        variant = runner.backbone._variant
        return recorder()(step) if ON_GPU else lambda: (runner.backbone.select(variant), step())

    runner.capture([Variant(name) for name in stocks], SHAPES[:1], record)
    assert len(recorded) == sets_of_graphs
    for name, length in (("first", 20), (None, 20), ("last", 20), ("first", 65), ("last", 20)):  # 65 has no graph.
        assert_runs_plainly(runner, stocks[name], [read_at_end(range(50, 50 + length))], Variant(name))


@pytest.mark.triton
@pytest.mark.parametrize("kind", ["biased", "hybrid_moe"])
def test_taking_the_kernels_out_leaves_the_same_modules_on_the_adapter_that_was_selected_meanwhile(tmp_path, kind):
    from turnout.engine.tree.cuda.modules import has_other_experts
    from turnout.engine.tree.cuda.runner import FastRunner

    model_of(kind).save_pretrained(base := tmp_path / "base")
    folders = {
        name: tiny.save_adapter(tmp_path / name, base, seed, target_modules=["q_proj", "o_proj"])
        for seed, name in enumerate(("first", "second"))
    }
    model = model_of(kind).to(DEVICE, DTYPE)
    backbone, segments = Backbone(model, attach_adapters(model, folders)), [read_at_end(range(50, 70))]
    with torch.no_grad():
        backbone.select(Variant("second"))
        expected = backbone.vectors(segments)
        backbone.select(Variant("first"))
        modules = dict(model.named_modules())
        with ExitStack() as undo:
            FastRunner(backbone, Pools(backbone.footprint, 4, 2), undo)
            assert dict(model.named_modules()) != modules
            assert not has_other_experts(backbone)
            backbone.select(Variant("second"))
        del modules["model.layers"]  # Selecting makes a new list of the same layers.
        assert modules.items() <= dict(model.named_modules()).items()
        torch.testing.assert_close(backbone.vectors(segments), expected)


def start_checked(kind):
    backbone = backbone_of(kind)
    return setup.checked_runner(backbone, Pools(backbone.footprint, 10, 2 * backbone.recurrent), [Variant()], 128)


def misread_the_cache(monkeypatch):
    monkeypatch.setattr("turnout.engine.tree.cuda.attention.keep_rows", lambda pool, *_: pool.zero_())


def lose_a_lone_row(monkeypatch):
    """The last row of a pass attends to nothing but itself, if it is alone in its tile."""
    from turnout.engine.tree.cuda import runner

    def faulty(batch, shape, taps):
        buffer = layout.lay_out(batch, shape, taps)
        if (rows := len(batch.tokens)) % 64 == 1:
            layout.Layout(buffer, shape, taps, None)["key_ranges"].view(-1, 4)[rows // 64, 2] = rows - 1
        return buffer

    monkeypatch.setattr(runner, "lay_out", faulty)


def forget_unkept_forks(monkeypatch):
    monkeypatch.setattr("turnout.engine.tree.cuda.scan_order.unkept_forks", lambda _: [])


@pytest.mark.triton
@pytest.mark.parametrize(
    ("kind", "plant"), [("dense", misread_the_cache), ("dense", lose_a_lone_row), ("hybrid", forget_unkept_forks)]
)
def test_a_wrong_kernel_is_caught_at_start_up(monkeypatch, caplog, kind, plant):
    plant(monkeypatch)
    with caplog.at_level(logging.WARNING):
        runner = start_checked(kind)
    assert "portable kernels (on a test input its results differ" in runner.description
    assert "portable path" in caplog.text
    assert_runs_plainly(runner, model_of(kind), [read_at_end(range(50, 70))])


@pytest.mark.triton
def test_right_kernels_pass_the_start_up_check():
    assert start_checked("hybrid_moe").description == "Triton kernels in 2 CUDA graphs"


@pytest.mark.triton
@pytest.mark.parametrize(
    ("fault", "description"),
    [
        (None, "Triton kernels in 2 CUDA graphs"),
        ("out of memory", "Triton kernels without CUDA graphs (OutOfMemoryError: no room)"),
        ("a replay does nothing", "Triton kernels without CUDA graphs (on a test input its results differ"),
    ],
)
def test_graphs_are_checked_too_and_the_kernels_stay_if_they_fail(monkeypatch, fault, description):
    def record(step):
        if fault == "out of memory":
            raise torch.OutOfMemoryError("no room")
        return (lambda: None) if fault else step

    monkeypatch.setattr("turnout.engine.tree.cuda.runner.graph_recorder", lambda device: record)
    runner = start_checked("dense")
    assert runner.description.startswith(description)
    assert_runs_plainly(runner, model_of("dense"), [read_at_end(range(50, 70))])


@pytest.mark.parametrize("most_state_tokens", [16, 64, 1000, 4000])
def test_the_start_up_check_has_lone_last_rows(most_state_tokens):
    new, cached, short = setup.check_requests(backbone_of("dense"), most_state_tokens)
    state = new[0].parent
    assert state.end % 64 == new[0].end % 64 == len(whole_pass(new, False).tokens) % 64 == 1
    assert len(cached[0].tokens) % 64 == 1
    assert (len(whole_pass(cached, False).tokens) - state.end) % 64 == short[0].end % 64 == 33


def test_without_triton_the_portable_path_serves_and_says_so(monkeypatch):
    for name in ("attention", "kernels", "modules", "runner"):
        monkeypatch.delitem(sys.modules, f"turnout.engine.tree.cuda.{name}", raising=False)
        monkeypatch.delattr(f"turnout.engine.tree.cuda.{name}", raising=False)
    backbone = backbone_of("dense")
    monkeypatch.setitem(sys.modules, "triton", None)
    runner = setup.checked_runner(backbone, Pools(backbone.footprint, 10, 0), [Variant()], 128)
    assert "triton is missing" in runner.description
    assert_runs_plainly(runner, model_of("dense"), [read_at_end(range(50, 70))])


@pytest.mark.triton
@pytest.mark.parametrize("kind", ["dense", "hybrid_moe"])
def test_a_pass_never_asks_the_host_for_a_value(kind):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            name = operation.__name__.split(".")[0]
            assert name not in ("item", "_local_scalar_dense", "nonzero", "is_nonzero", "equal", "_grouped_mm")
            return operation(*args, **kwargs or {})

    runner, steps = fast_runner(backbone_of(kind)), []
    runner.capture([Variant()], SHAPES[:1], steps.append)
    with torch.inference_mode(), Watch():
        steps[0]()


@pytest.mark.triton
def test_the_kernels_compile_for_real_cards_and_are_few():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).parent.with_name("compile_kernels.py")]
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr[-3000:]
    rowwise = {"_keep_rows", "_rms_norm", "_norm_and_rotate", "_swiglu", "_to_fp8"}
    recurrent = {"_convolve", "_solve_chunks", "_scan_runs", "_gated_norm"}
    compiled = {line.split()[0] for line in run.stdout.splitlines()}
    assert compiled == {"_attend", "_list_choices", "_multiply_listed", *rowwise, *recurrent}


@pytest.mark.triton
def test_the_fp8_kernel_matches_torch():
    from turnout.engine.tree.cuda.kernels import to_fp8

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


@pytest.mark.triton
def test_fp8_layers_run_beside_the_kernels_though_they_cannot_be_joined():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 128, "linear_value_head_dim": 64}
    sizes |= {"linear_key_head_dim": 16, "initializer_range": 0.02}
    backbone = Backbone(model_of("hybrid", **sizes).to(DEVICE, DTYPE))
    fp8.quantise(backbone)
    segment = read_at_end(range(50, 70))
    with torch.no_grad():
        expected, runner = backbone.vectors([segment])[0].cpu(), fast_runner(backbone)
        for module in backbone.layers.modules():
            if isinstance(module, fp8.Fp8Linear):
                module.input_to_fp8 = fp8.to_fp8  # The interpreter's own rounding to FP8 would hide a fault.
        assert_near(runner.start(Variant(), whole_pass([segment], True))(), expected, max(TOLERANCE, 0.03))


@pytest.mark.parametrize("seed", range(20))
def test_a_tiles_key_range_holds_every_key_that_it_sees(seed):
    batch = whole_pass(tiny.random_forest(random.Random(seed), reads=10, two_way=seed % 2 == 0), False)
    shape = layout.Shape(layout.needed(batch).rows + 64)
    fields = layout.Layout(layout.lay_out(batch, shape, 0), shape, 0, None)
    ranges = fields["key_ranges"].view(-1, 4).tolist()
    for key, _, seen_from, seen_until in fields["own_keys"].view(-1, 4).tolist():
        assert seen_from <= key < seen_until
        assert all(ranges[tile][2] <= key < ranges[tile][3] for tile in range(seen_from // 64, -(-seen_until // 64)))
