"""Whether a hybrid trains on flash-linear-attention's kernel is settled at start-up, by running it backward too."""

import functools
import logging
import os

import pytest
import tiny
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from turnout.engine.tree.backbone import Backbone
from turnout.engine.tree.internals.of_transformers import DELTA_RULE_NAME, delta_rule_with_kernel, torch_code_in
from turnout.engine.tree.stock_rule import rule_for_training
from turnout.heads.errors import LoadError
from turnout.heads.segments import Segment

TORCH_CODE = torch_code_in(delta_rule_with_kernel())
ON_GPU = torch.cuda.is_available()


def backbone_on_kernel(monkeypatch, on_gradient):
    """The "kernel" is right going forward. Going backward, the gradient of its values passes through `on_gradient`."""
    calls = []

    @functools.wraps(TORCH_CODE)
    def kernel(query, key, value, **options):
        calls.append(value.shape)
        value = value.clone()
        if value.requires_grad:
            value.register_hook(on_gradient)
        return TORCH_CODE(query, key, value, **options)

    monkeypatch.setattr(modeling_qwen3_5, DELTA_RULE_NAME, kernel)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # A CPU has a scan of its own.
    backbone = Backbone(tiny.model("hybrid", initializer_range=0.03).bfloat16(), trains=True)
    calls.clear()
    return backbone, calls


def train_a_step(backbone):
    backbone.vectors([Segment(range(50, 90), None, [(39, 40)])])[0][:, 0].sum().backward()
    assert backbone.layers[0].linear_attn.in_proj_qkv.weight.grad.norm() > 0


def test_a_kernel_that_is_right_both_ways_is_used(monkeypatch):
    backbone, calls = backbone_on_kernel(monkeypatch, lambda gradient: gradient)
    train_a_step(backbone)
    assert calls


def test_a_kernel_that_refuses_the_backward_pass_is_left_out_and_training_goes_on(monkeypatch, caplog):
    def refuse(_):
        raise RuntimeError("Not on this card")

    with caplog.at_level(logging.WARNING):
        backbone, calls = backbone_on_kernel(monkeypatch, refuse)
    assert caplog.text.count("Not on this card") == 1
    train_a_step(backbone)
    assert not calls


def test_a_kernel_with_a_wrong_gradient_stops_training_before_it_starts(monkeypatch):
    with pytest.raises(LoadError, match="in the gradient of the"):
        backbone_on_kernel(monkeypatch, lambda gradient: 0.8 * gradient)


@pytest.mark.triton
def test_the_real_kernel_passes_the_trial(monkeypatch, caplog):
    from fla.ops.common import chunk_delta_h
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    if not ON_GPU:  # The interpreter cannot time a kernel, so each takes its first configuration.
        import triton.language as tl
        from triton.runtime.autotuner import Autotuner

        assert os.environ.get("TRITON_INTERPRET") == "1"
        monkeypatch.setattr(Autotuner, "prune_configs", lambda tuner, _: tuner.configs[:1])
        monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0])
        counters = lambda *bounds: (tl.full([], n, tl.int32) for n in range(*bounds))  # noqa: E731
        monkeypatch.setattr(chunk_delta_h, "range", counters, raising=False)  # Its loop counters lack `.to`.

    @functools.wraps(TORCH_CODE)
    def wrapper(*inputs, **options):  # transformers' own would skip the kernel on a CPU.
        return chunk_gated_delta_rule(*inputs, **options)

    device, dtype = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float16)
    chosen = rule_for_training(wrapper, torch.device(device), dtype, torch.Size([1, 16, 16]))
    assert chosen is wrapper, caplog.text
