"""The steps of a check, in order. The engine is closed before the plain model loads, so one copy's memory is enough."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from turnout.engine import Decider
from turnout.engine.checking import answers, encoders, images, patch_tower
from turnout.engine.checking.comparing import compare_backward, compare_forward, measure_limits
from turnout.engine.checking.machine import machine_facts
from turnout.engine.checking.plain import PlainModel, PlainPath
from turnout.engine.checking.prompts import PromptReader
from turnout.engine.checking.report import Finding, Report, Status
from turnout.engine.checking.speed import time_workloads
from turnout.engine.checking.trials import Trial, TrialWriter
from turnout.engine.loading import Served
from turnout.engine.models import weights
from turnout.engine.models.room import check_fits, count_parameters
from turnout.engine.settings import Settings
from turnout.engine.tree.engine import TorchEngine
from turnout.engine.tree.runner import PortableRunner
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.errors import LoadError, TurnoutError
from turnout.heads.formats.encoder_texts import EncoderTexts

log = logging.getLogger(__name__)
MOST_ERROR_CHARACTERS = 1000


@dataclass
class EngineResults:
    """What the later steps need, none of which keeps the engine's weights alive."""

    checkpoint: Checkpoint
    trial_writer: TrialWriter
    dtype: torch.dtype
    quantisation: str
    prequantised: bool  # Whether the checkpoint itself is quantised, which only vLLM can run.
    reads: list[tuple[Trial, Tensor]] = field(default_factory=list)
    image_trials: list[images.ImageTrial] | None = None  # None if it reads no images.
    unjudged_marks: answers.Marks | None = None  # Those of a small stock model.
    yes_or_no_prompts: list[answers.LabelledPrompt] = field(default_factory=list)


def check(model: str | None = None, **settings: Any) -> Report:
    """Takes `Decider`'s keywords. Whatever goes wrong is a finding, so that there is always a report."""
    report, results = Report(), None
    with _step(report, "Machine", "Looking at the machine"):
        report.facts |= machine_facts()
    with _step(report, "Loading", "Loading the model as `turnout serve` does"):
        results = _check_engine(report, model, settings)
    if results:
        _free_memory()
        with _step(report, "Plain path", "Loading the model again for stock transformers"):
            _check_against_plain(report, results, Settings(**settings))
    return report


def _check_engine(report: Report, model: str | None, settings: dict[str, Any]) -> EngineResults | None:
    with Decider(model, **settings) as decider:
        served, facts = decider.default, decider.engine.facts
        revision = served.checkpoint.base.source.revision
        quantised = [f"quantised to {served.quantisation}"] if served.quantisation != "none" else []
        report.facts["Model"] = served.description + (f"; revision {revision[:7]}" if revision else "")
        report.facts["Engine"] = ", ".join([*facts.values(), *quantised])
        if served.checkpoint.head == "patches":
            report.findings.append(answers.judge_calibration(served))
            with _step(report, patch_tower.FINDING, "Comparing the vision tower with stock transformers"):
                report.findings.append(patch_tower.compare_patches(served))
            return None
        encoder = served.checkpoint.base.encoder
        if kernels := encoders.judge_layers(served) if encoder else _judge_kernels(served):
            report.findings.append(kernels)
        if served.calibrator.calibration:
            report.findings.append(answers.judge_calibration(served))

        reader = PromptReader(served)
        prequantised = "quantisation" in facts and not quantised
        dtype = weights.DTYPES[facts["dtype"]]
        results = EngineResults(served.checkpoint, _trial_writer(reader), dtype, served.quantisation, prequantised)
        with _step(report, "Forward pass", "Running the engine on many shapes of request"):
            results.reads = _run_trials(served, reader)
        if served.format.reads_images:
            with _step(report, images.FINDING, "Running the engine on images"):
                results.image_trials = images.run_image_trials(served, reader.vocabulary, _trial_writer(reader))
        if encoder and not served.checkpoint.base.kind:
            _judge_encoder(report, served, EncoderTexts(reader.vocabulary, encoder))
        else:
            _judge_language_model(report, served, reader, results)
        with _step(report, "Speed", "Timing three workloads"):
            report.facts |= {f"Speed {number}": timed for number, timed in enumerate(time_workloads(served), 1)}
    return results


def _judge_encoder(report: Report, served: Served, texts: EncoderTexts) -> None:
    with _step(report, "Prompt", "Reading the prompts back"):
        report.findings.append(encoders.judge_texts(texts))
    with _step(report, "Vectors", "Pairing texts with their topics"):
        report.findings.append(encoders.judge_vectors(served, texts))
    with _step(report, answers.FINDING, "Asking plain questions"):
        report.findings.append(encoders.judge_answers(served))


def _judge_language_model(report: Report, served: Served, reader: PromptReader, results: EngineResults) -> None:
    with _step(report, "Prompt", "Reading the prompts back"):
        report.findings.append(reader.judge())
    with _step(report, answers.FINDING, "Asking plain questions"):
        if served.checkpoint.head == "set":
            report.findings.append(answers.judge_set_head(served))
        else:
            marks = answers.mark(served)
            if judged := answers.judge(marks, served.checkpoint, count_parameters(served.checkpoint.base)):
                report.findings.append(judged)
            else:
                results.unjudged_marks, results.yes_or_no_prompts = marks, reader.yes_or_no_prompts()


