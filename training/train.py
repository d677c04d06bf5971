"""`turnout train`: from cases to a calibrated decider's folder and its report."""

import gc
import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from safetensors.torch import save_file

from turnout.engine import Decider
from turnout.engine.machine.memory import tune_memory
from turnout.engine.models import weights
from turnout.engine.models.room import check_fits, default_model, token_limit
from turnout.engine.tree.backbone import Backbone
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.cases import Case
from turnout.heads.checkpoint import folder
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.errors import TurnoutError
from turnout.heads.formats.labels import LabelsFormat
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.training.calibrate import write_calibration
from turnout.training.cases.masking import masked, were_masked
from turnout.training.cases.truth import MADE, seen_keys
from turnout.training.fitting import lora
from turnout.training.fitting.batches import oversampled, schedule
from turnout.training.fitting.labels_learner import LabelsLearner
from turnout.training.fitting.learned import repertoire_of
from turnout.training.fitting.made_errors import made_errors
from turnout.training.fitting.new_options import with_new_options
from turnout.training.fitting.recipe import (
    BATCH_CASES,
    CPU_BASE,
    TRAINING_ROOM,
    WORK_BUDGET,
    Recipe,
    choose_epochs,
    choose_head,
)
from turnout.training.fitting.rendered import render_case
from turnout.training.fitting.set_learner import SetLearner
from turnout.training.fitting.splits import Splits, split
from turnout.training.judging.evaluate import evaluate
from turnout.training.judging.predictions import Local
from turnout.training.judging.report import as_html, as_lines
from turnout.training.output.card import write_card
from turnout.training.output.workspace import Workspace, building, check_output

log = logging.getLogger(__name__)

# Past this many layers x width x tokens in a pass, a CPU too recomputes activations instead of keeping them.
CHECKPOINT_ABOVE = 1e8


