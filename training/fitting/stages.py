"""The stages in which each head is trained, from a base model and cases to weights."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from peft import PeftModel
from torch import nn

from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.formats.format import Renderer
from turnout.heads.formats.labels import LabelsFormat
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.formats.wording import Wording
from turnout.training.fitting import lora
from turnout.training.fitting.batches import (
    PASS_TOKENS,
    Pack,
    count_tokens,
    plan_steps,
    sample_packs,
    with_post_error_repeats,
)
from turnout.training.fitting.encoder_learner import EncoderLearner
from turnout.training.fitting.labels_learner import LabelsLearner
from turnout.training.fitting.learner import Learner
from turnout.training.fitting.recipe import STEP_CASES, WORK_BUDGET, Recipe, choose_epochs
from turnout.training.fitting.rendered import RenderedCases, render_case
from turnout.training.fitting.set_learner import FrozenFit, SetLearner
from turnout.training.fitting.splits import Splits
from turnout.training.fitting.trainable import TrainableLanguageModel, TrainableModel
from turnout.training.output.workspace import Workspace

log = logging.getLogger(__name__)

FROZEN_PROGRESS_NAME = "frozen"  # Under which the workspace keeps the set head's first stage.
MIN_ENCODER_EPOCHS = 2  # An encoder is tuned on no more cases than the work budget can go over this many times.
MAX_ENCODER_CASES = 20_000  # Every step compares its states with all of the cases.
ENCODER_VALIDATION_SHARE = 0.05  # Of the budget's tokens, for each validation.


@dataclass(frozen=True)
class TrainingRun:
    """What every stage is given."""

    splits: Splits
    recipe: Recipe
    work: Workspace  # Where progress is saved.
    accelerator: Accelerator
    # A decider with the same base and kind of head. Training goes on from its weights, in place of new ones.
    start_from: Checkpoint | None = None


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
    if run.start_from:
        learner.start_from(run.start_from)
    packs = learner.training.packs
    adapter = _earlier_adapter(model, packs, run)
    learner.use_frozen_fit(_frozen_fit(learner, run))
    if not run.recipe.frozen:
        adapter = adapter or _new_adapter(model, packs, run)
        _train_adapter(adapter, learner, packs, model.parameter_count(learner.depth), run)
    return Trained(learner.head, adapter, depth=learner.depth)


def train_labels_head(
    model: TrainableLanguageModel, base: BaseCheckpoint, vocabulary: Vocabulary, run: TrainingRun
) -> Trained:
    """An adapter on every layer. A published decider keeps its own prompt, and so does `run.start_from`."""
    torch.manual_seed(run.recipe.seed)
    start = run.start_from or Checkpoint(base.source, base)
    learner = LabelsLearner(model, start, vocabulary, run.splits.training, run.splits.validation, run.recipe.seed)
    _check_held_out_cases(run.splits, learner.format, vocabulary)
    packs = learner.training.packs
    adapter = _earlier_adapter(model, packs, run) or _new_adapter(model, packs, run)
    _train_adapter(adapter, learner, packs, model.parameter_count(model.layer_count), run)
    wording = learner.format.wording if isinstance(learner.format, LabelsFormat) else None
    return Trained(learner.head, adapter, wording=wording)


def tune_encoder(model: TrainableModel, format: Renderer, vocabulary: Vocabulary, run: TrainingRun) -> PeftModel | None:
    """An adapter on every layer, which improves the pooled vectors. `EncoderLearner` says what it needs of `format`.

    None if it stayed untrained, since training did not help on the validation cases. The vectors are then unchanged.
    """
    learner = _encoder_learner(model, format, vocabulary, run)
    packs = learner.packs_with_texts()
    adapter = _earlier_adapter(model, packs, run)
    learner.read_examples("Reading training cases")
    adapter = adapter or _new_adapter(model, packs, run)  # Only now, since an encoder reads faster without one.
    _train_adapter(adapter, learner, packs, model.parameter_count(model.layer_count), run)
    return None if lora.is_untrained(adapter) else adapter


def _encoder_learner(
    model: TrainableModel, format: Renderer, vocabulary: Vocabulary, run: TrainingRun
) -> EncoderLearner:
    """With all of the cases if the work budget allows or the recipe sets the epochs, and otherwise with a sample."""
    training = RenderedCases(run.splits.training, format, vocabulary)
    validation = RenderedCases(run.splits.validation, format, vocabulary)
    learner = EncoderLearner(model, training, validation)
    if run.recipe.epochs:
        return learner

    def sample(data: RenderedCases, packs: Sequence[Pack], max_tokens: float) -> RenderedCases:
        chosen = sample_packs(packs, MAX_ENCODER_CASES, max_tokens, run.recipe.seed)
        indices = sorted(index for pack in chosen for index in pack.cases)
        if len(indices) == len(data.cases):
            return data
        return RenderedCases([data.cases[index] for index in indices], format, vocabulary)

    budget_tokens = WORK_BUDGET[model.device.type] / model.parameter_count(model.layer_count)
    training_sample = sample(training, learner.packs_with_texts(), budget_tokens / MIN_ENCODER_EPOCHS)
    validation_sample = sample(validation, validation.packs, budget_tokens * ENCODER_VALIDATION_SHARE)
    if training_sample is training and validation_sample is validation:
        return learner
    log.info(
        "To save time, the encoder is tuned on %s of the %s training cases, and checked on %s of the %s validation "
        "cases. With --epochs, it uses them all.",
        *(f"{len(data.cases):,}" for data in (training_sample, training, validation_sample, validation)),
    )
    return EncoderLearner(model, training_sample, validation_sample)


def _check_held_out_cases(splits: Splits, format: Renderer, vocabulary: Vocabulary) -> None:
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


def _new_adapter(model: TrainableModel, packs: Sequence[Pack], run: TrainingRun) -> PeftModel:
    torch.manual_seed(run.recipe.seed)
    return model.add_adapter(lora.RANK, max_pass_tokens=max(PASS_TOKENS, *(pack.tokens for pack in packs)))


def _earlier_adapter(model: TrainableModel, packs: Sequence[Pack], run: TrainingRun) -> PeftModel | None:
    """Put the adapter of `run.start_from` on the model, if there is one."""
    if run.start_from is None or run.start_from.adapter is None:
        return None
    adapter = _new_adapter(model, packs, run)
    lora.load_adapter(adapter, run.start_from)
    return adapter


def _train_adapter(
    adapter: PeftModel, learner: Learner, packs: Sequence[Pack], parameters_in_use: int, run: TrainingRun
) -> None:
    cases, seed = learner.training.cases, run.recipe.seed
    packs = with_post_error_repeats(cases, packs)
    work_per_epoch = parameters_in_use * count_tokens(packs)
    epochs = run.recipe.epochs or choose_epochs(len(cases), work_per_epoch, adapter.device.type)
    steps = plan_steps(packs, STEP_CASES, epochs, seed)
    log.info("Fine-tuning the base model with a LoRA adapter (--epochs %.3g).", epochs)
    lora.AdapterTraining(learner, adapter, steps, run.work, run.accelerator, seed).run()
