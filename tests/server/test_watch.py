"""Drift, and sending a question back upstream when audits show its promise to be broken."""

import json
import random

import pytest
from consoles import console_of, upstream_against
from dialects import QUESTIONS, with_threshold
from prometheus_client.parser import text_string_to_metric_families
from running import until
from upstreams import scripted

from turnout.engine import Decider
from turnout.server.profiles import MissLimit, Promise
from turnout.server.verdicts import ACCEPTED, Verdict
from turnout.server.watching.detector import Detector
from turnout.server.watching.drift import Sign, Windows
from turnout.server.watching.limits import CheckedOpinion, UpstreamErrors
from turnout.server.watching.question import QuestionWatch

SURE = {"sure": QUESTIONS["sure"]}


@pytest.fixture
def fallback(local):
    with scripted(200, upstream_against(local)) as (upstream, _):
        yield {"upstream": upstream, "upstream_mode": "fallback", "audit_share": 1}


def promise(judged_by="opinions", misses=()):
    return Promise(after_error=False, threshold=0.5, labels=99, max_error=0.05, judged_by=judged_by, misses=misses)


def audits_until_suspended(watch, promised, rate, most, rng):
    for number in range(most):
        watch.test(Verdict(ACCEPTED, "a", "b" if rng.random() < rate else "a"), promised, is_in_fair_sample=True)
        if watch.is_suspended:
            return number
    return None


def gauges(console):
    families = text_string_to_metric_families(console.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.labels.get("question") == "sure"]
    return {sample.labels.get("sign", sample.name.removeprefix("turnout_")): sample.value for sample in samples}


def break_promise(console):
    until(lambda: console.ask("a new intent", SURE)["sure"]["x_source"] == "upstream")


@pytest.mark.parametrize("limit", [0.001, 0.05, 0.6])
def test_at_the_limit_the_evidence_grows_by_one_an_audit_on_average(limit):
    """That is all that the bound on false alarms rests on."""
    after = {is_event: Detector(sums=[3.0, 40.0, 0.0]) for is_event in (True, False)}
    for is_event, detector in after.items():
        detector.observe(is_event, limit)
    means = [limit * up + (1 - limit) * down for up, down in zip(after[True].sums, after[False].sums, strict=True)]
    assert means == pytest.approx([4, 41, 1])


def test_a_kept_promise_raises_no_alarm_and_a_long_good_record_delays_none():
    rng = random.Random(0)
    for _ in range(10):
        watch = QuestionWatch()
        assert audits_until_suspended(watch, promise(), 0.04, 2000, rng) is None
        assert audits_until_suspended(watch, promise(), 0.3, 120, rng) is not None


def test_an_upstream_that_outcomes_show_to_be_wrong_breaks_no_promise_about_outcomes():
    checked = [CheckedOpinion(cleared=True, theirs="b", is_wrong=number < 8, weight=50) for number in range(40)]
    checked += [CheckedOpinion(cleared=False, theirs="b", is_wrong=True, weight=1)] * 100
    errors, rng = UpstreamErrors.of(checked), random.Random(0)
    assert errors.allowed_disagreement(promise("outcomes")) == pytest.approx(0.05 + 0.2)
    assert errors.by_answer == {"b": pytest.approx(500 / 2100)}
    assert UpstreamErrors.of(checked[:19]).allowed_disagreement(promise("outcomes")) == pytest.approx(0.1)
    assert audits_until_suspended(QuestionWatch(upstream_errors=errors), promise("outcomes"), 0.22, 2000, rng) is None
    assert audits_until_suspended(QuestionWatch(upstream_errors=errors), promise("opinions"), 0.22, 2000, rng)


@pytest.mark.parametrize(("missed_share", "is_broken"), [(0.5, True), (0.01, False)])
def test_a_limit_on_misses_is_tested_though_the_errors_in_all_are_few(missed_share, is_broken):
    promised = promise(misses=[MissLimit(outcome="refund", max_miss=0.02, judged_by="opinions")])
    watch, rng = QuestionWatch(), random.Random(0)
    for _ in range(3000):
        if rng.random() > 0.04:
            verdict = Verdict(ACCEPTED, "other", "other")
        else:  # A deferred refund is no miss, whatever we said of it.
            verdict = Verdict(ACCEPTED if rng.random() < missed_share else "below_threshold", "other", "refund")
        watch.test(verdict, promised, is_in_fair_sample=True)
    assert (watch.is_suspended, "'refund'" in watch.cause) == (is_broken, is_broken)