def train(
    cases: Sequence[Case], output: Path, recipe: Recipe, test: Sequence[Case] | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Returns the evaluation on the test split. Under accelerate, processes other than the first return {}."""
    check_output(output, overwrite)
    masks_secrets = were_masked(cases)
    if masks_secrets:  # Live requests will be masked, so cases from other sources must be too.
        cases, test = list(map(masked, cases)), test and list(map(masked, test))
    splits, added_options = with_new_options(split(cases, recipe.seed, test))
    device = weights.choose_device(recipe.device)
    accelerator = Accelerator(cpu=device.type == "cpu")
    device = accelerator.device if accelerator.num_processes > 1 and device.type == "cuda" else device
    found = recognise(recipe.base or (CPU_BASE if device.type == "cpu" else default_model(device, TRAINING_ROOM)))
    if found.source != found.base.source:
        raise TurnoutError(f"--base must be a whole model, and {recipe.base} is built on {found.base.source.name}.")
    check_fits(found.base, device, _training_dtype(recipe, device))
    made = made_errors(splits.training, recipe.seed) if recipe.made_errors else []
    data = splits.describe() + added_options
    data += [f"{len(made):,} post-error cases are made for the training split"] * bool(made)
    log.info("\n".join(data))

    run = blake2b(repr((recipe, found.base.digest, accelerator.num_processes)).encode(), digest_size=8)
    for case in splits.training + splits.validation:
        run.update(case.model_dump_json().encode())
    work = Workspace(output.resolve(), run.hexdigest(), accelerator.is_main_process)
    with building(work, overwrite):
        manifest = _fit(splits, made, found.base, recipe, device, work, accelerator)
        gc.collect()
        torch.cuda.empty_cache()
        if not work.writes:
            return {}
        repertoire = repertoire_of(splits.training) if manifest.head == "set" else None
        manifest = manifest.model_copy(update={"repertoire": repertoire, "masks_secrets": masks_secrets})
        folder.write_json(work.staged / folder.MANIFEST, manifest)
        seen = seen_keys(splits.training + splits.validation)
        (work.staged / folder.SEEN).write_text(json.dumps(sorted(seen)))

        # From here on the folder is used as a server would use it, so the report is of what will be served.
        with Decider(work.staged, calibrated=False, engine="torch", device=str(device), dtype=recipe.dtype) as decider:
            traffic = [
                case for case in splits.calibration + splits.validation + splits.training if MADE not in case.tags
            ]
            _, thresholds = write_calibration(decider, splits.calibration, traffic, recipe.max_error, work.staged)
            found = decider.default.checkpoint
            decider.default = replace(decider.default, calibrator=found.calibrator(decider.default.quantisation))
            result = evaluate(Local(decider), splits.test, seen)
        (work.staged / "report.html").write_text(as_html([result]), encoding="utf-8")
        (work.staged / "report.json").write_text(json.dumps([result], indent=1), encoding="utf-8")
        write_card(work.staged, manifest, {"Data": data, "Calibration": thresholds, "Test split": as_lines([result])})
    return result | {"thresholds": thresholds}


def _training_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    dtype = weights.choose_dtype(recipe.dtype, device)
    return torch.float32 if dtype == torch.float16 else dtype


def _fit(
    splits: Splits,
    made: list[Case],
    base: BaseCheckpoint,
    recipe: Recipe,
    device: torch.device,
    work: Workspace,
    accelerator: Accelerator,
) -> folder.Manifest:
    """Train, and write the weights."""
    dtype = _training_dtype(recipe, device)
    if dtype != weights.choose_dtype(recipe.dtype, device):
        log.info("Training in float32, since gradients underflow in float16.")
    if device.type == "cpu":
        tune_memory()
    backbone = Backbone(weights.load_base(base, device, dtype), trains=True)
    vocabulary = Vocabulary(weights.load_tokenizer(base), token_limit(base, backbone.max_positions))
    head, training = choose_head(recipe, splits.training, device.type, bool(base.kind)), splits.training + made
    log.info("Training a %s head on %s (%s, %s)", head, base.source.name, device, backbone.dtype)
    torch.manual_seed(recipe.seed)
    learner: SetLearner | LabelsLearner
    if head == "set":
        learner = SetLearner(backbone, vocabulary, training, splits.validation, recipe.seed)
    else:
        learner = LabelsLearner(backbone, base, vocabulary, training, splits.validation, recipe.seed)
    for case in splits.calibration + splits.test:  # A case that is too long must show now, not after the training.
        render_case(case, learner.format, vocabulary)

    depth = None
    if isinstance(learner, SetLearner):
        if not (fitted := work.load("frozen")):
            fitted = learner.fit_frozen(WORK_BUDGET[device.type], not recipe.frozen)
            fitted = broadcast_object_list([fitted])[0]  # Processes must agree, and GPUs round differently.
            work.save("frozen", fitted)
        depth = learner.take(fitted)
    files = [folder.HEAD]
    if not recipe.frozen:
        adapter = _fit_adapter(learner, base, recipe, work, accelerator)
        files += [folder.ADAPTER, folder.ADAPTER_CONFIG]

    wording = learner.format.wording if isinstance(learner.format, LabelsFormat) else None
    head = "published" if head == "labels" and base.kind else head
    manifest = folder.Manifest.on(base, head=head, depth=depth, wording=wording, files=files)
    if work.writes:
        if not recipe.frozen:
            adapter.save_pretrained(work.staged, save_embedding_layers=False)
        save_file(learner.head.state_dict(), work.staged / folder.HEAD)
    return manifest


def _fit_adapter(
    learner: SetLearner | LabelsLearner, base: BaseCheckpoint, recipe: Recipe, work: Workspace, accelerator: Accelerator
) -> Any:
    backbone, data = learner.backbone, learner.training
    layers, packs = backbone.decoder.layers, oversampled(data.cases, data.packs)
    work_per_epoch = sum(weight.numel() for weight in layers.parameters()) * sum(pack.tokens for pack in packs)
    epochs = recipe.epochs or choose_epochs(len(data.cases), work_per_epoch, backbone.device.type)
    longest = max(lora.PASS_TOKENS, *(pack.tokens for pack in packs))
    if backbone.device.type == "cuda" or len(layers) * backbone.decoder.config.hidden_size * longest > CHECKPOINT_ABOVE:
        backbone.checkpoint_layers()
    torch.manual_seed(recipe.seed)
    adapter = lora.attach(backbone, base.source)
    log.info("Training a LoRA adapter for %.3g epochs", epochs)
    lora.fit(learner, schedule(packs, BATCH_CASES, epochs, recipe.seed), work, accelerator, recipe.seed)
    return adapter
