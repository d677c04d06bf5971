"""The vLLM engine against the torch engine, on a real vLLM. docs/scaling.md says how to install one for a CPU."""

import checkpoints
import psutil
import pytest
import tiny
import torch
from published import QUESTIONS, WRITERS, probabilities
from running import until
from tickets import make_cases, recipe

from turnout.engine import Decider
from turnout.engine.checking.report import Status
from turnout.engine.checking.run import check
from turnout.engine.interface import Variant
from turnout.heads.errors import LoadError, TurnoutError
from turnout.heads.formats.format import Format
from turnout.heads.questions import Request, parse
from turnout.heads.segments import Segment, every_position
from turnout.training.train import train

SIZES = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.06}
SETTINGS = {"dtype": "float32", "max_tokens": 2048}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "base", "dense", **SIZES)


def assert_same(model, adapters=None, tolerance=2e-3, **settings):
    """The second request finds the state in vLLM's cache, and the third finds all but the question's end."""
    state, first = tiny.words(300), dict(list(QUESTIONS.items())[:3])
    longer = {name: question | {"instructions": [tiny.words(40), name]} for name, question in first.items()}
    requests = [
        (state, first),
        (state, QUESTIONS),
        (state, longer),
        (state, longer | QUESTIONS),
        (state + " late", first),
    ]
    settings = SETTINGS | settings
    with (
        Decider(model, adapters=adapters, engine="vllm", cache_gib=0.25, **settings) as ours,
        Decider(model, adapters=adapters, engine="torch", **settings) as plain,
    ):
        for name in plain.served:
            for request in requests:
                found, expected = (decider.decide(*request, name) for decider in (ours, plain))
                assert found["usage"] == expected["usage"]
                for key, answer in expected["answers"].items():
                    assert probabilities(found["answers"][key]) == pytest.approx(probabilities(answer), abs=tolerance)
        assert ours.statistics().cached_tokens > 300
        assert ours.engine.facts["engine"] == "vllm"


@pytest.mark.vllm
def test_label_rows_with_and_without_adapters(base, tmp_path):
    assert_same(base, {name: tiny.save_adapter(tmp_path / name, base, seed) for seed, name in enumerate("ab")})


@pytest.mark.vllm
def test_a_set_head_on_some_of_the_layers_with_its_adapter(base, tmp_path, monkeypatch):
    monkeypatch.setattr("turnout.training.fitting.set_depth.DEPTH_SHARES", [1 / 2])
    train(make_cases(200), tmp_path / "set", recipe(base, head="set", epochs=0.5))
    with Decider(tmp_path / "set") as decider:
        assert decider.default.variant.depth == 1
    assert_same(tmp_path / "set", calibrated=False)  # Or it would refuse questions that it never learned.


@pytest.mark.vllm
def test_a_published_decider_whose_adapter_changes_lm_head(tmp_path):
    model = tiny.model("qwen3", vocab_size=checkpoints.VOCAB, **SIZES)
    checkpoints.save(model, tmp_path)
    patterns = {"rank_pattern": {"lm_head": 8}, "alpha_pattern": {"lm_head": 3}}
    checkpoints.lora(model, tmp_path / "adapter_vllm", target_modules=["v_proj", "up_proj", "lm_head"], **patterns)
    checkpoints.write(tmp_path / "adapter_vllm/decision_head.json", checkpoints.jev_head(24))
    checkpoints.write(tmp_path / "calibration.json", {"per_kind": {"noul": 1.3}})
    assert_same(tmp_path)


@pytest.mark.vllm
def test_a_hybrid_shares_its_state_and_takes_an_adapter_that_was_trained_on_its_text_model(tmp_path):
    pytest.importorskip("torchvision")  # vLLM imports it for Qwen3.5, even for text.
    sizes = SIZES | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 128, "num_hidden_layers": 3}
    checkpoints.save(checkpoints.multimodal(**sizes).bfloat16(), tmp_path / "base")
    checkpoints.lora(checkpoints.text_model(**sizes), tmp_path / "lora", tmp_path / "base", lora_alpha=8)
    assert_same(tmp_path / "base", {"lora": tmp_path / "lora"}, tolerance=0.03, dtype="bfloat16")


@pytest.mark.vllm
@pytest.mark.parametrize("reads_last_only", [False, True])
def test_every_position_of_a_span_is_served_unless_vllm_was_started_for_last_tokens(base, monkeypatch, reads_last_only):
    monkeypatch.setattr(Format, "reads_last_only", reads_last_only)
    state = Segment(range(100, 400))
    with Decider(base, engine="vllm", cache_gib=0.25, max_batch_tokens=128, **SETTINGS) as decider:
        for start in (40, 3):  # The second finds rows that it needs in vLLM's cache.
            segment = Segment(range(10, 210), state, every_position(start, 190))
            if reads_last_only:
                with pytest.raises(TurnoutError, match="last token"):
                    decider.engine.submit(Variant(), [segment], list)
                continue
            (found,) = decider.engine.submit(Variant(), [segment], list).result(120)
            expected = tiny.plain_hidden(tiny.stock(base), segment.path())[300 + start : 490]
            assert found.shape[1] == decider.engine.width
            torch.testing.assert_close(found, expected.detach(), atol=2e-3, rtol=0)


@pytest.mark.vllm
def test_what_it_cannot_run_exactly_is_refused(base, tmp_path):
    WRITERS["d3"](tmp_path / "d3")
    uneven = tiny.save_adapter(tmp_path / "uneven", base, 0, rank_pattern={"q_proj": 2})
    for model, words in ((tmp_path / "d3", "both ways"), (uneven, "one rank")):
        with pytest.raises(LoadError, match=words):
            Decider(model, engine="vllm")


@pytest.mark.vllm
def test_it_is_alive_only_while_vllm_answers_and_leaves_no_request_waiting(base):
    def ask(seed):
        return decider.submit(parse(Request, {"state": tiny.words(30, seed), "questions": QUESTIONS}))

    earlier = set(psutil.Process().children())
    with Decider(base, engine="vllm", cache_gib=0.25, **SETTINGS) as decider:
        engine, started = decider.engine, set(psutil.Process().children()) - earlier
        (core,) = [process for process in started if "EngineCor" in process.name()]
        engine._watchdog.patience_s = 0
        until(lambda: engine.health().ok)  # Idle is not stuck.

        core.suspend()
        pending = ask(0)
        until(lambda: not engine.health().ok)
        pending.cancel()
        until(lambda: engine._probe)
        assert not engine.health().ok  # A caller that gives up does not make it well.
        core.resume()
        until(lambda: engine.health().ok)

        core.suspend()
        pending = ask(1)
        core.kill()
        assert isinstance(pending.exception(60), TurnoutError)
        engine._watchdog.patience_s = 600
        assert not engine.health().ok


def test_auto_wants_vllm_for_quantised_weights_and_for_several_gpus(dense, tmp_path, monkeypatch):
    monkeypatch.setattr("turnout.engine.vllm.setup.find_spec", lambda _: None)
    (tiny.save(tmp_path, "dense") / "hf_quant_config.json").write_text("{}")
    for model, settings in ((tmp_path, {}), (dense, {"tensor_parallel": 2})):
        with pytest.raises(LoadError, match=r"turnout\[vllm\]"):
            Decider(model, **settings)


@pytest.mark.vllm
def test_the_check_compares_vllm_with_stock_transformers(base):
    report = check(str(base), engine="vllm", cache_gib=0.25, **SETTINGS)
    assert {finding.name for finding in report.having(Status.PASSED)} == {"Prompt", "Forward pass", "Backward pass"}
