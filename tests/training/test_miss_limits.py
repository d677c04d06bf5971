"""Limits on misses, by simulation against a known truth."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
from simulated import CHOICE, NOUL, calibrator, message, predicted, question_of, reason, simulate

from turnout.heads.calibration.calibrator import Calibration, Calibrator, StateFacts
from turnout.heads.calibration.limits import Limits
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.training.calibrating.answers import LabelledAnswers, Verdicts
from turnout.training.calibrating.asked_limits import AskedLimits
from turnout.training.calibrating.fits import fit
from turnout.training.calibrating.misses import CANNOT_MISS, MissLimit
from turnout.training.calibrating.promises import Promises
from turnout.training.judging.bounds import Sample

MAX_ERROR, MAX_MISS, TRIALS = 0.05, 0.05, 30


@dataclass
class Traffic:
    probabilities: np.ndarray  # [requests, outcomes]
    truths: np.ndarray
    groups: np.ndarray
    weights: np.ndarray

    def __post_init__(self):
        self.top, self.certainty = self.probabilities.argmax(1), self.probabilities.max(1)

    def promise(self, outcomes):
        everywhere, count = np.ones(len(self.top), bool), len(self.top)
        labels, errors = (
            self.truths.astype(str).astype(object),
            Sample(self.top != self.truths, self.groups, self.weights),
        )
        verdicts = {"outcomes": Verdicts(everywhere, labels, errors), "opinions": Verdicts(~everywhere, labels, errors)}
        answers = LabelledAnswers(range(count), 1.0, self.certainty, everywhere, verdicts)
        limits = [
            MissLimit(str(n), MAX_MISS, np.where(self.top == n, CANNOT_MISS, self.probabilities[:, n]), is_listed=True)
            for n in outcomes
        ]
        return Promises(answers, limits).at(MAX_ERROR)

    def accepted_by(self, promise):
        accepted = self.certainty >= (promise.threshold or 2)
        for each in promise.cutoffs:
            n = int(each.outcome)
            accepted &= (self.top == n) | (self.probabilities[:, n] < (each.cutoff or 0))
        return accepted

    def breaks(self, promise):
        accepted = self.accepted_by(promise)
        wrong = accepted & (self.top != self.truths)
        misses = [wrong[self.truths == int(each.outcome)].mean() for each in promise.cutoffs]
        return wrong.sum() > MAX_ERROR * accepted.sum() or max(misses, default=0) > MAX_MISS


def independent(rng, count, prior=(0.85, 0.15), separation=1.5):
    """The model's probabilities are the true ones."""
    truths = rng.choice(len(prior), count, p=prior)
    signal = rng.normal(size=(count, len(prior))) + separation * np.eye(len(prior))[truths]
    odds = np.exp(separation * signal) * prior
    return Traffic(odds / odds.sum(1, keepdims=True), truths, np.arange(count), np.ones(count))


def several_options(rng, count):
    return independent(rng, count, prior=(0.4, 0.2, 0.2, 0.1, 0.1), separation=2.2)


def overconfident_yes(rng, count):
    """Answers of yes are often wrong, and only the many right answers of no keep the error of all within its limit."""
    made = independent(rng, count)
    odds = made.probabilities * [1, 8]
    return Traffic(odds / odds.sum(1, keepdims=True), made.truths, made.groups, made.weights)


def in_groups(rng, count):
    """A group's requests are near copies, and groups differ in size."""
    made = independent(rng, count)
    groups = made.groups.repeat(rng.geometric(0.5, count))
    odds = made.probabilities[groups] * rng.lognormal(0, 0.2, (len(groups), 2))
    return Traffic(odds / odds.sum(1, keepdims=True), made.truths[groups], groups, made.weights[groups])


def audited(made, rng, rate):
    """A fallback recording: every unsure request has a label, and few of the sure ones."""
    chances = np.where(made.certainty > 0.8, rate, 1.0)
    kept = rng.random(len(chances)) < chances
    return Traffic(made.probabilities[kept], made.truths[kept], np.arange(kept.sum()), 1 / chances[kept])