def test_steady_traffic_shows_no_drift_and_strange_traffic_does():
    windows, rng = Windows(), random.Random(0)

    def signs_over(count, weights):
        seen = set()
        for reason in rng.choices([ACCEPTED, "below_threshold", "unfamiliar_state"], weights, k=count):
            windows.add(Verdict(reason, "a", None))
            seen.update(windows.drift(0.05).signs)
        return seen

    assert signs_over(5000, [70, 24, 6]) == set()
    assert signs_over(300, [40, 54, 6]) == {Sign.ACCEPT_RATE}
    assert signs_over(300, [40, 25, 35]) == {Sign.ACCEPT_RATE, Sign.UNFAMILIAR_STATES}
    for number in range(50):
        windows.add(Verdict(ACCEPTED, "a", "a" if number % 5 else "b"))
    assert Sign.AUDITS in windows.drift(0.05).signs and Sign.AUDITS not in windows.drift(0.15).signs


def test_a_new_intent_sends_its_question_back_until_it_is_restored_or_recalibrated(local, dense, fallback, tmp_path):
    options = fallback | {"record": tmp_path / "db"}
    with console_of(local, **options) as console:
        assert {console.ask("the order", SURE)["sure"]["x_source"] for _ in range(60)} == {"local"}
        until(lambda: console.question("sure")["status"] == "ready")
        assert gauges(console).items() >= {"promise_broken": 0, "audits": 0, "recent_disagreed_ratio": 0}.items()
        break_promise(console)
        assert gauges(console).items() >= {"promise_broken": 1, "recent_accepted_ratio": 1}.items()

    with console_of(local, **options) as console:
        renamed = console.ask("the order", {"by another name": QUESTIONS["sure"]})["by another name"]
        assert (renamed["x_source"], renamed["x_reason"]) == ("upstream", "promise_broken")
        overview = console.read("overview")
        [question] = overview["questions"]
        assert question["status"] == "suspended" and "more than 10.0%" in question["missing"][0]

        recalibrated = with_threshold(dense, tmp_path / "local", temperature=2.0)
        with Decider(recalibrated, dtype="float32") as other, console_of(other, **options) as beside:
            assert beside.ask("the order", SURE)["sure"]["x_source"] == "local"

        restoration = {"decider": overview["decider"], "question": "sure"}
        assert [console.post("/console/restore", json=restoration).status_code for _ in range(2)] == [200, 400]
    with console_of(local, **options) as console:
        assert console.ask("a new intent", SURE)["sure"]["x_source"] == "local"


def test_replicas_share_a_suspension_even_when_the_recording_is_full(local, fallback, tmp_path):
    options = fallback | {"record": tmp_path / "db", "record_gib": 0}
    with console_of(local, **options) as first, console_of(local, **options) as second:
        break_promise(first)
        until(lambda: gauges(second)["promise_broken"])
        assert second.ask("the order", SURE)["sure"]["x_reason"] == "promise_broken"


def test_it_needs_no_recording(local, fallback):
    with console_of(local, **fallback) as console:
        break_promise(console)
        overview = console.read("overview")
        assert (overview["recording"], overview["questions"][0]["status"]) == (None, "suspended")


def test_a_question_with_a_secret_in_its_wording_is_watched_too(dense, tmp_path, monkeypatch):
    monkeypatch.setitem(QUESTIONS, "sure", {"type": "noul", "instructions": "refund password: [secret]"})
    folder = with_threshold(dense, tmp_path / "masked")
    manifest = json.loads((folder / "turnout.json").read_text())
    (folder / "turnout.json").write_text(json.dumps(manifest | {"masks_secrets": True}))
    asked = {"sure": {"type": "noul", "instructions": "refund password: hunter22"}}
    with (
        Decider(folder, dtype="float32") as masking,
        scripted(200, upstream_against(masking)) as (upstream, _),
        console_of(masking, upstream=upstream, upstream_mode="fallback", audit_share=1) as console,
    ):
        assert console.ask("the order", asked)["sure"]["x_source"] == "local"
        until(lambda: console.ask("a new intent", asked)["sure"].get("x_reason") == "promise_broken")
