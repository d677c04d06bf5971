"""Training a `match` head: choosing an encoder, fitting the head on every case, and perhaps tuning the encoder."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shutil import copyfile

import numpy as np
import torch
from peft import PeftModel

from turnout.engine.models.room import check_fits
from turnout.heads.answers import Outcome
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.cases import Case
from turnout.heads.checkpoint import folder
from turnout.heads.errors import LoadError, TurnoutError
from turnout.heads.matching.head import write_head
from turnout.training.cases.truth import group_key
from turnout.training.fitting.new_options import NewOptions
from turnout.training.fitting.splits import check_groups, split
from turnout.training.fitting.stages import TrainingRun, tune_encoder
from turnout.training.matching.baseline import NGramBaseline
from turnout.training.matching.bases import encoders_to_try
from turnout.training.matching.encoding import Encoder, load_encoder
from turnout.training.matching.in_int8 import outcomes_in_int8
from turnout.training.matching.question_fit import QuestionFit, WordsFit, fit_question, fit_words, is_gain
from turnout.training.matching.rows import deal_folds, rows_by_key, rows_of
from turnout.training.matching.tuning_format import TuningFormat
from turnout.training.run import CrossFitted, Fitted, Run, describe_folds, free_memory, whole_model, write_adapter

log = logging.getLogger(__name__)

LEAST_ERROR_WORTH_WORK = 0.02  # A head that errs less gets no larger encoder, and no tuning.
LEAST_GAIN_OVER_WORDS = 0.03  # Where one encoder adds less accuracy than this, another is not tried.
LEAST_GAIN = 0.01  # The share of the loss that a dearer encoder must save, beyond what chance explains.
# Tuning needs cases of its own to be judged on. With fewer groups, holding those out costs more than tuning gains.
MIN_GROUPS_FOR_TUNING = 2000
ADAPTER_FILES = (folder.ADAPTER, folder.ADAPTER_CONFIG)


@dataclass(frozen=True)
class _Trial:
    """A whole head on one encoder."""

    base: BaseCheckpoint
    fits: dict[str, QuestionFit]  # By the question's key.
    tuned_on: frozenset[str] = frozenset()  # The groups that shaped the encoder's adapter, if it has one.

    @property
    def accuracy(self) -> float:
        rights = [right for fit in self.fits.values() for right in fit.rights.values()]
        return float(np.mean(rights)) if rights else 1.0

    @property
    def uses_encoder(self) -> bool:
        return not all(fit.head.layout.mentions_only for fit in self.fits.values())

    @property
    def gain_over_words(self) -> float:
        """How much of its accuracy it owes to the encoder."""
        by_words = [
            fit.words.best_tops[number] == fit.words.lessons.rows[number].truth.label
            for fit in self.fits.values()
            for number in fit.rights
        ]
        return self.accuracy - float(np.mean(by_words)) if by_words else 0.0

    def beats(self, other: "_Trial") -> bool:
        """By the log loss of the held-out answers that both have, and by enough to pay for a dearer encoder."""
        gains, groups = [], []
        for key, fit in self.fits.items():
            theirs, rows = other.fits[key].losses, fit.words.lessons.rows
            for number, loss in fit.losses.items():
                gains.append((1 - LEAST_GAIN) * theirs[number] - loss)
                groups.append(rows[number].group)
        return is_gain(gains, groups)


def train_on_encoder(run: Run) -> Fitted:
    if run.accelerator.num_processes > 1:
        raise TurnoutError("A match head is trained in one process. Run `turnout train` without accelerate.")
    check_groups(run.cases, run.test)
    new_options = NewOptions(run.cases, calibration_share=1.0)
    cases = new_options.widened(run.cases)
    # The shorter lists are answered too, so that programs which still send them keep a threshold.
    shorter = new_options.with_shorter_lists(run.cases)
    # A made-up case must share a fold with the case that it was made from, which takes a group.
    made, made_lines = run.made_cases([case for case in cases if case.group is not None])
    folds = deal_folds(cases, run.recipe.seed)
    lines = [*describe_folds(cases, folds, run.test), *new_options.lines, *made_lines]
    log.info("\n".join(lines))

    log.info("Learning from the cases' words.")
    rows = rows_of([*cases, *made], folds) + rows_of(shorter, folds, learned_from=False)
    words = {key: fit_words(key, some, run.recipe.seed) for key, some in rows_by_key(rows).items()}
    if not words:
        raise TurnoutError("Every case has a weight of 0, so there is nothing to learn from.")
    trial = _fit_encoder(words, cases, made, run)
    write_head([fit.head for fit in trial.fits.values()], run.work.staged / folder.HEAD)
    cross_fitted = _by_case(trial, lambda fit: fit.outcomes)
    judged_ids = {case_id for case_id, _ in cross_fitted}
    judged = [case for case in cases if id(case) in judged_ids]
    files = [folder.HEAD, *ADAPTER_FILES] if trial.tuned_on else [folder.HEAD]
    return Fitted(
        manifest=folder.Manifest.on(trial.base, head="match", files=files),
        lines=lines + _describe_trial(trial, judged),
        learned_from=cases,
        calibration=judged + [case for case in shorter if id(case) in judged_ids],
        test=judged if run.test is None else run.test,
        cross_fitted=cross_fitted,
        cross_fit_in_int8=partial(_cross_fit_in_int8, trial, run) if trial.uses_encoder else None,
        baseline=NGramBaseline(words),
        tuned_on=trial.tuned_on,
    )


def _by_case(trial: _Trial, outcomes_of: Callable[[QuestionFit], Mapping[int, Outcome]]) -> CrossFitted:
    """`outcomes_of` gives a question's by the numbers of its rows."""
    cross_fitted = {}
    for fit in trial.fits.values():
        for number, outcome in outcomes_of(fit).items():
            row = fit.words.lessons.rows[number]
            cross_fitted[id(row.case), row.name] = outcome
    return cross_fitted


