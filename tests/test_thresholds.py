"""The promise behind x_accept, by simulation against a known truth."""

import numpy as np
import pytest
from scipy.stats import binomtest

from turnout.training.bounds import labels_needed, upper_bound
from turnout.training.thresholds import search

MAX_ERROR = 0.05


def calibrated(rng, groups):
    certainty = rng.beta(6, 0.6, groups)
    return certainty, rng.random(groups) > certainty, np.arange(groups)


def just_too_wrong(rng, groups):
    """No threshold holds, and every one looks as if it might."""
    return rng.random(groups), rng.random(groups) < 0.052, np.arange(groups)


def copies(rng, groups):
    """An episode's ten steps are all right or all wrong."""
    certainty, wrong, numbers = just_too_wrong(rng, groups)
    return certainty.repeat(10) + rng.normal(0, 0.05, 10 * groups), wrong.repeat(10), numbers.repeat(10)


def long_runs_go_wrong(rng, groups):
    """A few episodes are lost, and those are the long ones."""
    lost = rng.random(groups) < 0.06
    numbers = np.arange(groups).repeat(rng.geometric(np.where(lost, 0.07, 0.2)))
    certainty = rng.beta(6, 0.6, len(numbers))
    return certainty, rng.random(len(numbers)) < (1 - certainty) / 2 + 0.3 * lost[numbers], numbers


@pytest.mark.parametrize("groups", [70, 300, 1000])
@pytest.mark.parametrize("world", [calibrated, just_too_wrong, copies, long_runs_go_wrong])
def test_the_bound_holds_19_times_in_20(world, groups):
    rng, trials = np.random.default_rng(0), 150
    certainty, wrong, _ = world(rng, 300_000)
    thresholds = (search(*world(rng, groups), MAX_ERROR).threshold for _ in range(trials))
    broken = sum(threshold is not None and wrong[certainty >= threshold].mean() > MAX_ERROR for threshold in thresholds)
    assert broken <= 0.05 * trials + 2 * (0.05 * trials) ** 0.5


def test_it_is_not_needlessly_strict():
    rng = np.random.default_rng(0)
    assert np.mean([search(*calibrated(rng, 1000), MAX_ERROR).accepted for _ in range(20)]) > 0.6  # The truth is 0.85.


def test_the_fewest_labels_that_can_accept():
    def flawless(count, size=1):
        return search(
            np.linspace(0.9, 1, count * size), np.zeros(count * size, bool), np.arange(count).repeat(size), 0.05
        )

    assert labels_needed(MAX_ERROR) == 59
    assert flawless(59).accepted == 1
    assert flawless(58).threshold is flawless(58, size=20).threshold is None
    assert flawless(20).bound_for_all == pytest.approx(1 - 0.05 ** (1 / 20))


@pytest.mark.parametrize(("errors", "count"), [(0, 10), (3, 100), (40, 41)])
def test_independent_cases_get_clopper_and_pearsons_bound(errors, count):
    expected = binomtest(errors, count, alternative="less").proportion_ci(0.95, "exact").high
    assert upper_bound(np.arange(count) < errors, np.ones(count)) == pytest.approx(expected)
