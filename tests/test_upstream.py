"""Shadow and fallback modes, with a second Turnout as the upstream."""

import json
import logging
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import tiny
from dialects import PATHS, QUESTIONS, answers, body, first_share, post
from faults import paused, poison_with_nan
from running import serving, until

from turnout.engine import Decider
from turnout.server.listen import bind, local_url
from turnout.server.upstream import address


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


@contextmanager
def scripted(status, content):
    """An upstream that misbehaves in a set way, and notes what it is sent."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append((self.headers, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(status)
            self.send_header("location", "/elsewhere")
            self.send_header("retry-after", "7")
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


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
        until(lambda: not local.engine.admissions.waiting)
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


@pytest.mark.parametrize(
    ("status", "content"),
    [
        (500, b"oops"),
        (429, b""),
        (401, b"their key is wrong"),
        (307, b""),
        (200, b"<html>"),
        (200, {"answers": {}}),
        (200, {"answers": {"team": {"type": "noul", "noul": 1}}}),
        (200, {"answers": {"team": {"type": "choice"}}}),
        (200, {"answers": {"team": {"type": "choice", "choice": "other", "probabilities": {"other": 1}}}}),
    ],
)
def test_a_failed_upstream_gives_a_retryable_error_and_never_a_guess(local, status, content):
    with scripted(status, content) as (broken, seen), front(local, broken, upstream_mode="fallback") as url:
        response = post(url, key="our key", names=["team", "sure"])
    assert (response.status_code, len(seen)) == (502, 1)
    assert "answers" not in response.json()
    assert "their key" not in response.text
    assert response.headers.get("retry-after") == ("7" if status in (429, 500) else None)


@pytest.mark.parametrize("mode", ["shadow", "fallback"])
def test_an_upstream_that_is_down_or_silent(local, mode):
    with bind("127.0.0.1", 0) as port, front(local, local_url(port), upstream_mode=mode, upstream_timeout_s=0.2) as url:
        assert post(url, key="our key").status_code == 502
        port.listen()
        assert post(url, key="our key").status_code == 502


def test_images_go_upstream_and_the_callers_key_and_text_go_nowhere_else(local, caplog):
    reply = {"model": "jev", "answers": {"where": {"type": "box", "box": {}}}}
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
    assert address(f"http://127.0.0.1:1{base}", route) == f"http://127.0.0.1:1{path}"
