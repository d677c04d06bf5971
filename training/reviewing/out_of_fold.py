"""Answers to the cases that a decider learned from. It would only repeat their labels, the wrong ones too."""

import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from turnout.engine.models import weights
from turnout.engine.patches.tower import PatchTower
from turnout.heads.answers import Outcome
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.formats.patches import SquareImages
from turnout.training.calibrating.cross_fitted import cross_fitted_predictions
from turnout.training.cases.images import have_images, with_copies_grouped
from turnout.training.cases.titles import Titles
from turnout.training.cases.truth import group_key
from turnout.training.fitting.recipe import IMAGE_BASE
from turnout.training.fitting.splits import MIN_GROUPS
from turnout.training.judging.predictions import Prediction
from turnout.training.matching.bases import encoders_to_try
from turnout.training.matching.encoding import load_encoder
from turnout.training.matching.question_fit import fit_question, fit_words
from turnout.training.matching.rows import deal_folds, rows_by_key, rows_of
from turnout.training.output.workspace import Workspace
from turnout.training.patches.head_fit import check_one_image_each, fit_head
from turnout.training.run import whole_model

log = logging.getLogger(__name__)

SEED = 0

Outcomes = dict[tuple[int, str], Outcome]  # By a case's `id()` and a question's name.


def out_of_fold(
    cases: Sequence[Case], base: BaseCheckpoint | None, device_name: str, dtype_name: str, image_size: int | None = None
) -> tuple[list[Prediction], str]:
    """Each case's answers from a match head that lacked its fold, and the name of the encoder under those heads.

    `base` is that encoder, or None for one that suits the texts. It runs without any adapter, which would have seen
    these labels. Cases with images get a patches head, on the tower of `base`, at `image_size`.
    """
    if (groups := len(set(map(group_key, cases)))) < MIN_GROUPS:
        raise TurnoutError(
            f"The decider learned from these cases, so each must be judged by the others, and {groups} groups are too "
            "few for that. Pass all the files that it was trained on."
        )
    # Training neither judges a picked case nor learns from one of weight 0, but here every label is in question.
    copies = [case.model_copy(update={"tags": [], "weight": case.weight or 1.0}) for case in cases]
    if have_images(cases):
        copies, _ = with_copies_grouped(copies)
        base = base or whole_model(IMAGE_BASE)
        of_copies = _on_tower(copies, base, device_name, dtype_name, image_size)
    else:
        of_copies, base = _on_encoder(copies, base, device_name, dtype_name)
    original_ids = {id(copy): id(case) for copy, case in zip(copies, cases, strict=True)}
    outcomes = {(original_ids[copy_id], name): outcome for (copy_id, name), outcome in of_copies.items()}
    return cross_fitted_predictions(cases, outcomes, Titles(cases)), base.source.short_name


def _on_encoder(
    cases: Sequence[Case], base: BaseCheckpoint | None, device_name: str, dtype_name: str
) -> tuple[Outcomes, BaseCheckpoint]:
    """Also returns the encoder, which is chosen by the texts if `base` is None."""
    by_key = rows_by_key(rows_of(cases, deal_folds(cases, SEED)))
    word_fits = [fit_words(key, rows, SEED) for key, rows in by_key.items()]
    device = weights.choose_device(device_name)
    if base is None:
        texts = {text for fit in word_fits for text in fit.encoded_texts}
        base = whole_model(encoders_to_try(texts, device.type, quickly=True)[0])
    if base.encoder is None:
        raise TurnoutError(f"--encoder must be a sentence encoder, and {base.source.name} is not one.")
    log.info("Judging each of %s cases by the others, on %s.", f"{len(cases):,}", base.source.name)
    encoder = load_encoder(base, device, weights.choose_dtype(dtype_name, device))
    outcomes = {}
    for fit in word_fits:
        for number, outcome in fit_question(fit, encoder, SEED).outcomes.items():
            row = fit.lessons.rows[number]
            outcomes[id(row.case), row.name] = outcome
    return outcomes, base


def _on_tower(
    cases: Sequence[Case], base: BaseCheckpoint, device_name: str, dtype_name: str, image_size: int | None
) -> Outcomes:
    check_one_image_each(cases)
    log.info("Judging each of %s cases by the others, on the tower of %s.", f"{len(cases):,}", base.source.name)
    device = weights.choose_device(device_name)
    tower = PatchTower(base, device, weights.choose_dtype(dtype_name, device), depth=None)
    squares = SquareImages(tower.tower.layout, image_size)
    with TemporaryDirectory() as scratch:
        work = Workspace(Path(scratch) / "review", "review")
        work.root.mkdir()
        return fit_head(rows_of(cases, deal_folds(cases, SEED)), tower, squares, work, SEED, epochs=None).outcomes
