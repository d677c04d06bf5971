"""Images in the tree engine, against stock transformers and its own processors."""

import functools
import json
import random
import weakref

import dialects
import pytest
import tiny_vision
import torch
from faults import paused
from PIL import Image
from running import until
from safetensors.torch import load_file, save_file
from tiny_vision import picture

from turnout.engine import Decider, loading
from turnout.engine.interface import Variant
from turnout.engine.models.towers import load_tower
from turnout.engine.models.weights import load_base
from turnout.engine.settings import Settings
from turnout.engine.tree.backbone import Backbone
from turnout.engine.tree.budget import Budget
from turnout.engine.tree.cpu import runner as cpu_runner
from turnout.engine.tree.cpu import tower as cpu_tower
from turnout.engine.tree.engine import TorchEngine
from turnout.engine.tree.pools import Pools
from turnout.engine.tree.runner import PortableRunner
from turnout.engine.tree.setup import swap_modules
from turnout.heads.errors import BadRequest, LoadError, NotFinite, OutOfMemory, TooManyTokens
from turnout.heads.formats.encoder_texts import EncoderSettings, EncoderTexts
from turnout.heads.formats.format import render
from turnout.heads.formats.similarity import SimilarityFormat
from turnout.heads.questions import Request, parse
from turnout.heads.segments import Segment, every_position, join, last

CPU = torch.device("cpu")
# For SmolVLM these are 1, 7, 4 and 10 views. For Qwen the last is 48 tokens, so it is cut between blocks.
SIZES = [(40, 30), (100, 60), (30, 200), (250, 190)]
QUESTIONS = {
    "late": {"type": "noul", "instructions": "Is the parcel late?"},
    "team": {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "sales": None}},
    "urgent": {"type": "score", "instructions": "How urgent?", "criteria": ["no", "please help"]},
}


@pytest.fixture(scope="module")
def album_of(vision_folder_of):
    return functools.cache(lambda kind: tiny_vision.Album(vision_folder_of(kind)))


def backbone_of(album, dtype=torch.float32, **options):
    return Backbone(load_base(album.base, CPU, dtype), tower=load_tower(album.base, CPU, dtype), **options)


@pytest.fixture
def start(monkeypatch):
    engines, threads = [], torch.get_num_threads()

    def start(album, pages=200, states=20, batch=4000, image_bytes=1 << 20, run="singly"):
        backbone = backbone_of(album)
        budget = Budget(0, 0, pages, states * backbone.recurrent, image_bytes)
        pools = Pools(backbone.footprint, pages, budget.states)
        if run != "singly":
            swap_modules(backbone, [Variant()], "none")
        if run == "paired":
            monkeypatch.setattr(cpu_runner, "LEAST_PAIRED_ROWS", 1)
            torch.set_num_threads(2)
        runner = cpu_runner.CpuRunner(backbone, pools) if run == "paired" else PortableRunner(backbone, pools)
        runner.overlaps |= run == "overlapped"
        engines.append(TorchEngine(runner, budget, batch, 100))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
    torch.set_num_threads(threads)


def submit(engine, *segments):
    return engine.submit(Variant(), segments, lambda vectors: vectors)


def words(count, seed=0):
    return random.Random(seed).choices(range(600), k=count)


def question_on(image, state_seed=0, question_seed=0):
    state = Segment(words(9, f"state {state_seed}"), Segment(join([3, 4], image)))
    return Segment(words(5, question_seed), state, [(4, 5)])


def views_encoded_by(engine):
    """A list that grows by the number of views in each call of the tower."""
    counts = []
    engine.backbone.images.tower.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    return counts


def assert_stock(album, segments, found):
    for segment, vectors in zip(segments, found, strict=True):
        torch.testing.assert_close(vectors, album.plain_vectors(segment), atol=1e-4, rtol=0)


