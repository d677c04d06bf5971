"""Shadow and fallback modes, with a second Turnout as the upstream."""

import json
import logging
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import httpx
import openai
import openrouter
import pytest
import tiny
from dialects import PATHS, QUESTIONS, answers, body, first_share, post
from faults import paused, poison_with_nan
from openrouter.utils import BackoffStrategy, RetryConfig
from running import serving, until
from tickets import QUESTIONS as LEARNED
from tickets import make_cases, recipe
from typesafe_sdk import TypeSafeAPIError, TypeSafeClient
from upstreams import ANSWERS, answering, scripted

from turnout.engine import Decider
from turnout.heads.urls import endpoint_url
from turnout.server.listening.listen import bind, local_url
from turnout.training.importing.job import Import
from turnout.training.train import train


@pytest.fixture(scope="module")
def hosted(folder_of):
    with Decider(folder_of("biased"), dtype="float32") as decider, serving(decider, "their key") as url:
        yield url


@pytest.fixture(scope="module")
def local(calibrated):
    with Decider(calibrated, dtype="float32", max_tokens=300, max_queue=2) as decider:
        yield decider


def front(local, upstream, **options):
    return serving(local, "our key", upstream=upstream, **{"upstream_key": "their key", "audit_share": 0} | options)


def stats(url, key="our key"):
    return httpx.get(f"{url}/v1/stats", headers={"authorization": f"Bearer {key}"}, trust_env=False).json()


def counts(url, key):
    return {question["name"]: question[key] for question in stats(url)["questions"]}


@pytest.mark.parametrize("path", PATHS)
def test_shadow_gives_the_upstreams_answer_and_counts_agreement(local, hosted, path):
    theirs, ours = answers(post(hosted, path, "their key")), local.decide("the order", QUESTIONS)["answers"]
    with front(local, hosted) as url:
        response = post(url, path, "our key")
        assert answers(response) == theirs
        assert response.headers["x-turnout-source"] == "upstream"
        until(lambda: counts(url, "compared") == dict.fromkeys(QUESTIONS, 1))
        agreed = {name: int((first_share(ours[name]) > 0.5) == (first_share(theirs[name]) > 0.5)) for name in QUESTIONS}
        assert counts(url, "agreed") == agreed


def test_shadow_answers_whatever_happens_locally(local, hosted):
    embeddings = local.engine.backbone.model.get_input_embeddings()
    with front(local, hosted) as url:
        with paused(local.engine):  # Stalled, and after one request overloaded.
            assert [post(url, key="our key", state=f"stalled {n}").status_code for n in range(4)] == [200] * 4
        assert post(url, key="our key", state=tiny.words(900)).status_code == 200
        until(lambda: not local.engine.statistics().unanswered)
        with embeddings.register_forward_hook(poison_with_nan(tiny.tokenizer().encode("Z")[0])):
            assert post(url, key="our key", state="Z").status_code == 200
        assert post(url, key="our key", names=[]).status_code == 422


@pytest.mark.parametrize("path", PATHS)
def test_fallback_keeps_what_is_accepted_and_sends_the_rest_in_one_call(local, hosted, path):
    theirs, ours = answers(post(hosted, path, "their key")), local.decide("the order", QUESTIONS)["answers"]
    before = stats(hosted, "their key")
    with front(local, hosted, upstream_mode="fallback") as url:
        mixed, kept = post(url, path, "our key"), post(url, path, "our key", names=["sure"])
        after = stats(hosted, "their key")
        too_long = post(url, path, "our key", state=tiny.words(900))
    assert [(name, a["x_source"]) for name, a in answers(mixed).items()] == [
        ("team", "upstream"),
        ("sure", "local"),
        ("rush", "upstream"),
    ]
    for name, answer in answers(mixed).items():
        assert first_share(answer) == pytest.approx(first_share((ours if name == "sure" else theirs)[name]), abs=1e-5)
    assert after["by_status"]["200"] - before["by_status"]["200"] == 1
    assert after["questions"][1] == before["questions"][1]
    assert [r.headers["x-turnout-source"] for r in (mixed, kept, too_long)] == ["mixed", "local", "upstream"]
    assert {answer["x_source"] for answer in answers(too_long).values()} == {"upstream"}


def test_an_audit_is_compared_but_neither_answers_nor_fails_the_request(local, hosted):
    with front(local, hosted, upstream_mode="fallback", audit_share=1) as url:
        for names in (["sure"], QUESTIONS):
            assert answers(post(url, key="our key", names=names))["sure"]["x_source"] == "local"
        until(lambda: counts(url, "accepted_compared")["sure"] == 2)
    with scripted(500, b"") as (broken, _), front(local, broken, upstream_mode="fallback", audit_share=1) as url:
        assert post(url, key="our key", names=["sure"]).status_code == 200


