"""A pass over a token tree against stock transformers, one sequence at a time."""

import functools
import inspect
import random

import pytest
import tiny
import torch
from faults import wrong_for_a_lone_row
from transformers.models.qwen3_5 import modeling_qwen3_5

from turnout.engine import Decider
from turnout.engine.batching.plan import whole_pass
from turnout.engine.tree import attention, fp8
from turnout.engine.tree.backbone import Backbone
from turnout.engine.tree.cpu import ON_X86, modules
from turnout.engine.tree.cpu.linear import Int8Linear
from turnout.engine.tree.cpu.modules import tune
from turnout.engine.tree.internals.of_torch import has_exact_int8
from turnout.engine.tree.internals.of_transformers import DELTA_RULE_NAME
from turnout.engine.tree.layer_inputs import Tree
from turnout.heads.errors import LoadError
from turnout.heads.segments import Segment


@pytest.mark.parametrize("kind", tiny.KINDS)
@torch.no_grad()
def test_random_forests_match_the_plain_path(kind, device):
    stock, backbone = tiny.model(kind).to(device), Backbone(tiny.model(kind).to(device))
    for seed in range(4):
        segments = tiny.random_forest(random.Random(seed), reads=10)
        for segment, vectors in zip(segments, backbone.vectors(segments), strict=True):
            torch.testing.assert_close(vectors, tiny.plain_vectors(stock, segment), atol=2e-4, rtol=0)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("kind", ["dense", "moe", "hybrid", "hybrid_moe"])
def test_gradients_match_the_plain_path(kind, checkpointing, device):
    stock, backbone = tiny.model(kind).to(device), Backbone(tiny.model(kind).to(device))
    if checkpointing:
        backbone.checkpoint_layers()
    backbone.model.train()
    segments = tiny.random_forest(random.Random(1), reads=8)
    assert any(segment.parent for segment in segments)
    torch.cat(backbone.vectors(segments)).sin().sum().backward()
    torch.cat([tiny.plain_vectors(stock, segment) for segment in segments]).sin().sum().backward()
    for (name, ours), plain in zip(backbone.decoder.named_parameters(), stock.get_decoder().parameters(), strict=True):
        assert (ours.grad - plain.grad).norm() <= 1e-3 * plain.grad.norm(), name


@torch.no_grad()
def test_a_faulty_recurrent_kernel_cannot_reach_the_portable_path_and_stops_training(device, monkeypatch):
    stock, segments = tiny.model("hybrid").to(device), tiny.random_forest(random.Random(0), reads=6)
    expected = [tiny.plain_vectors(stock, segment) for segment in segments]
    rule = inspect.unwrap(getattr(modeling_qwen3_5, DELTA_RULE_NAME))

    @functools.wraps(rule)
    def faulty(query, key, value, **options):
        return rule(query, key, -value, **options)

    monkeypatch.setattr(modeling_qwen3_5, DELTA_RULE_NAME, faulty)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # A CPU has a scan of its own.
    torch.testing.assert_close(Backbone(stock).vectors(segments), expected, atol=2e-4, rtol=0)
    with pytest.raises(LoadError, match="results differ"):
        Backbone(tiny.model("hybrid").to(device, torch.bfloat16), trains=True)


@pytest.mark.parametrize("kind", ["dense", "hybrid_moe"])
def test_taking_over_and_checkpointing_keep_the_parameters_and_their_names(kind):
    model = tiny.model(kind)
    before = [(name, id(parameter)) for name, parameter in model.named_parameters()]
    backbone, calls = Backbone(model, trains=True), []
    backbone.checkpoint_layers()
    backbone.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    backbone.vectors([Segment(range(50, 70), None, [(19, 20)])])[0].sum().backward()
    assert len(calls) == 2  # Once forward, and once again going backward.
    assert [(name, id(parameter)) for name, parameter in model.named_parameters()] == before


@torch.no_grad()
def test_the_last_mlp_runs_only_on_the_rows_that_its_own_pass_reads():
    backbone, rows_taken = Backbone(tiny.model("dense")), []
    outer, inner = Segment(range(50, 70), None, [(17, 20)]), Segment(range(80, 110), None, [(29, 30)])
    backbone.layers[-1].mlp.register_forward_pre_hook(lambda _, inputs: rows_taken.append(inputs[0].shape[1]))

    def run_another_pass_meanwhile(*_):
        hook.remove()
        backbone.vectors([inner])

    hook = backbone.layers[-1].self_attn.register_forward_pre_hook(run_another_pass_meanwhile)
    (found,) = backbone.vectors([outer])
    assert rows_taken == [1, 3]
    torch.testing.assert_close(found, tiny.plain_vectors(tiny.model("dense"), outer), atol=2e-4, rtol=0)


