"""Evaluating a server at a URL, against one on loopback."""

import asyncio
import base64
import json

import pytest
from upstreams import answering, scripted

from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import parse
from turnout.training.judging.remote import Remote

QUESTIONS = {"sure": {"type": "noul", "instructions": "Sure?"}}
CASES = [parse(Case, {"id": n, "state": str(n), "questions": QUESTIONS, "labels": {"sure": True}}) for n in range(4)]


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("", "/v1/systemone"),
        ("/v1/#model", "/v1/systemone"),
        ("/api/v1", "/api/v1/systemone"),
        ("/api/alpha/decisions", "/api/alpha/decisions"),
        ("/mine/systemone/", "/mine/systemone"),
    ],
)
def test_an_address_is_an_origin_or_an_endpoint(given, path):
    assert Remote(f"http://127.0.0.1:1{given}").url == f"http://127.0.0.1:1{path}"


def test_answers_keep_their_order_and_labels_stay_here_even_inside_an_event_loop():
    def echo(asked):
        return {"answers": {"sure": {"type": "noul", "noul": int(asked["state"]) / 100}}}

    async def as_in_a_notebook():
        return list(Remote(f"{url}#mine", "key").answer(CASES[:4]))

    with scripted(200, echo) as (url, seen):
        answers = asyncio.run(as_in_a_notebook())
    assert [answer["sure"]["noul"] for answer in answers] == [0, 0.01, 0.02, 0.03]
    for headers, sent in seen:
        assert headers["authorization"] == "Bearer key"
        assert json.loads(sent) | {"state": ""} == {"model": "mine", "state": "", "questions": QUESTIONS}


def test_a_password_in_the_address_is_sent_and_never_shown():
    with scripted(200, answering()) as (url, seen):
        remote = Remote(url.replace("//", "//me:word@") + "#mine", "key")
        list(remote.answer(CASES[:1]))
    [(headers, _)] = seen
    assert headers["authorization"] == "Basic " + base64.b64encode(b"me:word").decode()
    assert remote.name == f"{url}#mine"


def test_a_refused_case_is_reported_and_a_refused_key_or_a_redirect_ends_the_run():
    with scripted(422, b"too long") as (url, _):
        [refusal] = Remote(url).answer(CASES[:1])
    assert "replied 422: 'too long'" in str(refusal)
    for status in (401, 307):
        with scripted(status, b"no") as (url, seen), pytest.raises(TurnoutError, match=f"replied {status}"):
            list(Remote(url).answer(CASES[:2]))
        assert len(seen) <= 2
