"""Intern-Decision, JevK5 and Kev against the copies of their makers' code that two packages carry."""

import runpy
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import checkpoints
import oracles
import pytest
import tiny
import tiny_vision
import transformers
from published import QUESTIONS, STATES, STRUCTURED_LEVELS, assert_answers, assert_parity, loaded

pytestmark = pytest.mark.makers
NESTED_STATE = {"none": None, "yes": True, "rows": [{"a": [1.5, []], "b": {}}, " indented", ["x\ny"]], "<|im_end|>": 1}


def options(count):
    return {"type": "choice", "instructions": "Which?", "criteria": {f"tool {n}": None for n in range(count)}}


def intern_oracle(model):
    # Its package needs a Mac, but this one file does not.
    theirs = SimpleNamespace(**runpy.run_path(str(Path(find_spec("intern_decision_mlx").origin).with_name("_ref.py"))))
    tokenizer = checkpoints.intern_tokenizer()

    def oracle(request):
        compiled = theirs.compile_row(request)
        text = tokenizer.apply_chat_template(compiled.messages, tokenize=False, add_vision_id=True)
        prompt = oracles.Prompt(model, text, request.get("images", ()), tokenizer)
        markers = [n for n, id_ in enumerate(prompt.ids) if id_ == tokenizer.convert_tokens_to_ids("<decision>")]
        logits, answers = model.lm_head(prompt.hidden()), {}
        for name, marker in zip(compiled.fields, markers, strict=True):
            symbols = compiled.symbols[name]
            raw = logits[marker - 1, tokenizer.convert_tokens_to_ids(symbols)].softmax(0).tolist()
            shares = theirs.scale_probabilities(dict(zip(symbols, raw, strict=True)), 1.99)
            answers[name] = list(shares.values()), [prompt.ids[: markers[-1]]]  # Nothing later can sway an answer.
        return answers

    return oracle


def test_intern_decision(tmp_path):
    oracle = intern_oracle(checkpoints.intern_decision(tmp_path))
    tiny_vision.save_processor(tmp_path)
    ends_in_space = {'a "quoted" é': {"type": "choice", "criteria": {"a": None, "b": "spaces  \n"}}}
    questions = QUESTIONS | STRUCTURED_LEVELS | {"many": options(62)} | ends_in_space
    images = [tiny_vision.picture(0), tiny_vision.picture(1, 60, 130)]
    with loaded(tmp_path) as decider:
        for state in STATES:
            assert_answers(decider, oracle, {"state": state, "questions": questions})
        assert_answers(decider, oracle, {"state": "Look.", "questions": ends_in_space, "images": images})


def test_jevk5(tmp_path):
    from ollajev._vendor.jevk5 import prompt as theirs

    model, tokenizer = checkpoints.jevk5(tmp_path), checkpoints.tokenizer_once

    def oracle(state, question):
        prompts = []

        def read(texts):
            prompts.append(tokenizer.encode(theirs.prompt_text(state, question["instructions"], texts)))
            logits = model.lm_head(tiny.plain_hidden(model, prompts[-1])[-1])
            return (
                (logits[tokenizer.convert_tokens_to_ids(list(theirs.LETTERS[: len(texts)]))] / 1.22).softmax(0).tolist()
            )

        names, texts = zip(*theirs.decision_options(question), strict=True)
        shares = dict(zip(names, theirs.spread(read, list(texts), "knockout", 0.93), strict=True))
        return [shares[name] for name in sorted(names)], prompts

    assert_parity(tmp_path, oracle, questions=QUESTIONS | STRUCTURED_LEVELS | {"many": options(16)})
    knockouts = {
        str(count): options(count) for count in (17, 40, 255)
    }  # In the second, one place in the final is open.
    assert_parity(tmp_path, oracle, questions=knockouts, states=STATES[2:3])


@pytest.mark.parametrize("weights", ["lora", "full"])
def test_kev(tmp_path, weights):
    from ollajev._vendor.kev import api, checkpoint, model

    folder = checkpoints.kev(tmp_path / "kev", weights)
    tokenizer, theirs = checkpoint.Checkpoint(folder).load("cpu")

    def oracle(state, question):
        record, _ = api.to_record(api.SystemOneRequest(state=state, questions={"q": question}))
        encoded = model.admit(theirs, tokenizer, record)
        return theirs.forward(encoded)[0].softmax(0), [encoded["ids"]]

    questions = QUESTIONS | STRUCTURED_LEVELS | {"unasked": options(3) | {"instructions": None}}
    assert_parity(folder, oracle, questions=questions, states=[NESTED_STATE, *(STATES if weights == "lora" else [])])


@pytest.mark.parametrize("layout", ["plain", "chat"])
def test_deciders_images(tmp_path, layout):
    from decider import images, infer, systemone, vision_reader

    whole = checkpoints.decider_with_vision(tmp_path, layout=layout)
    theirs = infer.Decider(str(tmp_path), device="cpu")
    # Its own constructor needs torchvision and a server's engine.
    reader = object.__new__(vision_reader.VisionReader)
    reader.ip, reader.merge = transformers.Qwen2VLImageProcessorPil.from_pretrained(tmp_path / "vision"), 2
    reader.vs, reader.pad, reader.ve = map(checkpoints.single, tiny_vision.QWEN_TOKENS)

    def oracle(request):
        text, shown = images.place_images(
            systemone.render_state(request["state"]), {}, request["assets"], 4, vision_reader.reference_text
        )
        answers = {}
        for name, question in request["questions"].items():
            [item] = theirs._system_one_items(text, {name: question})[2]
            inputs = dict(reader.add_images([item], shown))
            hidden = tiny_vision.stock_hidden(whole, item["ids"], inputs)[item["slots"][0]]
            labels = [checkpoints.single(code) for code in checkpoints.CODES[: item["nopts"][0]]]
            answers[name] = (whole.lm_head(hidden)[labels] / 1.3).softmax(0), [item["ids"]]
        return answers

    small, over_the_cap = tiny_vision.picture(0), tiny_vision.picture(1, 1000, 700)
    question = {"q": {"type": "noul", "instructions": "Is it torn?"}}
    with loaded(tmp_path) as decider:
        state = {"front": "@a", "notes": ["@ab, then @a", *range(8)]}
        assert_answers(
            decider, oracle, {"state": state, "questions": question, "assets": {"@a": small, "@ab": over_the_cap}}
        )
        questions = question | {"choice": QUESTIONS["choice"]}
        assert_answers(decider, oracle, {"state": "See @a.", "questions": questions, "assets": {"@a": small}})
