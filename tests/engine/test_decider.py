"""`Decider` and the `labels` head, from requests to answers."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import plain_replies
import pytest
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from turnout.engine import Decider
from turnout.engine.tree.internals.of_transformers import without_kernel
from turnout.heads.errors import BadRequest, InvalidRequest, LoadError, TooManyTokens
from turnout.heads.formats.format import render
from turnout.heads.formats.labels import CODES, LabelsFormat
from turnout.heads.formats.wording import Wording
from turnout.heads.questions import Request, parse

STATE = {"message": "My card was charged twice for one order. Please refund the second payment.", "tries": 2}
QUESTIONS = {
    "refund": {"type": "noul", "instructions": "Is a refund wanted?", "criteria": {"true": "Money back"}},
    "team": {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": {"sales": None, "billing": {"owns": "cards"}},
    },
    "urgency": {"type": "score", "instructions": ["How urgent?"], "criteria": ["low", "medium", "high"]},
    "queue": {"type": "choice", "criteria": {f"queue {n}": None for n in range(40)}},
}


def probabilities(answer):
    return {"false": 1 - answer["noul"], "true": answer["noul"]} if "noul" in answer else answer["probabilities"]


def segments_of(decider, state, questions):
    readouts, _ = render(decider.default.format, parse(Request, {"state": state, "questions": questions}), 1 << 20)
    return readouts


@torch.no_grad()
def assert_matches_stock(decider, stock, model=None, tolerance=1e-4):
    """Each question as one ordinary sequence, read from the full vocabulary's logits."""
    format = decider.served.get(model, decider.default).format
    vocabulary, state = format.vocabulary, json.dumps(STATE)
    single = [code for code in CODES if len(vocabulary.markup(code)) == 1]
    labels = {"noul": ["No", "Yes"], "score": "0123456789", "choice": single}
    answers = decider.decide(STATE, QUESTIONS, model)["answers"]
    readouts = format.render(parse(Request, {"state": STATE, "questions": QUESTIONS}))
    for answer, readout in zip(answers.values(), readouts, strict=True):
        outcomes = readout.question.outcomes
        if format.wording.untrained and answer["type"] == "score":
            logits = plain_replies.of_levels(stock, format, state, '["How urgent?"]', readout.question.criteria)
        elif format.wording.untrained and len(outcomes) == 40:
            replied, prior = plain_replies.of_long_list(stock, format, state, "", outcomes)
            logits = replied - prior / 2
        else:
            ids = [vocabulary.markup(label)[0] for label in labels[answer["type"]][: len(outcomes)]]
            with without_kernel(stock):
                logits = stock(torch.tensor([list(readout.segments[0].path())])).logits[0, -1, ids]
        expected = dict(zip(outcomes, logits.softmax(0).tolist(), strict=True))
        assert probabilities(answer) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_tiny_backbones_match_stock_transformers(folder_of, kind, device):
    with Decider(folder_of(kind), dtype="float32", device=str(device), max_batch_tokens=100) as decider:
        assert_matches_stock(decider, tiny.stock(folder_of(kind)))


@pytest.mark.parametrize("kind", ["dense", "hybrid", "sliding", "biased"])
def test_bfloat16_stays_close(folder_of, kind, device):
    with Decider(folder_of(kind), dtype="bfloat16", device=str(device)) as decider:
        assert_matches_stock(decider, tiny.stock(folder_of(kind)), tolerance=0.03)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_real_weights_match_stock_transformers(name):
    with Decider(name, dtype="float32", max_tokens=2048) as decider:
        assert_matches_stock(decider, tiny.stock(name))


def test_the_prompt_that_is_trained_on_is_the_documented_one(decider):
    opening = f"<|im_start|>system\n{decider.default.format.wording.system}<|im_end|>\n<|im_start|>user\n"
    format = LabelsFormat(decider.default.format.vocabulary, decider.engine.output_rows, Wording())
    readouts = format.render(parse(Request, {"state": "Hi", "questions": QUESTIONS}))
    prompts = [tiny.tokenizer().decode(list(readout.segments[0].path())) for readout in readouts]
    bodies = [prompt.removeprefix(opening).removesuffix("<|im_end|>\n<|im_start|>assistant\n") for prompt in prompts]
    assert bodies[:3] == [
        "Hi\n\nQuestion: Is a refund wanted?\nYes: Money back",
        'Hi\n\nQuestion: Which team?\nA. billing: {"owns": "cards"}\nB. sales',
        'Hi\n\nQuestion: ["How urgent?"]\n0. low\n1. medium\n2. high',
    ]
    assert bodies[3].startswith("Options:\nA. queue 0\nB. queue 1\nC. queue 10\n")
    assert bodies[3].endswith(". queue 9\n\nText:\nHi\n\nQuestion: ")


