"""Published deciders' image prompts and d3's box, against stock transformers on each whole prompt."""

from functools import partial

import checkpoints
import numpy as np
import oracles
import pytest
import tiny_vision
import torch
from oracles import IMAGE
from published import QUESTIONS, WRITERS, assert_answers, loaded
from tiny_vision import picture

from turnout.heads.errors import BadRequest
from turnout.heads.published.d3_box import read_box
from turnout.heads.questions import Box

PLAIN = {name: QUESTIONS[name] for name in ("noul", "choice")}
NOUL = {"noul": QUESTIONS["noul"]}
FIRST, SECOND, THIRD = picture(0), picture(1), picture(2, 60, 130)  # Only their pixels tell the first two apart.
BOX = {"type": "box", "instructions": "the mug"}


@pytest.mark.parametrize("layout", ["merged", "vllm"])
def test_jev_sees_an_image_where_the_state_refers_to_it(tmp_path, layout, device):
    plain = partial(oracles.jev, *checkpoints.jev(tmp_path, layout))
    tiny_vision.save_processor(tmp_path)

    def check(request, shown_state, images):
        def oracle(asked):
            return {name: plain(shown_state, question, images) for name, question in asked["questions"].items()}

        assert_answers(decider, oracle, request)

    with loaded(tmp_path, device) as decider:
        state = ["Before: ", {"image": "@a"}, {"after": "@b"}, {"type": "image_url", "image_url": {"url": "@a"}}]
        request = {"state": state, "questions": PLAIN, "assets": {"@a": FIRST, "@b": THIRD}}
        check(request, f'Before: {IMAGE}{{"after": "{IMAGE}"}}{IMAGE}', [FIRST, THIRD, FIRST])
        for image in (FIRST, SECOND):
            check({"state": "late", "questions": NOUL, "images": [image]}, f"{IMAGE}late", [image])
        with pytest.raises(BadRequest, match=r"9 images.*at most 8"):
            decider.decide("@a " * 9, NOUL, assets={"@a": FIRST})
        with pytest.raises(BadRequest, match=r"questions\.q\.instructions: .* takes no image there"):
            decider.decide("x", {"q": {"type": "noul", "instructions": "Is @a torn?"}}, assets={"@a": FIRST})


@pytest.mark.parametrize(
    "settings", [checkpoints.D3, {}, {"format_version": 2, "max_pixels": 100_000}], ids=["d3", "pplx", "joint"]
)
def test_d3_and_pplx_decider_see_images_ahead_of_the_state(tmp_path, settings, device):
    oracle = partial(oracles.readout, checkpoints.readout(tmp_path, **settings), settings)
    tiny_vision.save_processor(tmp_path)
    large = picture(3, 640, 480)  # Over pplx-decider's cap, and under d3's. The others are under their floor.
    with loaded(tmp_path, device) as decider:
        request = {"state": {"photo": "@a"}, "questions": NOUL, "images": [large], "assets": {"@a": FIRST}}
        assert_answers(decider, oracle, request)
        with pytest.raises(BadRequest, match="cannot answer a box"):
            decider.decide("", {"q": BOX}, images=[FIRST])
        with pytest.raises(BadRequest, match=r"questions\.q\.criteria: .* takes no image there"):
            decider.decide("", {"q": {"type": "choice", "criteria": {"a": "@a", "b": None}}}, assets={"@a": FIRST})


@pytest.fixture(scope="module")
def ultra(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ultra")
    model = checkpoints.readout(folder, **checkpoints.D3_ULTRA)
    tiny_vision.save_processor(folder)
    with loaded(folder) as decider:
        yield decider, partial(oracles.readout, model, checkpoints.D3_ULTRA)


def test_d3_ultra_sees_a_questions_images_in_place(ultra):
    like = {"type": "choice", "instructions": "Is @b like it?", "criteria": {"this": {"photo": "@c"}, "no": "not @c"}}
    request = {
        "state": "See @a.",
        "questions": NOUL | {"like": like},
        "assets": {"@a": FIRST, "@b": SECOND, "@c": THIRD},
    }
    assert_answers(*ultra, request)


def test_d3_ultra_places_a_box_in_the_same_pass_as_its_other_answers(ultra):
    decider, _ = ultra
    assert_answers(*ultra, {"state": "", "questions": {"box": BOX} | NOUL, "images": [FIRST]})
    two = {
        "state": "@a @b",
        "questions": {"box": BOX | {"instructions": "the mug in @b"}},
        "assets": {"@a": FIRST, "@b": SECOND},
    }
    assert_answers(*ultra, two)
    with pytest.raises(BadRequest, match="any of 2 images"):
        decider.decide(two["state"], {"box": BOX}, assets=two["assets"])
    with pytest.raises(BadRequest, match="needs instructions"):
        decider.decide("", {"box": {"type": "box"}}, images=[FIRST])


def test_a_box_and_its_confidence_from_sharp_vague_and_crossed_edges():
    rng, steps, confidences = np.random.default_rng(0), np.arange(128), []
    calibration = checkpoints.D3_TURBO["systemone"]["box_calibration"]
    for _ in range(30):
        peaks, spread = rng.uniform([0, 40, 0, 40], [70, 127, 70, 127]), rng.choice([0.3, 4, 15])
        logits = torch.tensor(-(((steps - peaks[:, None]) / spread) ** 2) / 2)
        scores, edges = Box(type="box").split_logits(read_box(logits, calibration).numpy())
        confidences.append(np.exp(scores[1]))
        assert [*edges, confidences[-1]] == pytest.approx(oracles.box(logits.softmax(1).tolist(), calibration))
    assert min(confidences) == pytest.approx(0.02)
    assert max(confidences) == pytest.approx(0.95)


@pytest.mark.parametrize(
    ("write", "name"),
    [(checkpoints.intern_decision, "Picture 2"), (checkpoints.decider_with_vision, "image 2")],
)
def test_a_reference_becomes_the_name_of_an_image_in_front(tmp_path, write, name):
    write(tmp_path)
    tiny_vision.save_processor(tmp_path)
    with loaded(tmp_path) as decider:

        def answers(image, **sent):
            question = {"type": "choice", "instructions": f"Is {image} torn?", "criteria": {"a": image, "b": None}}
            return decider.decide({"photo": image}, {"q": question}, **sent)["answers"]

        assert answers("@a", images=[FIRST], assets={"@a": SECOND}) == answers(name, images=[FIRST, SECOND])
        assert answers(name, images=[SECOND, FIRST]) != answers(name, images=[FIRST, SECOND])
        with pytest.raises(BadRequest, match=r"at most [48]"):
            decider.decide("x", PLAIN, images=[FIRST] * 9)


@pytest.mark.parametrize("kind", ["decider", "knowline"])
def test_a_decider_with_no_image_prompt_refuses_images_even_if_it_has_a_tower(tmp_path, kind):
    WRITERS[kind](tmp_path)
    tiny_vision.save_processor(tmp_path)
    with loaded(tmp_path) as decider, pytest.raises(BadRequest, match="not supported"):
        decider.decide("x", PLAIN, images=[FIRST])
