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
from safetensors.torch import save_file

from turnout.engine import Decider
from turnout.engine.machine.memory import tune_memory
from turnout.engine.models import weights
from turnout.engine.models.room import check_fits, default_model, token_limit
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.cases import Case
from turnout.heads.checkpoint import folder
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.errors import TurnoutError
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.training.calibrate import write_calibration
from turnout.training.cases.masking import masked, were_masked
from turnout.training.cases.state_settings import commonest_settings, describe_mixture
from turnout.training.cases.table_settings import with_table_settings
from turnout.training.cases.truth import MADE, seen_keys
from turnout.training.fitting.causal import CausalModel
from turnout.training.fitting.learned import repertoire_of
from turnout.training.fitting.made_errors import made_errors
from turnout.training.fitting.new_options import with_new_options
from turnout.training.fitting.recipe import CPU_BASE, TRAINING_ROOM, Recipe, choose_head
from turnout.training.fitting.splits import Splits, split
from turnout.training.fitting.stages import Trained, TrainingRun, train_labels_head, train_set_head
from turnout.training.judging.evaluate import evaluate
from turnout.training.judging.predictions import Local
from turnout.training.judging.report import as_html, as_lines
from turnout.training.output.card import write_card
from turnout.training.output.workspace import Workspace, building, check_output

log = logging.getLogger(__name__)


