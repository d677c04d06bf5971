"""Calibrating on a recording: the upstream's opinions, true outcomes, and audits of what was accepted."""

import numpy as np
import pytest
from simulated import CHOICE, calibrator, message, predicted, served, simulate

from turnout.heads.answers import softmax
from turnout.heads.calibration.calibrator import StateFacts
from turnout.training.calibrating.fits import fit

OPTIONS = sorted(CHOICE["criteria"])


def recording(count, outcomes, shared_errors=0.0, seed=0):
    """The first `outcomes` requests have a true outcome. In `shared_errors` of all, both models agree and are wrong."""
    rng, made = np.random.default_rng(seed), []
    for n in range(count):
        logits = 6 * rng.normal(size=3)
        truth = opinion = str(rng.choice(OPTIONS, p=softmax(logits)))
        if rng.random() < shared_errors:
            truth = OPTIONS[logits.argmin()]
        label, fields = (truth, {"opinions": {"q": opinion}}) if n < outcomes else (opinion, {"tags": ["opinion"]})
        made.append(predicted(message(seed, n), CHOICE, label, 2.4 * logits, **fields))
    return made


def part_and_line(predictions):
    calibration, (line,) = fit(predictions, 0.05, "w")
    return calibration.questions[0].ordinary, str(line)


def test_more_true_outcomes_never_make_the_calibration_worse():
    live = simulate(600, seed=9, overconfidence=2.4)
    without = calibrator(recording(800, 0))
    for outcomes in (5, 40, 150, 400, 800):
        fitted = calibrator(recording(800, outcomes))
        assert fitted.calibration.questions[0].ordinary.temperature == pytest.approx(2.4, rel=0.2)
        assert served(fitted, live)[0] >= served(without, live)[0] - 0.04 > 0.5  # A new temperature reorders a few.


def test_checking_only_the_disagreements_does_not_cost_the_threshold():
    opinions = recording(800, 0)
    checked = [
        p
        if p.top == p.truth.label
        else predicted(p.case.state, CHOICE, p.truth.label, p.outcome.logits, opinions=p.case.labels)
        for p in opinions
    ]
    assert part_and_line(checked)[0].threshold == pytest.approx(part_and_line(opinions)[0].threshold)


def test_the_report_says_which_promise_is_made():
    part, line = part_and_line(recording(800, 5))
    assert part.judged_by == "opinions" and "differ from the upstream's" in line and "5 true outcomes" in line
    part, line = part_and_line(recording(800, 800))
    assert part.judged_by == "outcomes" and "upstream" not in line


def test_outcomes_overturn_an_upstream_that_is_wrong_with_us():
    part, line = part_and_line(recording(800, 100, shared_errors=0.2))
    assert part.threshold is None and "true outcomes show" in line


def fallback_recording(fitted, requests, rate, seed=0):
    rng, kept = np.random.default_rng(seed), []
    for p in requests:
        accepted = fitted.judge("q", p.question, StateFacts(p.case.state), p.outcome)[1] is None
        if not accepted or rng.random() < rate:
            p.case.tags.append("opinion")
            p.case.chances.update({"q": rate} if accepted else {})
            kept.append(p)
    return kept


def test_a_thin_audit_of_undrifted_traffic_keeps_the_threshold():
    before, live = calibrator(simulate(800, sharpness=3)), simulate(600, sharpness=3, seed=9)
    cases = fallback_recording(before, simulate(600, sharpness=3, seed=1), 0.02)
    after = calibrator(cases, earlier=before.calibration)
    assert served(after, live) == served(before, live) and served(after, live)[0] > 0.3
    assert "keeps its earlier threshold" in fit(cases, 0.05, "w", earlier=before.calibration)[1][0].text
    assert "were audited" in fit(cases, 0.05, "w")[1][0].advice
    assert fit(cases, 0.01, "w", earlier=before.calibration)[0].questions[0].ordinary.threshold is None
    assert fit(cases, 0.05, "other", earlier=before.calibration)[0].questions[0].ordinary.threshold is None


def test_a_recording_with_no_audit_at_all_keeps_the_threshold():
    before = calibrator(simulate(800, sharpness=3))
    after = calibrator(fallback_recording(before, simulate(600, sharpness=3, seed=1), 0), earlier=before.calibration)
    assert after.calibration.questions == before.calibration.questions


def test_an_audit_of_drifted_traffic_withdraws_the_threshold():
    before = calibrator(simulate(800, sharpness=3))
    cases = fallback_recording(before, simulate(2000, sharpness=0.5, overconfidence=12, seed=1), 0.02)
    calibration, lines = fit(cases, 0.05, "w", earlier=before.calibration)
    assert calibration.questions[0].ordinary.threshold is None and "withdrawn" in lines[0].text


def test_a_threshold_is_withdrawn_even_if_its_wording_is_now_too_rare_to_fit():
    before, audited = calibrator(simulate(800, sharpness=3)), {"tags": ["opinion"], "chances": {"q": 0.02}}
    wrong = [predicted(message(5, n), CHOICE, "b", [200, 0, 0], **audited) for n in range(6)]
    reworded = simulate(30, CHOICE | {"instructions": "Which one?"})
    calibration, findings = fit(wrong + reworded, 0.05, "w", earlier=before.calibration)
    assert "withdrawn" in findings[0].text and len(calibration.questions) == 1


def test_a_thick_audit_earns_a_threshold_alone():
    before, live = calibrator(simulate(800, sharpness=3)), simulate(2000, sharpness=3, seed=9)
    after = calibrator(fallback_recording(before, simulate(4000, sharpness=3, seed=1), 0.3))
    accepted, error = served(after, live)
    assert accepted > 0.35 and error < 0.055
    assert after.calibration.questions[0].ordinary.temperature == pytest.approx(2, rel=0.12)
