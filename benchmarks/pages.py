"""Drawn web pages with named buttons, as cases that ask which one to click."""

import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT = 800, 600
ROWS, COLUMNS = 8, 4  # Each thing on a page has a cell of this grid to itself.
NAMES = ("Save", "Cancel", "Delete", "Submit", "Next", "Back", "Search", "Upload", "Sign in", "Help", "Print", "Share")
WORDINGS = ("Click the {} button", "click {}", "Press {}.", 'The button labelled "{}"', "Where is {}?")
PROSE = "your order account will be sent to the address on file when payment has been made by card".split()
CASES_PER_PAGE = 3


def draw_page(rng: random.Random) -> tuple[Image.Image, dict[str, dict[str, float]]]:
    """The page, and the box of each of its four to six buttons. A button's looks say nothing of its name."""
    page = Image.new("RGB", (WIDTH, HEIGHT), tuple(rng.randint(225, 255) for _ in "rgb"))
    pen, boxes = ImageDraw.Draw(page), {}
    cell_width, cell_height = WIDTH // COLUMNS, HEIGHT // ROWS
    corners = [(column * cell_width, row * cell_height) for row in range(ROWS) for column in range(COLUMNS)]
    rng.shuffle(corners)
    for name in rng.sample(NAMES, rng.randint(4, 6)):
        font = ImageFont.load_default(rng.randint(18, 24))
        width, height = round(font.getlength(name)) + rng.randint(24, 60), rng.randint(34, 52)
        x, y = corners.pop()
        x, y = x + rng.randint(2, cell_width - width - 2), y + rng.randint(2, cell_height - height - 2)
        is_dark = rng.random() < 0.5
        fill = tuple(rng.randint(20, 130) if is_dark else rng.randint(185, 235) for _ in "rgb")
        pen.rounded_rectangle((x, y, x + width, y + height), rng.randint(0, 12), fill, outline="grey")
        pen.text((x + width / 2, y + height / 2), name, "white" if is_dark else "black", font, anchor="mm")
        boxes[name] = {
            "top": y / HEIGHT,
            "bottom": (y + height) / HEIGHT,
            "left": x / WIDTH,
            "right": (x + width) / WIDTH,
        }
    for x, y in corners[: rng.randint(5, 12)]:
        lines = "\n".join(" ".join(rng.sample(PROSE, 3)) for _ in range(rng.randint(1, 3)))
        pen.text((x + 6, y + 6), lines, "dimgrey", ImageFont.load_default(rng.randint(14, 18)))
    return page, boxes


def page_cases(folder: Path, part: str, pages: int) -> list[dict[str, Any]]:
    """Writes the pages into `folder`. `part` names them, and seeds them."""
    rng, cases = random.Random(part), []
    for number in range(pages):
        page, boxes = draw_page(rng)
        page.save(folder / f"{part}-{number}.png")
        for name in rng.sample(sorted(boxes), CASES_PER_PAGE):
            question = {"type": "box", "instructions": rng.choice(WORDINGS).format(name)}
            cases.append(
                {
                    "id": f"{part}-{number}-{name}",
                    "state": "",
                    "images": [{"path": f"{part}-{number}.png"}],
                    "questions": {"click": question},
                    "labels": {"click": boxes[name]},
                }
            )
    return cases
