"""What a caller is told about a mistake: its own, or the upstream's."""

import json
import re
import shutil
from pathlib import Path

import httpx
import pytest
from dialects import PATHS, QUESTIONS, answers, body, post
from playwright.sync_api import expect, sync_playwright
from running import serving
from upstreams import scripted

from turnout.server.dialects import ROUTES

TYPESAFE, _, OPENAI, GATEWAY, _ = PATHS


@pytest.fixture(scope="module")
def client(local):
    with serving(local) as url, httpx.Client(base_url=url, trust_env=False) as client:
        yield client


def asking(path, question):
    return body(path) | {"questions": [question] if path == OPENAI else {"a": question}}


MANY_CHOICES = {"type": "choice", "name": "a", "instructions": "", "choices": [{"value": str(n)} for n in range(256)]}
MISTAKES = [
    (TYPESAFE, {"instructions": "x"}, "questions.a.type: Field required"),
    (TYPESAFE, {"typ": "noul"}, "questions.a.type: Field required. Is 'typ' meant to be 'type'?"),
    (
        TYPESAFE,
        {"type": "bool"},
        "questions.a.type: Input should be one of 'noul', 'choice', 'score', 'box' (got 'bool')",
    ),
    (TYPESAFE, "Is it late?", "questions.a: Input should be an object (got 'Is it late?')"),
    (
        TYPESAFE,
        {"type": "score", "criteria": {"a": 1}},
        "questions.a.criteria: Input should be an array (got {'a': 1})",
    ),
    (TYPESAFE, {"type": "score", "score": 1, "criteria": []}, "questions.a.criteria: The number of items should be at"),
    (
        TYPESAFE,
        {"type": "score", "criteria": ["a", None]},
        "questions.a.criteria.1: Input should be a string, an object",
    ),
    (TYPESAFE, {"type": "choice", "critera": {}}, "questions.a.criteria: Field required. Is 'critera' meant to be"),
    (TYPESAFE, {"type": "noul", "instruction": "x"}, "criterion. Is 'instruction' meant to be 'instructions'?"),
    (TYPESAFE, {"type": "noul", "criteria": {"yes": "x"}}, "questions.a.criteria.yes: This key should be 'true' or"),
    (GATEWAY, {"type": "bool"}, "questions.a.type: Input should be one of 'boolean', 'choice', 'score'"),
    (
        OPENAI,
        {"type": "predicate", "instructions": 5},
        "questions.0.instructions: Input should be a string or an array",
    ),
    (
        OPENAI,
        {"type": "predicate", "instructions": [5]},
        "questions.0.instructions.0: Input should be an object (got 5)",
    ),
    (
        OPENAI,
        MANY_CHOICES | {"choices": [{"value": None}]},
        "choices.0.value: Input should be a string or true or false",
    ),
    (OPENAI, MANY_CHOICES, "questions.0.choices: This choice has 256 options"),
]


def test_an_error_is_plain_and_names_a_place_in_the_callers_json(client):
    for path, question, words in MISTAKES:
        reply = client.post(path, json=asking(path, question)).json()
        if path == TYPESAFE:
            (problem,) = reply["detail"]
            message = f"{'.'.join(map(str, problem['loc'][1:]))}: {problem['msg']}"
        else:
            message = reply["error"]["message"]
        assert words in message and ";" not in message.partition("options; the limit")[0]


def warnings(response):
    said = json.loads(response.raise_for_status().headers.get("x-turnout-warnings", "[]"))
    assert response.json().get("x_warnings", []) == said
    return said