def _cross_fit_in_int8(trial: _Trial, run: Run) -> Callable[[Sequence[Case]], CrossFitted]:
    adapter = run.work.staged if trial.tuned_on else None
    encoder = load_encoder(trial.base, run.device, torch.float32, adapter, int8=True)

    def cross_fit(cases: Sequence[Case]) -> CrossFitted:
        wanted = set(map(id, cases))

        def outcomes_of(fit: QuestionFit) -> dict[int, Outcome]:
            rows = fit.words.lessons.rows
            numbers = [number for number in fit.outcomes if id(rows[number].case) in wanted]
            return outcomes_in_int8(fit, encoder, numbers)

        return _by_case(trial, outcomes_of)

    return cross_fit


def _fit_encoder(words: Mapping[str, WordsFit], cases: Sequence[Case], made: Sequence[Case], run: Run) -> _Trial:
    """The best head that was found. If its encoder has an adapter, that is in the staged folder."""
    if run.earlier and run.earlier.checkpoint.adapter and not run.recipe.epochs:
        adapter, base = run.earlier.checkpoint.adapter, run.earlier.checkpoint.base
        if not run.earlier.sources.tuned_on:
            raise TurnoutError(f"{adapter} has lost its {folder.SOURCES}, which says what its adapter has seen.")
        for name in ADAPTER_FILES:
            copyfile(adapter / name, run.work.staged / name)
        return _fit(words, base, _load(base, run, adapter), run, frozenset(run.earlier.sources.tuned_on))

    frozen = _fit(words, run.base, _load(run.base, run), run) if run.base else _best_of_default_encoders(words, run)
    if not _is_worth_tuning(frozen, cases, run):
        return frozen
    tuned, adapter_model = _tuned(words, frozen.base, cases, made, run)
    if tuned is None or adapter_model is None or not tuned.beats(frozen):
        log.info("Tuning the encoder did not clearly help on held-out cases, so it is used as it came.")
        return frozen
    write_adapter(adapter_model, frozen.base, run.work.staged)
    return tuned


