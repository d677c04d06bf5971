"""Training a `labels` or a `set` head on a chat model or a published decider, with cases held out to judge it."""

import logging
from dataclasses import replace

from safetensors.torch import save_file

from turnout.engine.machine.memory import tune_memory
from turnout.engine.models import weights
from turnout.engine.models.room import check_fits, default_model, token_limit
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.checkpoint import folder
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.training.cases.seen import read_seen
from turnout.training.fitting.causal import CausalModel
from turnout.training.fitting.new_options import with_new_options
from turnout.training.fitting.recipe import CPU_BASE, TRAINING_ROOM
from turnout.training.fitting.splits import split
from turnout.training.fitting.stages import TrainingRun, train_labels_head, train_set_head
from turnout.training.matching.baseline import NGramBaseline
from turnout.training.run import Fitted, Run, whole_model, write_adapter

log = logging.getLogger(__name__)


def default_language_model(run: Run) -> BaseCheckpoint:
    return whole_model(CPU_BASE if run.device.type == "cpu" else default_model(run.device, TRAINING_ROOM))


def train_on_language_model(head: str, run: Run) -> Fitted | None:
    """None in all but the first of several processes."""
    base = run.base or default_language_model(run)
    check_fits(base, run.device, run.dtype)
    start_from = run.earlier.checkpoint if run.earlier else None
    trained_on = read_seen(start_from) if start_from else set()
    splits, added_options = with_new_options(split(run.cases, run.recipe.seed, run.test, trained_on))
    made, made_lines = run.made_cases(splits.training)
    lines = splits.describe() + added_options + made_lines
    log.info("\n".join(lines))
    with_made = replace(splits, training=splits.training + made)
    stages = TrainingRun(with_made, run.recipe, run.work_on(base), run.accelerator, start_from)
    manifest = _train_weights(head, base, run, stages)
    if not run.work.writes:
        return None
    return Fitted(
        manifest=manifest,
        lines=lines,
        learned_from=splits.training,
        chosen_by=splits.validation,
        calibration=splits.calibration,
        test=splits.test,
        baseline=NGramBaseline.on(splits.training + splits.validation, run.recipe.seed),
    )


def _train_weights(head: str, base: BaseCheckpoint, run: Run, stages: TrainingRun) -> folder.Manifest:
    """Load the base, train, and write the weights. Nothing that it returns keeps the model in memory."""
    if run.device.type == "cpu":
        tune_memory()
    model = CausalModel(weights.load_base(base, run.device, run.dtype))
    vocabulary = Vocabulary(weights.load_tokenizer(base), token_limit(base, model.max_positions))
    dtype_name = str(model.dtype).removeprefix("torch.")
    log.info("Training a decider on %s (--head %s, on %s, in %s).", base.source.name, head, run.device, dtype_name)
    if head == "set":
        trained = train_set_head(model, vocabulary, stages)
    else:
        trained = train_labels_head(model, base, vocabulary, stages)
        if base.kind:
            head = "published"  # The makers' own prompt and head, trained further.
    files = [folder.HEAD]
    if trained.adapter is not None:
        files += [folder.ADAPTER, folder.ADAPTER_CONFIG]
    if run.work.writes:
        save_file(trained.head.state_dict(), run.work.staged / folder.HEAD)
        if trained.adapter is not None:
            write_adapter(trained.adapter, base, run.work.staged)
    return folder.Manifest.on(base, head=head, depth=trained.depth, wording=trained.wording, files=files)
