"""An encoder as training sees it, against stock transformers and peft."""

import random

import pytest
import tiny_encoders
import torch
from peft import PeftModel

from turnout.engine.encoder import backbone
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.files import locate
from turnout.training.fitting.encoder import load_encoder_model

KINDS = ["mpnet", "modernbert", "electra"]
SEGMENTS = tiny_encoders.random_segments(random.Random(0), 10) * 2


@pytest.fixture(autouse=True)
def small_passes(monkeypatch):
    monkeypatch.setattr(backbone, "CPU_BATCH_TOKENS", 100)


def load(folder, device):
    return load_encoder_model(BaseCheckpoint.stock(locate(folder)), device, torch.float32)


def plain(stock):
    return torch.cat([tiny_encoders.plain_vectors(stock, segment) for segment in SEGMENTS])


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_every_depth_gives_the_stock_vectors(encoder_of, kind, device):
    model = load(encoder_of(kind), device)
    expected = torch.stack([plain(tiny_encoders.stock(encoder_of(kind), depth)) for depth in (1, None)])
    by_depth = model.vectors_by_depth(SEGMENTS, [1, model.layer_count])
    torch.testing.assert_close(by_depth.cpu(), expected, atol=1e-4, rtol=0)
    model.use_layers(1)
    torch.testing.assert_close(torch.cat(model.vectors(SEGMENTS)).cpu(), expected[0], atol=1e-4, rtol=0)
    assert 0 < model.parameter_count(1) < model.parameter_count(2)


@pytest.mark.parametrize(("kind", "max_pass_tokens"), [*((kind, 1000) for kind in KINDS), ("bert", 10**9)])
def test_an_adapter_gets_the_gradients_that_peft_gives(encoder_of, kind, max_pass_tokens, device, tmp_path):
    model = load(encoder_of(kind), device)
    adapted = model.add_adapter(4, max_pass_tokens)
    trained = {name: weight for name, weight in adapted.named_parameters() if weight.requires_grad}
    assert trained and all("lora_" in name for name in trained)
    for weight in trained.values():
        weight.data.normal_(std=0.1)
    adapted.save_pretrained(tmp_path)
    stock = PeftModel.from_pretrained(tiny_encoders.stock(encoder_of(kind)), tmp_path, is_trainable=True).eval()

    found, expected = torch.cat(model.vectors(SEGMENTS)).cpu(), plain(stock)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    direction = torch.randn_like(expected)
    for vectors in (found, expected):
        (vectors * direction).sum().backward()
    for name, weight in trained.items():
        torch.testing.assert_close(weight.grad.cpu(), stock.get_parameter(name).grad, atol=1e-3, rtol=1e-3)
