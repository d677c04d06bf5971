import json
import random

import numpy as np
import pytest
import tiny
import tiny_vision
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_vision import TILE_SIDE, decoded, picture

from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.files import locate
from turnout.heads.errors import BadRequest
from turnout.heads.formats.image_layouts import DEFAULT_RESOLUTION, Resolution, Size, TiledLayout
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.images import DecodedImage
from turnout.heads.segments import Segment, join


def vocabulary_of(folder, kind):
    return Vocabulary(tiny_vision.tokenizer(kind), 10_000, BaseCheckpoint.stock(locate(folder)).images)


def normalised(pixels):
    settings = tiny_vision.NORMALISATION
    return (pixels / 255 - settings["image_mean"]) / settings["image_std"]


def random_pictures(count):
    rng = random.Random(0)
    sides = [lambda: rng.randint(1, 40), lambda: rng.randint(20, 190), lambda: rng.choice([32, 48, 64, 96])]
    return [picture(seed, rng.choice(sides)(), rng.choice(sides)()) for seed in range(count)]


def test_tiles_and_their_tokens_are_those_of_the_stock_processor(vision_folder_of):
    folder = vision_folder_of("smolvlm")
    vocabulary = vocabulary_of(folder, "smolvlm")
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    processor = transformers.Idefics3Processor(images, tiny_vision.tokenizer("smolvlm"), image_seq_len=16)
    for number, image in enumerate(random_pictures(40)):
        resolution = Resolution(min_pixels=10**6) if number % 3 == 0 else DEFAULT_RESOLUTION
        longest = TILE_SIDE * vocabulary.images.tiles_along(Size(*image.size), resolution)
        expected = processor([image], "<image>", size={"longest_edge": longest}, truncation=False, return_tensors="np")
        passage = vocabulary.image(decoded(image), resolution)
        assert list(passage.tokens) == expected["input_ids"][0].tolist()
        found = np.stack([normalised(view.cut_image()[view.number]) for view in passage.views])
        np.testing.assert_allclose(found.transpose(0, 3, 1, 2), expected["pixel_values"][0], atol=1e-5)


def test_a_qwen_grid_is_that_of_the_stock_processor(vision_folder_of):
    folder = vision_folder_of("qwen")
    vocabulary, rng = vocabulary_of(folder, "qwen"), random.Random(0)
    for image in random_pictures(40):
        most = rng.choice([5000, 12_000, 1 << 20])
        [view] = vocabulary.image(decoded(image), Resolution(max_pixels=most)).views
        [grid] = tiny_vision.stock_inputs(folder, [image], longest_edge=most)["image_grid_thw"].tolist()
        assert grid == [1, 2 * view.rows, 2 * view.columns]
    with pytest.raises(BadRequest, match="more than 200 times as long"):
        vocabulary.image(decoded(picture(0, 402, 2)))


@pytest.mark.parametrize(
    ("size", "tiles"), [((320, 280), 1), ((640, 480), 1), ((1280, 720), 4), ((1920, 1080), 6), ((4032, 3024), 4)]
)
def test_smolvlm_gets_no_more_tiles_than_an_image_needs(size, tiles):
    settings = {"resample": 1, "rescale_factor": 1, "mean": (0,), "std": (1,), "patch_side": 16, "merged_side": 4}
    layout = TiledLayout(**settings, tile_side=512, most_tiles_along=4)
    image = DecodedImage(Image.new("1", size), b"", b"", "image/png")
    *parts, whole = layout.passage(image, DEFAULT_RESOLUTION, lambda _: [0]).views
    assert max(1, len(parts)) == tiles
    assert whole.region == (0, 1, 0, 1)
    assert not parts or parts[-1].region[1::2] == (1, 1)


@pytest.mark.parametrize("kind", ["smolvlm", "qwen"])
def test_a_key_holds_the_pixels_and_how_they_are_prepared(vision_folder_of, kind):
    vocabulary = vocabulary_of(vision_folder_of(kind), kind)

    def segment(seed, **bounds):
        return Segment(join([5, 6], vocabulary.image(decoded(picture(seed)), Resolution(**bounds)), [7]))

    assert segment(0).tokens == segment(1).tokens
    assert segment(0).key == segment(0).key != segment(1).key
    assert segment(0).views[0].key != segment(0, max_pixels=1100).views[0].key
    assert Segment([8], segment(0)).key != Segment([8], segment(1)).key


def test_text_goes_on_after_the_longer_side_of_a_grid(vision_folder_of):
    image = vocabulary_of(vision_folder_of("qwen"), "qwen").image(decoded(picture(0, 96, 64)))
    after = Segment([1, 2], Segment(join([5], image)))
    assert (after.end, after.next_position) == (1 + 8 + 2, 1 + 5 + 2)
    assert after.whole_passage().views[0].span == (2, 8)


def test_a_model_that_cannot_read_images_says_why(dense, tmp_path):
    def refusal(folder, tokenizer=None):
        images = BaseCheckpoint.stock(locate(folder)).images
        with pytest.raises(BadRequest) as refused:
            Vocabulary(tokenizer or tiny_vision.tokenizer("qwen"), 100, images).image(decoded(picture(0)))
        return str(refused.value)

    assert "no vision tower" in refusal(dense)
    folder = tiny_vision.save(tmp_path, "qwen")
    assert "lacks the token <|vision_" in refusal(folder, tiny.tokenizer())
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if "visual" not in name}, folder / "model.safetensors")
    assert "lack the vision tower's weights" in refusal(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(tiny_vision.QWEN_PROCESSOR | {"do_resize": False}))
    assert "do_resize" in refusal(folder)
    (folder / "preprocessor_config.json").unlink()
    assert "lacks preprocessor_config.json" in refusal(folder)
