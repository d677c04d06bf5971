"""The loop that trains a LoRA adapter together with a head: seeded, resumable, and on any number of GPUs."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm
from transformers import get_wsd_schedule

from turnout.engine.models.adapters import read_adapter
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.errors import TurnoutError
from turnout.training.fitting.batches import Pack, count_cases, in_passes
from turnout.training.fitting.learner import Learner
from turnout.training.output.workspace import Workspace

log = logging.getLogger(__name__)

RANK = 16
WARM_UP_SHARE = 0.06  # Of the steps.
SAVE_EVERY_S = 20
PROGRESS_NAME = "lora"  # Under which the workspace keeps an interrupted run.


@dataclass(frozen=True)
class _Snapshot:
    """A copy of the adapter's and the head's tensors, and how well they did."""

    tensors: list[Tensor]
    validation_loss: float


class AdapterTraining:
    """`steps` holds each step's cases. Under accelerate, every process takes a share of each step."""

    def __init__(
        self,
        learner: Learner,
        adapter: PeftModel,
        steps: Sequence[Sequence[Pack]],
        work: Workspace,
        accelerator: Accelerator,
        seed: int,
    ) -> None:
        self._learner = learner
        self._adapter = adapter
        self._steps = steps
        self._work = work
        self._accelerator = accelerator
        self._seed = seed
        adapter_weights, head_weights = _trained_weights(adapter), _trained_weights(learner.head)
        self._weights = adapter_weights + head_weights
        self._tensors = [*self._weights, *learner.head.buffers()]  # All that training changes.
        groups = [{"params": adapter_weights}, {"params": head_weights}]
        self._optimizer = AdamW(groups, weight_decay=0.01, fused=True)

    def run(self) -> None:
        """Leaves in place the weights that did best on the validation cases, which may be those that it began with."""
        first_adapter_weights = _copy(_trained_weights(self._adapter))
        total = len(self._steps)
        first_step, best = self._resume() or self._start()
        rates = [self._learner.adapter_learning_rate, self._learner.head_learning_rate]
        schedule = learning_rate_schedule(self._optimizer, rates, total, first_step)
        validations = self._learner.validations
        validate_after = {math.ceil(total * part / validations) for part in range(1, validations + 1)}
        next_save = -math.inf
        for step in tqdm(
            range(first_step, total),
            desc="Training the adapter",
            total=total,
            initial=first_step,
            unit="step",
            disable=not self._work.writes,
        ):
            self._learner.before_step(step, first_of_run=step == first_step)
            if step > 0 and self._learner.can_resume_at(step) and time.monotonic() > next_save:
                self._save(step, best)
                next_save = time.monotonic() + SAVE_EVERY_S
            self._train_step(step)
            self._learner.after_step()
            schedule.step()
            steps_done = step + 1
            if steps_done == total:
                self._learner.after_training()
            if steps_done in validate_after:
                best = self._better_of_now_and(best, steps_done)
        self._save(total, best)
        _assign(self._tensors, best.tensors)
        if is_untrained(self._adapter):
            log.warning(
                "Training the adapter did not improve the answers on the validation cases, so it is left untrained "
                "and changes nothing. The decider still works. More labelled cases may let the adapter help."
            )
        elif all(map(torch.equal, _copy(_trained_weights(self._adapter)), first_adapter_weights)):
            log.warning("Further training did not improve the answers on the validation cases, so it is not kept.")

    def _start(self) -> tuple[int, _Snapshot]:
        """Returns the first step to take, and the weights to beat."""
        self._average_over_processes(self._weights)
        untrained = _Snapshot(_copy(self._tensors), validation_loss(self._learner))
        log.info(
            "Before the adapter is trained, the validation loss is %.4f (lower is better).", untrained.validation_loss
        )
        self._learner.before_training()
        return 0, untrained

    def _resume(self) -> tuple[int, _Snapshot] | None:
        """As `_start`, from what an interrupted run saved. None if it saved nothing."""
        saved = self._work.load(PROGRESS_NAME)
        if saved is None:
            return None
        _assign(self._tensors, saved["weights"])
        self._optimizer.load_state_dict(saved["optimizer"])
        log.info("Resuming at step %d of %d, where an earlier run was interrupted.", saved["step"], len(self._steps))
        return saved["step"], _Snapshot(saved["best"], saved["best_loss"])

    def _save(self, next_step: int, best: _Snapshot) -> None:
        progress = {
            "step": next_step,
            "weights": _copy(self._tensors),
            "optimizer": self._optimizer.state_dict(),
            "best": best.tensors,
            "best_loss": best.validation_loss,
        }
        self._work.save(PROGRESS_NAME, progress)

    def _train_step(self, step: int) -> None:
        process, processes = self._accelerator.process_index, self._accelerator.num_processes
        # A seed for each step, so that a resumed run draws the same numbers as an uninterrupted one.
        torch.manual_seed(hash((self._seed, step, process)))
        self._learner.head.train()
        # Zeros and not None: a process whose cases never reach some weight must still take part in its average.
        gradients = [torch.zeros_like(weight) for weight in self._weights]
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient
        packs = self._steps[step]
        cases_per_process = count_cases(packs) / processes
        for cases in in_passes(packs[process::processes]):
            (self._learner.loss(cases, step) / cases_per_process).backward()
        self._average_over_processes(gradients)
        if not nn.utils.clip_grad_norm_(self._weights, 1.0).isfinite():
            raise TurnoutError(
                f"Training stopped at step {step + 1}, because a gradient became NaN or infinite. "
                "Run it again with --dtype float32, which is more precise."
            )
        self._optimizer.step()

    def _better_of_now_and(self, best: _Snapshot, steps_done: int) -> _Snapshot:
        loss = validation_loss(self._learner)
        improved = loss < best.validation_loss
        verdict = "the best so far" if improved else f"no better than the earlier {best.validation_loss:.4f}"
        with tqdm.external_write_mode():  # Or the line would be joined to the progress bar.
            log.info(
                "After step %d of %d, the validation loss is %.4f: %s.", steps_done, len(self._steps), loss, verdict
            )
        return _Snapshot(_copy(self._tensors), loss) if improved else best

    @torch.no_grad()
    def _average_over_processes(self, tensors: Sequence[Tensor]) -> None:
        """In place. They travel as one flat tensor, since each exchange has a fixed cost."""
        if self._accelerator.num_processes > 1:
            flat = torch.cat([tensor.flatten().to(self._accelerator.device) for tensor in tensors])
            averaged = self._accelerator.reduce(flat, "mean")
            _assign(tensors, averaged.split([tensor.numel() for tensor in tensors]))


