"""Serving and training on the stand-in device. `test_stand_in_device.py` runs this file, in a process of its own."""

import random
from contextlib import closing
from pathlib import Path

import pytest
import stand_in_device
import tiny
import tiny_encoders
import tiny_vision
import torch
from stand_in_device import DEVICE, NAME, DeviceTensor

from turnout.engine import Decider
from turnout.engine.batching.passes import Pass
from turnout.engine.encoder.setup import start_encoder
from turnout.engine.interface import Variant
from turnout.engine.models import towers, weights
from turnout.engine.patches.tower import VIEWS_AT_ONCE
from turnout.engine.settings import Settings
from turnout.engine.tree import tiles
from turnout.engine.tree.backbone import Backbone
from turnout.engine.tree.budget import Budget
from turnout.engine.tree.engine import TorchEngine
from turnout.engine.tree.pools import Pools
from turnout.engine.tree.runner import PortableRunner
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.files import locate
from turnout.heads.cases import Case
from turnout.heads.questions import Edges, Request, parse
from turnout.training.fitting import recipe
from turnout.training.train import train

TEAMS = ["billing", "shipping", "sales"]
QUESTIONS = {
    "team": {"type": "choice", "instructions": "which team", "criteria": dict.fromkeys(TEAMS)},
    "billing": {"type": "noul", "instructions": "billing"},
    "rank": {"type": "score", "instructions": "rank", "criteria": ["late", "urgent", "broken"]},
}


@pytest.fixture(autouse=True)
def as_the_gpu(monkeypatch):
    """The stand-in gets what a GPU gets by name. safetensors cannot load straight onto it."""
    load_base, load_stock_modules = weights.load_base, towers.load_stock_modules
    monkeypatch.setitem(tiles.TILE_ROWS, NAME, tiles.TILE_ROWS["cuda"])
    monkeypatch.setitem(recipe.WORK_BUDGET, NAME, recipe.WORK_BUDGET["cuda"])
    monkeypatch.setattr(weights, "choose_device", lambda name: torch.device("cpu") if name == "cpu" else DEVICE)
    monkeypatch.setattr(
        weights, "load_base", lambda base, device, dtype: load_base(base, torch.device("cpu"), dtype).to(device)
    )
    monkeypatch.setattr(
        towers,
        "load_stock_modules",
        lambda files, device, dtype: {
            name: module.to(device) for name, module in load_stock_modules(files, torch.device("cpu"), dtype).items()
        },
    )
    monkeypatch.setitem(VIEWS_AT_ONCE, NAME, VIEWS_AT_ONCE["cuda"])
    monkeypatch.setattr("turnout.engine.tree.setup.CpuRunner", PortableRunner)


