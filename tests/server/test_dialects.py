"""Every hosted API's routes, with that vendor's own client."""

import json
import subprocess
from pathlib import Path

import httpx
import openai
import openrouter
import pytest
import tiny
from dialects import GEMINI, PATHS, QUESTIONS, answers, body, first_share, post
from google import genai
from running import BIN, ENV, serving
from typesafe_sdk import TypeSafeClient

from turnout.engine import Decider
from turnout.heads.errors import BadRequest
from turnout.server.dialects.inline_images import InlineImages
from turnout.server.dialects.openai_input import state_of
from turnout.server.dialects.typesafe import SystemOneReply
from turnout.training.state import agent_state

LONG = tiny.words(400)  # Long enough for the SDKs to compress.


@pytest.fixture(scope="module")
def local(calibrated):
    with Decider(calibrated, dtype="float32") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def url(local):
    with serving(local, "key", "other key") as address:
        yield address


@pytest.fixture(scope="module")
def expected(local):
    return {name: first_share(answer) for name, answer in local.decide(LONG, QUESTIONS)["answers"].items()}


def send(url, path, content):
    return httpx.post(url + path, json=content, headers={"authorization": "Bearer key"}, trust_env=False, timeout=60)


def shares(given):
    return {name: first_share(a if isinstance(a, dict) else a.model_dump()) for name, a in given.items()}


@pytest.mark.parametrize("path", [*PATHS, "/api/v1/systemone", "/typesafe/v1/systemone"])
def test_every_route_gives_the_same_numbers_and_obeys_every_key(url, expected, path):
    response = post(url, path, "other key", state=LONG)
    assert shares(answers(response)) == pytest.approx(expected, abs=1e-5)
    assert [answer["x_accept"] for answer in answers(response).values()] == [False, True, False]
    reasons = [answer.get("x_reason") for answer in answers(response).values()]
    assert reasons == ["unknown_question", None, "unknown_question"]
    assert response.json()["model"] == "local"
    assert [post(url, path, key).status_code for key in ("ke", "keyy", "other")] == [401] * 3


def test_a_calibrated_reply_matches_the_openapi_document(url):
    reply = post(url, key="key").json()
    assert SystemOneReply.model_validate(reply).model_dump(exclude_unset=True) == reply


def test_typesafe_sdk(url, expected):
    for base in (url, f"{url}/api", f"{url}/typesafe"):
        reply = TypeSafeClient(base_url=base, api_key="key").system_one(state=LONG, questions=QUESTIONS)
        assert shares(reply.answers) == pytest.approx(expected, abs=1e-5)
        assert reply.request_id


def test_openrouter_sdk(url, expected):
    client = openrouter.OpenRouter(api_key="key", server_url=f"{url}/api/v1")
    asked = {"model": "typesafe/jev-1.13", "state": LONG, "questions": QUESTIONS, "session_id": "s"}
    for create, base in ((client.alpha.decisions.create, url), (client.system_one.create, f"{url}/api/v1")):
        assert shares(create(**asked, server_url=base).answers) == pytest.approx(expected, abs=1e-5)
        with pytest.raises(openrouter.errors.BadRequestResponseError, match="not served"):
            create(**asked | {"model": "other"}, server_url=base)
    picture = [{"type": "image_url", "image_url": {"url": f"{url}/picture.png"}}]
    for change in ({"state": picture}, {"questions": {}}):
        assert send(url, "/api/alpha/decisions", asked | change).json()["error"]["code"] == 400


def test_openai_sdk(url, local, expected):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key")
    asked = body("/v1/decisions", [{"role": "user", "content": [{"type": "input_text", "text": LONG}]}])
    reply = client.decisions.create(**asked)
    type(reply).model_validate(reply.model_dump())
    assert shares({answer.name: answer for answer in reply.answers}) == pytest.approx(expected, abs=1e-5)
    assert reply._request_id
    assert [model.id for model in client.models.list()] == ["local", "jev-latest"]

    items = [
        {"role": "user", "content": [{"type": "input_json", "data": {"order": 7}}]},
        {"type": "function_call", "call_id": "c", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "late"},
    ]
    state = [
        {"role": "user", "content": {"order": 7}},
        {"call_id": "c", "call": "find", "arguments": "{}"},
        {"call_id": "c", "output": "late"},
    ]
    reply = client.decisions.create(**asked | {"input": items})
    assert reply.answers[1].probability == pytest.approx(local.decide(state, QUESTIONS)["answers"]["sure"]["noul"])

    picture = [{"role": "user", "content": [{"type": "input_image", "image_url": f"{url}/picture.png"}]}]
    with pytest.raises(openai.BadRequestError, match="never fetches a URL"):
        client.decisions.create(**asked | {"input": picture})
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").decisions.create(**asked)