def load_adapter(adapter: PeftModel, checkpoint: Checkpoint) -> None:
    """Give a new adapter the weights of the checkpoint's, which must have the same rank and be on the same layers."""
    assert checkpoint.adapter is not None
    config, tensors = read_adapter(checkpoint.adapter, adapter.get_base_model())
    new_tensors = get_peft_model_state_dict(adapter, save_embedding_layers=False)
    found, wanted = ({name: tensor.shape for name, tensor in own.items()} for own in (tensors, new_tensors))
    if found != wanted or config.lora_alpha != adapter.peft_config["default"].lora_alpha:  # type: ignore[attr-defined]
        raise TurnoutError(
            f"Training cannot go on from {checkpoint.source.name}: its adapter has another rank, scale or set of "
            "layers than those that `turnout train` makes. Train without --from."
        )
    set_peft_model_state_dict(adapter, tensors)


def learning_rate_schedule(
    optimizer: Optimizer, peak_rates: Sequence[float], total_steps: int, first_step: int
) -> LRScheduler:
    """Each parameter group's rate rises in a line to its peak, stays there for one step, and falls in a line to 0."""
    for group, rate in zip(optimizer.param_groups, peak_rates, strict=True):
        group["initial_lr"] = rate
    warm_up_steps = WARM_UP_SHARE * total_steps  # Need not be whole.
    return get_wsd_schedule(
        optimizer,
        num_warmup_steps=warm_up_steps,  # type: ignore[arg-type]
        num_stable_steps=1,
        num_decay_steps=total_steps - warm_up_steps,  # type: ignore[arg-type]
        decay_type="linear",
        # Step n takes the schedule's rate for n + 1. Its rate for 0 is zero, which would waste a step.
        last_epoch=first_step,
    )


@torch.no_grad()
def validation_loss(learner: Learner) -> float:
    learner.head.eval()
    return learner.validation_loss()


def _trained_weights(module: nn.Module) -> list[Tensor]:
    return [weight for weight in module.parameters() if weight.requires_grad]


def is_untrained(adapter: PeftModel) -> bool:
    """LoRA adds the product of two matrices, A and B, to a weight. B starts at zero."""
    return not any(weight.any() for name, weight in adapter.named_parameters() if "lora_B" in name)


def _copy(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


@torch.no_grad()
def _assign(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value.view_as(tensor))