def random_forest(album, rng, reads, two_way=False):
    """Trees of up to three levels, with up to two images in all. Pairs of the images have the same size."""
    images = [album.passage(picture(seed, *size)) for seed, size in enumerate(SIZES * 2)]
    parents, segments = [(None, 0, 0)], []
    while len(segments) < reads:
        parent, level, images_before = rng.choice(parents)
        own_images = rng.choices(images, k=rng.randint(0, 2 - images_before))
        parts = [part for image in own_images for part in (words(rng.choice([0, 1, 31])), image)]
        passage = join(*parts, words(rng.randint(not parts, 12), rng.randrange(2)))
        first = rng.randrange(len(passage))
        spans = rng.choice([[], [last(passage)], [(first, len(passage))], every_position(first, len(passage))])
        segment = Segment(passage, parent, spans, two_way)
        if level < 2:
            parents.append((segment, level + 1, images_before + len(own_images)))
        if spans:
            segments.append(segment)
    return segments


@pytest.mark.parametrize(
    ("kind", "pages", "states", "batch", "image_bytes", "run"),
    [
        ("smolvlm", 20, 0, 100, 10_000, "paired"),
        ("qwen", 12, 5, 32, 0, "singly"),
        ("qwen_moe", 300, 60, 2000, 1 << 20, "overlapped"),
    ],
)
def test_any_mix_of_jobs_and_any_cache_size_match_stock(album_of, start, kind, pages, states, batch, image_bytes, run):
    album, rng = album_of(kind), random.Random(pages)
    engine = start(album, pages, states, batch, image_bytes, run)
    forest = random_forest(album, rng, reads=8) + random_forest(album, rng, 2 * (kind == "qwen"), two_way=True)
    expected = {segment: album.plain_vectors(segment) for segment in forest}
    for _ in range(2):
        jobs = [rng.sample(forest, rng.randint(1, 3)) for _ in range(4)]
        for job, future in [(job, submit(engine, *job)) for job in jobs]:
            torch.testing.assert_close(future.result(60), [expected[segment] for segment in job], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["smolvlm", "qwen"])
def test_an_image_is_encoded_once_and_never_stands_in_for_another(album_of, start, kind):
    album = album_of(kind)
    engine, image = start(album), picture(0)
    encoded, views = views_encoded_by(engine), len(album.passage(image).views)

    def rows_computed(*segments):
        before = engine.statistics().tokens
        assert_stock(album, segments, submit(engine, *segments).result(60))
        return engine.statistics().tokens - before

    rows_computed(*(question_on(album.passage(image), question_seed=seed) for seed in range(3)))
    assert rows_computed(question_on(album.passage(image), question_seed=3)) == 5
    assert rows_computed(question_on(album.passage(image), state_seed=1)) == 9 + 5
    rows_computed(Segment(join(words(3), album.passage(image), [1]), None, [(0, 1), (4, 9)]))  # After other text.
    assert encoded == [views]

    image.putpixel((50, 35), (255, 255, 255))
    rows_computed(question_on(album.passage(image)))
    assert encoded == [views, views]


def test_a_view_that_takes_several_passes_is_encoded_once_with_no_cache(album_of, start):
    album = album_of("qwen")
    engine = start(album, batch=32, image_bytes=0)
    encoded, segment = views_encoded_by(engine), question_on(album.passage(picture(0, 400, 320)))
    assert_stock(album, [segment], submit(engine, segment).result(60))
    assert encoded == [1]
    assert engine.statistics().passes > 3

    view = weakref.ref(segment.parent.parent.views[0])
    del segment
    submit(engine, Segment([1], None, [(0, 1)])).result(60)
    until(lambda: view() is None)


def test_the_tower_counts_towards_a_pass_so_text_does_not_wait_for_a_whole_image(album_of, start):
    album = album_of("smolvlm")
    engine, image = start(album, batch=200), album.passage(picture(0, 250, 190))
    assert len(image) < 200 and engine.backbone.images.cost(image.views[0]) == 64
    encoded, answered = views_encoded_by(engine), []
    with paused(engine):
        slow, quick = submit(engine, question_on(image)), submit(engine, Segment(words(9), None, [(0, 1)]))
        quick.add_done_callback(lambda _: answered.append(sum(encoded)))
    slow.result(60)
    assert max(encoded) == 2 and sum(encoded) == 10
    assert answered == [2]