def test_a_shared_segment_is_computed_once():
    branches = [Segment([n] * 7, Segment(list(range(100))), [(6, 7)]) for n in (1, 2, 3, 3)]
    assert len(whole_pass(branches, recurrent=False).tokens) == 100 + 3 * 7


def test_masks_do_not_grow_with_unrelated_requests():
    batch = whole_pass([Segment([n] * 40, None, [(0, 1)]) for n in range(200)], recurrent=False)
    tiles = Tree(batch, torch.device("cpu"), 0).tiles(None, torch.float32)
    assert sum(tile.mask.numel() for tile in tiles) < len(batch.tokens) ** 2 / 20


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv"),
        ("mamba", {}, "cannot fork"),
        ("gemma2", {"head_dim": 8}, "softcap"),
        ("gpt2", {}, "attention function"),
        ("gemma3_text", {"head_dim": 8, "final_logit_softcapping": 30.0}, "softcapping"),
    ],
)
def test_a_backbone_that_would_be_wrong_is_refused(kind, config, reason):
    with pytest.raises(LoadError, match=reason):
        Backbone(tiny.model(kind, **config))


@pytest.mark.parametrize("kind", ["dense", "hybrid", "hybrid_moe", "qwen3"])
@pytest.mark.parametrize(
    ("dtype", "int8", "tolerance"),
    [(torch.float32, False, 1e-4), (torch.bfloat16, False, 0.05), (torch.float32, True, 0.05)],
)
@torch.no_grad()
def test_the_cpus_own_modules_match_the_stock_ones_despite_outlying_channels(kind, dtype, int8, tolerance):
    if int8 and not has_exact_int8():
        pytest.skip("needs AVX-512 VNNI")

    def model():
        built = tiny.model(kind, hidden_size=128, intermediate_size=256, num_key_value_heads=4, initializer_range=0.03)
        for layer in built.model.layers:
            layer.post_attention_layernorm.weight[5] = 10
        return built

    backbone, stock, segments = Backbone(model().to(dtype)), model(), tiny.random_forest(random.Random(0), reads=6)
    tune(backbone, int8)
    assert any(isinstance(module, Int8Linear) for module in backbone.layers.modules()) == int8
    found, expected = torch.cat(backbone.vectors(segments)), torch.cat([tiny.plain_vectors(stock, s) for s in segments])
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("block", [32, 64])
def test_the_start_up_check_finds_a_kernel_that_is_wrong_for_a_row_alone_in_its_block(block, monkeypatch):
    monkeypatch.setattr(attention, "_fused", wrong_for_a_lone_row(attention._fused, block))
    with pytest.raises(LoadError, match="results differ"):
        Backbone(tiny.model("dense"))


@pytest.mark.skipif(not ON_X86, reason="only x86 has modules of its own")
@pytest.mark.parametrize(
    ("module", "quantize"), [(modules.FusedMLP, "none"), (modules.Int8MLP, "int8"), (fp8.Fp8Linear, "fp8")]
)
def test_the_start_up_check_covers_swapped_and_quantised_modules(module, quantize, tmp_path, monkeypatch):
    if quantize == "int8" and not has_exact_int8():
        pytest.skip("needs AVX-512 VNNI")
    tiny.save(tmp_path, "dense", hidden_size=128, intermediate_size=256, initializer_range=0.05)
    Decider(tmp_path, device="cpu", quantize=quantize).close()
    forward = module.forward
    monkeypatch.setattr(module, "forward", lambda self, x: forward(self, x) / 2)
    with pytest.raises(LoadError, match="differ from the stock modules'"):
        Decider(tmp_path, device="cpu", quantize=quantize)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_the_start_up_check_takes_rounding_in_bfloat16_for_no_fault(kind, folder_of):
    with Decider(folder_of(kind), device="cpu", dtype="bfloat16", cache_gib=0.1) as decider:
        assert decider.engine.health().ok