WORLDS = {
    "independent": (independent, 1500, 1, [1]),
    "both outcomes": (independent, 1500, 1, [0, 1]),
    "several options": (several_options, 1500, 1, [1, 3]),
    "overconfident": (overconfident_yes, 1500, 1, [1]),
    "groups": (in_groups, 1500, 1, [1]),
    "audits": (independent, 12_000, 0.1, [1]),
}


def simulation(name, trials):
    """How many calibrations break any of their promises, and the mean share that they accept."""
    world, count, audit_rate, outcomes = WORLDS[name]
    rng = np.random.default_rng(0)
    population = world(rng, 100_000)
    promises = [
        audited(world(rng, count), rng, audit_rate) if audit_rate < 1 else world(rng, count) for _ in range(trials)
    ]
    promises = [sample.promise(outcomes) for sample in promises]
    return sum(map(population.breaks, promises)), np.mean([population.accepted_by(each).mean() for each in promises])


@pytest.mark.parametrize("world", WORLDS)
def test_all_the_promises_hold_together_19_times_in_20(world):
    broken, coverage = simulation(world, TRIALS)
    assert broken <= 0.05 * TRIALS + 2 * (0.05 * TRIALS) ** 0.5
    assert coverage > 0.15


def test_a_cutoff_accepts_more_than_any_one_threshold_that_misses_as_few():
    rng = np.random.default_rng(0)
    population = several_options(rng, 100_000)
    accepted = population.accepted_by(several_options(rng, 3000).promise([3]))
    is_miss = (population.truths == 3) & (population.top != 3)
    as_safe = np.sort(population.certainty[is_miss])[::-1][(accepted & is_miss).sum()]
    assert accepted.mean() > (population.certainty > as_safe).mean() + 0.03


def refunds(count, seed=0, **fields):
    made = independent(np.random.default_rng(seed), count)
    return [
        predicted(message(seed, n), NOUL, bool(made.truths[n]), np.log(made.probabilities[n]), **fields)
        for n in range(count)
    ]


@pytest.fixture(scope="module")
def labelled():
    return refunds(1200)


def share_missed(fitted, predictions):
    true = [p for p in predictions if p.truth.label == "true"]
    reasons = [fitted.judge("q", p.question, StateFacts(p.case.state), p.outcome)[1] for p in true]
    return np.mean([why is None and p.top != "true" for p, why in zip(true, reasons, strict=True)])


LIMITS = Limits(max_miss={"q": {"true": MAX_MISS}})


def test_a_rare_outcome_is_missed_under_a_pooled_limit_and_not_under_its_own(labelled):
    live = refunds(1000, seed=1)
    pooled, (warning,) = fit(labelled, MAX_ERROR, "w")
    assert share_missed(Calibrator(pooled, "w"), live) > 0.12 and "--max-miss q:true=RATE" in warning.text

    calibration, (finding,) = fit(labelled, LIMITS, "w")
    fitted = Calibrator(Calibration.model_validate_json(calibration.model_dump_json()), "w")
    assert share_missed(fitted, live) < MAX_MISS and fitted.calibration.limits == LIMITS
    assert "at most 5% of the cases whose truth is 'true'" in finding.text and "RATE" not in finding.text
    assert [reason(fitted, NOUL, margin=margin) for margin in (9, 2, -2)] == [None, "possible_miss", None]
    reasons = [fitted.judge("q", p.question, StateFacts(p.case.state), p.outcome)[1] for p in labelled]
    assert reasons.count(None) / len(labelled) == pytest.approx(finding.facts.fit.coverage, abs=0.01)


def test_too_few_labels_of_the_outcome_leave_only_answers_that_cannot_miss_it():
    predictions = simulate(600)
    calibration, (finding,) = fit(predictions, Limits(max_miss={"q": {"a": 0.01}}), "w")
    count, fitted = sum(p.truth.label == "a" for p in predictions), Calibrator(calibration, "w")
    assert f"takes at least 368 of them, and there are {count}." in finding.text
    assert f"Add at least {368 - count} cases whose truth is 'a'" in finding.advice
    assert reason(fitted, CHOICE) is None and reason(fitted, CHOICE, margin=-200) == "below_threshold"
    sure_of_b = fitted.answer("q", predictions[0].question, StateFacts(message(0, 0)), np.array([0, 200.0, 0]))
    assert sure_of_b["x_reason"] == "too_few_labels"
    rate, coverage = re.search(r"q:a=([\d.]+) would accept (\d+%)", finding.advice).groups()
    assert f"It accepts {coverage}," in fit(predictions, Limits(max_miss={"q": {"a": float(rate)}}), "w")[1][0].text


