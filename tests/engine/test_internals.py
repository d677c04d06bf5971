"""Each thing that `engine/tree/internals` takes from another library still does what the engine relies on.

If one of these fails after an upgrade, that library has changed. Mend the module that the test calls.
"""

import copy
import inspect

import pytest
import tiny
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers.models.qwen3_5 import modeling_qwen3_5

from turnout.engine.models.internals import base_of, is_adapted
from turnout.engine.tree.cpu import ON_X86
from turnout.engine.tree.fp8 import to_fp8
from turnout.engine.tree.internals import of_peft, of_torch, of_transformers
from turnout.engine.tree.internals.of_transformers import Kind, kind_of

needs_onednn = pytest.mark.skipif(not ON_X86, reason="oneDNN's operators need x86")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@needs_onednn
@pytest.mark.parametrize("packed", [False, True])
def test_onednn_fuses_an_activation_or_a_factor_into_a_product(packed):
    x, weight, bias, factors = noise(1, 5, 32), noise(16, 32), noise(16), noise(1, 5, 16)
    plain = F.linear(x, weight, bias)
    if packed:
        weight = of_torch.pack_weight(weight, 256)
    for activation, expected in {"none": plain, "sigmoid": plain.sigmoid(), "swish": F.silu(plain)}.items():
        torch.testing.assert_close(of_torch.linear(x, weight, bias, activation), expected)
    torch.testing.assert_close(of_torch.linear_times(x, weight, bias, factors), plain * factors)


@needs_onednn
def test_onednn_multiplies_bytes_exactly_where_the_cpu_is_said_to():
    if not of_torch.has_exact_int8():
        pytest.skip("needs AVX-512 VNNI")
    x, weight = (
        (200 * noise(rows, 32)).clamp(-127, 127).round() for rows in (5, 16)
    )  # Large, so a sum could saturate.
    scales, zero_points = noise(16).abs(), torch.zeros(16, dtype=torch.int64)
    packed = of_torch.pack_int8_weight(weight.to(torch.int8), 256)
    found = of_torch.int8_linear((x + of_torch.INT8_ZERO).to(torch.uint8), packed, scales, zero_points, torch.float32)
    torch.testing.assert_close(found, x @ weight.T * scales)


def test_the_fp8_product_takes_a_scale_for_each_row_of_both_sides():
    """With no card that has FP8, torch can check only the arguments and the result's shape."""
    on_card = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    device = "cuda" if on_card else "meta"
    x, weight, bias = (noise(*shape).to(device, torch.bfloat16) for shape in ((5, 32), (16, 32), (16,)))
    found = of_torch.fp8_linear(*to_fp8(x), *to_fp8(weight), bias, torch.bfloat16)
    assert (found.shape, found.dtype) == ((5, 16), torch.bfloat16)
    if on_card:
        expected = F.linear(x, weight, bias)
        assert (found - expected).norm() < 0.1 * expected.norm()


def test_many_tensors_are_copied_in_one_call():
    targets, sources = [torch.zeros(2), torch.zeros(3, 4)], [noise(2), noise(3, 4)]
    of_torch.copy_all(targets, sources)
    torch.testing.assert_close(targets, sources)


def test_a_copy_with_another_child_shares_all_else_and_leaves_the_original_alone():
    original, calls = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), []
    original.register_forward_hook(lambda *_: calls.append(1))
    copied = of_torch.with_child(original, "1", nn.Tanh())
    torch.testing.assert_close(copied(noise(3, 2)), original[0](noise(3, 2)).tanh())
    assert copied[0] is original[0] and isinstance(original[1], nn.ReLU) and calls


def adapted_layers(**options):
    layers = nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 4))
    config = LoraConfig(r=2, lora_alpha=5, target_modules=["0"], init_lora_weights=False, **options)
    return inject_adapter_in_model(config, layers, "ours")


@pytest.mark.parametrize("options", [{}, {"use_rslora": True}])
def test_a_plain_lora_layer_is_its_base_plus_its_update(options):
    (adapted, untouched), x = adapted_layers(**options), noise(3, 8)
    assert is_adapted(adapted) and of_peft.is_plain_lora(adapted)
    down, up = of_peft.lora_update(adapted, "ours")
    torch.testing.assert_close(adapted(x), base_of(adapted)(x) + x @ down.T @ up.T)
    assert not is_adapted(untouched) and base_of(untouched) is untouched
    assert of_peft.lora_update(adapted, "another") is None and of_peft.lora_update(untouched, "ours") is None


@pytest.mark.parametrize("option", ["use_dora", "lora_bias"])
def test_an_adapter_that_does_more_is_not_taken_for_plain_lora(option):
    assert not of_peft.is_plain_lora(adapted_layers(**{option: True})[0])


QWEN_3_5_KINDS = {Kind.CENTRED_RMS_NORM, Kind.GATED_RMS_NORM, Kind.SWIGLU_MLP, Kind.GATED_ATTENTION, Kind.DELTA_NET}


