"""Training on images, from cases to a served decider, on tiny towers with random weights."""

import base64
import json
import random
import shutil

import httpx
import numpy as np
import pytest
import tiny_vision
import torch
from PIL import Image, ImageDraw
from running import serving

from turnout.engine import Decider
from turnout.engine.checking.report import Status
from turnout.engine.checking.run import check
from turnout.engine.patches.tower import PatchTower
from turnout.heads.cases import Case
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.errors import BadRequest, LoadError, TurnoutError
from turnout.heads.formats.patches import SquareImages
from turnout.heads.images.forms import read_asset
from turnout.heads.questions import Edges, Request, parse
from turnout.training.calibrate import calibrate
from turnout.training.cases.truth import read_labelled
from turnout.training.deciding.answer_columns import AnsweredTable
from turnout.training.deciding.asking import UnansweredTable
from turnout.training.fitting.recipe import Recipe
from turnout.training.importing.readers.table import FileOptions
from turnout.training.judging.evaluate import evaluate
from turnout.training.judging.remote import Remote
from turnout.training.patches import store
from turnout.training.reviewing.review import review
from turnout.training.train import train

SIDE = 64
WORDINGS = ("the {} square", "click {}")
HAS_DOT = {"type": "noul", "instructions": "Is there a white dot?"}
ROUTE = {"type": "choice", "instructions": "Where to?", "criteria": dict.fromkeys(["bin", "desk", "shelf"])}
PLAIN = {"device": "cpu", "dtype": "float32"}


def scene(seed):
    """A red and a blue square in opposite halves, and perhaps a white dot. The route rests on the state's words too."""
    rng = random.Random(seed)
    image = Image.fromarray(np.random.default_rng(seed).integers(40, 70, (SIDE, SIDE, 3), np.uint8))
    pen, boxes = ImageDraw.Draw(image), {}
    for colour, half in zip(("red", "blue"), rng.sample([0, 32], 2), strict=True):
        top, left, side = rng.randint(0, 28), half + rng.randint(0, 8), rng.randint(18, 24)
        pen.rectangle((left, top, left + side - 1, top + side - 1), colour)
        boxes[colour] = Edges(*(edge / SIDE for edge in (top, top + side, left, left + side))).as_json()
    if has_dot := rng.random() < 0.5:
        pen.rectangle((left := 8 * rng.randint(0, 7), 56, left + 7, 63), "white")
    colour, note = rng.choice(sorted(boxes)), rng.choice(["keep it", "keep it", "throw it away"])
    case = {
        "id": seed,
        "state": note,
        "questions": {"where": where(rng.choice(WORDINGS).format(colour)), "dot": HAS_DOT, "route": ROUTE},
        "labels": {
            "where": boxes[colour],
            "dot": has_dot,
            "route": "bin" if "throw" in note else "desk" if has_dot else "shelf",
        },
    }
    return image, boxes, case


def where(instructions):
    return {"type": "box", "instructions": instructions}


def write_cases(path, seeds, **fields):
    lines = []
    for image, _, case in map(scene, seeds):
        image.save(path.with_name(name := f"{case['id']}.png"))
        lines.append(json.dumps(case | {"images": [{"path": name}]} | fields))
    path.write_text("\n".join(lines))
    return path


def train_on(file, output, **options):
    return train(read_labelled([file]), output, Recipe(**PLAIN | options), files=[file])


