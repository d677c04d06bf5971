"""The first request that a user is offered is one that the decider answers."""

import json
import subprocess

import httpx
import pytest
from browsers import browser_page
from playwright.sync_api import expect
from running import ENV, serving
from tiny_vision import picture

from turnout.engine import Decider
from turnout.heads.cases import Case
from turnout.heads.questions import parse
from turnout.server.console.example import example_request
from turnout.server.console.readiness import REASONS
from turnout.server.dialects.typesafe import EXAMPLE
from turnout.server.options import ServerOptions
from turnout.server.process import invitation, rehearse
from turnout.training.fitting.recipe import Recipe
from turnout.training.train import train

TEAMS = ["billing", "shipping"]
QUESTIONS = {
    "team": {"type": "choice", "instructions": {"ask": "which team"}, "criteria": dict.fromkeys(TEAMS)},
    "it's late": {"type": "noul", "instructions": "$(late) `é`"},
}


@pytest.fixture(scope="module")
def trained(dense, tmp_path_factory):
    def case(number):
        team = TEAMS[number % 2]
        labels = {"team": team, "it's late": team == "shipping"}
        return parse(Case, {"id": number, "state": f"{number} {team}", "questions": QUESTIONS, "labels": labels})

    folder = tmp_path_factory.mktemp("example") / "mine"
    train([case(number) for number in range(100)], folder, Recipe(base=str(dense), frozen=True, device="cpu"))
    with Decider(folder, device="cpu") as loaded:
        yield loaded


def reply_to_the_startup_curl(decider):
    with serving(decider, "key") as url:
        text = invitation(url, ServerOptions(keys=("key",)), example_request(decider.default, max_questions=1))
        printed = subprocess.check_output(text.splitlines()[-1], shell=True, env=ENV | {"TURNOUT_API_KEY": "key"})
    return json.loads(printed)


def test_the_startup_curl_is_answered(decider, trained):
    assert list(reply_to_the_startup_curl(decider)["answers"]) == list(EXAMPLE["questions"])
    assert list(reply_to_the_startup_curl(trained)["answers"]) == ["it's late"]


def test_a_decider_that_needs_an_image_is_offered_one(vision_folder_of, tmp_path):
    asked = {"state": "a parcel", "questions": {"late": QUESTIONS["it's late"]}}
    cases = [
        parse(Case, asked | {"id": seed, "images": [picture(seed, 32, 32)], "labels": {"late": seed % 2 == 0}})
        for seed in range(30)
    ]
    recipe = Recipe(base=str(vision_folder_of("qwen")), image_size=64, epochs=1, device="cpu", dtype="float32")
    train(cases, tmp_path / "mine", recipe)
    with Decider(tmp_path / "mine", device="cpu", dtype="float32") as decider, serving(decider) as url:
        example = httpx.get(f"{url}/v1/example", trust_env=False).json()
        bodies = [example, example | {"images": []}]
        statuses = [httpx.post(f"{url}/v1/systemone", json=each, trust_env=False).status_code for each in bodies]
    assert statuses == [200, 400]


def test_after_a_rehearsal_no_caller_waits_for_the_options_to_be_encoded(trained):
    def tokens_computed_for(state, decider):
        before = decider.statistics().tokens
        decider.decide(state, {"team": QUESTIONS["team"]})
        return decider.statistics().tokens - before

    folder = trained.default.checkpoint.source.path
    with Decider(folder, device="cpu") as rehearsed, Decider(folder, device="cpu") as unrehearsed:
        rehearse(rehearsed)
        first, later = (tokens_computed_for(state, rehearsed) for state in ("billing", "shipping"))
        assert first == later < tokens_computed_for("billing", unrehearsed)


def test_an_earlier_releases_decider_is_not_offered_questions_that_it_would_refuse(stored):
    with Decider(stored / "v2/trained", device="cpu") as old:
        assert example_request(old.default, max_questions=1)["questions"] == {}
        assert reply_to_the_startup_curl(old)["models"][0]["name"] == "trained"


def test_a_deciders_own_questions_are_shown_only_with_the_key(trained):
    with serving(trained, "key") as url, httpx.Client(base_url=url, trust_env=False) as client:
        assert client.get("/v1/example").status_code == 401
        assert not any("which team" in client.get(path).text for path in ("/", "/openapi.json"))
        client.headers["authorization"] = "Bearer key"
        example = client.get("/v1/example").json()
        assert client.post("/v1/systemone", json=example).json()["answers"].keys() == QUESTIONS.keys()
        assert client.post("/v1/systemone", json=EXAMPLE).status_code == 400


@pytest.mark.browser
def test_the_playground_starts_from_them_and_says_why_an_answer_is_not_accepted(trained):
    with serving(trained) as url, browser_page(url) as page:
        page.goto(f"{url}/#playground")
        page.get_by_label("State").fill("7 shipping")
        page.get_by_role("button", name="Decide").click()
        expect(page.get_by_role("article")).to_have_count(len(QUESTIONS))
        reason = trained.decide("7 shipping", QUESTIONS)["answers"]["team"]["x_reason"]
        expect(page.get_by_role("article", name="team")).to_contain_text(f"Not accepted: {REASONS[reason]}")