@pytest.mark.parametrize(
    ("spoil", "error"), [(lambda out: out * torch.nan, NotFinite), (lambda out: out.new_empty(1 << 50), OutOfMemory)]
)
def test_an_image_that_fails_spoils_no_other_job_and_no_cache(album_of, start, spoil, error):
    album = album_of("qwen")
    engine = start(album)
    good, bad = (question_on(album.passage(picture(0, width))) for width in (64, 128))
    tower = engine.backbone.images.tower
    with tower.register_forward_hook(lambda _, inputs, out: spoil(out) if inputs[0].shape[2] == 128 else out):
        with paused(engine):
            futures = [submit(engine, segment) for segment in (bad, good)]
        assert_stock(album, [good], futures[1].result(60))
        with pytest.raises(error):
            futures[0].result(60)
    assert_stock(album, [bad], submit(engine, bad).result(60))


def test_training_takes_images_and_leaves_the_tower_alone(album_of):
    album = album_of("qwen")
    backbone, segment = backbone_of(album, trains=True), question_on(album.passage(picture(0)))
    backbone.layers.requires_grad_(True)
    (vectors,) = backbone.vectors([segment])
    assert_stock(album, [segment], [vectors.detach()])
    vectors.sum().backward()
    assert all(weight.grad is not None for weight in backbone.layers.parameters())
    assert all(weight.grad is None for weight in backbone.images.tower.parameters())


@pytest.mark.parametrize("kind", ["smolvlm", "qwen"])
def test_the_fast_tower_in_bfloat16_is_close_to_stock(album_of, kind):
    album = album_of(kind)
    backbone, image = backbone_of(album, torch.bfloat16), album.passage(picture(0, 300, 200))
    segment = Segment(image, None, every_position(*image.views[-1].span))
    swap_modules(backbone, [Variant()], "none")
    with torch.no_grad():
        (found,) = backbone.vectors([segment])
    assert torch.cosine_similarity(found, album.plain_vectors(segment)).median() > 0.998


def decide(decider, model=None, **fields):
    request = parse(Request, {"state": "the order", "questions": QUESTIONS} | fields)
    return decider.submit(request, model).result(60).answers


def test_a_vision_chat_model_and_its_adapter_answer_as_stock_does(album_of, tmp_path):
    from peft import LoraConfig, get_peft_model

    album, image = album_of("smolvlm"), picture(0)
    album.passage(image)
    config = LoraConfig(r=4, target_modules=r".*text_model.*\.(q|up)_proj", init_lora_weights=False)
    adapted = get_peft_model(tiny_vision.stock(album.folder), config)
    adapted.save_pretrained(tmp_path)
    with Decider(album.folder, adapters={"tuned": tmp_path}, dtype="float32") as decider:
        encoded, found = views_encoded_by(decider.engine), []
        for name, stock in ((None, album.stock), ("tuned", adapted.merge_and_unload())):
            request = parse(Request, {"state": "the order", "questions": QUESTIONS, "images": [image]})
            served = decider.served[name] if name else decider.default
            [segment] = render(served.format, request, 9999)[0][0].segments
            logits = stock.lm_head(album.plain_vectors(segment, stock)[0]).detach()
            no_and_yes = logits[served.format.vocabulary.tokenizer.convert_tokens_to_ids(["No", "Yes"])]
            found.append(decide(decider, name, images=[image])["late"]["noul"])
            assert found[-1] == pytest.approx(float(no_and_yes.softmax(0)[1]), abs=1e-4)
        assert abs(found[0] - found[1]) > 1e-3
        assert len(encoded) == 1


