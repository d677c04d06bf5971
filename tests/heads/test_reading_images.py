"""Reading images: their forms, their pixels, their limits, and the references to them."""

import base64
import json
import random
import subprocess
import sys

import numpy as np
import pytest
from image_files import blank_png, data_url, in_base64, saved, sideways
from PIL import Image
from tiny_vision import picture

from turnout.heads.cases import Case
from turnout.heads.errors import BadRequest, ImageTooLarge, TurnoutError
from turnout.heads.images import Asset, Reference, limits, replace_references, split_at_references
from turnout.heads.masking.requests import mask_request
from turnout.heads.questions import Request, as_text, parse

PICTURE = picture(0, 24, 16)
PNG = saved(PICTURE)
ASKED = {"state": "", "questions": {"q": {"type": "noul", "instructions": "Red?"}}}


def request_with(*images):
    return parse(Request, ASKED | {"images": list(images)})


def pixels_of(data):
    return np.array(Asset(data).decode().pixels)


def test_every_form_and_lossless_format_gives_one_digest():
    forms = [
        in_base64(PNG),
        base64.encodebytes(PNG).decode(),
        base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        data_url(PNG),
        {"url": data_url(PNG), "detail": "low"},
        {"type": "image", "format": "jpg", "data_base64": in_base64(PNG)},
        PICTURE,
        *(saved(PICTURE, kind, lossless=True) for kind in ("WEBP", "BMP", "TIFF")),
        *(sideways(PICTURE, kind, lossless=True) for kind in ("PNG", "WEBP", "TIFF")),
    ]
    images = [each.image for each in request_with(*forms).read_images()]
    assert {image.digest for image in images} == {images[0].digest}
    assert np.array_equal(images[0].pixels, PICTURE)
    assert (images[5].data, images[5].media_type) == (PNG, "image/png")


def test_the_digest_tells_apart_one_pixel_and_the_shape():
    tall = Image.new("RGB", (900, 1300))  # It is hashed in more than one strip.
    changed = tall.copy()
    changed.putpixel((899, 1299), (0, 0, 1))
    images = request_with(tall, changed, Image.new("RGB", (1300, 900))).read_images()
    assert len({each.image.digest for each in images}) == 3


def test_a_phones_photo_is_its_first_frame_upright():
    upright = Image.new("RGB", (32, 48), "blue")
    upright.paste("red", (0, 0, 32, 16))
    photo = Asset(sideways(upright, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])).decode()
    assert (photo.media_type, photo.pixels.size, photo.pixels.info) == ("image/jpeg", (32, 48), {})
    assert np.abs(np.array(photo.pixels, float) - np.array(upright)).mean() < 10


def palette_image():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    return image


