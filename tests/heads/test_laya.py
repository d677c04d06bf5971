"""Laya, against its makers' package, and against stock transformers where that is not installed."""

import json
import random

import pytest
import tiny
import tiny_encoders
import torch
from hub import hub
from published import QUESTIONS, probabilities, setting
from running import turnout
from safetensors.torch import load_file, save_file
from tickets import make_cases, recipe
from torch import nn

from turnout.engine import Decider
from turnout.heads.errors import LoadError, TooManyTokens, TurnoutError
from turnout.heads.questions import Request, parse
from turnout.training.calibrate import calibrate
from turnout.training.train import train

WIDTH = 128  # Two attention heads in the head's layers.
SETTINGS = {
    "encoder": "answerdotai/ModernBERT-large",
    "head_layers": 2,
    "max_len": 400,
    "head_max_len": 160,
    "max_prefixes": 6,
    "act_costs": {"escalate": 0.5},
    "temperature": [1.6, 9.0, 2.0],
    "temperature_by_options": {"choice:11+": 0.1, "score:3-5": 0.8},
}
ASKED = QUESTIONS | {
    "many": {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys("lkjihgfedcba")},
    "one": {"type": "choice", "instructions": "Which?", "criteria": {"only": None}},
    "levels": {"type": "score", "instructions": "How bad?", "criteria": [{"is": "fine"}, ["bad"]]},
}
STATES = [tiny.words(40) + ".", {"text": "café — 请退款", "tags": [1, 2]}, ["late ", {"tries": 2}], ""]
ON_CPU = {"dtype": "float32", "device": "cpu"}


def plain_model():
    shape = {"hidden_size": WIDTH, "vocab_size": tiny.VOCAB + 8, "max_position_embeddings": 512}
    encoder = tiny_encoders.model("modernbert", **shape, initializer_range=0.05)
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, batch_first=True, norm_first=True)
    parts = {
        "encoder": encoder,
        "type_emb": nn.Embedding(3, WIDTH),
        "head": nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
        "scorer": nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 1)),
        "act_head": nn.Sequential(nn.Linear(WIDTH + 4, 256), nn.GELU(), nn.Linear(256, 2)),
    }
    model = nn.ModuleDict(parts).eval().requires_grad_(False)
    model.register_buffer("temperature", torch.ones(3))
    model.head.layers[1].linear1.weight.normal_(std=0.1)  # The two layers start as copies.
    model.scorer[3].weight.mul_(10)
    return model


def write(folder):
    model, tokenizer = plain_model(), tiny.tokenizer()
    tokenizer.add_special_tokens(
        {"cls_token": "<|im_start|>", "sep_token": "<|im_end|>", "mask_token": "[MASK]", "pad_token": "[PAD]"}
    )
    tokenizer.save_pretrained(folder / "tokenizer")
    model.encoder.config.save_pretrained(folder / "encoder")
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "rl_agent_config.json").write_text(json.dumps(SETTINGS))
    return folder


@pytest.fixture(scope="module")
def laya_folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("laya"))


@pytest.fixture(scope="module")
def decider(laya_folder):
    with Decider(laya_folder, **ON_CPU) as loaded:
        yield loaded


def tokens_of(decider, state, question):
    (readout,) = decider.default.format.render(parse(Request, {"state": state, "questions": {"q": question}}))
    return list(readout.segments[0].tokens)


def in_order(question):
    is_choice = question["type"] == "choice"
    return question | {"criteria": dict(sorted(question["criteria"].items()))} if is_choice else question


@pytest.mark.makers
@pytest.mark.filterwarnings("ignore:laya")
def test_against_its_makers(laya_folder, decider):
    import laya

    theirs = laya.load(str(laya_folder), device="cpu")
    for state in STATES:
        answers = decider.decide(state, ASKED)["answers"]
        expected = theirs.system_one(state, {name: in_order(question) for name, question in ASKED.items()})["answers"]
        for name, question in ASKED.items():
            (item,) = theirs._encode_state(state, [name], {name: theirs._to_internal(in_order(question))})
            assert tokens_of(decider, state, question) == item["ids"], name
            assert probabilities(answers[name]) == pytest.approx(probabilities(expected[name]), abs=1e-4), name
        assert 1 / 12 + 0.002 < max(probabilities(answers["many"])) < 0.999, "a wrong temperature would not show"