@pytest.fixture(scope="module")
def trained(vision_folder_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("patches")
    options = {"base": str(vision_folder_of("qwen")), "image_size": 128, "epochs": 6, "max_error": 0.3}
    result = train_on(write_cases(folder / "cases.jsonl", range(120)), folder / "mine", **options)
    return folder / "mine", result


@pytest.fixture(scope="module")
def decider(trained):
    with Decider(trained[0], **PLAIN) as loaded:
        yield loaded


def ask(decider, image, state="keep it", **questions):
    return decider.decide(state, questions, images=[image])["answers"]


@pytest.mark.parametrize(("kind", "size"), [("qwen", 96), ("smolvlm", 32), ("smolvlm", 64)])
def test_patches_are_stock_transformers_hidden_states_in_the_images_own_order(vision_folder_of, kind, size):
    folder, image = vision_folder_of(kind), tiny_vision.picture(0, size, size)
    tower = PatchTower(recognise(folder).base, torch.device("cpu"), torch.float32, depth=1)
    squares = SquareImages(tower.tower.layout, size)
    ours = squares.joined(tower.vectors(squares.segments(read_asset(image, "image"))))
    stock, along = tiny_vision.stock(folder).model, squares.patches_along
    if kind == "qwen":
        inputs = tiny_vision.stock_inputs(folder, [image])
        states = stock.visual(inputs["pixel_values"], inputs["image_grid_thw"], output_hidden_states=True).hidden_states
        places = [(r // 2 * along // 2 + c // 2) * 4 + r % 2 * 2 + c % 2 for r in range(along) for c in range(along)]
    else:
        tiles = tiny_vision.stock_inputs(folder, [image], longest_edge=size)["pixel_values"][0]
        states = stock.vision_model(tiles, output_hidden_states=True).hidden_states
        places = [(r // 8 * along // 8 + c // 8) * 64 + r % 8 * 8 + c % 8 for r in range(along) for c in range(along)]
    torch.testing.assert_close(ours.flatten(0, 1), states[1].flatten(0, -2)[places], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["qwen", "smolvlm"])
def test_check_holds_the_tower_to_stock_transformers(trained, stored, family, monkeypatch):
    def status_of_tower():
        report = check(str(trained[0] if family == "qwen" else stored / "v5/patches"), **PLAIN)
        return next(finding.status for finding in report.findings if finding.name == "Tower")

    assert status_of_tower() is Status.PASSED
    joined = SquareImages.joined
    monkeypatch.setattr(SquareImages, "joined", lambda *arguments: joined(*arguments).transpose(0, 1))
    assert status_of_tower() is Status.FAILED


def test_every_type_is_learned_far_beyond_its_baselines(trained):
    slices = trained[1]["slices"]
    assert slices["question where"]["mean_iou"] > 0.6 > 0.2 > slices["question where"]["usual_box_iou"]
    assert slices["question dot"]["accuracy"] > 0.8 > 0.7 > slices["question dot"]["ngrams"]
    assert slices["question route"]["accuracy"] > 0.85 > 0.8 > slices["question route"]["ngrams"]


def test_the_question_chooses_the_box_and_one_pass_answers_all(decider):
    overlaps, passes = [], decider.statistics().passes
    for image, boxes, _ in map(scene, range(500, 510)):
        answers = ask(decider, image, red=where("click red"), blue=where("the blue square"), dot=HAS_DOT)
        overlaps += [Edges(**answers[colour]["box"]).overlap(Edges(**box)) for colour, box in boxes.items()]
    assert np.mean(np.array(overlaps) >= 0.5) >= 0.9
    assert decider.statistics().passes - passes == 10


def test_a_server_keeps_the_promise_on_new_cases(decider, tmp_path):
    cases = read_labelled([write_cases(tmp_path / "new.jsonl", range(600, 630))])
    reference, asked = "<image:5f2b>", {"dot": HAS_DOT}
    asset = {"format": "png", "data_base64": base64.b64encode((tmp_path / "600.png").read_bytes()).decode()}
    with serving(decider) as url:
        slices = evaluate(Remote(url, None), cases)["slices"]
        body = {"model": "mine", "state": f"keep it {reference}", "assets": {reference: asset}, "questions": asked}
        reply = httpx.post(f"{url}/v1/systemone", json=body, trust_env=False).json()
    for name in ("where", "dot", "route"):
        assert slices[f"question {name}"]["accepted"] > 0.6 > 0.3 > slices[f"question {name}"]["accepted_error"]
    assert reply["answers"] == ask(decider, tmp_path / "600.png", **asked)


def test_a_foreign_image_is_not_accepted_even_if_it_has_the_usual_colours(decider, trained):
    image = scene(700)[0]
    assert ask(decider, image, dot=HAS_DOT)["dot"]["x_accept"]
    pixels = np.random.default_rng(0).permutation(np.array(image).reshape(-1, 3))
    shuffled = Image.fromarray(pixels.reshape(SIDE, SIDE, 3))
    with Decider(trained[0], calibrated=False, **PLAIN) as by_tower_alone:
        for foreign in (shuffled, Image.new("RGB", (SIDE, SIDE), "white"), tiny_vision.picture(0)):
            assert ask(decider, foreign, dot=HAS_DOT)["dot"]["x_reason"] == "unfamiliar_state"
            assert ask(by_tower_alone, foreign, dot=HAS_DOT)["dot"]["x_reason"] == "unfamiliar_state"


def test_a_box_around_something_that_is_not_there_is_seldom_accepted(decider):
    accepted = []
    for image, boxes, _ in map(scene, range(520, 540)):
        top, bottom, left, right = (round(SIDE * edge) for edge in boxes["red"].values())
        image.paste("blue", (left, top, right, bottom))
        accepted.append(ask(decider, image, red=where("click red"))["red"]["x_accept"])
    assert np.mean(accepted) <= 0.25


def test_an_image_that_cannot_be_encoded_fails_alone(decider, tmp_path):
    """The file is gone by the time that the engine wants its pixels."""
    requests = []
    for seed in (710, 711, 712):
        scene(seed)[0].save(path := tmp_path / f"{seed}.png")
        requests.append(parse(Request, {"state": "", "images": [path], "questions": {"dot": HAS_DOT}}))
    assert requests[1].images[0].digest
    (tmp_path / "711.png").unlink()
    assert [isinstance(outcome, BadRequest) for outcome in decider.outcomes(requests)] == [False, True, False]
    assert decider.engine.health().ok


def test_calibrating_it_again_keeps_its_boxes_and_its_guard(decider, trained, tmp_path):
    cases = read_labelled([write_cases(tmp_path / "new.jsonl", [0, *range(720, 745)])])
    lines = calibrate(str(trained[0]), cases, tmp_path / "again", 0.4, overwrite=False, **PLAIN)
    assert any("Left out 1 cases that it was trained on" in line for line in lines)
    image, questions = scene(700)[0], {"where": where("click red"), "dot": HAS_DOT}
    with Decider(tmp_path / "again", **PLAIN) as again:
        answers = ask(again, image, **questions)
        assert answers["dot"]["x_accept"]
        assert ask(again, tiny_vision.picture(0), **questions)["dot"]["x_reason"] == "unfamiliar_state"
    assert answers["where"]["box"] == ask(decider, image, **questions)["where"]["box"]


def test_what_it_cannot_answer_is_refused(decider):
    image, new_option = scene(0)[0], ROUTE | {"criteria": ROUTE["criteria"] | {"post": None}}
    for images, question, message in [
        ([], HAS_DOT, "this question has none"),
        ([], where("click red"), "box questions need an image"),
        ([image, image], HAS_DOT, "this question has 2"),
        ([image], where("click green"), "not trained on"),
        ([image], new_option, "one of its options"),
    ]:
        with pytest.raises(BadRequest, match=message):
            decider.decide("", {"q": question}, images=images)


def test_decide_answers_a_table_of_images_and_says_which_is_missing(decider, trained, tmp_path):
    image, boxes, _ = scene(800)
    image.save(tmp_path / "a.png")
    (tmp_path / "t.csv").write_text("photo\na.png\ngone.png\n")
    (tmp_path / "q.json").write_text(json.dumps({"red": where("click red")}))
    table = UnansweredTable(tmp_path / "t.csv", str(trained[0]), (), tmp_path / "q.json", FileOptions())
    AnsweredTable(table, tmp_path / "out.csv", overwrite=False).write(decider)
    header, found, missing = (line.split('","') for line in (tmp_path / "out.csv").read_text().splitlines())
    assert header[1:6] == ["red_top", "red_bottom", "red_left", "red_right", "red_probability"]
    assert Edges(*map(float, found[1:5])).overlap(Edges(**boxes["red"])) > 0.5
    assert "gone.png: there is no such file" in missing[-1]


def test_review_lists_a_wrong_box_with_its_image(trained, tmp_path):
    (case,) = read_labelled([write_cases(tmp_path / "new.jsonl", [900])])
    wrong = case.model_copy(update={"labels": case.labels | {"where": Edges(0.9, 1, 0.9, 1).as_json()}})
    (entry,), _ = review(str(trained[0]), [wrong], to_label=0, **PLAIN)
    assert Edges(**json.loads(entry.answers["answer"])).overlap(Edges(**case.labels["where"])) > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": "match"}, "which a match head would not see"),
        ({"head": "labels", "base": "qwen"}, "which a labels head would not see"),
        ({"base": "dense"}, "cannot read them: it has no vision tower"),
        ({"base": "qwen", "image_size": 100}, "a multiple of 32"),
    ],
)
def test_no_way_of_training_ignores_the_images(trained, vision_folder_of, dense, tmp_path, options, message):
    bases = {"qwen": str(vision_folder_of("qwen")), "dense": str(dense), None: None}
    with pytest.raises(TurnoutError, match=message):
        train_on(
            trained[0].with_name("cases.jsonl"), tmp_path / "out", **options | {"base": bases[options.get("base")]}
        )


def test_it_does_not_start_without_its_tower_or_with_a_damaged_head(trained, tmp_path):
    with pytest.raises(LoadError, match="cannot go with --vision off"):
        Decider(trained[0], vision="off", **PLAIN)
    copy = shutil.copytree(trained[0], tmp_path / "copy")
    (copy / "head.safetensors").write_bytes(b"cut")
    with pytest.raises(LoadError, match="Cannot load"):
        Decider(copy, **PLAIN)


def test_an_interrupted_run_encodes_no_image_twice_and_a_later_one_goes_on(vision_folder_of, tmp_path, monkeypatch):
    file = write_cases(tmp_path / "cases.jsonl", range(10), state="")
    options = {"base": str(vision_folder_of("smolvlm")), "image_size": 64, "epochs": 1}
    monkeypatch.setattr(store, "SAMPLED_PATCHES", 4 * 16**2)
    train_on(file, tmp_path / "straight", **options)
    encoded, real = [], PatchTower.vectors

    def failing_once(tower, segments):
        encoded.append(segments[0].key)
        if len(encoded) == 5:
            raise KeyboardInterrupt
        return real(tower, segments)

    monkeypatch.setattr(PatchTower, "vectors", failing_once)
    with pytest.raises(KeyboardInterrupt):
        train_on(file, tmp_path / "resumed", **options)
    train_on(file, tmp_path / "resumed", **options)
    assert encoded[4] == encoded[5]
    assert recognise(tmp_path / "resumed").digest == recognise(tmp_path / "straight").digest

    more = write_cases(tmp_path / "more.jsonl", range(10, 14))
    assert train_on(more, tmp_path / "later", start_from=str(tmp_path / "resumed"), epochs=1)["cases"] == 14
    with Decider(tmp_path / "later", **PLAIN) as later:
        assert later.default.format.head.image_size == 64


def test_a_score_and_no_option_are_learned_from_images_in_memory(vision_folder_of, tmp_path):
    questions = {
        "light": {"type": "score", "instructions": "How light?", "criteria": ["dark", "dim", "bright"]},
        "tint": {"type": "choice", "instructions": "Which tint?", "criteria": {"red": None, "blue": None}},
    }

    def tinted(seed):
        level, tint = seed % 3, ("red", "blue", None)[seed // 3 % 3]
        colour = 30 + 70 * level + 60 * np.array([tint == "red", 0, tint == "blue"])
        image = Image.fromarray(np.random.default_rng(seed).normal(colour, 4, (32, 32, 3)).astype(np.uint8))
        fields = {"state": "", "images": [image], "questions": questions, "labels": {"light": level, "tint": tint}}
        return parse(Case, {"id": seed} | fields)

    recipe = Recipe(base=str(vision_folder_of("smolvlm")), epochs=25, **PLAIN)
    result = train(list(map(tinted, range(27))), tmp_path / "out", recipe, test=list(map(tinted, range(27, 36))))
    assert (result["slices"]["all"]["accuracy"], result["slices"]["question tint"]["none_auroc"]) == (1, 1)