def _best_of_default_encoders(words: Mapping[str, WordsFit], run: Run) -> _Trial:
    texts = {text for fit in words.values() for text in fit.encoded_texts}
    first, *others = encoders_to_try(texts, run.device.type, quickly=not _may_tune(run.cases, run))
    base = whole_model(first)
    best = _fit(words, base, _load(base, run), run)
    for name in others:
        if 1 - best.accuracy < LEAST_ERROR_WORTH_WORK or best.gain_over_words < LEAST_GAIN_OVER_WORDS:
            break
        try:
            base = whole_model(name)
        except LoadError as error:
            log.warning("%s might do better, but it could not be tried. %s", name, error)
            continue
        free_memory()
        trial = _fit(words, base, _load(base, run), run)
        best = trial if trial.beats(best) else best
    log.info("Using %s. To choose another encoder, pass --base.", best.base.source.name)
    return best


def _may_tune(cases: Sequence[Case], run: Run) -> bool:
    if run.recipe.frozen or run.recipe.epochs:
        return not run.recipe.frozen
    return not run.earlier and len(set(map(group_key, cases))) >= MIN_GROUPS_FOR_TUNING


def _is_worth_tuning(frozen: _Trial, cases: Sequence[Case], run: Run) -> bool:
    return _may_tune(cases, run) and (bool(run.recipe.epochs) or 1 - frozen.accuracy >= LEAST_ERROR_WORTH_WORK)


def _tuned(
    words: Mapping[str, WordsFit], base: BaseCheckpoint, cases: Sequence[Case], made: Sequence[Case], run: Run
) -> tuple[_Trial | None, PeftModel | None]:
    log.info("Trying whether tuning the encoder helps. This is the slow part, and --frozen leaves it out.")
    splits = split([*(case for case in cases if case.weight), *made], run.recipe.seed, test=[])
    free_memory()
    encoder = _load(base, run)
    format = TuningFormat(encoder.texts, {key: fit.layout for key, fit in words.items()})
    stages = TrainingRun(splits, run.recipe, run.work_on(base), run.accelerator)
    adapter = tune_encoder(encoder.model, format, encoder.texts.vocabulary, stages)
    if adapter is None:
        return None, None
    tuned_on = frozenset(map(group_key, splits.training + splits.validation))
    return _fit(words, base, encoder, run, tuned_on), adapter


def _fit(
    words: Mapping[str, WordsFit],
    base: BaseCheckpoint,
    encoder: Encoder,
    run: Run,
    tuned_on: frozenset[str] = frozenset(),
) -> _Trial:
    name = f"the tuned {base.source.short_name}" if tuned_on else base.source.name
    log.info("Fitting a head on %s (on %s, in %s).", name, run.device, str(run.dtype).removeprefix("torch."))
    fits = {key: fit_question(fit, encoder, run.recipe.seed, tuned_on) for key, fit in words.items()}
    trial = _Trial(base, fits, tuned_on)
    count = sum(len(fit.rights) for fit in fits.values())
    log.info("It is right on %.1f%% of %s held-out labels.", 100 * trial.accuracy, f"{count:,}")
    return trial


def _load(base: BaseCheckpoint, run: Run, adapter: Path | None = None) -> Encoder:
    check_fits(base, run.device, run.dtype)
    return load_encoder(base, run.device, run.dtype, adapter)


def _describe_trial(trial: _Trial, judged: Sequence[Case]) -> list[str]:
    lines = []
    if trial.tuned_on:
        lines.append(f"The encoder was tuned on most cases, so only the other {len(judged):,} judge the decider.")
    for fit in trial.fits.values():
        name = repr(fit.words.lessons.rows[0].name[:80])
        if fit.ngrams_only:
            lines.append(f"{name} goes by words alone, which did better than a blend.")
        if fit.head.layout.mentions_only:
            lines.append(f"{name} goes by the words and numbers in its states, since the encoder added little to them.")
    return lines