def test_a_misspelt_field_is_answered_as_before_and_remarked_on(client, caplog):
    plain = {"type": "choice", "criteria": {"billing": None, "sales": None}}
    for path in (TYPESAFE, TYPESAFE, GATEWAY):
        without, misspelt = (client.post(path, json=asking(path, q)) for q in (plain, plain | {"instruction": "x"}))
        assert answers(misspelt)["a"]["probabilities"] == pytest.approx(answers(without)["a"]["probabilities"])
        assert warnings(misspelt) == [
            "questions.a.instruction: This field is ignored. Is it meant to be 'instructions'?"
        ]
        assert warnings(without) == []
    assert caplog.text.count("meant to be 'instructions'") == 2  # Once for each route.
    (other_word,) = warnings(client.post(TYPESAFE, json=asking(TYPESAFE, plain | {"题\r\n": "Which?"})))
    assert other_word == "questions.a.题\r\n: This field is ignored, and the question has no 'instructions'."
    assert warnings(client.post(TYPESAFE, json=asking(TYPESAFE, QUESTIONS["team"] | {"metadata": {}}))) == []


def test_a_repeated_name_is_answered_as_before_and_remarked_on(client):
    twice = json.dumps(body(TYPESAFE)).replace('"team"', '"sure"')
    response = client.post(TYPESAFE, content=twice)
    assert answers(response)["sure"]["type"] == "noul"
    assert re.fullmatch('"sure" at line 1 column .*only its last value is read.', *warnings(response))
    assert client.post(TYPESAFE, content=twice[:-1]).status_code == 422
    response = client.post(OPENAI, content=json.dumps(body(OPENAI)).replace('"team"', '"sure"'))
    assert [said.partition(":")[0] for said in warnings(response)] == ["questions.0.name", "questions.1.name"]


@pytest.mark.parametrize("mode", ["shadow", "fallback"])
def test_an_upstreams_web_page_is_called_that(local, mode):
    shown_for = {200: 502, 400: 424, 413: 413, 429: 429, 503: 503 if mode == "shadow" else 502}
    statuses = iter(shown_for)
    with (
        scripted(lambda: next(statuses), b"\n<!doctype html>Sign in", {"content-type": "text/html"}) as (upstream, _),
        serving(local, upstream=upstream, upstream_mode=mode) as url,
    ):
        for status, shown in shown_for.items():
            response = post(url)
            assert response.status_code == shown and response.headers["content-type"] == "application/json"
            assert re.match(f"The upstream replied {status} .* with a web page", response.json()["detail"]["message"])


def test_every_example_in_the_apis_description_is_answered(client):
    paths = client.get("/openapi.json").json()["paths"]
    for path in ROUTES:
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert warnings(client.post(path, json=example)) == []


def test_the_docs_page_needs_no_other_server(client):
    links = re.findall('(?:src|href)="(.*?)"', client.get("/docs").text)
    assert len(links) == 3 and all(re.match("/[a-z]", link) and client.get(link).is_success for link in links)


@pytest.mark.browser
def test_the_docs_page_sends_an_example(client):
    origin = str(client.base_url).rstrip("/") + "/"
    with sync_playwright() as driver:
        page, outside = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.route(lambda url: not url.startswith(origin), lambda route: (outside.append(route.request), route.abort()))
        page.goto(origin + "docs")
        page.locator(f'[data-path="{OPENAI}"]').click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"probability"')
    assert not outside


def test_the_documented_way_to_branch_with_the_official_sdk(local, client, capsys):
    page = (Path(__file__).parents[2] / "docs/clients.md").read_text()
    (code,) = re.findall("```python\n(.*?)```", page, re.DOTALL)
    assert "http://127.0.0.1:8000" in code
    hosted_reply = {"model": "jev", "usage": {}, "answers": {"refund": {"type": "noul", "noul": 0.75}}}

    def printed(url, instructions):
        exec(code.replace("http://127.0.0.1:8000", url).replace("Does the customer want money back?", instructions), {})
        return capsys.readouterr().out.strip()

    assert printed(str(client.base_url), QUESTIONS["sure"]["instructions"]).startswith("Act on it: 0.")
    assert printed(str(client.base_url), "Is it new?") == "Ask a person: unknown_question"
    for mode in ("shadow", "fallback"):
        with scripted(200, hosted_reply) as (upstream, _), serving(local, upstream=upstream, upstream_mode=mode) as url:
            assert printed(url, "Is it new?") == "Act on it: 0.75"