def _judge_kernels(served: Served) -> Finding | None:
    """A server whose GPU kernels are missing or wrong goes on without them. A check must not pass over that."""
    engine = served.engine
    if not isinstance(engine, TorchEngine) or engine.backbone.device.type != "cuda":
        return None
    runner, backbone = engine.runner, engine.backbone
    if isinstance(runner, PortableRunner):
        if torch.cuda.get_device_capability(backbone.device) < (8, 0) or backbone.dtype == torch.float32:
            return None  # There is no tuned path for these.
        advice = "A server would be much slower than it should be. Install turnout[gpu] and a C compiler."
    else:
        from turnout.engine.tree.cuda.modules import has_other_experts  # It needs Triton.

        # Some kinds of experts cannot run in a graph on most cards.
        if "without CUDA graphs" not in runner.description or has_other_experts(backbone):
            return Finding("Tuned path", Status.PASSED, runner.description)
        advice = "Short requests would be much slower than they should be. A lower --cache-gib leaves room for graphs."
    advice += " If that is not the cause, please report it."
    return Finding("Tuned path", Status.FAILED, f"It would serve on {runner.description}.", advice)


def _trial_writer(reader: PromptReader, reads_last_only: bool = False) -> TrialWriter:
    if encoder := reader.served.checkpoint.base.encoder:
        return encoders.EncoderTrialWriter(reader.vocabulary, encoder)
    return TrialWriter(reader.vocabulary, reader.first_tokens(), reads_last_only)


def _run_trials(served: Served, reader: PromptReader) -> list[tuple[Trial, Tensor]]:
    engine = served.engine
    # vLLM returns no other rows than the last if the format needs none.
    reads_last_only = engine.facts["engine"] == "vllm" and served.format.reads_last_only
    writer = _trial_writer(reader, reads_last_only)
    on_gpu = torch.cuda.is_available() and engine.facts.get("device") != "cpu"
    trials = writer.trials("cuda" if on_gpu else "cpu", served.format.two_way)
    shown = tqdm(trials, unit="shape", leave=False, disable=None)
    return [(trial, engine.submit(served.variant, trial.segments, torch.cat).result()) for trial in shown]


def _check_against_plain(report: Report, results: EngineResults, settings: Settings) -> None:
    device, checkpoint = weights.choose_device(settings.device), results.checkpoint
    if results.prequantised or not _fits(checkpoint, device, results.dtype):
        why = "cannot run this quantised checkpoint" if results.prequantised else "has no room for it on one device"
        detail = f"There is no plain path to compare with: stock transformers {why}."
        names = ["Forward pass", *([images.FINDING] if results.image_trials else []), "Backward pass"]
        report.findings += [Finding(name, Status.UNPROVEN, detail) for name in names]
        if results.unjudged_marks:
            report.findings.append(answers.judge_small_model(results.unjudged_marks, None, []))
        return

    plain, writer = _load_plain(checkpoint, device, results.dtype), results.trial_writer
    if results.unjudged_marks:
        assert isinstance(plain, PlainModel)
        report.findings.append(answers.judge_small_model(results.unjudged_marks, plain, results.yes_or_no_prompts))
    limits = measure_limits(plain, writer, results.quantisation != "none")
    if results.reads:
        with _step(report, "Forward pass", "Comparing the engine with stock transformers"):
            report.findings.append(compare_forward(plain, results.reads, limits))
    if results.image_trials is not None:
        with _step(report, images.FINDING, "Comparing images with stock transformers"):
            assert isinstance(plain, PlainModel)
            report.findings.append(images.compare_images(plain, checkpoint.base, results.image_trials, limits))

    with _step(report, "Backward pass", "Comparing training's gradients"):
        if results.dtype == torch.float16:  # Its gradients would underflow, so training takes float32.
            del plain
            _free_memory()
            if not _fits(checkpoint, device, torch.float32):
                detail = "Training would need this model in float32, and that does not fit."
                report.findings.append(Finding("Backward pass", Status.UNPROVEN, detail))
                return
            plain = _load_plain(checkpoint, device, torch.float32)
            limits = measure_limits(plain, writer, quantised=False)
        report.findings.append(compare_backward(plain, writer, limits))


def _load_plain(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> PlainPath:
    plain_class = encoders.PlainEncoder if checkpoint.base.encoder else PlainModel
    return plain_class(checkpoint, device, dtype)


def _fits(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> bool:
    try:
        check_fits(checkpoint.base, device, dtype)
    except LoadError:
        return False
    return True


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def _step(report: Report, name: str, doing: str) -> Iterator[None]:
    """An error within it fails the finding `name`, and the check goes on."""
    log.info("%s...", doing)
    try:
        yield
    except TurnoutError as error:
        report.findings.append(Finding(name, Status.FAILED, str(error), advice=str(error)))
    except Exception as error:
        log.exception("That step failed")
        detail = f"{type(error).__name__}: {str(error)[:MOST_ERROR_CHARACTERS]}"
        report.findings.append(Finding(name, Status.FAILED, detail, "A step ended in an error. Please report it."))
