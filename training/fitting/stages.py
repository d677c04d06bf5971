"""The stages in which each head is trained, from a base model and cases to weights."""

import logging
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from peft import PeftModel
from torch import nn

from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.formats.format import Format
from turnout.heads.formats.labels import LabelsFormat, Wording
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.training.fitting import lora
from turnout.training.fitting.batches import PASS_TOKENS, count_tokens, plan_steps, with_post_error_repeats
from turnout.training.fitting.labels_learner import LabelsLearner
from turnout.training.fitting.learner import Learner
from turnout.training.fitting.recipe import STEP_CASES, WORK_BUDGET, Recipe, choose_epochs
from turnout.training.fitting.rendered import render_case
from turnout.training.fitting.set_learner import FrozenFit, SetLearner
from turnout.training.fitting.splits import Splits
from turnout.training.fitting.trainable import TrainableLanguageModel, TrainableModel
from turnout.training.output.workspace import Workspace

log = logging.getLogger(__name__)

FROZEN_PROGRESS_NAME = "frozen"  # Under which the workspace keeps the set head's first stage.


@dataclass(frozen=True)
class TrainingRun:
    """What every stage is given."""

    splits: Splits
    recipe: Recipe
    work: Workspace  # Where progress is saved.
    accelerator: Accelerator


@dataclass(frozen=True)
class Trained:
    head: nn.Module
    adapter: PeftModel | None
    depth: int | None = None  # How many of the base's layers the head reads. None is all.
    wording: Wording | None = None  # The prompt's fixed text, if the prompt is Turnout's own.


def train_set_head(model: TrainableModel, vocabulary: Vocabulary, run: TrainingRun) -> Trained:
    """The head alone and then, unless the recipe says `frozen`, the head and an adapter together."""
    torch.manual_seed(run.recipe.seed)
    learner = SetLearner(model, vocabulary, run.splits.training, run.splits.validation, run.recipe.seed)
    _check_held_out_cases(run.splits, learner.format, vocabulary)
    learner.use_frozen_fit(_frozen_fit(learner, run))
    adapter = None if run.recipe.frozen else _train_adapter(model, learner, learner.depth, run)
    return Trained(learner.head, adapter, depth=learner.depth)


def train_labels_head(
    model: TrainableLanguageModel, base: BaseCheckpoint, vocabulary: Vocabulary, run: TrainingRun
) -> Trained:
    """An adapter on every layer. A published decider keeps its own prompt."""
    torch.manual_seed(run.recipe.seed)
    learner = LabelsLearner(model, base, vocabulary, run.splits.training, run.splits.validation, run.recipe.seed)
    _check_held_out_cases(run.splits, learner.format, vocabulary)
    adapter = _train_adapter(model, learner, model.layer_count, run)
    wording = learner.format.wording if isinstance(learner.format, LabelsFormat) else None
    return Trained(learner.head, adapter, wording=wording)


def _check_held_out_cases(splits: Splits, format: Format, vocabulary: Vocabulary) -> None:
    """A case that is too long must be refused now, and not after the training."""
    for case in splits.calibration + splits.test:
        render_case(case, format, vocabulary)


def _frozen_fit(learner: SetLearner, run: TrainingRun) -> FrozenFit:
    if saved := run.work.load(FROZEN_PROGRESS_NAME):
        log.info("Using the head that an earlier run trained before it was interrupted.")
        return saved
    fit = learner.fit_frozen(WORK_BUDGET[learner.model.device.type], adapter_follows=not run.recipe.frozen)
    # GPUs round differently, and the processes must agree, so all take the first one's result.
    (fit,) = broadcast_object_list([fit])
    run.work.save(FROZEN_PROGRESS_NAME, fit)
    return fit


def _train_adapter(model: TrainableModel, learner: Learner, depth: int, run: TrainingRun) -> PeftModel:
    cases, seed = learner.training.cases, run.recipe.seed
    packs = with_post_error_repeats(cases, learner.training.packs)
    work_per_epoch = model.parameter_count(depth) * count_tokens(packs)
    epochs = run.recipe.epochs or choose_epochs(len(cases), work_per_epoch, model.device.type)
    steps = plan_steps(packs, STEP_CASES, epochs, seed)
    torch.manual_seed(seed)
    adapter = model.add_adapter(lora.RANK, max_pass_tokens=max(PASS_TOKENS, *(pack.tokens for pack in packs)))
    log.info("Fine-tuning the base model with a LoRA adapter (--epochs %.3g).", epochs)
    lora.AdapterTraining(learner, adapter, steps, run.work, run.accelerator, seed).run()
    return adapter
