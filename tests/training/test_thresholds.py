"""The promise behind x_accept, by simulation against a known truth."""

import numpy as np
import pytest
from scipy.stats import binomtest

from turnout.training.judging.bounds import Sample, labels_needed
from turnout.training.judging.thresholds import AssistedLabels, Labels, ThresholdSearch

MAX_ERROR, TRIALS = 0.05, 150
MOST_BROKEN = 0.05 * TRIALS + 2 * (0.05 * TRIALS) ** 0.5


def labels(certainty, wrong, groups=None, weights=None):
    groups = np.arange(len(wrong)) if groups is None else groups
    return Labels(certainty, Sample(wrong, groups, np.ones(len(wrong)) if weights is None else weights))


def threshold(evidence):
    return ThresholdSearch(evidence).threshold_for(MAX_ERROR)


def count_broken(thresholds, certainty, wrong):
    """How many of the thresholds break the promise on this population."""
    return sum(found is not None and wrong[certainty >= found].mean() > MAX_ERROR for found in thresholds)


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
    rng = np.random.default_rng(0)
    population = world(rng, 300_000)[:2]
    assert count_broken([threshold(labels(*world(rng, groups))) for _ in range(TRIALS)], *population) <= MOST_BROKEN


def test_it_is_not_needlessly_strict():
    rng = np.random.default_rng(0)
    certainty = calibrated(rng, 100_000)[0]
    accepted = [(certainty >= (threshold(labels(*calibrated(rng, 1000))) or 2)).mean() for _ in range(20)]
    assert np.mean(accepted) > 0.6  # The truth is 0.85.


def confidently_wrong(rng, count):
    """The errors are among the answers that are accepted, and so seldom audited."""
    certainty = rng.uniform(0.5, 1, count)
    return certainty, rng.random(count) < np.where(certainty > 0.75, 0.09, 0.015), np.arange(count)


def audited(rng, world, count, rate):
    """What a fallback recording has: every deferred request, and a few of the accepted half."""
    certainty, wrong, _ = world(rng, count)
    chance = np.where(certainty > np.median(certainty), rate, 1.0)
    kept = rng.random(count) < chance
    return certainty[kept], wrong[kept], None, 1 / chance[kept]


@pytest.mark.parametrize(("count", "rate"), [(6000, 0.02), (3000, 0.2)])
@pytest.mark.parametrize("world", [calibrated, just_too_wrong, confidently_wrong])
def test_the_bound_holds_on_audits(world, count, rate):
    rng = np.random.default_rng(0)
    population = world(rng, 300_000)[:2]
    thresholds = [threshold(labels(*audited(rng, world, count, rate))) for _ in range(TRIALS)]
    assert count_broken(thresholds, *population) <= MOST_BROKEN
    if world is calibrated and rate == 0.2:
        assert thresholds.count(None) < 0.05 * TRIALS


def test_audits_without_their_weights_would_break_the_promise():
    rng = np.random.default_rng(0)
    population = confidently_wrong(rng, 300_000)[:2]
    thresholds = [threshold(labels(*audited(rng, confidently_wrong, 6000, 0.02)[:2])) for _ in range(20)]
    assert count_broken(thresholds, *population) > 5


def assisted(rng, world, outcomes, shared_errors, asked_if_disagreed=1.0):
    """The upstream makes this share of our errors too, and a few of its own."""
    certainty, wrong, _ = world(rng, 3000)
    disagreed = np.where(wrong, rng.random(3000) > shared_errors, rng.random(3000) < 0.01)
    known = rng.random(3000) < outcomes / 3000 * np.where(disagreed, asked_if_disagreed, 1)
    return labels(certainty, disagreed), labels(certainty[known], wrong[known]), disagreed[known]


@pytest.mark.parametrize(("outcomes", "asked_if_disagreed"), [(500, 1), (500, 0.2), (200, 5)])
@pytest.mark.parametrize("shared_errors", [0.1, 1.0])
def test_the_bound_on_the_true_error_holds_however_wrong_the_upstream_is(outcomes, asked_if_disagreed, shared_errors):
    rng = np.random.default_rng(0)
    population = just_too_wrong(rng, 300_000)[:2]
    trials = (assisted(rng, just_too_wrong, outcomes, shared_errors, asked_if_disagreed) for _ in range(TRIALS))
    assert count_broken([threshold(AssistedLabels(*trial).for_proof()) for trial in trials], *population) <= MOST_BROKEN


def test_opinions_correct_outcomes_that_favour_the_disagreements():
    rng = np.random.default_rng(0)
    trials = [assisted(rng, calibrated, 400, shared_errors=0.1, asked_if_disagreed=7) for _ in range(20)]

    def accepted(evidence, opinions):
        return (opinions.certainty >= (threshold(evidence) or 2)).mean()

    corrected = np.mean([accepted(AssistedLabels(*trial).for_proof(), trial[0]) for trial in trials])
    assert corrected > 0.25 + np.mean([accepted(outcomes, opinions) for opinions, outcomes, _ in trials])


def test_the_fewest_labels_that_can_accept():
    def flawless(count, size=1):
        return labels(np.linspace(0.9, 1, count * size), np.zeros(count * size, bool), np.arange(count).repeat(size))

    assert labels_needed(MAX_ERROR) == 59
    assert threshold(flawless(59)) == 0.9
    assert threshold(flawless(58)) is threshold(flawless(58, size=20)) is None
    assert ThresholdSearch(flawless(20)).least_promise() == (0.14, 0.9)  # 1 - 0.05 ** (1 / 20) is 0.1391.


@pytest.mark.parametrize(("errors", "count"), [(0, 10), (3, 100), (40, 41)])
def test_independent_cases_get_clopper_and_pearsons_bound(errors, count):
    expected = binomtest(errors, count, alternative="less").proportion_ci(0.95, "exact").high
    assert Sample(np.arange(count) < errors, np.arange(count), np.ones(count)).upper_bound() == pytest.approx(expected)