def test_audits_that_met_no_miss_do_not_prove_that_there_is_none():
    """Each of the 200 audits stands for 50 requests, so they leave room for more misses than the limit allows."""
    deferred = [predicted(message(0, n), NOUL, True, [0, 1]) for n in range(300)]
    audits = [predicted(message(1, n), NOUL, False, [9, 0], chances={"q": 0.02}) for n in range(200)]
    (finding,) = fit(deferred + audits, LIMITS, "w")[1]
    assert finding.facts.fit.misses[0].cutoff is None and "there are 300, which count as 6" in finding.text


def test_opinions_give_a_promise_about_opinions():
    (finding,) = fit(refunds(1000, tags=["opinion"]), LIMITS, "w")[1]
    assert finding.facts.fit.misses[0].judged_by == "opinions" and "to which the upstream says 'true'" in finding.text


def test_an_earlier_threshold_stays_only_if_it_kept_the_same_limits(labelled):
    thin_audit = refunds(20, seed=2, tags=["opinion"], chances={"q": 0.02})
    with_limit, without = fit(labelled, LIMITS, "w")[0], calibrator(labelled).calibration
    assert fit(thin_audit, LIMITS, "w", earlier=with_limit)[0].questions == with_limit.questions
    assert fit(thin_audit, LIMITS, "w", earlier=without)[0].questions[0].ordinary.threshold is None

    # Refunds have become rare, so the error of all answers is low, but every one of them is now missed.
    drifted = [predicted(message(3, n), NOUL, n < 8, [9, 0], tags=["opinion"], chances={"q": 0.02}) for n in range(300)]
    assert (
        "withdrawn. It accepts 100% of the cases labelled 'true'"
        in fit(drifted, LIMITS, "w", earlier=with_limit)[1][0].text
    )


def test_a_box_takes_no_limit_on_misses():
    case = Case(id=0, state="", questions={"where": question_of({"type": "box", "instructions": "The dog"})})
    with pytest.raises(TurnoutError, match="'where' is a box"):
        AskedLimits.parse([], ["where:hit=0.1"]).on([case])


def test_a_limit_on_an_outcome_that_is_gone_is_not_dropped_quietly():
    findings = fit(simulate(200), Limits(max_miss={"q": {"renamed": 0.02}}), "w")[1]
    assert findings[0].facts.fit.coverage > 0.5 and "--max-miss q:renamed has no effect" in findings[1].text


def test_the_figures_at_other_error_rates_are_what_those_rates_give(labelled):
    facts = fit(labelled[:600], LIMITS, "w")[1][0].facts
    assert list(facts.coverage_by_max_error) == [0.01, 0.02, 0.05, 0.1, 0.2]
    for rate in (0.02, 0.1):
        refitted = fit(labelled[:600], Limits(rate, max_miss=LIMITS.max_miss), "w")[1][0].facts
        assert refitted.fit.coverage == facts.coverage_by_max_error[rate]


def test_the_outlook_is_about_what_more_labels_bring():
    many = simulate(1500, sharpness=3)
    facts = fit(many[:150], MAX_ERROR, "w")[1][0].facts
    with_more = fit(many[: 150 + facts.outlook.more_labels], MAX_ERROR, "w")[1][0].facts
    assert facts.outlook.coverage > facts.fit.coverage
    assert with_more.fit.coverage == pytest.approx(facts.outlook.coverage, abs=0.2)
    assert fit(many[:3], MAX_ERROR, "w")[1][0].facts.outlook.coverage is None
    assert fit(simulate(500, sharpness=60), MAX_ERROR, "w")[1][0].facts.outlook is None


def test_more_labels_are_expected_to_help_where_the_errors_are_just_under_the_limit():
    answers = [predicted(message(0, n), NOUL, n % 28 != 5, [0, 3 + n / 400]) for n in range(400)]
    facts = fit(answers, MAX_ERROR, "w")[1][0].facts
    assert facts.fit.threshold is None and facts.outlook.coverage > 0.5
