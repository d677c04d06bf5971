"""The console, in headless Chromium."""

import json
import shutil
import subprocess

import pytest
from dialects import QUESTIONS
from playwright.sync_api import expect, sync_playwright
from running import ENV, serving

from turnout.engine import Decider

pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=alert(1)> it's"


def test_it_asks_for_the_key_draws_bars_and_shows_text_as_text(calibrated):
    questions = QUESTIONS | {MARKUP: {"type": "choice", "criteria": {MARKUP: None, "b": None}}}
    with Decider(calibrated, dtype="float32") as decider, serving(decider, "key") as url, sync_playwright() as driver:
        page, fetched, problems = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(), [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(url)
        page.get_by_role("button").click()
        expect(page.get_by_role("alert")).to_contain_text("API key")
        expect(page.locator("#by-question tr")).to_have_count(0)

        page.fill("#key", "key")
        page.locator("#key").blur()
        expect(page.locator("#state")).not_to_have_value("")  # Or the example could arrive during the typing.
        page.fill("#state", MARKUP)
        page.fill("#questions", json.dumps(questions, indent=1))
        page.get_by_role("button").click()
        expect(page.locator("progress")).to_have_count(8)
        expected = decider.decide(MARKUP, questions)["answers"]
        assert page.get_by_label("yes", exact=True).evaluate("bar => bar.value") == pytest.approx(
            expected["sure"]["noul"]
        )
        expect(page.locator("#answers h3").last).to_contain_text(MARKUP)
        expect(page.locator("#by-question tr", has_text="sure")).to_contain_text("100.0% of 1")
        expect(page.locator("#by-question tr", has_text=MARKUP)).to_have_count(1)
        assert page.locator("img").count() == 0

        curl = subprocess.check_output(page.inner_text("#curl"), shell=True, env=ENV | {"TURNOUT_API_KEY": "key"})
        assert json.loads(curl)["answers"] == expected
    assert not problems
    assert all(address.startswith(url) for address in fetched)