@pytest.fixture(scope="module")
def knows_one_question(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deciders") / "teams"
    train(make_cases(300, questions={"team": LEARNED["team"]}), folder, recipe(dense, frozen=True, max_error=0.3))
    with Decider(folder, dtype="float32") as decider:
        yield decider


@pytest.mark.parametrize("mode", ["shadow", "fallback"])
def test_questions_that_were_never_learned_go_upstream_and_the_others_stay(knows_one_question, tmp_path, mode):
    known, unknown = {"known": LEARNED["team"]}, {"sure": QUESTIONS["sure"]}
    states = (case.state for case in make_cases(20))
    state = next(state for state in states if knows_one_question.decide(state, known)["answers"]["known"]["x_accept"])
    both, alone = ({"model": "jev-latest", "state": state, "questions": asked} for asked in (unknown | known, unknown))
    with (
        scripted(200, answering(known={"type": "choice", "choice": "sales"})) as (upstream, seen),
        serving(
            knows_one_question, upstream=upstream, upstream_mode=mode, audit_share=0, record=tmp_path / "db"
        ) as url,
    ):
        replies = [httpx.post(f"{url}/v1/systemone", json=asked, trust_env=False) for asked in (both, alone)]
        until(lambda: 'cause="unknown_question"} 2' in httpx.get(f"{url}/metrics", trust_env=False).text)
    assert [answers(reply)["sure"]["noul"] for reply in replies] == [0.75, 0.75]
    if mode == "fallback":
        assert [answer["x_source"] for answer in answers(replies[0]).values()] == ["upstream", "local"]
        assert [answers(reply)["sure"]["x_reason"] for reply in replies] == ["unknown_question"] * 2
        assert [json.loads(sent) for _, sent in seen] == [alone, alone]
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        ours = [list(json.loads(given or "{}")) for (given,) in database.execute("SELECT answers FROM requests")]
    assert ours == [["known"], []]
    assert all("sure" in case["soft_labels"] for case in Import(paths=[tmp_path / "db"]).cases())
    with serving(knows_one_question) as url:
        assert httpx.post(f"{url}/v1/systemone", json=both, trust_env=False).status_code == 400


def sdk_calls(url):
    """One call through each vendor's SDK, with its own rules for retrying."""
    asked = {"state": "the order", "questions": QUESTIONS}
    # Left alone, OpenRouter's SDK would retry a 5xx for an hour. This changes for how long it retries, and not what.
    briefly = RetryConfig("backoff", BackoffStrategy(1, 1, 1, 200, jitter_ms=1), retry_connection_errors=True)
    router = openrouter.OpenRouter(api_key="key", server_url=url, retry_config=briefly)
    return [
        lambda: TypeSafeClient(base_url=url, api_key="key").system_one(**asked),
        lambda: router.alpha.decisions.create(model="jev-latest", server_url=url, **asked),
        lambda: openai.OpenAI(base_url=f"{url}/v1", api_key="key").decisions.create(**body("/v1/decisions")),
    ]


SDK_ERRORS = (TypeSafeAPIError, openrouter.errors.OpenRouterError, openai.APIStatusError)
REFUSAL = {"error": {"code": "no_credit_left", "message": "their key has no credit"}}


@pytest.fixture(scope="module")
def refusing(local):
    """A function that makes one upstream refuse as it is told. It returns a server before it, and what it is sent."""
    script = SimpleNamespace(status=None, headers={})
    with (
        scripted(lambda: script.status, REFUSAL, script.headers) as (broken, seen),
        serving(local, upstream=broken, upstream_mode="shadow") as shadow,
        serving(local, upstream=broken, upstream_mode="fallback") as fallback,
    ):

        def refuse(mode, status, headers):
            script.status = status
            script.headers.clear()
            script.headers.update(headers)
            seen.clear()
            return {"shadow": shadow, "fallback": fallback}[mode], seen

        yield refuse


@pytest.mark.parametrize(
    ("mode", "status", "headers", "shown"),
    [
        *((mode, status, {}, 424) for mode in ("shadow", "fallback") for status in (401, 403, 404, 307)),
        *((mode, 402, {}, 402) for mode in ("shadow", "fallback")),
        ("fallback", 410, {}, 410),
        ("fallback", 501, {}, 424),
        ("fallback", 503, {"x-should-retry": "false"}, 424),
    ],
)
def test_no_sdk_retries_what_is_permanent_and_the_log_has_the_cause(refusing, caplog, mode, status, headers, shown):
    url, seen = refusing(mode, status, headers)
    for number, call in enumerate(sdk_calls(url), 1):
        with pytest.raises(SDK_ERRORS):
            call()
        assert len(seen) == number
    response = post(url)
    assert response.status_code == shown
    if shown == 424:
        assert response.headers["x-should-retry"] == "false" and "their key" not in response.text
    else:
        assert response.json() == REFUSAL
    assert f"request={response.headers['x-request-id']} The upstream replied {status}" in caplog.text
    assert "no_credit_left" in caplog.text and "their key" not in caplog.text


@pytest.mark.parametrize(
    ("mode", "status", "shown"),
    [("fallback", 429, 429), ("shadow", 429, 429), ("fallback", 503, 502), ("shadow", 503, 503)],
)
def test_a_passing_failure_keeps_the_upstreams_advice_on_retrying(local, mode, status, shown):
    advice = {"retry-after": "7", "retry-after-ms": "1", "x-should-retry": "true"}
    with (
        scripted(status, REFUSAL, advice) as (broken, seen),
        serving(local, upstream=broken, upstream_mode=mode) as url,
    ):
        response = post(url)
        with pytest.raises(TypeSafeAPIError):
            sdk_calls(url)[0]()
        metrics = httpx.get(f"{url}/metrics", trust_env=False).text
    assert response.status_code == shown and advice.items() <= dict(response.headers).items()
    assert len(seen) == 4  # The SDK tries three times.
    assert f'turnout_upstream_failures_total{{cause="{status}"}} 4' in metrics


TEAM, RUSH = ANSWERS["team"], ANSWERS["rush"]
MALFORMED = [
    ("team", {"type": "noul", "noul": 1}),
    ("team", {"type": "choice"}),
    ("team", "billing"),
    ("team", TEAM | {"choice": "sales"}),
    ("team", TEAM | {"choice": "shipping"}),
    ("team", TEAM | {"choice": ["billing"]}),
    ("team", TEAM | {"confidence": 50}),
    ("team", TEAM | {"probabilities": {"shipping": 15, "billing": 85}}),
    ("team", TEAM | {"probabilities": {"shipping": 0.8, "billing": 0.9}}),
    ("team", TEAM | {"probabilities": {"shipping": 0.1, "billing": 0.2}}),
    ("team", TEAM | {"probabilities": {"shipping": False, "billing": True}}),
    ("team", TEAM | {"probabilities": {"shipping": 0.1, "billing": 0.6, "sales": 0.3}}),
    ("rush", {"type": "score", "score": 7}),
    ("rush", RUSH | {"score": 0.1}),
    *(("sure", {"type": "noul", "noul": value}) for value in (85, -0.1, "0.5", True, None)),
]


@pytest.mark.parametrize("mode", ["shadow", "fallback"])
def test_a_malformed_answer_is_a_502_in_fallback_mode_and_never_a_label(decider, tmp_path, caplog, mode):
    whole_replies = [b"OK", {"answers": {}}, [], b'{"answers": {"sure": {"type": "noul", "noul": NaN}}}']
    replies = [*whole_replies, *({"answers": ANSWERS | {name: answer}} for name, answer in MALFORMED)]
    with (
        scripted(200, lambda asked: replies[int(asked["state"])]) as (broken, _),
        serving(decider, upstream=broken, upstream_mode=mode, record=tmp_path / "db") as url,
    ):
        statuses = [post(url, state=str(number)).status_code for number in range(len(replies))]
    assert statuses == [200 if mode == "shadow" else 502] * len(replies)
    assert caplog.text.count("The upstream sent a malformed reply") == len(replies)
    assert not list(Import(paths=[tmp_path / "db"]).cases())


@pytest.mark.parametrize(
    ("name", "answer", "is_label"),
    [
        ("team", TEAM | {"probabilities": {"shipping": 0.25, "billing": 0.74}}, True),
        ("team", TEAM | {"probabilities": {"shipping": 0.5, "billing": 0.5}}, True),
        ("team", {"type": "choice", "choice": "billing"}, True),
        ("team", {"type": "refusal"}, False),
        ("rush", RUSH | {"score": 1}, True),
        ("rush", {"type": "score", "score": 0.4}, False),
    ],
)
def test_rounded_and_partial_answers_are_sound(local, tmp_path, name, answer, is_label):
    with (
        scripted(200, answering(**{name: answer})) as (upstream, _),
        serving(local, upstream=upstream, upstream_mode="fallback", record=tmp_path / "db") as url,
    ):
        given = answers(post(url, names=[name]))[name]
    assert given == answer | {"x_source": "upstream", "x_reason": "unknown_question"}
    assert len(list(Import(paths=[tmp_path / "db"]).cases())) == is_label


def test_listed_answers_that_are_out_of_order_are_malformed(decider):
    asked = body("/v1/decisions", names=["sure"])
    asked["questions"].append(asked["questions"][0] | {"name": "other"})
    swapped = {"answers": [{"type": "predicate", "name": name, "probability": 0.9} for name in ("other", "sure")]}
    with scripted(200, swapped) as (broken, _), serving(decider, upstream=broken, upstream_mode="fallback") as url:
        assert httpx.post(f"{url}/v1/decisions", json=asked, trust_env=False).status_code == 502


def test_a_malformed_audit_does_not_fail_the_request_that_it_rides_on(local):
    with (
        scripted(200, answering(sure={"type": "noul", "noul": 85})) as (broken, _),
        front(local, broken, upstream_mode="fallback", audit_share=1) as url,
    ):
        given = answers(post(url, key="our key"))
        assert [answer["x_source"] for answer in given.values()] == ["upstream", "local", "upstream"]
        assert set(counts(url, "compared").values()) == {0}


@pytest.mark.parametrize("mode", ["shadow", "fallback"])
def test_an_upstream_that_is_down_or_silent(local, mode, caplog):
    with bind("127.0.0.1", 0) as port, front(local, local_url(port), upstream_mode=mode, upstream_timeout_s=0.2) as url:
        assert post(url, key="our key").status_code == 502
        port.listen()
        assert post(url, key="our key").status_code == 502
    assert "could not be reached (Connection refused)" in caplog.text and "within 0.2 seconds" in caplog.text


def test_an_upstream_that_does_not_speak_tls_is_not_worth_a_retry(local):
    with serving(local) as plain, front(local, plain.replace("http", "https")) as url:
        assert post(url, key="our key").status_code == 424


def test_an_unreadable_body_goes_upstream_and_the_callers_key_and_text_go_nowhere_else(local, caplog):
    reply = {
        "model": "jev",
        "answers": {"where": {"type": "box", "box": {"top": 0, "bottom": 1, "left": 0, "right": 1}}},
    }
    headers = {"authorization": "Bearer our key", "cookie": "our key", "typesafe-danger-zone-images": "true"}
    with (
        caplog.at_level(logging.DEBUG, "turnout"),
        scripted(200, reply) as (upstream, seen),
        front(local, upstream, upstream_mode="fallback", upstream_key=None, upstream_model="jev-9") as url,
    ):
        response = httpx.post(f"{url}/v1/systemone", files={"image": b"private"}, headers=headers, trust_env=False)
        asked = body("/v1/systemone", "private") | {"questions": {"private": QUESTIONS["team"]}}
        httpx.post(f"{url}/v1/systemone", json=asked, headers=headers, trust_env=False)
    assert answers(response)["where"]["x_source"] == "upstream"
    assert b"private" in seen[0][1]
    assert seen[0][0]["typesafe-danger-zone-images"] == "true"
    assert json.loads(seen[1][1]) == asked | {"model": "jev-9"}
    assert not any("our key" in str(sent) for sent, _ in seen)
    assert response.headers["x-request-id"] in caplog.text
    assert "our key" not in caplog.text
    assert "private" not in caplog.text


@pytest.mark.parametrize(
    ("base", "route", "path"),
    [
        ("", "/v1/systemone", "/v1/systemone"),
        ("/v1/", "/v1/decisions", "/v1/decisions"),
        ("/api", "/v1/systemone", "/api/v1/systemone"),
        ("/api/v1", "/v1/systemone", "/api/v1/systemone"),
        ("/api/v1", "/api/alpha/decisions", "/api/alpha/decisions"),
        ("/api/v1/systemone", "/v1/systemone", "/api/v1/systemone"),
        ("/v1/systemone", "/v1/decisions", "/v1/decisions"),
        ("/typesafe", "/typesafe/v1/systemone", "/typesafe/v1/systemone"),
        ("/v4/ai", "/v4/ai/decision-model", "/v4/ai/decision-model"),
    ],
)
def test_the_upstream_is_named_as_its_clients_name_it(base, route, path):
    assert endpoint_url(f"http://127.0.0.1:1{base}", route) == f"http://127.0.0.1:1{path}"
    assert endpoint_url(f"http://127.0.0.1:1{path}", route) == f"http://127.0.0.1:1{path}"