@pytest.mark.pretrained
def test_smolvlm_answers_as_stock_transformers_does_on_its_own_prompt():
    image = Image.new("RGB", (320, 280), "red")
    question = {"type": "noul", "instructions": "Is the image red?"}
    request = parse(Request, {"state": "Look.", "questions": {"q": question}, "images": [image]})
    with Decider("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu", dtype="float32") as decider:
        found, served = decider.submit(request).result().answers["q"]["noul"], decider.default
        [segment] = render(served.format, request, 9999)[0][0].segments
        [vectors] = submit(decider.engine, segment).result()
        options = dict.fromkeys(["red", "blue", "white"])
        colours = {"type": "choice", "instructions": "What colour is the image?", "criteria": options}
        assert decide(decider, state="", questions={"q": colours}, images=[image])["q"]["probabilities"]["red"] > 0.8

    folder, tokenizer = served.checkpoint.base.weights.path, served.format.vocabulary.tokenizer
    content = [{"type": "image"}, {"type": "text", "text": "Look.\n\nQuestion: Is the image red?"}]
    chat = [{"role": "system", "content": served.format.wording.images.system}, {"role": "user", "content": content}]
    markers = f"<fake_token_around_image><global-img>{64 * '<image>'}<fake_token_around_image>"
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    assert tokenizer.decode(segment.path()) == prompt.replace("<image>", markers)

    stock, inputs = tiny_vision.stock(folder), tiny_vision.stock_inputs(folder, [image], longest_edge=512)
    hidden = tiny_vision.stock_hidden(stock, segment.path(), inputs)[-1]
    torch.testing.assert_close(vectors[0], hidden, atol=1e-4, rtol=0)
    no, yes = stock.lm_head(hidden).softmax(0)[tokenizer.encode(" No Yes")].tolist()
    assert no + yes > 0.5  # These are the tokens that it would write.
    assert found == pytest.approx(yes / (no + yes), abs=1e-4)


@pytest.fixture(scope="module")
def qwen(vision_folder_of):
    with Decider(vision_folder_of("qwen"), dtype="float32", max_tokens=2000) as decider:
        yield decider


def test_the_prompt_numbers_its_images_and_a_question_sees_only_its_own(qwen):
    questions = {
        "shared": {"type": "noul", "instructions": "Is @a late?"},
        "own": {"type": "choice", "criteria": {"card": "as in @b", "order": "as in @a"}},
    }
    images = {"images": [picture(0, 64, 64)], "assets": {"@a": picture(1, 64, 64), "@b": picture(2, 64, 64)}}
    request = parse(Request, {"state": {"photo": "@a"}, "questions": questions} | images)
    readouts, _ = render(qwen.default.format, request, 9999)
    tokenizer, image = tiny_vision.tokenizer("qwen"), "<|vision_start|>" + 4 * "<|image_pad|>" + "<|vision_end|>"
    shared, own = (tokenizer.decode(readout.segments[0].path()).split("user\n")[1] for readout in readouts)
    trunk = f'Image 1:{image}Image 2:{image}{{"photo": "[image 2]"}}\n\n'
    assert shared.startswith(f"{trunk}Question: Is [image 2] late?<|im_end|>")
    assert own.startswith(f"{trunk}Image 3:{image}Question: \nA. card: as in [image 3]\nB. order: as in [image 2]")
    assert [readout.question for readout in readouts] == list(request.questions.values())


def test_a_long_list_does_not_push_the_image_out_of_the_prompt(qwen):
    questions = {"q": {"type": "choice", "criteria": dict.fromkeys(f"team {number}" for number in range(30))}}
    one, other = (decide(qwen, questions=questions, images=[picture(seed)])["q"] for seed in range(2))
    assert one["probabilities"] != pytest.approx(other["probabilities"], abs=1e-4)


@pytest.mark.parametrize("options", [2, 30])
def test_a_question_that_sees_no_image_is_not_swayed_by_anothers_image(qwen, options):
    text = {"type": "choice", "criteria": dict.fromkeys(f"team {number}" for number in range(options))}
    with_image = {"type": "noul", "instructions": "Is @a late?"}
    alone = qwen.decide("", {"text": text})
    together = qwen.decide("", {"text": text, "other": with_image}, assets={"@a": picture(0)})
    expected = alone["answers"]["text"]["probabilities"]
    assert together["answers"]["text"]["probabilities"] == pytest.approx(expected, abs=1e-5)