@pytest.mark.parametrize("version", [{}, {"api_version": "v1beta"}], ids=["on OpenAI's path", "on its own"])
def test_gemini_sdk(url, local, expected, version):
    def client(key):
        return genai.Client(api_key=key, vertexai=False, http_options={"base_url": url} | version)

    asked, right, wrong = body(GEMINI, [{"type": "text", "text": LONG}]), client("key"), client("wrong")
    reply = right.decisions.create(**asked)
    assert shares(reply.answers) == pytest.approx(expected, abs=1e-5)
    assert reply.answers["sure"].confidence == max(reply.answers["sure"].noul, 1 - reply.answers["sure"].noul)
    for name in ("team", "rush"):
        assert reply.answers[name].confidence == max(reply.answers[name].probabilities.values())
    assert reply.answers["rush"].legend == {"0": "no", "1": "yes: please"}
    assert reply.answers["sure"].x_accept is True
    assert reply.usage.total_input_tokens == reply.usage.total_tokens > 400

    blocks = [{"type": "text", "text": "angry"}, {"type": "text", "text": "now"}]
    sided = {"type": "noul", "instructions": blocks, "criteria": {"true_description": "rude"}}
    ours = {"type": "noul", "instructions": "angry\nnow", "criteria": {"true": "rude"}}
    reply = right.decisions.create(model="decisions-prerelease", input=blocks[0], questions={"q": sided})
    assert reply.answers["q"].noul == pytest.approx(local.decide("angry", {"q": ours})["answers"]["q"]["noul"])

    with pytest.raises(Exception, match="Audio, video and documents"):
        right.decisions.create(**asked | {"input": [{"type": "audio", "data": "AAAA"}]})
    with pytest.raises(Exception, match="API key is missing or wrong"):
        wrong.decisions.create(**asked)
    error = send(url, GEMINI, asked | {"questions": {"q": ours}}).json()["error"]
    assert (error["code"], error["status"]) == (400, "INVALID_ARGUMENT")
    assert "questions.q.criteria.true" in error["message"]


def test_openai_names_may_be_missing_or_repeat_and_true_is_not_the_string_true(url):
    def choice(*values, **more):
        return {"type": "choice", "instructions": "which", "choices": [{"value": value} for value in values]} | more

    questions = [
        choice(True, "true", False),
        choice("a", "b", name="x"),
        choice("c", "d", name="x"),
        choice("e", name="#0"),
    ]
    given = send(url, "/v1/decisions", {"model": "gpt-6-luna", "input": "x", "questions": questions}).json()["answers"]
    assert [answer["name"] for answer in given] == [None, "x", "x", "#0"]
    assert [[p["value"] for p in a["probabilities"]] for a in given] == [[True, "true", False], [*"ab"], [*"cd"], ["e"]]
    assert given[0]["choice"] == max(given[0]["probabilities"], key=lambda p: p["probability"])["value"]
    twice = {"model": "gpt-6-luna", "input": "x", "questions": [choice("a", "a")]}
    assert send(url, "/v1/decisions", twice).status_code == 400


@pytest.mark.node
def test_the_javascript_clients(url, expected):
    command = ["node", Path(__file__).parents[1] / "node/clients.mjs", url, LONG, json.dumps(QUESTIONS)]
    run = subprocess.run(command, capture_output=True, text=True, env=ENV, timeout=120)
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout)
    for result in results.values():
        assert shares(result["answers"]) == pytest.approx(expected, abs=1e-5)
        assert "API key" in result["refusal"]
    for client in ("gateway", "gateway 4.0.103", "gateway 4.0.107"):
        assert results[client]["providerMetadata"]["turnout"]["sure"] == {"x_accept": True}
        assert results[client]["providerMetadata"]["turnout"]["team"]["x_reason"] == "unknown_question"


@pytest.mark.parametrize("path", ["/v4/ai/evaluation-model", "/v4/ai/decision-model"])
@pytest.mark.parametrize("state", ["the order", {"order": 7}, [{"type": "text", "text": "not a part"}]])
def test_the_gateways_older_clients_send_the_state_whole(url, local, path, state):
    asked = {"questions": body("/v4/ai/decision-model")["questions"]}
    expected = shares(local.decide(state, QUESTIONS)["answers"])
    assert shares(answers(send(url, path, asked | {"state": state}))) == pytest.approx(expected, abs=1e-5)
    assert "needs stateParts, or state" in send(url, path, asked).json()["error"]["message"]


def test_echo_model(local):
    with serving(local, echo_model=True) as address:
        assert [post(address, path).json()["model"] for path in PATHS[1:3]] == ["jev-latest", "gpt-6-luna"]


def test_replies_have_every_field_of_the_hosted_ones(url):
    """These fields and types are those of replies recorded from TypeSafe's API."""
    hosted_answers = {
        "team": {"type": "choice", "choice": str, "confidence": float, "probabilities": {"shipping": float}},
        "sure": {"type": "noul", "noul": float},
        "rush": {
            "type": "score",
            "score": float,
            "confidence": float,
            "legend": {"0": str},
            "probabilities": {"0": float},
        },
    }
    hosted_reply = {"model": str, "answers": hosted_answers, "usage": {"input_tokens": int, "output_tokens": int}}
    hosted_refusal = {"detail": {"error_type": "authentication_error", "message": str}}

    def assert_covers(ours, hosted):
        if isinstance(hosted, dict):
            for field, inner in hosted.items():
                assert_covers(ours[field], inner)
        elif isinstance(hosted, type):
            assert type(ours) is hosted
        else:
            assert ours == hosted

    assert_covers(post(url, key="key").json(), hosted_reply)
    assert_covers(post(url, key="wrong").json(), hosted_refusal)


