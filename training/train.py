"""`turnout train`: from cases to a calibrated decider's folder and its report."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from turnout.engine import Decider
from turnout.engine.models import weights
from turnout.heads.calibration.limits import Limits
from turnout.heads.cases import Case
from turnout.heads.checkpoint import folder
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.errors import TurnoutError
from turnout.training.calibrate import write_calibration
from turnout.training.calibrating.cross_fitted import as_served, cross_fitted_predictions
from turnout.training.calibrating.findings import Finding
from turnout.training.calibrating.guards import Guards
from turnout.training.calibrating.reported import with_findings
from turnout.training.cases.corrections import with_corrections
from turnout.training.cases.images import have_images, with_copies_grouped
from turnout.training.cases.masking import masked, were_masked
from turnout.training.cases.seen import read_seen
from turnout.training.cases.state_settings import commonest_settings, describe_mixture
from turnout.training.cases.table_settings import with_table_settings
from turnout.training.cases.titles import Titles
from turnout.training.cases.truth import PICKED, image_keys, seen_keys, stands_for_traffic
from turnout.training.fitting.learned import repertoire_of
from turnout.training.fitting.recipe import Recipe, check_suits_images, choose_head
from turnout.training.fitting.splits import check_groups
from turnout.training.going_on import Earlier, Sources, with_earlier_cases
from turnout.training.judging.evaluate import evaluate
from turnout.training.judging.predictions import Local, predict
from turnout.training.judging.report import as_html, as_lines
from turnout.training.on_encoder import train_on_encoder
from turnout.training.on_language_model import default_language_model, train_on_language_model
from turnout.training.on_tower import train_on_tower
from turnout.training.output.card import write_card
from turnout.training.output.workspace import Workspace, building, check_output
from turnout.training.quantising import answers_in_int8
from turnout.training.run import Fitted, Run, free_memory, whole_model

log = logging.getLogger(__name__)

FIXED_QUESTION_HEADS = ("set", "match", "patches")  # They answer only the questions that they were trained on.
TRAINERS = {"match": train_on_encoder, "patches": train_on_tower}  # Any other head is a language model's.


def train(
    cases: Sequence[Case],
    output: Path,
    recipe: Recipe,
    test: Sequence[Case] | None = None,
    overwrite: bool = False,
    files: Sequence[Path] = (),
) -> dict[str, Any]:
    """Write a decider to `output`, and return its evaluation. `files` are where the cases came from, for `--from`.

    The calibration's findings are under "thresholds". Under accelerate, processes other than the first return {}.
    """
    check_output(output, overwrite)
    sources = Sources(files=[str(path.resolve()) for path in files if path.is_file()])
    cases = [case.with_numbered_references() for case in cases]
    earlier = None
    lines: list[str] = []
    if recipe.start_from:
        earlier = Earlier.read(recipe.start_from)
        cases, sources, lines = with_earlier_cases(earlier, cases, sources.files, recipe.device)
    masks_secrets = were_masked(cases)
    if masks_secrets:  # Live requests will be masked, so cases from other sources must be too.
        cases, test = list(map(masked, cases)), test and list(map(masked, test))
    as_given = with_corrections(cases)
    cases, grouping_lines = with_copies_grouped(as_given)
    if grouping_lines:
        check_groups(as_given, test)
    limits, kept_limits = recipe.asked_limits().on(cases, earlier.limits() if earlier else None)
    lines += describe_mixture(cases) + grouping_lines + kept_limits
    if picked := sum(PICKED in case.tags for case in cases):
        lines.append(f"{picked:,} cases were picked for being hard, so they set no threshold and no figure.")
    if lines:
        log.info("\n".join(lines))

    head, run = _plan(cases, test, recipe, earlier, output)
    with building(run.work, overwrite):
        fitted = TRAINERS[head](run) if head in TRAINERS else train_on_language_model(head, run)
        free_memory()
        if fitted is None:
            return {}
        directory = run.work.staged
        manifest = _write_manifest(fitted, masks_secrets, directory)
        # Later cases will come with the groups' own names, and not with those that joining them made.
        history = replace(fitted, learned_from=as_given) if grouping_lines else fitted
        seen = _write_history(history, sources, earlier, directory)
        thresholds, evaluation = _calibrate_and_test(fitted, run, limits, seen)
        (directory / "report.html").write_text(as_html([evaluation]), encoding="utf-8")
        (directory / "report.json").write_text(json.dumps([evaluation], indent=1), encoding="utf-8")
        sections = {"Data": lines + fitted.lines, "Calibration": map(str, thresholds), "Test": as_lines([evaluation])}
        write_card(directory, manifest, sections)
    return evaluation | {"thresholds": thresholds}


def _plan(
    cases: Sequence[Case], test: Sequence[Case] | None, recipe: Recipe, earlier: Earlier | None, output: Path
) -> tuple[str, Run]:
    """The head to train, and all that its trainer needs."""
    device, accelerator = _choose_device(recipe)
    run_id = _run_id(recipe, earlier, cases, accelerator.num_processes, has_test=test is not None)
    work = Workspace(output.resolve(), run_id, writes=accelerator.is_main_process)
    base = whole_model(recipe.base) if recipe.base else None
    run = Run(
        cases=cases,
        test=test,
        recipe=recipe,
        base=base,
        earlier=earlier,
        device=device,
        accelerator=accelerator,
        work=work,
    )
    if run.dtype != weights.choose_dtype(recipe.dtype, device):
        log.info("Training in float32, because float16 would round small gradients to zero.")
    has_images = have_images(cases)
    if not has_images and have_images(test or ()):
        raise TurnoutError("The cases of --test have images, and those to learn from have none.")
    check_suits_images(recipe, has_images, earlier.checkpoint.head if earlier else recipe.head, base)
    if earlier:
        head = earlier.checkpoint.head
        if recipe.frozen and head not in FIXED_QUESTION_HEADS:
            raise TurnoutError(f"--frozen cannot go with {recipe.start_from}, which learns by training an adapter.")
        return ("labels" if head == "published" else head), replace(run, base=earlier.checkpoint.base)
    if has_images:
        return "patches", run
    if base is None and accelerator.num_processes > 1 and recipe.head != "match":  # Only these share out the work.
        run = replace(run, base=default_language_model(run))
    return choose_head(recipe, cases, device.type, run.base), run


def _choose_device(recipe: Recipe) -> tuple[torch.device, Accelerator]:
    device = weights.choose_device(recipe.device)
    accelerator = Accelerator(cpu=device.type == "cpu")
    if accelerator.num_processes > 1 and device.type == "cuda":
        device = accelerator.device  # Each process has a GPU of its own.
    return device, accelerator


def _run_id(recipe: Recipe, earlier: Earlier | None, cases: Sequence[Case], processes: int, has_test: bool) -> str:
    """A digest of all but the base that decides the weights. Progress is taken up only by a run with the same one."""
    digest = blake2b(repr((recipe, earlier and earlier.checkpoint.digest, processes, has_test)).encode(), digest_size=8)
    for case in cases:
        digest.update(case.model_dump_json().encode() + "".join(image_keys(case)).encode())
    return digest.hexdigest()


def _write_manifest(fitted: Fitted, masks_secrets: bool, directory: Path) -> folder.Manifest:
    """Complete it with what the cases decide."""
    cases, head = fitted.learned_from, fitted.manifest.head
    settled = {
        "repertoire": repertoire_of(cases, reads_new_options=head == "match") if head in FIXED_QUESTION_HEADS else None,
        "masks_secrets": masks_secrets,
        "agent_state": commonest_settings(cases),
    }
    manifest = with_table_settings(fitted.manifest.model_copy(update=settled), cases)
    folder.write_json(directory / folder.MANIFEST, manifest)
    return manifest


def _write_history(fitted: Fitted, sources: Sources, earlier: Earlier | None, directory: Path) -> set[str]:
    """Returns the keys of the cases that shaped the weights, so that no later calibration or evaluation trusts them."""
    seen = seen_keys([*fitted.learned_from, *fitted.chosen_by])
    if earlier and earlier.checkpoint.adapter:
        seen |= read_seen(earlier.checkpoint)
    (directory / folder.SEEN).write_text(json.dumps(sorted(seen)))
    folder.write_json(directory / folder.SOURCES, sources.model_copy(update={"tuned_on": sorted(fitted.tuned_on)}))
    return seen


def _calibrate_and_test(
    fitted: Fitted, run: Run, limits: Limits, seen: set[str]
) -> tuple[list[Finding], dict[str, Any]]:
    """The folder is loaded as a server would load it, so what it is asked is answered as it will be served."""
    log.info("Calibrating the probabilities on %s held-out cases, then testing.", f"{len(fitted.calibration):,}")
    directory, recipe = run.work.staged, run.recipe
    in_order = {id(case): case for case in (*fitted.calibration, *fitted.chosen_by, *fitted.learned_from)}
    traffic = [case for case in in_order.values() if stands_for_traffic(case)]
    titles = Titles(traffic)
    guards = Guards(traffic, titles)
    settings: dict[str, Any] = {"engine": "torch", "device": str(run.device), "dtype": recipe.dtype}
    refusals: list[str] = []
    if fitted.cross_fitted:
        predictions = cross_fitted_predictions(fitted.calibration, fitted.cross_fitted, titles)
    else:
        with Decider(directory, calibrated=False, **settings) as decider:
            predictions, refusals = predict(Local(decider), fitted.calibration, titles)
        del decider
        free_memory()
    digest = recognise(directory).digest
    _, findings = write_calibration(digest, "none", predictions, refusals, guards, limits, directory)
    in_int8, lines = answers_in_int8(fitted, run, titles, predictions)
    if in_int8:
        predictions = in_int8
        (directory / folder.CALIBRATION).rename(directory / folder.UNQUANTISED_CALIBRATION)
        _, findings = write_calibration(digest, "int8", predictions, refusals, guards, limits, directory)
        manifest = folder.read_json(directory / folder.MANIFEST, folder.Manifest)
        folder.write_json(directory / folder.MANIFEST, manifest.model_copy(update={"quantisation": "int8"}))
    findings += [Finding("", line) for line in lines]
    with Decider(directory, **settings) as decider:
        answers = None
        if fitted.cross_fitted and run.test is None:
            tested = set(map(id, fitted.test))
            answers = as_served([p for p in predictions if id(p.case) in tested], decider.default.calibrator, guards)
        evaluation = evaluate(Local(decider), fitted.test, seen, fitted.baseline, cross_fitted=answers)
    return findings, with_findings(evaluation, findings)
