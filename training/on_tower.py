"""Training a `patches` head on a base's vision tower, which stays as it is."""

import logging

from turnout.engine.machine.memory import tune_memory
from turnout.engine.patches.tower import PatchTower
from turnout.heads.checkpoint import folder
from turnout.heads.errors import TurnoutError
from turnout.heads.formats.patches import SquareImages
from turnout.heads.patches.head import read_layout
from turnout.training.fitting.new_options import NewOptions
from turnout.training.fitting.recipe import IMAGE_BASE
from turnout.training.fitting.splits import check_groups
from turnout.training.matching.baseline import NGramBaseline
from turnout.training.matching.rows import deal_folds, rows_of
from turnout.training.patches.head_fit import check_one_image_each, fit_head
from turnout.training.patches.lessons import FOLDS
from turnout.training.run import Fitted, Run, describe_folds, whole_model

log = logging.getLogger(__name__)


def train_on_tower(run: Run) -> Fitted:
    if run.accelerator.num_processes > 1:
        raise TurnoutError("A patches head is trained in one process. Run `turnout train` without accelerate.")
    check_one_image_each([*run.cases, *(run.test or ())])
    check_groups(run.cases, run.test)
    new_options = NewOptions(run.cases, calibration_share=1.0)
    cases = new_options.widened(run.cases)
    # The shorter lists are answered too, so that programs which still send them keep a threshold.
    shorter = new_options.with_shorter_lists(run.cases)
    folds = {group: fold % FOLDS for group, fold in deal_folds(cases, run.recipe.seed).items()}
    lines = [*describe_folds(cases, folds, run.test), *new_options.lines]
    log.info("\n".join(lines))

    base = run.base or whole_model(IMAGE_BASE)
    earlier = run.earlier.checkpoint if run.earlier else None
    if run.device.type == "cpu":
        tune_memory()
    tower = PatchTower(base, run.device, run.dtype, earlier.depth if earlier else None)
    size = run.recipe.image_size
    if earlier and not size:
        size = read_layout(earlier.source.path / folder.HEAD).image_size
    squares = SquareImages(tower.tower.layout, size)
    lines.append(f"Each image is stretched to {squares.size} by {squares.size} pixels. --image-size changes that.")
    dtype_name = str(run.dtype).removeprefix("torch.")
    log.info("Fitting a head on the vision tower of %s (on %s, in %s).", base.source.name, run.device, dtype_name)
    log.info(lines[-1])

    rows = rows_of(cases, folds) + rows_of(shorter, folds, learned_from=False)
    fit = fit_head(rows, tower, squares, run.work_on(base), run.recipe.seed, run.recipe.epochs)
    fit.head.write(run.work.staged / folder.HEAD)
    judged_ids = {case_id for case_id, _ in fit.outcomes}
    judged = [case for case in cases if id(case) in judged_ids]
    return Fitted(
        manifest=folder.Manifest.on(base, head="patches", depth=tower.depth, files=[folder.HEAD]),
        lines=lines,
        learned_from=cases,
        calibration=judged + [case for case in shorter if id(case) in judged_ids],
        test=judged if run.test is None else run.test,
        cross_fitted=fit.outcomes,
        baseline=NGramBaseline.on(cases, run.recipe.seed),
    )