def train(
    cases: Sequence[Case], output: Path, recipe: Recipe, test: Sequence[Case] | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Write a decider to `output`, and return its evaluation on the test split.

    The calibration's findings are under "thresholds". Under accelerate, processes other than the first return {}.
    """
    check_output(output, overwrite)
    masks_secrets = were_masked(cases)
    splits, added_options = with_new_options(_split_cases(cases, test, recipe.seed, masks_secrets))
    device, accelerator = _choose_device(recipe)
    base = _choose_base(recipe, device)
    made = made_errors(splits.training, recipe.seed) if recipe.made_errors else []
    data_lines = _describe_data(splits, added_options, made)
    log.info("\n".join(data_lines))

    head = choose_head(recipe, splits.training, device.type, published=bool(base.kind))
    run_id = _run_id(recipe, base, splits, accelerator.num_processes)
    work = Workspace(output.resolve(), run_id, writes=accelerator.is_main_process)
    run = TrainingRun(replace(splits, training=splits.training + made), recipe, work, accelerator)
    with building(work, overwrite):
        manifest = _train_weights(head, base, device, run)
        _free_memory()
        if not work.writes:
            return {}
        manifest = _write_manifest(manifest, splits, masks_secrets, work.staged)
        seen = _write_seen_cases(splits, work.staged)
        # From here on the folder is loaded as a server would load it, so the report is of what will be served.
        thresholds = _calibrate(work.staged, splits, recipe, device)
        _free_memory()
        with _load(work.staged, recipe, device, calibrated=True) as decider:
            evaluation = evaluate(Local(decider), splits.test, seen)
        _write_reports(evaluation, work.staged)
        sections = {"Data": data_lines, "Calibration": map(str, thresholds), "Test split": as_lines([evaluation])}
        write_card(work.staged, manifest, sections)
    return evaluation | {"thresholds": thresholds}


def _split_cases(cases: Sequence[Case], test: Sequence[Case] | None, seed: int, masks_secrets: bool) -> Splits:
    if masks_secrets:  # Live requests will be masked, so cases from other sources must be too.
        cases = [masked(case) for case in cases]
        if test is not None:
            test = [masked(case) for case in test]
    return split(cases, seed, test)


def _choose_device(recipe: Recipe) -> tuple[torch.device, Accelerator]:
    device = weights.choose_device(recipe.device)
    accelerator = Accelerator(cpu=device.type == "cpu")
    if accelerator.num_processes > 1 and device.type == "cuda":
        device = accelerator.device  # Each process has a GPU of its own.
    return device, accelerator


def _choose_base(recipe: Recipe, device: torch.device) -> BaseCheckpoint:
    """The recipe's base or the default one, which must be a whole model and fit in memory."""
    name = recipe.base
    if not name:
        name = CPU_BASE if device.type == "cpu" else default_model(device, TRAINING_ROOM)
    checkpoint = recognise(name)
    base = checkpoint.base
    if checkpoint.source != base.source:
        raise TurnoutError(
            f"--base must be a whole model, and {name} only adds to {base.source.name}. "
            f"Pass --base {base.source.name} to train on that."
        )
    check_fits(base, device, _training_dtype(recipe, device))
    return base


def _training_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    dtype = weights.choose_dtype(recipe.dtype, device)
    return torch.float32 if dtype == torch.float16 else dtype


def _describe_data(splits: Splits, added_options: list[str], made: Sequence[Case]) -> list[str]:
    lines = splits.describe() + added_options + describe_mixture(splits.training)
    if made:
        lines.append(
            f"Few cases follow a failed tool call, so {len(made):,} such cases were made up, for training only. "
            "--no-made-errors turns this off."
        )
    return lines


def _run_id(recipe: Recipe, base: BaseCheckpoint, splits: Splits, processes: int) -> str:
    """A digest of all that decides the weights. Saved progress is taken up only by a run with the same one."""
    digest = blake2b(repr((recipe, base.digest, processes)).encode(), digest_size=8)
    for case in splits.training + splits.validation:
        digest.update(case.model_dump_json().encode())
    return digest.hexdigest()


def _train_weights(head: str, base: BaseCheckpoint, device: torch.device, run: TrainingRun) -> folder.Manifest:
    """Load the base, train, and write the weights. Nothing that it returns keeps the model in memory."""
    model = _load_base(base, run.recipe, device)
    vocabulary = Vocabulary(weights.load_tokenizer(base), token_limit(base, model.max_positions))
    dtype_name = str(model.dtype).removeprefix("torch.")
    log.info("Training a decider on %s (--head %s, on %s, in %s).", base.source.name, head, device, dtype_name)
    if head == "set":
        trained = train_set_head(model, vocabulary, run)
    else:
        trained = train_labels_head(model, base, vocabulary, run)
        if base.kind:
            head = "published"  # The makers' own prompt and head, trained further.
    if run.work.writes:
        _write_weights(trained, base, run.work.staged)
    files = [folder.HEAD]
    if trained.adapter is not None:
        files += [folder.ADAPTER, folder.ADAPTER_CONFIG]
    return folder.Manifest.on(base, head=head, depth=trained.depth, wording=trained.wording, files=files)


def _load_base(base: BaseCheckpoint, recipe: Recipe, device: torch.device) -> CausalModel:
    dtype = _training_dtype(recipe, device)
    if dtype != weights.choose_dtype(recipe.dtype, device):
        log.info("Training in float32, because float16 would round small gradients to zero.")
    if device.type == "cpu":
        tune_memory()
    return CausalModel(weights.load_base(base, device, dtype))


def _write_weights(trained: Trained, base: BaseCheckpoint, directory: Path) -> None:
    if trained.adapter is not None:
        # By the name that the user gave, and not by its path in this machine's cache, so that peft finds it anywhere.
        config = trained.adapter.active_peft_config
        config.base_model_name_or_path, config.revision = base.source.name, base.source.revision
        trained.adapter.save_pretrained(str(directory), save_embedding_layers=False)
    save_file(trained.head.state_dict(), directory / folder.HEAD)


def _free_memory() -> None:
    """Of a model that is no longer used, so that the next one has room."""
    gc.collect()
    torch.cuda.empty_cache()


def _write_manifest(manifest: folder.Manifest, splits: Splits, masks_secrets: bool, directory: Path) -> folder.Manifest:
    """Complete it with what the cases decide. A set head can answer only the questions that it was trained on."""
    repertoire = repertoire_of(splits.training) if manifest.head == "set" else None
    agent_state = commonest_settings(splits.training)
    manifest = manifest.model_copy(
        update={"repertoire": repertoire, "masks_secrets": masks_secrets, "agent_state": agent_state}
    )
    manifest = with_table_settings(manifest, splits.training)
    folder.write_json(directory / folder.MANIFEST, manifest)
    return manifest


def _write_seen_cases(splits: Splits, directory: Path) -> set[str]:
    """Keys of the cases that shaped the weights, so that no later calibration or evaluation trusts them."""
    seen = seen_keys(splits.training + splits.validation)
    (directory / folder.SEEN).write_text(json.dumps(sorted(seen)))
    return seen


def _calibrate(directory: Path, splits: Splits, recipe: Recipe, device: torch.device) -> Sequence[object]:
    """Write the folder's calibration, and return its findings."""
    log.info("Calibrating the probabilities on %s held-out cases, then testing.", f"{len(splits.calibration):,}")
    real_cases = [case for case in splits.calibration + splits.validation + splits.training if MADE not in case.tags]
    with _load(directory, recipe, device, calibrated=False) as decider:
        _, findings = write_calibration(decider, splits.calibration, real_cases, recipe.max_error, directory)
    return findings


def _load(directory: Path, recipe: Recipe, device: torch.device, calibrated: bool) -> Decider:
    return Decider(directory, calibrated=calibrated, engine="torch", device=str(device), dtype=recipe.dtype)


def _write_reports(evaluation: dict[str, Any], directory: Path) -> None:
    (directory / "report.html").write_text(as_html([evaluation]), encoding="utf-8")
    (directory / "report.json").write_text(json.dumps([evaluation], indent=1), encoding="utf-8")
