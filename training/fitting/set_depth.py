"""How many of the base model's layers the `set` head reads. Fewer are faster, and often no less accurate."""

import math
from collections.abc import Mapping, Sequence

from turnout.training.fitting.batches import Pack, sample_packs
from turnout.training.fitting.set_fitting import HeadFit
from turnout.training.fitting.trainable import TrainableModel

DEPTH_SHARES = (1 / 8, 1 / 4, 1 / 2, 1)
ALWAYS_TRIED = 2  # This many of the shallowest depths are tried whatever they cost.
# Depths are compared on at most this much of the training split.
TRIAL_CASES = 1500
TRIAL_TOKENS = 120_000


def depths_to_try(model: TrainableModel, epoch_tokens: int, max_work: float) -> list[int]:
    """In ascending order. A deep one is left out if an epoch on it, in parameters times tokens, is over `max_work`."""
    depths = sorted({max(1, round(share * model.layer_count)) for share in DEPTH_SHARES})
    affordable = [depth for depth in depths[ALWAYS_TRIED:] if epoch_tokens * model.parameter_count(depth) <= max_work]
    return depths[:ALWAYS_TRIED] + affordable


def trial_sample(packs: Sequence[Pack], share: float, seed: int) -> list[Pack]:
    """Random packs, until they reach `share` of TRIAL_CASES or of TRIAL_TOKENS."""
    return sample_packs(packs, share * TRIAL_CASES, share * TRIAL_TOKENS, seed)


def choose_depth(fits: Mapping[int, HeadFit], adapter_follows: bool) -> int:
    """From a trial head for each depth, all validated on the same rows.

    An adapter gains from more layers, so it gets the depth that did best. A frozen base gets the shallowest that the
    data cannot tell from the best.
    """
    best_depth = min(fits, key=lambda depth: fits[depth].loss)
    if adapter_follows:
        return best_depth
    return min(depth for depth, fit in fits.items() if _is_level_with(fit, fits[best_depth]))


def _is_level_with(fit: HeadFit, best: HeadFit) -> bool:
    """Whether it is worse by no more than two standard errors of the difference, paired by row."""
    differences = fit.row_losses - best.row_losses
    standard_error = float(differences.std(correction=0)) / math.sqrt(len(differences))
    return bool(differences.mean() <= 2 * standard_error)
