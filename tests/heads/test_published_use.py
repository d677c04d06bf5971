"""Published deciders from the Hub, and under `calibrate`, `eval` and `train`."""

import json

import checkpoints
import httpx
import pytest
from hub import hub
from published import QUESTIONS, WRITERS, probabilities, setting
from running import banner, started, turnout
from tickets import ask, make_cases, recipe

from turnout.engine import Decider
from turnout.engine.models.room import gpu_default
from turnout.heads.errors import TurnoutError
from turnout.training.calibrate import calibrate
from turnout.training.judging.evaluate import evaluate_each
from turnout.training.train import train


def test_from_the_hub_and_then_offline_it_answers_as_from_a_folder(tmp_path):
    checkpoints.jev(tmp_path / "repos/jev", "separate")
    (tmp_path / "repos/jev/README.md").write_text("---\nlicense: apache-2.0\n---\n")
    (tmp_path / "repos/jev/modeling.py").write_text("raise SystemExit")
    with Decider(tmp_path / "repos/jev", dtype="float32", device="cpu") as decider:
        expected = decider.decide("late", QUESTIONS)["answers"]

    def check(env):
        with started("serve", "test/jev", "--port", 0, "--dtype", "float32", "--device", "cpu", env=env) as process:
            text, url = banner(process)
            body = {"model": "test/jev", "state": "late", "questions": QUESTIONS}
            answers = httpx.post(f"{url}/v1/systemone", json=body).json()["answers"]
        assert "Licence  apache-2.0" in text
        for name, answer in answers.items():
            assert probabilities(answer) == pytest.approx(probabilities(expected[name]), abs=1e-5)

    with hub(tmp_path / "repos", tmp_path / "cache") as (env, fetched):
        check(env)
    assert not [name for name in fetched if name.endswith(".py") or name.startswith("adapter_vllm")]
    check(env)  # The Hub is gone.


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_fetched(tmp_path):
    checkpoints.decider(tmp_path / "repos/huge")
    setting("config.json", intermediate_size=1 << 33)(tmp_path / "repos/huge")
    with hub(tmp_path / "repos", tmp_path / "cache") as (env, fetched):
        result = turnout("serve", "test/huge", "--port", 0, "--dtype", "bfloat16", env=env)
    assert "4,947.8 GB of weights" in result.stderr
    assert "would fit" in result.stderr
    assert "config.json" in fetched
    assert "model.safetensors" not in fetched


@pytest.mark.parametrize(("card_gb", "room", "size"), [(80, 2, "4b"), (24, 2, "4b"), (16, 1.6, "4b"), (12, 1.6, "2b")])
def test_the_default_on_a_gpu_is_the_best_decider_that_fits(card_gb, room, size):
    assert gpu_default(card_gb * 1e9, room) == f"Mapika/decider-{size}"


@pytest.mark.parametrize("kind", ["jev", "jeva", "agent", "decider", "strands", "d3", "joint"])
def test_calibrate_and_eval(tmp_path, kind):
    WRITERS[kind](tmp_path / "model")
    settings, [case] = {"dtype": "float32", "device": "cpu"}, make_cases(1, seed=2)
    calibrate(str(tmp_path / "model"), make_cases(30), tmp_path / "fitted", 0.05, False, **settings)
    before, after = (
        each.result
        for each in evaluate_each([str(tmp_path / "model"), str(tmp_path / "fitted")], make_cases(30), {}, **settings)
    )
    assert after["slices"]["all"]["log_loss"] < before["slices"]["all"]["log_loss"]
    assert after["slices"]["all"]["accuracy"] == before["slices"]["all"]["accuracy"]
    with Decider(tmp_path / "fitted", **settings) as decider:
        assert decider.default.calibrator.applies
        assert ask(decider, case)["team"]["x_accept"] is False


@pytest.mark.parametrize("kind", ["jev", "agent", "decider", "d3"])
def test_training_goes_on_from_a_published_decider_in_its_own_prompt(tmp_path, kind):
    base, mine, [case] = tmp_path / "model", tmp_path / "mine", make_cases(1, seed=2)
    WRITERS[kind](base)
    # One team alone, since in a few steps random weights can learn a preference, but not to read the state.
    cases = [case for case in make_cases(450) if case.labels["team"] == "billing"]
    cases[0].questions["team"].criteria.update({f"tool {n}": None for n in range(60)})  # Past AgentDecision's letters.
    train(cases, mine, recipe(base, epochs=3))
    before, after = (
        each.result
        for each in evaluate_each([str(base), str(mine)], cases, {}, dtype="float32", device="cpu", calibrated=False)
    )
    assert after["slices"]["all"]["log_loss"] < 0.95 * before["slices"]["all"]["log_loss"]
    assert json.loads((mine / "turnout.json").read_text())["format_version"] == 5
    with Decider(mine, dtype="float32") as merged, Decider(base, adapters={"mine": mine}, dtype="float32") as both:
        paths = [[s.path() for r in served.format.render(case) for s in r.segments] for served in both.served.values()]
        assert paths[0] == paths[1]
        for name, answer in ask(merged, case).items():
            assert probabilities(answer) == pytest.approx(probabilities(ask(both, case, "mine")[name]), abs=1e-4)
        assert "x_none" in ask(merged, case)["team"]


def test_a_decider_without_label_rows_takes_only_a_new_head(tmp_path):
    WRITERS["strands"](tmp_path / "model")
    with pytest.raises(TurnoutError, match="--head set"):
        train(make_cases(60), tmp_path / "mine", recipe(tmp_path / "model"))
    result = train(make_cases(200), tmp_path / "mine", recipe(tmp_path / "model", frozen=True))
    assert result["slices"]["all"]["accuracy"] > 0.9