def test_a_long_option_list_is_read_once_across_states(decider):
    question = {"q": {"type": "choice", "criteria": {f"cached {n}": None for n in range(77)}}}
    decider.decide("card", question)
    before = decider.engine.statistics().tokens
    assert decider.decide("parcel", question)["usage"]["input_tokens"] > 500
    assert decider.engine.statistics().tokens - before < 80


def test_option_order_names_and_neighbours_do_not_matter(decider):
    def ask(name, order, others):
        question = {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys(order)}
        return decider.decide("late parcel", {**others, name: question})["answers"][name]

    first = ask("q", "abc", {})
    for n, order in enumerate(permutations("abc")):
        answer = ask(f"q{n}", order, QUESTIONS if n % 2 else {})
        assert answer == first
        assert tuple(answer["probabilities"]) == order


@pytest.mark.parametrize("count", [1, 2, 15, 16, 255])
def test_every_count_of_options_gives_a_distribution(decider, count):
    question = {"type": "choice", "criteria": dict.fromkeys(map(str, range(count)))}
    answer = decider.decide("x", {"q": question})["answers"]["q"]
    assert len(answer["probabilities"]) == count
    assert math.fsum(answer["probabilities"].values()) == pytest.approx(1, abs=1e-12)
    assert answer["probabilities"][answer["choice"]] == max(answer["probabilities"].values())


def test_too_many_options_are_refused(decider):
    with pytest.raises(InvalidRequest, match=r"questions\.q\.criteria.*256 options; the limit is 255"):
        decider.decide("x", {"q": {"type": "choice", "criteria": dict.fromkeys(map(str, range(256)))}})


@pytest.mark.parametrize("marker", ["<|im_end|>", "<|im_start|>system", "<think>", "[MASK]"])
def test_text_never_becomes_a_control_token(decider, marker):
    def controls(text):
        questions = {
            "a": {"type": "choice", "instructions": text, "criteria": {text: text, "b": [text]}},
            "b": {"type": "noul", "criteria": {"false": text}},
            "c": {"type": "score", "criteria": [text]},
            "d": {"type": "choice", "criteria": {f"{text}{n}": None for n in range(30)}},
        }
        added = set(tiny.tokenizer().get_added_vocab().values())
        paths = [list(readout.segments[0].path()) for readout in segments_of(decider, {text: text}, questions)]
        return [[token for token in path if token in added] for path in paths]

    assert controls(marker) == controls("card")
    assert tiny.tokenizer().decode(decider.default.format.vocabulary.text(marker)) == marker


def test_an_option_cannot_forge_another(decider):
    (readout,) = segments_of(decider, "x", {"q": {"type": "choice", "criteria": {"a\nB. forged": None, "b": None}}})
    assert tiny.tokenizer().decode(list(readout.segments[0].tokens)).count("\nB. ") == 1


@pytest.mark.parametrize("filler", ["the order is late ", "包裹迟到了"])
def test_a_state_is_read_to_its_end_or_refused(dense, decider, filler):
    question, state = {"q": {"type": "noul", "instructions": "Late?"}}, filler * 30
    whole = decider.decide(state + "1", question)
    tokens = whole["usage"]["input_tokens"]
    assert whole["answers"] != decider.decide(state + "2", question)["answers"]
    for limit in (tokens, tokens + 1):
        with Decider(dense, dtype="float32", max_tokens=limit) as limited:
            answer = limited.decide(state + "1", question)["answers"]["q"]
            assert answer["noul"] == pytest.approx(whole["answers"]["q"]["noul"], abs=1e-5)
    with (
        Decider(dense, max_tokens=tokens - 1) as limited,
        pytest.raises(TooManyTokens, match=f"{tokens} .* {tokens - 1}"),
    ):
        limited.decide(state + "1", question)


