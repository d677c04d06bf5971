"""`turnout check` passes a sound vision model, and fails each kind of fault that is planted here."""

import pytest
import torch

from turnout.engine import Decider
from turnout.engine.checking import images, run
from turnout.engine.checking.comparing import Limits
from turnout.engine.checking.plain import PlainModel
from turnout.engine.checking.prompts import PromptReader
from turnout.engine.checking.report import Status
from turnout.engine.checking.trials import TrialWriter
from turnout.heads.formats.image_layouts import ImageLayout, TiledLayout
from turnout.heads.segments import View

SETTINGS = {"device": "cpu", "dtype": "float32", "cache_gib": 0.05, "max_tokens": 400}
CUT = TiledLayout._cut


def test_a_sound_vision_model_passes(vision_folder_of, monkeypatch):
    monkeypatch.setattr(run, "time_workloads", lambda served: [])
    found = {finding.name: finding for finding in run.check(str(vision_folder_of("smolvlm")), **SETTINGS).findings}
    assert [found[name].status for name in ("Images", "Prompt", "Forward pass")] == [Status.PASSED] * 3


@pytest.mark.parametrize(
    ("kind", "fault", "named"),
    [
        ("qwen", None, None),
        ("qwen", (ImageLayout, "_image_key", lambda *_: bytes(16)), "another image of the same size"),
        ("qwen", (View, "positions_saved", 0), "text after a cached image"),
        ("smolvlm", (TiledLayout, "_cut", lambda *given: CUT(*given)[::-1]), "text after a new image"),
    ],
)
def test_it_finds_what_is_wrong_with_images(vision_folder_of, monkeypatch, kind, fault, named):
    if fault:
        monkeypatch.setattr(*fault)
    with Decider(vision_folder_of(kind), **SETTINGS) as decider:
        served, reader = decider.default, PromptReader(decider.default)
        trials = images.run_image_trials(served, reader.vocabulary, TrialWriter(reader.vocabulary, [1]))
    plain = PlainModel(served.checkpoint, torch.device("cpu"), torch.float32)
    finding = images.compare_images(plain, served.checkpoint.base, trials, Limits(1e-3, 4e-3, 0.01))
    assert finding.status is (Status.FAILED if fault else Status.PASSED)
    assert not fault or named in finding.detail