@pytest.mark.makers
def test_a_request_is_refused_just_where_its_makers_would_cut_it(decider):
    from laya.common import build_sequence

    rng, refused, tokenizer = random.Random(0), 0, decider.default.format.vocabulary.tokenizer

    def text(most_words):
        return " ".join(rng.choices(tiny.WORDS, k=rng.randint(1, most_words)))

    for _ in range(150):
        longest = rng.choice([1, 10, 55])
        criteria = {f"{number:02}": text(longest) for number in range(rng.choice([2, 3, 12, 30]))}
        state, instructions = text(rng.choice([5, 350])), text(rng.choice([2, 120]))
        asked = {"t": "choice", "ins": instructions, "crit": criteria}
        shown, _ = build_sequence(tokenizer, state, asked, SETTINGS["max_len"], SETTINGS["head_max_len"])
        is_whole = all(part in tokenizer.decode(shown) for part in (f"{state}<|", f"{instructions}<|"))
        is_whole &= "".join(f"[MASK] {name}: {own}" for name, own in criteria.items()) + "<|" in tokenizer.decode(shown)
        try:
            decider.decide(state, {"q": {"type": "choice", "instructions": instructions, "criteria": criteria}})
            assert is_whole
        except TooManyTokens:
            assert not is_whole
            refused += 1
    assert 30 < refused < 120


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_against_stock_layers(laya_folder, dtype, tolerance, device):
    model, question = plain_model(), ASKED["score"]
    with Decider(laya_folder, dtype=dtype, device=str(device)) as decider:
        found = probabilities(decider.decide("late", ASKED)["answers"]["score"])
        tokens, tokenizer = tokens_of(decider, "late", question), decider.default.format.vocabulary.tokenizer
    assert tokenizer.decode(tokens) == (
        "<|im_start|>score question: How urgent?<|im_end|>"
        "[MASK] level 0: 0: not[MASK] level 1: a little.[MASK] level 2: very<|im_end|>late<|im_end|>"
    )
    ids = torch.tensor([tokens])
    hidden = model.head(model.encoder(input_ids=ids).last_hidden_state + model.type_emb.weight[1])
    expected = (model.scorer(hidden[ids == tokenizer.mask_token_id])[:, 0] / 0.8).softmax(0)
    assert found == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize(
    ("state", "instructions", "criteria", "message"),
    [
        (tiny.words(500), "Which?", {"a": None, "b": None}, "the limit is 400"),
        ("late", "Which?", {"a": tiny.words(60), "b": None}, "an option is"),
        ("late", "Which?", {name: tiny.words(20) for name in "abcdefgh"}, "the options come to"),
        ("late", tiny.words(170), {"a": None, "b": None}, "the instructions and the options come to"),
    ],
    ids=["state", "option", "options", "instructions"],
)
def test_nothing_is_cut(decider, state, instructions, criteria, message):
    with pytest.raises(TooManyTokens, match=message):
        decider.decide(state, {"q": {"type": "choice", "instructions": instructions, "criteria": criteria}})


def test_the_mask_tokens_name_stays_text(decider):
    mask = decider.default.format.vocabulary.tokenizer.mask_token_id
    assert tokens_of(decider, "[MASK]", {"type": "noul", "instructions": "[MASK]?"}).count(mask) == 2


def tensors(**changes):
    def change(folder):
        stored = load_file(folder / "model.safetensors") | changes
        save_file({name: own.clone() for name, own in stored.items() if own is not None}, folder / "model.safetensors")

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (setting("rl_agent_config.json", option_layout="parallel"), "option_layout"),
        (setting("rl_agent_config.json", option_attention="causal"), "option_attention"),
        (setting("rl_agent_config.json", head_layers=1), "unexpected tensor head.layers.1"),
        (tensors(**{"scorer.3.bias": None}), "lacks the tensor scorer.3.bias"),
        (tensors(**{"encoder.final_norm.weight": None}), "final_norm.weight"),
        (tensors(**{"encoder.layers.9.mlp.Wo.weight": torch.ones(1)}), "no place for"),
    ],
)
def test_a_checkpoint_that_could_answer_otherwise_is_refused(tmp_path, damage, message):
    damage(write(tmp_path))
    with pytest.raises(LoadError, match=message):
        Decider(tmp_path, **ON_CPU)


def test_it_is_calibrated_and_checked_but_not_trained(laya_folder, tmp_path):
    calibrate(str(laya_folder), make_cases(10), tmp_path / "fitted", 0.05, False, **ON_CPU)
    with Decider(tmp_path / "fitted", **ON_CPU) as fitted:
        assert fitted.default.calibrator.applies and "x_accept" in fitted.decide("late", ASKED)["answers"]["noul"]
    with pytest.raises(TurnoutError, match="turnout calibrate"):
        train(make_cases(40), tmp_path / "trained", recipe(laya_folder))


@pytest.mark.makers
def test_from_the_hub_it_passes_the_checks_that_need_no_real_weights(tmp_path):
    write(tmp_path / "repos/laya")
    with hub(tmp_path / "repos", tmp_path / "cache") as (env, _):
        result = turnout("check", "test/laya", "--dtype", "float32", "--device", "cpu", env=env)
    assert "published in the Laya format" in result.stdout
    assert "FAILED: answers." in result.stdout  # Its weights are random.