@pytest.mark.parametrize(
    ("family", "config", "kinds"),
    [
        ("llama", {}, {Kind.RMS_NORM, Kind.SWIGLU_MLP, Kind.PLAIN_ATTENTION}),
        ("llama", {"hidden_act": "gelu"}, {Kind.RMS_NORM, Kind.PLAIN_ATTENTION}),
        ("granite", {}, {Kind.RMS_NORM, Kind.SWIGLU_MLP, Kind.PLAIN_ATTENTION}),
        ("moe", {}, {Kind.RMS_NORM, Kind.SWIGLU_EXPERTS, Kind.PLAIN_ATTENTION}),
        ("moe", {"hidden_act": "gelu"}, {Kind.RMS_NORM, Kind.OTHER_EXPERTS, Kind.PLAIN_ATTENTION}),
        ("mistral", {}, {Kind.RMS_NORM, Kind.SWIGLU_MLP}),
        ("qwen2", {}, {Kind.RMS_NORM, Kind.SWIGLU_MLP}),
        ("qwen3", {}, {Kind.RMS_NORM, Kind.SWIGLU_MLP}),
        ("qwen3_moe", tiny.EXPERTS, {Kind.RMS_NORM, Kind.SWIGLU_EXPERTS}),
        ("hybrid", {}, QWEN_3_5_KINDS),
        ("hybrid_moe", {}, QWEN_3_5_KINDS | {Kind.SWIGLU_EXPERTS}),
        ("part_sliding", {}, set()),
    ],
)
@torch.no_grad()
def test_each_familys_modules_are_recognised_and_do_what_their_kind_says(family, config, kinds):
    """Attention and Gated DeltaNet are compared with their replacements in `test_backbone.py` and `test_kernels.py`."""
    model = tiny.model(family, rms_norm_eps=0.25, **config)
    examples = {kind_of(module): module for module in model.modules() if kind_of(module)}
    assert set(examples) == kinds
    assert of_transformers.takes_attention_function(model)
    has_experts = bool(kinds & {Kind.SWIGLU_EXPERTS, Kind.OTHER_EXPERTS})
    assert of_transformers.has_dense_mlp(model.model.layers[-1]) != has_experts

    for kind, module in examples.items():
        if kind in (Kind.RMS_NORM, Kind.CENTRED_RMS_NORM, Kind.GATED_RMS_NORM):
            x = noise(3, len(module.weight))
            weight = module.weight + 1 if kind is Kind.CENTRED_RMS_NORM else module.weight
            normed = F.rms_norm(x, weight.shape, weight, of_transformers.epsilon_of(module))
            if kind is Kind.GATED_RMS_NORM:
                torch.testing.assert_close(module(x, -x), normed * F.silu(-x))
            else:
                torch.testing.assert_close(module(x), normed)
        elif kind is Kind.SWIGLU_MLP:
            x = noise(3, 32)
            torch.testing.assert_close(module(x), module.down_proj(F.silu(module.gate_proj(x)) * module.up_proj(x)))
        elif kind is Kind.SWIGLU_EXPERTS:
            x = noise(3, 32)
            gate, up = F.linear(x, module.gate_up_proj[1]).chunk(2, -1)
            found = module(x, torch.tensor([[1, 2]] * 3), torch.tensor([[1.0, 0.0]] * 3))
            torch.testing.assert_close(found, F.linear(F.silu(gate) * up, module.down_proj[1]))


def test_the_experts_implementation_is_changed_and_put_back():
    model = tiny.model("moe")
    before = copy.deepcopy(vars(model.config))
    with of_transformers.experts_running_on(model, "batched_mm"):
        assert vars(model.config) != before
    assert vars(model.config) == before


def test_the_torch_code_is_transformers_own_function_with_no_wrapper_left():
    torch_code = of_transformers.torch_code_in(of_transformers.delta_rule_with_kernel())
    assert torch_code.__code__.co_filename == modeling_qwen3_5.__file__
    options = {"g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"}
    assert options <= set(inspect.signature(torch_code).parameters)


@pytest.mark.parametrize("family", ["hybrid", "hybrid_moe"])
@torch.no_grad()
def test_a_stock_model_reaches_the_kernel_only_through_the_function_that_is_taken_away(family, monkeypatch):
    model, tokens = tiny.model(family), torch.arange(50, 60)[None]
    source = inspect.getmodule(model.model.layers[0].linear_attn)

    def kernel(*_, **__):
        raise RuntimeError("The kernel ran.")

    kernel.__wrapped__ = getattr(source, of_transformers.DELTA_RULE_NAME)
    monkeypatch.setattr(source, of_transformers.DELTA_RULE_NAME, kernel)
    with of_transformers.without_kernel(model):
        model(tokens, use_cache=False)
    with pytest.raises(RuntimeError, match="The kernel ran"):
        model(tokens, use_cache=False)
