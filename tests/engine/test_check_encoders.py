"""`turnout check` passes a sound encoder, and fails each kind of fault that is planted here."""

import pytest
import tickets
import tiny_encoders

from turnout.engine.checking import speed
from turnout.engine.checking.report import Status
from turnout.engine.checking.run import check
from turnout.engine.encoder import attention, fused
from turnout.heads.formats.encoder_texts import EncoderTexts
from turnout.training.train import train


@pytest.fixture(autouse=True)
def little_timing(monkeypatch):
    monkeypatch.setattr(speed, "MOST_ROUNDS", 1)
    monkeypatch.setattr(speed, "WORKLOADS", speed.WORKLOADS[:1])


def statuses(model, dtype="float32"):
    report = check(str(model), device="cpu", dtype=dtype)
    print(report.text())
    return {finding.name: finding.status for finding in report.findings}


def failures(model):
    return {name for name, status in statuses(model).items() if status is Status.FAILED}


@pytest.mark.parametrize(("kind", "dtype"), [("modernbert", "bfloat16"), ("electra", "float32")])
def test_a_sound_encoder_passes_under_an_adapter(encoder_of, kind, dtype, tmp_path):
    found = statuses(tiny_encoders.save_adapter(tmp_path, encoder_of(kind), 1), dtype)
    passed = ["Prompt", "Forward pass", "Backward pass", *["Tuned path"] * (kind != "electra")]
    assert found == dict.fromkeys(passed, Status.PASSED) | dict.fromkeys(["Vectors", "Answers"], Status.UNPROVEN)


def test_a_trained_decider_is_timed_on_its_own_questions(encoder, tmp_path):
    train(tickets.make_cases(30), tmp_path / "decider", tickets.recipe(encoder, frozen=True))
    report = check(str(tmp_path / "decider"), device="cpu", dtype="float32")
    assert report.passed and report.facts["Speed 1"].endswith(" ms"), report.text()


@pytest.mark.pretrained
def test_a_real_encoder_passes_every_step():
    assert set(statuses("sentence-transformers/all-MiniLM-L6-v2", "auto").values()) == {Status.PASSED}


def test_a_fault_in_long_texts_alone_fails_both_passes(encoder_of, monkeypatch):
    bias = attention.Attention._bias
    monkeypatch.setattr(
        attention.Attention, "_bias", lambda self, group, *rest: bias(self, group, *rest) if group.length < 30 else None
    )
    assert failures(encoder_of("mpnet")) == {"Forward pass", "Backward pass"}


def test_fused_layers_that_start_up_gave_up_on_fail(encoder, monkeypatch):
    monkeypatch.setattr(fused, "first_position", lambda config: 1)
    assert "Tuned path" in failures(encoder)


def test_a_lost_prompt_fails(tmp_path, monkeypatch):
    tokenise = EncoderTexts._tokenise
    monkeypatch.setattr(EncoderTexts, "_tokenise", lambda self, text: tokenise(self, text.removeprefix("query: ")))
    assert failures(tiny_encoders.save(tmp_path, prompts={"query": "query: "})) == {"Prompt"}


def test_an_encoder_that_ignores_its_text_fails(tmp_path):
    damaged = tiny_encoders.model()
    damaged.encoder.layer[-1].output.LayerNorm.weight.data.zero_()
    damaged.save_pretrained(tiny_encoders.save(tmp_path))
    assert statuses(tmp_path)["Vectors"] is Status.FAILED