def test_it_refuses_what_cuda_refuses():
    here, host = torch.ones(3, device=DEVICE), torch.ones(3)
    for mistake in (
        lambda: here + host,
        lambda: torch.cat([host, here]),
        lambda: here.index_select(0, torch.tensor([0])),
        lambda: host[torch.tensor([0], device=DEVICE)],
        lambda: here.numpy(),
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()
    assert (here[torch.tensor([0, 1])] * torch.tensor(2.0)).cpu().tolist() == [2, 2]


def serve(kind):
    backbone, stock, rng = Backbone(tiny.model(kind).to(DEVICE)), tiny.model(kind), random.Random(0)
    assert isinstance(next(backbone.layers.parameters()), DeviceTensor)
    forest, states = tiny.random_forest(rng, reads=12, longest=70), 8 * backbone.recurrent
    runner = PortableRunner(backbone, Pools(backbone.footprint, 30, states))
    engine = TorchEngine(runner, Budget(0, 0, 30, states), 100, 100)
    try:
        for job in (forest[::2], forest[1::2]):
            for segment, vectors in zip(job, engine.submit(Variant(), job, list).result(60), strict=True):
                with torch.no_grad():
                    torch.testing.assert_close(vectors, tiny.plain_vectors(stock, segment), atol=1e-3, rtol=0)
    finally:
        engine.close()
    assert engine.statistics().cached_tokens > 0


@pytest.mark.parametrize("kind", ["part_sliding", "hybrid_moe"])
def test_the_portable_path_serves_cached_and_uncached(kind):
    serve(kind)


@pytest.mark.parametrize("kind", ["qwen", "smolvlm"])
def test_images_are_answered_as_on_the_cpu(vision_folder_of, kind):
    request = parse(Request, {"state": "the order", "questions": QUESTIONS, "images": [tiny_vision.picture(0)]})
    answers = []
    for device in ("auto", "cpu"):
        with Decider(vision_folder_of(kind), device=device, dtype="float32", max_tokens=1000) as decider:
            assert isinstance(decider.engine.backbone.images.tower.scale, DeviceTensor) == (device == "auto")
            answers.append(decider.submit(request).result(60).answers["team"]["probabilities"])
    assert answers[0] == pytest.approx(answers[1], abs=1e-3)


def test_a_pass_that_is_left_on_the_host_is_caught(monkeypatch):
    monkeypatch.setattr(Pass, "to", lambda batch, device: batch)
    with pytest.raises(RuntimeError, match="same device"):
        serve("dense")


@pytest.mark.parametrize("kind", ["bert", "mpnet", "modernbert"])
def test_an_encoder_serves_and_never_asks_the_device_for_a_value_within_a_pass(encoder_of, kind, monkeypatch):
    base, segments = BaseCheckpoint.stock(locate(encoder_of(kind))), tiny_encoders.random_segments(random.Random(0), 9)
    operations, run = set(), stand_in_device.run

    def noting(operation, *args, **kwargs):
        operations.add(operation.overloadpacket.__name__)
        return run(operation, *args, **kwargs)

    with closing(start_encoder(base, {Variant(): None}, DEVICE, torch.float32, Settings())) as engine:
        assert engine.facts["kernels"] == "fused layers"
        monkeypatch.setattr(stand_in_device, "run", noting)
        found = engine.submit(Variant(), segments, torch.cat).result(60)
    assert "native_layer_norm" in operations and not operations & {"_local_scalar_dense", "nonzero", "equal"}
    stock = tiny_encoders.stock(encoder_of(kind))
    expected = torch.cat([tiny_encoders.plain_vectors(stock, segment) for segment in segments])
    torch.testing.assert_close(found, expected.detach(), atol=1e-4, rtol=0)


def train_and_serve(base: Path, output: Path, **options):
    rng, cases = random.Random(0), []
    for number in range(60):
        index = rng.randrange(3)
        labels = {"team": TEAMS[index], "billing": index == 0, "rank": index}
        state = f"{number} {tiny.words(3, number)} {TEAMS[index]}"
        cases.append(parse(Case, {"id": number, "state": state, "questions": QUESTIONS, "labels": labels}))
    train(cases, output, recipe.Recipe(base=str(base), dtype="float32", epochs=1, **options))
    answers = []
    for device in ("auto", "cpu"):
        with Decider(output, device=device, dtype="float32") as decider:
            answers.append(decider.decide("the order billing", QUESTIONS)["answers"]["team"]["probabilities"])
    assert answers[0] == pytest.approx(answers[1], abs=1e-3)


@pytest.mark.parametrize(("kind", "head"), [("hybrid", "labels"), ("dense", "set")])
def test_a_decider_trains_and_then_answers_as_on_the_cpu(folder_of, tmp_path, kind, head):
    train_and_serve(folder_of(kind), tmp_path / "decider", head=head)


def test_a_decider_trains_on_images_and_then_answers_as_on_the_cpu(vision_folder_of, tmp_path):
    questions = {"team": QUESTIONS["team"], "where": {"type": "box", "instructions": "the order"}}
    cases = []
    for number in range(30):
        box = Edges(top=0.1, bottom=0.5, left=number % 3 / 4, right=number % 3 / 4 + 0.3)
        labels = {"team": TEAMS[number % 3], "where": box.as_json()}
        fields = {"id": number, "state": "the order", "questions": questions, "labels": labels}
        cases.append(parse(Case, fields | {"images": [tiny_vision.picture(number)]}))
    base = str(vision_folder_of("qwen"))
    train(cases, tmp_path / "decider", recipe.Recipe(base=base, dtype="float32", epochs=1, image_size=64))
    answers = []
    for device in ("auto", "cpu"):
        with Decider(tmp_path / "decider", device=device, dtype="float32") as decider:
            assert isinstance(decider.engine.tower.tower.scale, DeviceTensor) == (device == "auto")
            answers.append(decider.decide("the order", questions, images=[tiny_vision.picture(99)])["answers"])
    assert answers[0]["team"]["probabilities"] == pytest.approx(answers[1]["team"]["probabilities"], abs=1e-3)
    assert answers[0]["where"]["box"] == pytest.approx(answers[1]["where"]["box"], abs=1e-3)