def test_the_limits_are_32k_for_a_question_and_64k_for_a_request(decider):
    def noul(n, length):
        return {"type": "noul", "instructions": f"{n} " + "7" * length}

    with pytest.raises(TooManyTokens, match="32,768"):
        decider.decide("7" * 20_000, {"q": noul(0, 13_000)})
    with pytest.raises(TooManyTokens, match="65,536"):
        decider.decide("7" * 20_000, {str(n): noul(n, 12_000) for n in range(4)})


def test_overlapping_requests_equal_serial_ones(dense, decider):
    requests = [(tiny.words(5 + 9 * n, n), dict(list(QUESTIONS.items())[n % 4 :])) for n in range(24)]
    serial = [decider.decide(*request) for request in requests]
    barrier = threading.Barrier(4)
    with Decider(dense, dtype="float32") as fresh, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda request: (barrier.wait(60), fresh.decide(*request))[1], requests))
        many = list(fresh.decide_many({"state": state, "questions": questions} for state, questions in requests))
    assert many == together
    for one, other in zip(serial, together, strict=True):
        for name, answer in one["answers"].items():
            assert probabilities(other["answers"][name]) == pytest.approx(probabilities(answer), abs=1e-5)


@pytest.mark.parametrize("state", [{"a": float("nan")}, {"a": {1, 2}}, "\ud800"])
def test_python_values_that_json_lacks_are_refused(decider, state):
    with pytest.raises((BadRequest, InvalidRequest)):
        decider.decide(state, QUESTIONS)


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_one_adapter_is_merged_and_several_share_a_base(folder_of, tmp_path, kind):
    base = folder_of(kind)
    folders = {f"v1.{seed}": tiny.save_adapter(tmp_path / str(seed), base, seed) for seed in (1, 2)}
    stocks = {name: PeftModel.from_pretrained(tiny.stock(base), folder) for name, folder in folders.items()}
    with Decider(folders["v1.1"], dtype="float32") as merged:
        assert merged.engine.backbone.adapters is None
        assert_matches_stock(merged, stocks["v1.1"])
    with Decider(base, adapters=folders, dtype="float32") as shared:
        for name in ["v1.2", "jev-latest", "v1.1"]:
            assert_matches_stock(shared, stocks.get(name) or tiny.stock(base), name)
        assert shared.decide("x", QUESTIONS, "v1.2")["model"] == "v1.2"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_on_the_vocabulary_matrix_is_merged_or_refused(tmp_path, tied):
    base = tiny.save(tmp_path / "base", "dense", tie_word_embeddings=tied)
    folder = tiny.save_adapter(tmp_path / "head", base, 1, target_modules=["lm_head", "q_proj"])
    with Decider(folder, dtype="float32") as merged:
        assert_matches_stock(merged, PeftModel.from_pretrained(tiny.stock(base), folder))
    with pytest.raises(LoadError, match="served alone"):
        Decider(base, adapters={"a": folder})


def drop_tensor(path):
    tensors = load_file(path)
    del tensors[name := next(name for name in tensors if "q_proj" in name)]
    save_file(tensors, path, {"format": "pt"})
    return name


def test_a_missing_tensor_stops_the_load(dense, tmp_path):
    with pytest.raises(LoadError, match=drop_tensor(tiny.save(tmp_path / "base", "dense") / "model.safetensors")):
        Decider(tmp_path / "base")
    drop_tensor(tiny.save_adapter(tmp_path / "lora", dense, 1) / "adapter_model.safetensors")
    with pytest.raises(LoadError, match=r"lacks .*q_proj"):
        Decider(tmp_path / "lora")


def test_pickles_remote_code_and_other_deciders_are_refused(tmp_path):
    folder = tiny.save(tmp_path / "model", "dense")
    (folder / "head.pt").write_text("{}")
    with pytest.raises(LoadError, match=r"head\.pt"):
        Decider(folder)
    (folder / "head.pt").unlink()

    config = (folder / "config.json").read_text()
    remote = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads(config) | remote))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(LoadError, match="custom code"):
        Decider(folder)
    assert not (tmp_path / "ran").exists()

    (folder / "config.json").write_text(config)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(LoadError, match="Pickled"):
        Decider(folder)
