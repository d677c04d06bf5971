"""What the tests of training share."""

import pytest
from tickets import make_cases, recipe

from turnout.training.train import train


@pytest.fixture(scope="session")
def trained(dense, tmp_path_factory):
    """A decider with a set head and an adapter. Tests share it, so copy it before changing it."""
    folder = tmp_path_factory.mktemp("trained") / "mine"
    train(make_cases(600), folder, recipe(dense, head="set", epochs=0.3))
    return folder


@pytest.fixture
def short_head_fits(monkeypatch):
    """Fitting heads is most of a tiny run's time. This shortens it, for tests that are about something else."""
    monkeypatch.setattr("turnout.training.fitting.set_learner.LONG_EPOCHS", 5)
