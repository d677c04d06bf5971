"""Training that goes on from an earlier decider's adapter and head."""

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tickets import make_cases, recipe

from turnout.heads.checkpoint import folder
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.errors import TurnoutError
from turnout.training.fitting.labels_learner import LabelsLearner
from turnout.training.fitting.recipe import Recipe
from turnout.training.train import train


def train_from(earlier, cases, output, **options):
    return train(cases, output, Recipe(start_from=str(earlier), dtype="float32", device="cpu", **options))


def assert_same_file(name, one, other):
    torch.testing.assert_close(load_file(one / name), load_file(other / name), atol=0, rtol=0)


def test_a_set_head_keeps_its_depth_its_adapter_and_what_it_knew(trained, tmp_path, short_head_fits):
    cases = [case for case in make_cases(60, seed=3) if case.labels["team"] != "sales"]
    result = train_from(trained, cases, tmp_path / "next", frozen=True)
    assert result["slices"]["all"]["accuracy"] > 0.9
    assert recognise(tmp_path / "next").depth == recognise(trained).depth
    assert_same_file(folder.ADAPTER, trained, tmp_path / "next")
    earlier, later = (load_file(own / folder.HEAD)["request.layers.1.weight"] for own in (trained, tmp_path / "next"))
    assert 0 < (later - earlier).norm() < 0.5 * earlier.norm()


def test_a_labels_head_starts_from_the_earlier_weights_if_they_fit(dense, tmp_path, monkeypatch, caplog):
    first = tmp_path / "first"
    train(make_cases(40), first, recipe(dense, head="labels", epochs=3))
    assert load_file(first / folder.HEAD)["weight"].any()
    monkeypatch.setattr(LabelsLearner, "adapter_learning_rate", 0.0)
    monkeypatch.setattr("turnout.training.fitting.labels_learner.NONE_LOGIT_STEP", 0.0)
    train_from(first, make_cases(40, seed=3), tmp_path / "next", epochs=1)
    assert "Further training did not improve" in caplog.text
    assert_same_file(folder.ADAPTER, first, tmp_path / "next")
    assert_same_file(folder.HEAD, first, tmp_path / "next")

    tiny.save_adapter(first, dense, seed=1)
    with pytest.raises(TurnoutError, match="another rank, scale or set of layers"):
        train_from(first, make_cases(40, seed=3), tmp_path / "refused")
