"""Every answer that is not ours to stand by says why, whoever gives it."""

import json

import checkpoints
import httpx
import pytest
import tiny
from dialects import PATHS, QUESTIONS, answers, body, post
from running import serving
from upstreams import answering, scripted

from turnout.engine import Decider
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import parse
from turnout.server.listening.listen import bind, local_url
from turnout.server.options import ServerOptions
from turnout.training.calibrate import calibrate

REASONS = {"team": "unknown_question", "sure": None, "rush": "unknown_question"}


@pytest.fixture(scope="module")
def local(calibrated):
    with Decider(calibrated, dtype="float32", max_tokens=300) as decider:
        yield decider


def falling_back(decider, upstream, **options):
    return serving(decider, upstream=upstream, upstream_mode="fallback", audit_share=0, **options)


def field(name, response):
    return {question: answer.get(name) for question, answer in answers(response).items()}


def test_every_dialect_gives_the_reason_with_or_without_an_upstream(local, decider):
    with serving(local) as alone, serving(decider) as hosted, falling_back(local, hosted) as front:
        for path in PATHS:
            assert field("x_reason", post(alone, path)) == field("x_reason", post(front, path)) == REASONS
            too_long = post(front, path, state=tiny.words(900))
            assert field("x_reason", too_long) == dict.fromkeys(QUESTIONS, "no_local_answer")
        # The gateway's client keeps only the metadata.
        kept = post(front, "/v4/ai/decision-model").json()["providerMetadata"]["turnout"]
    assert kept["team"] == {"x_source": "upstream", "x_reason": "unknown_question"}


def test_a_decider_with_no_calibration_and_a_request_that_we_cannot_read(decider):
    with scripted(200, answering()) as (upstream, _), falling_back(decider, upstream) as url:
        assert field("x_reason", post(url)) == dict.fromkeys(QUESTIONS, "not_calibrated")
        with_images = httpx.post(url + PATHS[0], json=body(PATHS[0]) | {"assets": {"a": 0}}, trust_env=False)
    assert field("x_reason", with_images) == dict.fromkeys(QUESTIONS, "no_local_answer")


def test_questions_that_sway_each_other_are_answered_together_though_some_go_upstream(tmp_path):
    published, fitted = tmp_path / "published", tmp_path / "fitted"
    checkpoints.intern_decision(published)
    cases = [parse(Case, {"id": 0, "state": "the order", "questions": QUESTIONS, "labels": {"sure": True}})]
    calibrate(str(published), cases, fitted, 0.05, False, dtype="float32", device="cpu")
    calibration = json.loads((fitted / "calibration.json").read_text())
    [fit] = calibration["questions"]
    fit["guard"], fit["ordinary"]["threshold"] = None, 0.0
    (fitted / "calibration.json").write_text(json.dumps(calibration))
    with (
        Decider(fitted, dtype="float32", device="cpu") as decider,
        scripted(200, answering()) as (upstream, seen),
        falling_back(decider, upstream) as url,
    ):
        together, alone = answers(post(url))["sure"], answers(post(url, names=["sure"]))["sure"]
        ours = [
            decider.decide("the order", asked)["answers"]["sure"] for asked in (QUESTIONS, {"sure": QUESTIONS["sure"]})
        ]
    assert together == ours[0] | {"x_accept": True, "x_source": "local"}
    assert together["noul"] != pytest.approx(ours[1]["noul"], abs=1e-4)
    assert (alone["x_source"], alone["x_reason"]) == ("upstream", "unknown_question_set")
    assert [list(json.loads(sent)["questions"]) for _, sent in seen] == [["team", "rush"], ["sure"]]


def test_an_upstream_that_accepts_its_answer_is_not_contradicted(local, decider):
    with serving(local) as second, falling_back(decider, second) as first:
        assert field("x_reason", post(first)) == REASONS


def test_with_the_upstream_down_we_can_answer_everything_marked_as_unaccepted(local, decider):
    with bind("127.0.0.1", 0) as closed_port:
        with falling_back(local, local_url(closed_port), answer_when_down=True) as url:
            for path in PATHS:
                response = post(url, path)
                assert field("x_accept", response) == {"team": False, "sure": True, "rush": False}
                assert field("x_upstream_failed", response) == {"team": True, "sure": None, "rush": True}
                assert field("x_reason", response) == REASONS and response.headers["x-turnout-source"] == "local"
            assert post(url, state=tiny.words(900)).status_code == 502
        with falling_back(decider, local_url(closed_port), answer_when_down=True) as url:
            assert field("x_accept", post(url)) == dict.fromkeys(QUESTIONS, False)


def test_we_stand_in_for_the_upstreams_own_trouble_and_not_for_its_verdict_on_a_request(local):
    shown_for = {401: 200, 402: 200, 429: 200, 503: 200, 200: 200, 422: 422}
    statuses = iter(shown_for)
    with (
        scripted(lambda: next(statuses), {"answers": {}}) as (upstream, _),
        falling_back(local, upstream, answer_when_down=True) as url,
    ):
        assert {status: post(url).status_code for status in shown_for} == shown_for


def test_shadow_mode_never_stands_in():
    with pytest.raises(TurnoutError, match="needs --upstream-mode fallback"):
        ServerOptions(upstream="http://127.0.0.1:1", answer_when_down=True)
