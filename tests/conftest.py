import functools
import os

import dialects
import pytest
import releases
import tiny
import tiny_encoders
import tiny_vision
import torch

from turnout.engine import Decider

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # Otherwise the workers' OpenMP threads spin against each other.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda kind: tiny.save(tmp_path_factory.mktemp("models") / f"tiny-{kind}", kind))


@pytest.fixture(scope="session")
def dense(folder_of):
    return folder_of("dense")


@pytest.fixture(scope="session")
def vision_folder_of(tmp_path_factory):
    """By one of `tiny_vision.KINDS`: a stock vision chat model."""
    return functools.cache(lambda kind: tiny_vision.save(tmp_path_factory.mktemp("models") / f"tiny-{kind}", kind))


@pytest.fixture(scope="session")
def box_decider(tmp_path_factory):
    """A loaded decider that answers every type of question about images."""
    import checkpoints  # It loads peft, which few of the tests need.

    folder = tmp_path_factory.mktemp("models") / "tiny-d3"
    checkpoints.readout(folder, **checkpoints.D3_TURBO)
    tiny_vision.save_processor(folder)
    with Decider(folder, dtype="float32") as loaded:
        yield loaded


@pytest.fixture(scope="session")
def encoder_of(tmp_path_factory):
    """By model type, such as "mpnet": a sentence-transformers folder that pools by the mean."""
    return functools.cache(lambda kind: tiny_encoders.save(tmp_path_factory.mktemp("models") / f"tiny-{kind}", kind))


@pytest.fixture(scope="session")
def encoder(encoder_of):
    return encoder_of("bert")


@pytest.fixture(scope="session")
def decider(dense):
    with Decider(dense, dtype="float32") as loaded:
        yield loaded


@pytest.fixture(scope="session")
def calibrated(dense, tmp_path_factory):
    """A folder whose decider always accepts the question `sure` of `dialects.QUESTIONS`, and never another."""
    return dialects.with_threshold(dense, tmp_path_factory.mktemp("deciders") / "local")


@pytest.fixture(scope="module")
def local(calibrated):
    """That decider, loaded."""
    with Decider(calibrated, dtype="float32") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return releases.unpack(tmp_path_factory.mktemp("releases"))