COLOURS = {
    "transparent is white": (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
    "half transparent": (Image.new("RGBA", (2, 2), (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
    "grey with alpha": (Image.new("LA", (2, 2), (0, 0)), "PNG", {}, (255, 255, 255)),
    "a palette": (palette_image(), "GIF", {}, (200, 100, 50)),
    "a palette's clear colour": (palette_image(), "PNG", {"transparency": 1}, (255, 255, 255)),
    "grey": (Image.new("L", (2, 2), 90), "JPEG", {}, (90, 90, 90)),
    "one bit": (Image.new("1", (2, 2), 1), "PNG", {}, (255, 255, 255)),
    "16 bits": (Image.new("I;16", (2, 2), 90 * 257), "PNG", {}, (90, 90, 90)),
    "16 bits, big-endian": (Image.new("I;16B", (2, 2), 90 * 257), "TIFF", {}, (90, 90, 90)),
    "CMYK": (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
    "AVIF": (Image.new("RGB", (8, 8), (90, 90, 90)), "AVIF", {}, (90, 90, 90)),
}


@pytest.mark.parametrize("name", COLOURS)
def test_colours_are_those_that_a_viewer_shows(name):
    image, kind, options, colour = COLOURS[name]
    assert pixels_of(saved(image, kind, **options))[0, 0].tolist() == pytest.approx(colour, abs=1)


FRAMES = {"save_all": True, "append_images": [picture(1, 24, 16)]}
REFUSED = {
    "a link": ("https://example.com/cat.png", "never fetches a URL"),
    "a file's URL": ({"url": "file:///tmp/cat.png"}, "never fetches a URL"),
    "a file's name": ("/tmp/cat.png", "never opens a file"),
    "a path": ({"path": "cat.png"}, "only a file of cases"),
    "a data URL of text": ("data:image/svg+xml,<svg/>", "must be in base64"),
    "a number": (7, "must be base64"),
    "nothing": ("", "is empty"),
    "HEIC": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
    "PDF": (b"%PDF-1.7", "PDF"),
    "SVG": (b'<?xml version="1.0"?><svg/>', "SVG"),
    "PostScript": (saved(PICTURE, "EPS"), "not an image of a known format"),
    "half a PNG": (PNG[: len(PNG) // 2], "cut short"),
    "half a JPEG": (saved(picture(0), "JPEG")[:-400], "cut short"),
    "floats": (saved(Image.new("F", (2, 2)), "TIFF"), "32-bit"),
    **{
        f"frames of {kind}": (saved(PICTURE, kind, **FRAMES), "several frames")
        for kind in ("GIF", "PNG", "WEBP", "TIFF")
    },
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_no_still_image_is_refused_by_its_place(name):
    given, words = REFUSED[name]
    with pytest.raises(BadRequest, match=f"^images.1: .*{words}"):
        request_with(PNG, given).read_images()


def test_limits_hold_before_anything_is_decoded():
    def header_only(width, height):
        return blank_png(width, height)[:60]  # Decoding this would fail in other words.

    for images, words in (
        ([PNG] * (limits.MAX_IMAGES + 1), "at least 33 images"),
        ([bytes(limits.MAX_IMAGE_BYTES + 1)], "20,971,521 bytes"),
        ([header_only(8000, 7000)], "8,000 by 7,000 pixels"),
        ([header_only(1, 40_000)], "on a side"),
        ([header_only(20_000, 20_000)], "far too large"),
        ([header_only(7000, 7000)] * 3, "come to 147,000,000 pixels"),
    ):
        with pytest.raises(ImageTooLarge, match=words):
            request_with(*images).read_images()


UNDER_A_CAP = """
import resource, sys
from pathlib import Path
from turnout.heads.errors import TurnoutError
from turnout.heads.images import Asset
resource.setrlimit(resource.RLIMIT_DATA, (150 << 20, 150 << 20))
for path in sys.argv[1:]:
    try:
        print(Asset(Path(path)).decode().pixels.width)
    except TurnoutError as error:
        print(type(error).__name__)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds mapped memory to this cap")
def test_under_a_cap_on_memory_a_bomb_costs_nothing_and_running_out_is_a_refusal(tmp_path):
    paths = [tmp_path / f"{side}.png" for side in (12_000, 7000, 2000)]
    for path in paths:
        path.write_bytes(blank_png(int(path.stem), int(path.stem)))
    printed = subprocess.check_output([sys.executable, "-W", "ignore", "-c", UNDER_A_CAP, *paths], text=True)
    assert printed.split() == ["ImageTooLarge", "OutOfMemory", "2000"]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_damaged_file_is_decoded_or_refused(kind):
    rng, refused = random.Random(0), 0
    for _ in range(40):
        data = bytearray(saved(PICTURE, kind))
        data[rng.randrange(60)] ^= 1 << rng.randrange(3)
        try:
            assert Asset(bytes(data[: rng.choice([None, rng.randrange(len(data))])])).decode().pixels.mode == "RGB"
        except TurnoutError:
            refused += 1
    assert 0 < refused < 40


def test_images_come_in_a_fixed_order_and_none_is_left_unseen():
    questions = {
        "a": {"type": "choice", "instructions": "like <own>", "criteria": {"<key>": "<first>", "x": ["<last>"]}},
    }
    assets = dict.fromkeys(["<last>", "<own>", "<second>", "<first>"], PNG)
    asked = {"state": {"a": "<first> <second>", "b": "<first>"}, "questions": questions, "images": [PNG]}
    order = [(each.reference, each.is_shared) for each in parse(Request, asked | {"assets": assets}).read_images()]
    assert order == [(None, True), ("<first>", True), ("<second>", True), ("<own>", False), ("<last>", False)]
    with pytest.raises(BadRequest, match="<key>: nothing refers to this image"):
        parse(Request, asked | {"assets": assets | {"<key>": PNG}})


def test_a_text_or_its_json_splits_at_references():
    rng, references = random.Random(0), ["ab", "abc", 'c"', "\n"]
    assert split_at_references("xabcab", references) == ["x", Reference("abc"), Reference("ab")]
    for _ in range(200):
        key, first, second = ("".join(rng.choices('abc"\né', k=6)) for _ in range(3))
        for content in (first, {key: [first, 1, {"k": second}]}):
            pieces = split_at_references(content, references)
            numbers = {name: f"#{number}" for number, name in enumerate(references)}
            joined = "".join(piece if isinstance(piece, str) else numbers[piece.name] for piece in pieces)
            assert joined == as_text(replace_references(content, numbers))
            assert isinstance(content, str) or list(json.loads(joined)) == [key]


def test_a_cases_path_is_read_only_when_it_is_needed(tmp_path):
    case = parse(Case, ASKED | {"id": 1, "images": [{"path": "later.png"}]}, image_folder=tmp_path)
    with pytest.raises(BadRequest, match=r"later.png\): there is no such file"):
        case.read_images()
    (tmp_path / "later.png").write_bytes(PNG)
    assert case.read_images()[0].image.data == PNG
    assert case.images[0].decoded is None
    assert parse(Case, case.model_dump(exclude_unset=True), image_folder=tmp_path / "elsewhere") == case


def test_masking_keeps_every_image_in_its_place():
    secret, odd = "Zq8xT3vLw9Rk2mPd7HcY5nB4", "sk-Ab3dEf6hIj9kLm2nOp5q"  # The second is a reference that looks secret.
    state = {"token": "<a>", "password": {"scan": "<b>", "typed": secret}, "log": f"api_key={secret} then {odd}"}
    questions = {"q": {"type": "score", "instructions": "password: <c>", "criteria": ["no", "token=<d>"]}}
    assets = {name: saved(picture(seed, 8, 8)) for seed, name in enumerate(["<a>", "<b>", odd, "<c>", "<d>"])}
    request = parse(Request, {"state": state, "questions": questions, "assets": assets, "images": [PNG]})
    masked = mask_request(request).request
    assert masked.state == {"token": "<a>", "password": "[secret] <b>", "log": f"api_key=[secret] then {odd}"}
    assert masked.read_images() == request.read_images()
    assert mask_request(masked).request is masked


def test_a_request_without_images_is_written_as_ever_and_needs_no_pillow():
    script = (
        "import sys; from turnout.heads.questions import Request, parse; "
        f"print(*parse(Request, {ASKED | {'assets': None, 'images': []}}).model_dump(), 'PIL' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "state questions False\n"
