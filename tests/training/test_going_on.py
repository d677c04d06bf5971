"""Training that goes on from an earlier decider's adapter and head."""

import functools

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tickets import make_cases, recipe

from turnout.heads.checkpoint import folder
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.errors import TurnoutError
from turnout.training.fitting.labels_learner import LabelsLearner
from turnout.training.fitting.stages import TrainingRun
from turnout.training.train import train


@pytest.fixture
def train_from(dense, monkeypatch):
    def train_from(earlier, cases, output, **options):
        monkeypatch.setattr(
            "turnout.training.train.TrainingRun", functools.partial(TrainingRun, start_from=recognise(earlier))
        )
        return train(cases, output, recipe(dense, **options))

    return train_from


def assert_same_file(name, one, other):
    torch.testing.assert_close(load_file(one / name), load_file(other / name), atol=0, rtol=0)


def test_a_set_head_keeps_its_depth_its_adapter_and_what_it_knew(trained, train_from, tmp_path, short_head_fits):
    cases = [case for case in make_cases(60, seed=3) if case.labels["team"] != "sales"]
    result = train_from(trained, cases, tmp_path / "next", frozen=True)
    assert result["slices"]["all"]["accuracy"] > 0.9
    assert recognise(tmp_path / "next").depth == recognise(trained).depth
    assert_same_file(folder.ADAPTER, trained, tmp_path / "next")
    earlier, later = (load_file(own / folder.HEAD)["request.layers.1.weight"] for own in (trained, tmp_path / "next"))
    assert 0 < (later - earlier).norm() < 0.5 * earlier.norm()


def test_a_labels_head_starts_from_the_earlier_weights(dense, train_from, tmp_path, monkeypatch, caplog):
    first = tmp_path / "first"
    train(make_cases(40), first, recipe(dense, head="labels", epochs=3))
    assert load_file(first / folder.HEAD)["weight"].any()
    monkeypatch.setattr(LabelsLearner, "adapter_learning_rate", 0.0)
    monkeypatch.setattr(LabelsLearner, "head_learning_rate", 0.0)
    train_from(first, make_cases(40, seed=3), tmp_path / "next", head="labels", epochs=1)
    assert "Further training did not improve" in caplog.text
    assert_same_file(folder.ADAPTER, first, tmp_path / "next")
    assert_same_file(folder.HEAD, first, tmp_path / "next")


def test_another_kind_of_head_or_adapter_is_refused(dense, trained, train_from, tmp_path):
    with pytest.raises(TurnoutError, match="whose head is set"):
        train_from(trained, make_cases(20), tmp_path / "next", head="labels")
    foreign = tiny.save_adapter(tmp_path / "foreign", dense, seed=1)
    with pytest.raises(TurnoutError, match="whose head is labels"):
        train_from(foreign, make_cases(20), tmp_path / "next", head="set")
    with pytest.raises(TurnoutError, match="another rank, scale or set of layers"):
        train_from(foreign, make_cases(20), tmp_path / "next", head="labels")
