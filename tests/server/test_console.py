"""The console, in headless Chromium."""

import json
import subprocess

import pytest
from browsers import browser_page
from consoles import OPERATOR_KEY, console_of, query, upstream_against
from dialects import QUESTIONS
from faults import paused
from playwright.sync_api import expect
from running import ENV, serving, until
from upstreams import scripted

pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=alert(1)> it's"

# The lowest contrast of any text with what is behind it, as WCAG defines it.
LEAST_CONTRAST = """() => {
  const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((value) => value / 255)
    .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4))
    .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
  return Math.min(...[...document.querySelectorAll("body *")].filter(hasText).map((node) => {
    const ratio = luminance(getComputedStyle(node).color) / luminance(behind(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def give_key(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.get_by_role("button", name="Use this key").click()


def check_is_readable(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate(LEAST_CONTRAST) >= 4.5
    assert page.locator("img").count() == 0


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark")])
def test_an_operator_sees_a_broken_promise_labels_a_request_and_restores_it(local, tmp_path, width, scheme):
    questions = {"sure": QUESTIONS["sure"], MARKUP: {"type": "choice", "criteria": {MARKUP: None, "b" * 80: MARKUP}}}
    options = {"upstream_mode": "fallback", "audit_share": 1, "record": tmp_path / "db"}
    with (
        scripted(200, upstream_against(local)) as (upstream, _),
        console_of(local, upstream=upstream, **options) as console,
        browser_page(console.url, viewport={"width": width, "height": 800}, color_scheme=scheme) as page,
    ):
        until(lambda: console.ask(f"new intent {MARKUP}", questions)["sure"]["x_source"] == "upstream")
        console.read("overview")
        page.goto(console.url)
        card = page.get_by_role("article", name="sure")
        expect(card).to_contain_text("Sent back upstream")
        expect(page.get_by_role("heading", name=f"“{MARKUP}” holds back the most")).to_be_visible()
        expect(page.get_by_role("figure")).to_have_count(3)
        check_is_readable(page)

        card.get_by_role("link", name="Label a fair sample").click()
        expect(page.get_by_role("alert")).to_contain_text("operator's key")
        give_key(page, OPERATOR_KEY)
        expect(page.locator(".state")).to_have_text(f"new intent {MARKUP}")
        page.keyboard.press("2")
        expect(page.locator(".list")).to_contain_text("✓ false")
        page.keyboard.press("k")
        expect(page.get_by_role("button", pressed=True)).to_have_text("2 no")
        check_is_readable(page)
        page.goto(f"{console.url}/#requests?view=deferred")
        page.get_by_label("Question", exact=True).select_option(MARKUP)
        expect(page.get_by_role("button", name="none of these")).to_be_visible()
        page.keyboard.press("0")
        expect(page.locator(".list")).to_contain_text("✓ none of these")
        check_is_readable(page)
        stored = query(tmp_path / "db", "SELECT question, label, source FROM outcomes ORDER BY time")
        assert stored == [("sure", "false", "sample"), (MARKUP, None, "picked")]

        page.get_by_role("button", name="Try in the playground").click()
        page.get_by_role("button", name="Decide").click()
        expect(page.get_by_role("article", name=MARKUP)).to_contain_text("Not accepted")
        check_is_readable(page)

        page.get_by_role("link", name="Overview").click()
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Restore").click()
        expect(card).not_to_contain_text("Sent back upstream")
        assert console.ask("the order", questions)["sure"]["x_source"] == "local"


def test_the_playground_needs_no_json_and_keeps_its_work_over_a_reload(local):
    with serving(local, "key") as url, browser_page(url, color_scheme="dark") as page:
        page.goto(url)
        give_key(page, "wrong")
        expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
        give_key(page, "key")
        expect(page.get_by_role("heading", name="This server records nothing")).to_be_visible()

        page.get_by_role("link", name="Playground").click()
        page.get_by_label("State").fill(MARKUP)
        page.get_by_role("button", name="Add a question").click()
        added = page.locator("fieldset").last
        added.get_by_label("Name").fill("team")
        added.get_by_label("Type", exact=True).select_option("score")
        added.get_by_label("Level 0").fill("calm")
        added.get_by_label("Level 1").fill("it's angry")
        page.get_by_role("button", name="Decide").click()
        expect(page.get_by_role("alert")).to_have_text("Two questions are named “team”.")
        check_is_readable(page)
        added.get_by_label("Name").fill("mood")

        page.reload()
        with paused(local.engine):
            page.get_by_role("button", name="Decide").click()
            expect(page.get_by_role("button", name="Deciding…")).to_be_disabled()
        page.get_by_role("button", name="Decide", exact=True).click()
        expect(page.get_by_role("article")).to_have_count(3)
        expected = local.decide(MARKUP, {"mood": {"type": "score", "criteria": ["calm", "it's angry"]}})["answers"]
        expect(page.get_by_role("article", name="mood")).to_contain_text(
            f"{expected['mood']['probabilities']['1']:.1%}"
        )

        command = page.locator("#curl").text_content()
        answers = json.loads(subprocess.check_output(command, shell=True, env=ENV | {"TURNOUT_API_KEY": "key"}))
        assert answers["answers"]["mood"]["score"] == pytest.approx(expected["mood"]["score"], abs=1e-4)
