"""Trains on images with the default options, and reports the test split beside its baselines, and the CPU seconds.

`cells` asks where the white cell is in BCCD's blood smears, and whether there are platelets. `pages` asks which of
several named buttons to click on drawn pages, and needs no data.
"""

import argparse
import json
import logging
import resource
import tarfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from pages import NAMES, WORDINGS, draw_page, page_cases
from PIL import Image, ImageFilter

from turnout.engine import Decider
from turnout.heads.cases import Case
from turnout.heads.errors import BadRequest
from turnout.training.calibrating.findings import summary
from turnout.training.cases.truth import read_labelled
from turnout.training.fitting.recipe import Recipe
from turnout.training.judging.report import as_lines
from turnout.training.train import train

CELL_QUESTIONS = {
    "white_cell": {"type": "box", "instructions": "the white blood cell"},
    "platelets": {"type": "noul", "instructions": "Are there platelets?"},
}
SMEAR_WIDTH, SMEAR_HEIGHT = 640, 480
TRAINING_PAGES, TEST_PAGES, PAGES_ASKED_FOR_ALL = 120, 40, 20

Json = dict[str, Any]


def smear_cases(folder: Path, *splits: str) -> Iterator[Json]:
    """A smear with no white cell, or with several, is asked only about its platelets."""
    for split in splits:
        for row in map(json.loads, (folder / f"{split}.jsonl").read_text().splitlines()):
            labels: Json = {"platelets": any(thing["name"] == "Platelets" for thing in row["objects"])}
            match [thing for thing in row["objects"] if thing["name"] == "WBC"]:
                case [cell]:
                    labels["white_cell"] = {
                        "top": cell["ymin"] / SMEAR_HEIGHT,
                        "bottom": cell["ymax"] / SMEAR_HEIGHT,
                        "left": cell["xmin"] / SMEAR_WIDTH,
                        "right": cell["xmax"] / SMEAR_WIDTH,
                    }
            image = {"path": row["image"]}
            yield {"id": row["image"], "state": "", "images": [image], "questions": CELL_QUESTIONS, "labels": labels}


def written(path: Path, cases: Sequence[Json]) -> list[Case]:
    path.write_text("".join(json.dumps(case) + "\n" for case in cases))
    return read_labelled([path])


def foreign_images(own: Image.Image, folder: Path) -> dict[str, Image.Image]:
    random = np.random.default_rng(0)
    pixels = np.array(own)
    page_cases(folder, "foreign", 1)
    return {
        "noise": Image.fromarray(random.integers(0, 256, pixels.shape, np.uint8)),
        "a blank of its mean colour": own.resize((1, 1)).resize(own.size),
        "its own pixels, shuffled": Image.fromarray(random.permutation(pixels.reshape(-1, 3)).reshape(pixels.shape)),
        "its own image, badly blurred": own.filter(ImageFilter.GaussianBlur(12)),
        "a fractal": Image.effect_mandelbrot(own.size, (-2, -1.2, 1, 1.2), 60).convert("RGB"),
        "a drawn page": Image.open(folder / "foreign-0.png"),
    }


def report_foreign_input(decider_folder: Path, case: Case, folder: Path) -> None:
    questions = {name: question.model_dump() for name, question in case.questions.items()}
    with Decider(decider_folder) as decider:
        for name, image in foreign_images(case.images[0].decode().pixels, folder).items():
            answers = decider.decide("", questions, images=[image])["answers"]
            print(f"{name}: {', '.join(answer.get('x_reason', 'accepted') for answer in answers.values())}")
        try:
            unknown = {"q": {"type": "box", "instructions": "Click the Archive button"}}
            answer = decider.decide("", unknown, images=case.images)["answers"]["q"]
            print(f"a target that no case named: {answer.get('x_reason', 'accepted')}")
        except BadRequest:
            print("a target that no case named: refused")


def report_absent_buttons(decider_folder: Path) -> None:
    """Each of some new pages is asked for every name, whether or not it has that button."""
    rng, accepted = Random("absent"), []
    questions = {name: {"type": "box", "instructions": WORDINGS[0].format(name)} for name in NAMES}
    with Decider(decider_folder) as decider:
        for _ in range(PAGES_ASKED_FOR_ALL):
            page, boxes = draw_page(rng)
            answers = decider.decide("", questions, images=[page])["answers"]
            accepted += [answer["x_accept"] for name, answer in answers.items() if name not in boxes]
    print(f"Asked for a button that the page lacks, it accepted {sum(accepted)} of {len(accepted)} answers.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["cells", "pages"])
    parser.add_argument("--data", type=Path, help="for cells: the folder that has bccd/bccd.tar.gz")
    parser.add_argument("--output", type=Path, required=True, help="the folder for the cases and the decider")
    args = parser.parse_args()
    logging.getLogger("turnout").addHandler(logging.StreamHandler())
    logging.getLogger("turnout").setLevel(logging.INFO)

    folder = args.output
    folder.mkdir(parents=True, exist_ok=True)
    if args.task == "cells":
        if not args.data:
            parser.error("cells needs --data")
        with tarfile.open(args.data / "bccd" / "bccd.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        to_learn, to_test = list(smear_cases(folder, "train", "val")), list(smear_cases(folder, "test"))
    else:
        to_learn, to_test = page_cases(folder, "train", TRAINING_PAGES), page_cases(folder, "test", TEST_PAGES)

    started, cpu_started = time.perf_counter(), time.process_time()
    cases, test = written(folder / "cases.jsonl", to_learn), written(folder / "test-cases.jsonl", to_test)
    result = train(cases, folder / "decider", Recipe(), test, overwrite=True, files=[folder / "cases.jsonl"])
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(*as_lines([result]), *summary(result["thresholds"], result), sep="\n")
    print(f"Training and testing took {seconds:.0f} s, {cpu_seconds:.0f} CPU s, and at most {peak_gb:.1f} GB.")
    report_foreign_input(folder / "decider", test[0], folder)
    if args.task == "pages":
        report_absent_buttons(folder / "decider")


if __name__ == "__main__":
    main()
