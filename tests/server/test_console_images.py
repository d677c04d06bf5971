"""Images and boxes in the console, in headless Chromium."""

import pytest
from browsers import browser_page
from consoles import OPERATOR_KEY, console_of, query
from image_files import in_base64, saved, sideways
from playwright.sync_api import expect
from running import until
from tiny_vision import picture
from upstreams import answering, scripted

from turnout.heads.questions import Edges

pytestmark = pytest.mark.browser
UPRIGHT = picture(0, 200, 300)
WHERE = {"where": {"type": "box", "instructions": "the order"}}
THEIRS = {"top": 0.1, "bottom": 0.4, "left": 0.2, "right": 0.9}

HAND_OVER_A_FILE = """([kind, base64]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0))], `${kind}.png`));
  const given = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
  document.body.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, given));
}"""


def drawn_edges(page, colour):
    """Where an outline is on the screen, as fractions of its image."""
    expect(page.locator(".frame img")).not_to_have_js_property("naturalWidth", 0)
    image, outline = page.locator(".frame img").bounding_box(), page.locator(f".outline.{colour}").bounding_box()
    assert image["height"] / image["width"] == pytest.approx(UPRIGHT.height / UPRIGHT.width, abs=0.01)
    top, left = (outline["y"] - image["y"]) / image["height"], (outline["x"] - image["x"]) / image["width"]
    edges = Edges(top, top + outline["height"] / image["height"], left, left + outline["width"] / image["width"])
    return pytest.approx(edges.as_json(), abs=0.02)


def test_an_operator_draws_the_true_box_and_tries_other_images(box_decider, tmp_path):
    photo, path = sideways(UPRIGHT, "TIFF"), tmp_path / "db"  # No browser could show this file itself.
    ours = box_decider.decide("see A", WHERE, assets={"A": photo})["answers"]["where"]["box"]
    with (
        scripted(200, answering(where={"type": "box", "box": THEIRS})) as (upstream, _),
        console_of(box_decider, upstream=upstream, record=path) as console,
        browser_page(console.url) as page,
    ):
        asked = {
            "model": "jev-latest",
            "state": "see A",
            "questions": WHERE,
            "assets": {"A": in_base64(saved(UPRIGHT, "TIFF"))},
        }
        console.post("/v1/systemone", json=asked).raise_for_status()
        until(lambda: query(path, "SELECT count(answers) FROM requests") == [(1,)])
        console.read("overview")
        page.goto(f"{console.url}/#requests")
        page.get_by_label("Key", exact=True).fill(OPERATOR_KEY)
        page.get_by_role("button", name="Use this key").click()
        assert (drawn_edges(page, "good"), drawn_edges(page, "other")) == (ours, THEIRS)

        image = page.locator(".frame img").bounding_box()
        page.mouse.move(image["x"] + 0.75 * image["width"], image["y"] + 0.5 * image["height"])
        page.mouse.down()
        page.mouse.move(image["x"] - 30, image["y"] + 0.25 * image["height"])  # Backwards, and past the edge.
        page.mouse.up()
        expect(page.get_by_text("Stored as true")).to_be_visible()
        [(label,)] = query(path, "SELECT label FROM outcomes")
        assert Edges.from_text(label) == pytest.approx((0.25, 0.5, 0, 0.75), abs=0.01)
        assert drawn_edges(page, "warn") == Edges.from_text(label).as_json()

        page.get_by_role("button", name="Try in the playground").click()
        page.get_by_role("button", name="Decide").click()
        assert drawn_edges(page, "good") == ours

        for kind in ("paste", "drop"):
            page.evaluate(HAND_OVER_A_FILE, [kind, in_base64(saved(UPRIGHT))])
            expect(page.get_by_text(f"{kind}.png")).to_be_visible()
        page.locator("input[type=file]").set_input_files(
            {"name": "phone.tiff", "mimeType": "image/tiff", "buffer": photo}
        )
        expect(page.get_by_text("phone.tiff")).to_be_visible()
        for _ in range(3):
            page.get_by_role("button", name="Remove", exact=True).first.click()
        page.get_by_role("button", name="Decide").click()
        assert (
            drawn_edges(page, "good") == box_decider.decide("see A", WHERE, images=[UPRIGHT])["answers"]["where"]["box"]
        )
