"""`benchmarks/gpu.py` must work the first time that it meets a GPU."""

import json
import random

import gpu
import pytest
import shapes
import torch

from turnout.engine.tree.closeness import differences, tolerance
from turnout.engine.tree.internals.of_transformers import without_kernel

pytestmark = pytest.mark.rehearsal

TARGETS = ("short_1q_ms", "short_6q_ms", "long_5q_ms", "requests_per_s", "long_3q_requests_per_s", "moe_1q_ms")


@pytest.fixture
def card(monkeypatch):
    """The real `Card` on a CPU, with CUDA's own answers as an H100 would give them."""
    answers = {
        "get_device_name": "NVIDIA H100",
        "get_device_capability": (9, 0),
        "mem_get_info": (80e9, 85e9),
        "max_memory_reserved": 20e9,
        "synchronize": None,
        "reset_peak_memory_stats": None,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    return gpu.Card(torch.device("cpu"))


def test_it_writes_every_figure(card, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "CLIENTS", 4)
    monkeypatch.setattr(gpu, "CACHE_GIB", 0.1)
    monkeypatch.setattr(card, "check_graphs", lambda engine: None)
    bench = gpu.Bench(card, rehearsal=True)
    bench.results_file = tmp_path / "results/gpu.json"
    bench.run()
    results = json.loads(bench.results_file.read_text())
    assert all(results[key] > 0 for key in (*TARGETS, "train_step_peft_ms", "fp8_long_5q_ms", "weights_and_cache_gb"))
    assert (results["device"], results["longest_state_peak_gb"]) == ("NVIDIA H100", 20)
    assert results["4B_parity"] == results["35B-A3B_parity"] == results["image_parity"] == "passed"
    assert all(results[key] > 0 for key in ("image_5q_ms", "image_5q_stock_ms", "cached_image_1q_ms"))


def test_it_stops_before_any_timing_of_ours_if_graphs_are_off(card):
    bench = gpu.Bench(card, rehearsal=True)
    with pytest.raises(SystemExit, match="CUDA graphs are off"):
        bench.run()
    assert not set(TARGETS) & set(bench.results)


def test_it_names_what_a_smaller_card_leaves_out(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (20e9, 24e9))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    bench = gpu.Bench(card, rehearsal=True)
    bench.experts()
    bench.quantised()
    assert {"experts_skipped", "quantised_skipped"} <= set(bench.results)


@pytest.mark.parametrize("name", ["4B", "35B-A3B"])
@torch.no_grad()
def test_the_random_weights_do_not_magnify_rounding(name):
    """At full depth, but narrow."""
    config = shapes.CONFIGS[name]()
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 2048, "moe_intermediate_size": 32}
    sizes |= {"num_experts": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_attention_heads": 4}
    config.update(sizes | {"initializer_range": 0.02 * (config.hidden_size / 256) ** 0.5})
    model = shapes.build(config, torch.device("cpu"))
    ids = torch.tensor([list(shapes.request(random.Random(0), shapes.SHORT_SINGLE)[0].path())])
    with without_kernel(model):
        rounded = model.model(ids, use_cache=False)[0][0].float()
        exact = model.float().model(ids, use_cache=False)[0][0]
    assert differences(rounded, exact).max() < tolerance(torch.bfloat16) / 2