def test_the_list_encoder_has_no_say_in_a_question_about_an_image(qwen):
    served = qwen.default
    similarity = SimilarityFormat(EncoderTexts(served.format.vocabulary, EncoderSettings(window=64)))
    text = {"type": "choice", "criteria": dict.fromkeys(f"team {number}" for number in range(30))}
    questions = {"text": text, "image": text | {"instructions": "Which team is in @a?"}}
    request = parse(Request, {"state": "team 3", "questions": questions, "assets": {"@a": picture(0)}})
    readouts = dict(zip(questions, render(served.format, request, 9999)[0], strict=True))
    assert list(similarity.render(request.state, readouts).options_by_question) == ["text"]


def test_text_is_answered_as_without_the_tower(qwen, vision_folder_of):
    with Decider(vision_folder_of("qwen"), dtype="float32", max_tokens=2000, vision="off") as plain:
        assert plain.engine.backbone.images is None
        assert plain.default.fingerprint == qwen.default.fingerprint
        assert decide(plain, state="a card") == decide(qwen, state="a card")
        with pytest.raises(BadRequest, match="--vision off"):
            decide(plain, images=[picture(0)])


def test_images_are_refused_with_the_reason(qwen, decider):
    with pytest.raises(BadRequest, match="it has no vision tower"):
        decide(decider, images=[picture(0)])
    with pytest.raises(TooManyTokens, match="the limit is 2,000"):
        decide(qwen, images=[picture(0).resize((1280, 1280))] * 2)
    assert not decider.default.format.reads_images and qwen.default.format.reads_images


def test_vllm_is_given_no_tower_and_says_what_to_do(qwen):
    refused = loading._why_no_tower_is_loaded([qwen.default.checkpoint], Settings(engine="vllm"))
    assert "images need --engine torch" in str(refused.refusal())


def test_a_stored_decider_keeps_its_own_resolution_and_one_made_for_text_refuses(vision_folder_of, tmp_path):
    path = dialects.with_threshold(vision_folder_of("qwen"), tmp_path / "decider") / "turnout.json"
    manifest = json.loads(path.read_text())
    request = parse(Request, {"state": "", "questions": QUESTIONS, "images": [picture(0, 320, 320)]})

    manifest["wording"]["images"] = {"resolution": {"max_pixels": 64 * 64}}
    path.write_text(json.dumps(manifest))
    with Decider(path.parent, dtype="float32", max_tokens=400) as decider:
        [view] = render(decider.default.format, request, 400)[0][0].segments[0].whole_passage().views
        assert (view.rows, view.columns) == (2, 2)

    del manifest["wording"]["images"]
    path.write_text(json.dumps(manifest))
    with Decider(path.parent, dtype="float32", max_tokens=400) as decider:
        assert decider.engine.backbone.images is None and decider.default.calibrator.applies
        with pytest.raises(BadRequest, match="for text alone"):
            decider.submit(request)


@pytest.mark.parametrize(("kind", "lost"), [("qwen", "merger.norm.bias"), ("smolvlm", "projection.proj.weight")])
def test_a_tower_that_lacks_a_tensor_stops_the_load(tmp_path, kind, lost):
    path = tiny_vision.save(tmp_path, kind) / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if not name.endswith(lost)}, path)
    with pytest.raises(LoadError, match=f"lacks the tensor.*{lost}.*--vision off"):
        Decider(tmp_path)


@pytest.mark.parametrize("spread", [1, 8])  # At 8, some scores are past what sigmoids can stand in for.
def test_the_towers_attention_matches_torchs(monkeypatch, spread):
    monkeypatch.setattr(cpu_tower, "QUERY_ROWS", 32)
    query, key, value = torch.randn(3, 2, 3, 70, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    found, _ = cpu_tower.tower_attention(None, query * spread, key, value, None, scaling=0.5)
    exact = (part.float() for part in (query * spread, key, value))
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, scale=0.5).transpose(1, 2)
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0)
