"""Cases with images and boxes, and how they are calibrated and judged, whatever model answers them."""

import json
from io import BytesIO

import numpy as np
import pytest
import simulated
from PIL import Image
from tiny_vision import picture

from turnout.heads.calibration.calibrator import Calibrator, StateFacts
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Request, box_logits, parse
from turnout.training.cases.images import with_copies_grouped
from turnout.training.cases.seen import unseen
from turnout.training.cases.truth import group_key, read_labelled, seen_keys, state_key, truths
from turnout.training.judging.evaluate import evaluate
from turnout.training.judging.predictions import prediction
from turnout.training.judging.report import as_html, as_lines

BOX = {"type": "box", "instructions": "the cell"}
TRUE_BOX = {"top": 0.2, "bottom": 0.6, "left": 0.2, "right": 0.6}


def smear(seed):
    return Image.fromarray(np.random.default_rng(seed).normal((200, 150, 170), 12, (16, 16, 3)).astype(np.uint8))


def case(image, number=0, **fields):
    fields = {"id": number, "state": "", "images": [image], "questions": {"q": BOX}, "labels": {"q": TRUE_BOX}} | fields
    return parse(Case, fields)


def file_of(image, kind, **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def answer(asked, shift, confidence, calibrator=None, is_foreign=False):
    """The true box, moved to the right. From a shift of 0.4 / 3, its IoU is under a half."""
    logits = np.array(box_logits([0.2, 0.6, 0.2 + shift, 0.6 + shift], confidence))
    return (calibrator or Calibrator()).answer("q", asked.questions["q"], StateFacts.of(asked), logits, is_foreign)


def predicted(asked, shift, confidence):
    return prediction(asked, "q", truths(asked)["q"], answer(asked, shift, confidence), simulated.NO_TITLES)


@pytest.fixture(scope="module")
def fitted():
    """Its sure boxes are right, and its unsure ones wrong."""
    results = [(0.3, 0.2) if number % 4 == 0 else (0.05, 0.9) for number in range(120)]
    return simulated.calibrator([predicted(case(smear(n), n), *result) for n, result in enumerate(results)])


def test_a_threshold_is_about_the_chance_of_hitting_the_true_box(fitted):
    new = case(smear(999))
    assert answer(new, 0, 0.9, fitted)["x_accept"]
    assert answer(new, 0, 0.01, fitted)["x_reason"] == "below_threshold"  # Though it is 99% sure of missing.
    assert answer(new, 0, 0.9, fitted, is_foreign=True)["x_reason"] == "unfamiliar_state"
    other_target = case(smear(999), questions={"q": BOX | {"instructions": "the cat"}})
    assert not answer(other_target, 0, 0.9, fitted)["x_accept"]


def test_a_foreign_image_is_not_accepted_though_its_text_is_the_same(fitted):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8))
    for image in (noise, picture(0), Image.new("RGB", (16, 16), (200, 150, 170))):
        assert answer(case(image), 0, 0.99, fitted)["x_reason"] == "unfamiliar_state"
    assert answer(case(smear(0), images=[]), 0, 0.99, fitted)["x_reason"] == "unfamiliar_state"


def test_a_reference_is_no_unfamiliar_word(fitted):
    reference = "<image:9f86d081884c7d659a2feaa0c55ad015>"
    asked = case(None, images=[], state={"photo": reference}, assets={reference: smear(999)})
    assert answer(asked, 0, 0.9, fitted)["x_accept"]


def test_a_threshold_that_was_fitted_on_text_accepts_no_image():
    on_text = simulated.calibrator(simulated.simulate(400))
    plain = {"state": simulated.MESSAGE, "questions": {"q": simulated.CHOICE}}
    for fields, reason in (({}, None), ({"images": [smear(0)]}, "unfamiliar_state")):
        request = parse(Request, plain | fields)
        found = on_text.answer("q", request.questions["q"], StateFacts.of(request), np.array([200.0, 0, 0]))
        assert found.get("x_reason") == reason


def test_a_question_keeps_its_wording_whatever_its_reference_is_called():
    def asking(reference, state=""):
        question = {"type": "noul", "instructions": f"Is {reference} sharp?"}
        return parse(Request, {"state": state, "questions": {"q": question}, "assets": {reference: smear(0)}})

    assert asking("<image:aa>").with_numbered_references() == asking("<image:bb>").with_numbered_references()
    taken = asking("<image:aa>", state="I wrote <image 1> myself")
    assert taken.with_numbered_references() == taken


def test_the_report_has_the_mean_overlap_and_the_share_of_hits():
    class Shifting:
        name = "shifting"

        def answer(self, cases):
            return ({"q": answer(each, 0.1 * (each.id % 3), 0.7)} for each in cases)

    result = evaluate(Shifting(), [case(smear(number), number) for number in range(9)])
    figures = result["slices"]["all"]
    assert figures["mean_iou"] == pytest.approx((1 + 3 / 5 + 1 / 3) / 3)
    assert (figures["accuracy"], figures["ece"]) == pytest.approx((2 / 3, 0.7 - 2 / 3))
    assert (figures["majority"], figures["usual_box_iou"]) == pytest.approx((1, 1))
    assert "Mean IoU" in as_lines([result])[0]
    assert "The most confident mistakes" in as_html([result])


def test_copies_of_an_image_stay_together_whatever_their_file_text_or_group():
    png, bitmap, other = file_of(smear(0), "PNG"), file_of(smear(0), "BMP"), smear(1)
    assert state_key(case(png)) == state_key(case(bitmap)) != state_key(case(other))
    assert group_key(case(png, state="one")) == group_key(case(bitmap, state="two")) != group_key(case(other))
    cases = [case(png, group="a"), case(bitmap, group="b"), case(other, group="b"), case(smear(2), group="c")]
    groups = list(map(group_key, with_copies_grouped(cases)[0]))
    assert groups[0] == groups[1] == groups[2] != groups[3]
    assert unseen([case(bitmap, state="new", group="z"), cases[3]], seen_keys(cases[:1])) == [cases[3]]


def test_paths_start_from_the_file_of_cases_and_every_bad_one_is_named(tmp_path):
    def written(*names):
        fields = {"state": "", "questions": {"q": BOX}, "labels": {"q": TRUE_BOX}}
        (tmp_path / "cases.jsonl").write_text("\n".join(json.dumps(fields | {"images": [{"path": n}]}) for n in names))
        return [tmp_path / "cases.jsonl"]

    smear(0).save(tmp_path / "good.png")
    (tmp_path / "cut.png").write_bytes(file_of(smear(0), "PNG")[:200])
    (image,) = read_labelled(written("good.png"))[0].images
    assert (image.decode().pixels.tobytes(), image.decoded) == (smear(0).tobytes(), None)
    with pytest.raises(TurnoutError, match=r"(?s)2 of the .*cut\.png.*damaged.*gone\.png.*no such file"):
        read_labelled(written("good.png", "cut.png", "gone.png"))


def test_a_label_in_pixels_is_refused():
    with pytest.raises(TurnoutError, match="as fractions from 0 to 1"):
        truths(case(smear(0), labels={"q": {"top": 10, "bottom": 90, "left": 5, "right": 60}}))
