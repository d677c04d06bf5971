"""The LoRA loop that both heads share: seeded, resumable, and on as many GPUs as accelerate started."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from tqdm import tqdm

from turnout.engine.tree.backbone import Backbone
from turnout.heads.bases.files import Source
from turnout.heads.errors import TurnoutError
from turnout.training.fitting.batches import Pack, by_tokens
from turnout.training.output.workspace import Workspace

log = logging.getLogger(__name__)

RANK = 16
# Routers and gates stay as they are: a small change to them sends a token elsewhere.
TARGETS = {"q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "in_proj_qkv", "in_proj_z", "out_proj"}
MLP_TARGETS = {"gate_proj", "up_proj", "gate_up_proj", "down_proj"}
PASS_TOKENS = 2048
VALIDATIONS = 4
SAVE_EVERY_S = 20


class Learner(Protocol):
    """A head's side of training."""

    backbone: Backbone
    learning_rates: tuple[float, float]  # The adapter's and the head's.

    @property
    def head(self) -> nn.Module: ...

    def begin(self) -> None:
        """Called once the weights as they stand are noted as the ones to beat."""

    def finish(self) -> None:
        """Called after the last step, before the last validation."""

    def begin_step(self, step: int, resumed: bool) -> bool:
        """Returns whether a run that resumed at this step would go on just as this one does."""

    def loss(self, cases: Sequence[int], step: int) -> Tensor:
        """The weighted sum over these training cases' labels."""

    def validation_loss(self) -> float: ...


def attach(backbone: Backbone, base: Source) -> Any:
    """A new adapter on the layers that run."""
    layers = backbone.decoder.layers
    names = {name.rpartition(".")[2] for name, module in layers.named_modules() if isinstance(module, nn.Linear)}
    has_experts = any("experts" in name for name, _ in layers.named_modules())
    config = LoraConfig(
        r=RANK,
        lora_alpha=RANK,
        target_modules=sorted(names & (TARGETS if has_experts else TARGETS | MLP_TARGETS)) or "all-linear",
        layers_to_transform=list(range(len(layers))),
        task_type="CAUSAL_LM",
    )
    wrapped = get_peft_model(backbone.model, config, revision=base.revision)
    wrapped.active_peft_config.base_model_name_or_path = base.name
    return wrapped


def mixed_precision(backbone: Backbone) -> torch.autocast:
    """Trained weights are fp32, and multiply in the base's type."""
    return torch.autocast(backbone.device.type, torch.bfloat16, enabled=backbone.dtype == torch.bfloat16)


def fit(
    learner: Learner, steps: Sequence[Sequence[Pack]], work: Workspace, accelerator: Accelerator, seed: int
) -> None:
    """Leaves in place the weights that did best on the validation split, which may be the untrained ones."""
    model = learner.backbone.model
    groups = [[weight for weight in part.parameters() if weight.requires_grad] for part in (model, learner.head)]
    weights = [weight for group in groups for weight in group]
    kept = [*weights, *learner.head.buffers()]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], weight_decay=0.01, fused=True)
    if saved := work.load("lora"):
        _assign(kept, saved["weights"])
        optimizer.load_state_dict(saved["optimizer"])
        start, best, best_loss = saved["step"], saved["best"], saved["best_loss"]
        log.info("Resuming at step %d of %d", start, len(steps))
    else:
        _average(weights, accelerator)
        start, best, best_loss = 0, _copy(kept), _validate(learner)
        learner.begin()

    def save(step: int) -> None:
        state = {"weights": _copy(kept), "optimizer": optimizer.state_dict(), "best": best, "best_loss": best_loss}
        work.save("lora", state | {"step": step})

    saved_at = -math.inf
    checks = {math.ceil(len(steps) * part / VALIDATIONS) for part in range(1, VALIDATIONS + 1)}
    bar = tqdm(range(start, len(steps)), "Training", len(steps), initial=start, unit="step", disable=not work.writes)
    for step in bar:
        if learner.begin_step(step, step == start) and step and time.monotonic() > saved_at + SAVE_EVERY_S:
            save(step)
            saved_at = time.monotonic()
        torch.manual_seed(hash((seed, step, accelerator.process_index)))
        for group, rate in zip(optimizer.param_groups, learner.learning_rates, strict=True):
            group["lr"] = rate * min((step + 1) / (0.06 * len(steps)), (1 - step / len(steps)) / 0.94, 1)
        _train_step(learner, steps[step], step, weights, accelerator)
        optimizer.step()
        if step + 1 == len(steps):
            learner.finish()
        if step + 1 in checks:
            loss = _validate(learner)
            log.info("Step %d of %d: validation loss %.4f (best before: %.4f)", step + 1, len(steps), loss, best_loss)
            if loss < best_loss:
                best, best_loss = _copy(kept), loss
    save(len(steps))
    _assign(kept, best)
    if not any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name):  # B starts at zero.
        log.warning("No step of the adapter's training did better on the validation split, so it is left untrained.")


def _train_step(
    learner: Learner, packs: Sequence[Pack], step: int, weights: list[Any], accelerator: Accelerator
) -> None:
    learner.head.train()
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    count = sum(len(pack.cases) for pack in packs) / accelerator.num_processes
    for cases in by_tokens(packs[accelerator.process_index :: accelerator.num_processes], PASS_TOKENS):
        (learner.loss(cases, step) / count).backward()
    _average([weight.grad for weight in weights], accelerator)
    if not nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
        raise TurnoutError(f"Training gave NaN or infinity at step {step + 1}. Try --dtype float32.")


@torch.no_grad()
def _validate(learner: Learner) -> float:
    learner.head.eval()
    return learner.validation_loss()


@torch.no_grad()
def _average(tensors: list[Tensor], accelerator: Accelerator) -> None:
    if accelerator.num_processes > 1:
        flat = torch.cat([tensor.flatten().to(accelerator.device) for tensor in tensors])
        _assign(tensors, accelerator.reduce(flat, "mean").split([tensor.numel() for tensor in tensors]))


def _copy(weights: Sequence[Tensor]) -> list[Tensor]:
    return [weight.detach().to("cpu", copy=True) for weight in weights]


@torch.no_grad()
def _assign(weights: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for weight, value in zip(weights, values, strict=True):
        weight.copy_(value.view_as(weight))