OPENAI_ITEMS = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "input_text", "text": "Where"}, {"type": "input_json", "data": {"id": 7}}]},
    {"type": "function_call", "id": "f", "call_id": "a", "name": "find", "arguments": '{"id":7}'},
    {"type": "function_call_output", "id": "o", "call_id": "a", "output": [{"type": "input_text", "text": "late"}]},
    {"type": "custom_tool_call", "call_id": "b", "name": "shell", "input": "ls"},
    {"type": "custom_tool_call_output", "call_id": "b", "output": ""},
    {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
]


def test_openai_items_give_the_two_states_that_stored_deciders_were_trained_on():
    assert state_of(OPENAI_ITEMS, InlineImages(OPENAI_ITEMS)) == [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": ["Where", {"id": 7}]},
        {"call_id": "a", "call": "find", "arguments": '{"id":7}'},
        {"call_id": "a", "output": "late"},
        {"call_id": "b", "call": "shell", "arguments": "ls"},
        {"call_id": "b", "output": ""},
        {"role": "assistant", "content": "No."},
    ]
    assert agent_state(OPENAI_ITEMS) == {
        "task": 'Where\n{"type": "input_json", "data": {"id": 7}}',
        "steps": [
            {"call": "find", "arguments": '{"id": 7}'},
            {"result": "late"},
            {"call": "shell", "arguments": "ls"},
            {"result": ""},
            {"assistant": '{"type": "refusal", "refusal": "No."}'},
        ],
        "last_call": "shell",
        "after_error": False,
    }


def test_an_openai_item_that_lacks_a_field_is_refused():
    for item in OPENAI_ITEMS:
        optional = {"id", "type"} if "role" in item else {"id"}
        for field in item.keys() - optional:
            with pytest.raises(BadRequest, match="with all its fields"):
                state_of([item | {field: None}], InlineImages(item))


def choice(criteria, instructions="Which?"):
    return {"type": "choice", "instructions": instructions, "criteria": criteria}


REAL_SHAPES = {
    "effort": {
        "state": {"prompts": [tiny.words(50)], "calls": [{"output": tiny.words(700, n)} for n in range(6)]},
        "questions": {"effort": choice(dict.fromkeys(["1", "10", "2"], "x")), "mode": choice({"a": "x", "b": "y"})},
        "provider": {"order": ["typesafe"]},
        "providerOptions": {},
    },
    "browser": {
        "state": {"page": tiny.words(900), "elements": [{"id": n, "tag": "a"} for n in range(60)]},
        "questions": {
            "target": choice({str(n): {"tag": "a", "text": tiny.words(2, n)} for n in range(250)}, {"goal": "Buy"}),
            "field": choice({"0": {"tag": "input"}}),
        },
    },
    "judge": {
        "model": "typesafe/jev-1.13",
        "state": {"claim": "late", "evidence": [tiny.words(30)], "corpusFacts": []},
        "questions": {f"q{n}": choice(dict.fromkeys(["met", "unmet", "unclear"]), tiny.words(80, n)) for n in range(9)},
    },
    "tickets": {
        "state": {"title": "سفارش من نرسیده است"},
        "questions": QUESTIONS | {"angry": {"type": "noul", "criteria": {"true": "Angry", "false": "Calm"}}},
    },
    "harness": {"state": tiny.words(1500), "questions": {"tool": choice({f"tool_{n}": None for n in range(100)})}},
    "moderation": {
        "state": "author 12: hello",
        "questions": {
            "action": choice({"allow": "Fine", "warn": {"when": "rude"}, "ban": "Spam"}),
            "x": QUESTIONS["sure"],
        },
    },
}


@pytest.mark.parametrize("path", PATHS[:2])
@pytest.mark.parametrize("client", REAL_SHAPES)
def test_what_real_applications_send_and_check(url, client, path):
    asked = {"model": "jev-latest"} | REAL_SHAPES[client]
    for name, answer in answers(send(url, path, asked)).items():
        if answer["type"] == "choice":
            given = answer["probabilities"]
            assert list(given) == list(asked["questions"][name]["criteria"])
            assert sum(given.values()) == pytest.approx(1, abs=1e-6)
            assert given[answer["choice"]] == max(given.values())
            assert 0 <= answer["confidence"] <= 1


def test_schemathesis_finds_no_server_error(local, tmp_path):
    with serving(local, record=tmp_path / "recording.db") as address:
        options = [
            "--checks",
            "not_a_server_error",
            "--max-examples",
            "15",
            "--seed",
            "1",
            "--phases",
            "examples,fuzzing",
        ]
        command = [BIN / "schemathesis", "run", f"{address}/openapi.json", *options]
        run = subprocess.run(command, capture_output=True, text=True, env=ENV, cwd=tmp_path, timeout=600)
    assert run.returncode == 0, run.stdout[-3000:]
