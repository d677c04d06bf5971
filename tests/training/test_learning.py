"""Each head learns on each kind of backbone, and the adapter does its part."""

import pytest
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tickets import QUESTIONS, TEAMS, ask, make_cases, recipe

from turnout.engine import Decider
from turnout.heads.formats.format import render
from turnout.training.fitting import lora
from turnout.training.fitting.losses import Target, Targets, answer_loss
from turnout.training.fitting.splits import split
from turnout.training.train import train


def is_trained(folder):
    """Whether its adapter changes anything. LoRA's B matrices start at zero."""
    adapter = load_file(folder / "adapter_model.safetensors")
    return any(weight.any() for name, weight in adapter.items() if "lora_B" in name)


@pytest.mark.parametrize("head", ["labels", "set"])
@pytest.mark.parametrize("kind", ["dense", "moe", "hybrid", "hybrid_moe"])
def test_every_backbone_learns_and_serves_the_trainers_probabilities(
    folder_of, tmp_path, monkeypatch, short_head_fits, kind, head, device
):
    learners, losses, run = [], [], lora.AdapterTraining.run

    def watched(training):
        learner = training._learner
        losses.append(lora.validation_loss(learner))
        run(training)
        losses.append(lora.validation_loss(learner))
        learners.append(learner)

    monkeypatch.setattr(lora.AdapterTraining, "run", watched)
    # This tiny model scales its logits down, and only its attention gets an adapter, so it learns slowly.
    epochs = 45 if (kind, head) == ("moe", "labels") else 30
    options = recipe(folder_of(kind), head=head, epochs=epochs, device=str(device))
    result = train(make_cases(60), tmp_path / "out", options)
    loss_before, loss_after = losses
    assert loss_after < 0.97 * loss_before
    assert is_trained(tmp_path / "out")
    if head == "set":
        assert result["slices"]["all"]["accuracy"] > 0.9

    (learner,), case = learners, make_cases(1, seed=9)[0]
    with Decider(tmp_path / "out", dtype="float32", calibrated=False) as decider, torch.no_grad():
        served = ask(decider, case)["team"]
        readout = render(learner.format, case, 9999)[0][0]
        vectors = [vector.cpu() for vector in learner.model.vectors(readout.segments)]
        options = None
        if head == "set":
            learner.format.head = learner.head.cpu()
            options = learner.format.encode_options(torch.cat(learner.model.vectors(readout.options.segments)).cpu())
        logits = learner.format.logits(readout, vectors, options)
    assert [served["probabilities"][team] for team in sorted(TEAMS)] == pytest.approx(
        logits[:3].softmax(0).tolist(), abs=1e-4
    )
    assert served["x_none"] == pytest.approx(float(logits.softmax(0)[3]), abs=1e-4)
    assert PeftModel.from_pretrained(tiny.stock(folder_of(kind)), tmp_path / "out").active_adapter == "default"


@pytest.mark.parametrize(("kind", "head"), [("dense", "labels"), ("hybrid", "set")])
def test_training_in_bfloat16(folder_of, tmp_path, short_head_fits, kind, head, device):
    options = recipe(folder_of(kind), head=head, epochs=30, dtype="bfloat16", device=str(device))
    assert train(make_cases(60), tmp_path / "out", options)["slices"]["all"]["log_loss"] < 0.95


def test_an_adapter_that_only_does_harm_is_left_untrained_with_a_warning(dense, tmp_path, caplog, monkeypatch):
    cases = make_cases(100, questions={"billing": QUESTIONS["billing"]})
    splits = split(cases, 0)
    monkeypatch.setattr(
        "turnout.training.on_language_model.split", lambda *_: splits
    )  # The labels below would change it.
    taught = {case.id for case in splits.training}
    for case in cases:
        case.labels["billing"] = case.id in taught
    train(cases, tmp_path / "mine", recipe(dense, head="labels", epochs=2))
    assert "left untrained" in caplog.text
    assert not is_trained(tmp_path / "mine")


@pytest.mark.parametrize("kind", ["choice", "score"])
def test_the_loss_is_least_at_the_true_probabilities(kind):
    truth = torch.tensor([0.6, 0.3, 0.1])
    targets = Targets.of([Target(kind, 4, {n: 1.0}, 1.0) for n in range(3)], torch.device("cpu"))
    logits = torch.cat([truth.log(), torch.tensor([-torch.inf])]).requires_grad_()
    (answer_loss(logits.expand(3, -1), targets) @ truth).backward()
    assert logits.grad.abs().max() < 1e-6
    near, far = answer_loss(torch.tensor([[0.0, 3, 0], [0, 0, 3]]), Targets.of([Target(kind, 3, {0: 1}, 1)] * 2, "cpu"))
    assert (near < far - 1e-3) == (kind == "score")


@pytest.mark.parametrize("total", [1, 2, 16, 17, 50, 333])
def test_the_learning_rate_rises_and_falls_and_is_the_same_after_resuming(total):
    def rates(first_step):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        schedule = lora.learning_rate_schedule(optimizer, [2.0], total, first_step)
        for _ in range(first_step, total):
            yield optimizer.param_groups[0]["lr"]
            optimizer.step()
            schedule.step()

    warm_up = lora.WARM_UP_SHARE * total
    expected = [2 * min((step + 1) / warm_up, 1, (total - step) / (total - warm_up)) for step in range(total)]
    assert list(rates(0)) == pytest.approx(expected, rel=1e-12)
    assert list(rates(total // 2)) == list(rates(0))[total // 2 :]
