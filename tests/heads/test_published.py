"""Published deciders, against their makers' code where it installs and against plain implementations elsewhere."""

from functools import partial

import checkpoints
import oracles
import pytest
import tiny
import torch
import transformers
from published import QUESTIONS, STATES, WRITERS, assert_parity, in_order, needs_decision, probabilities, setting
from safetensors.torch import load_file, save_file

from turnout.engine import Decider
from turnout.heads.errors import BadRequest, LoadError, TooManyTokens
from turnout.heads.questions import Request, parse

LIST_STATE = ["the parcel ", {"type": "text", "text": "is late"}, {"tries": [1, "é"]}, 7, None, ["a"]]


def pipeline_oracle(folder, model=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {} if model else {"dtype": torch.float32}
    pipeline = transformers.pipeline("decision", model or str(folder), tokenizer=tokenizer, device="cpu", **options)

    def oracle(state, question):
        request = {"state": state, "questions": {"q": question}}
        [(inputs, _)] = pipeline.preprocess(request)["prompts"]
        return probabilities(pipeline(request)["q"]), [inputs["input_ids"][0, : inputs["marks"][0]].tolist()]

    return oracle


@pytest.mark.parametrize("layout", ["merged", "separate", "vllm"])
def test_jev(tmp_path, layout, device):
    assert_parity(
        tmp_path, partial(oracles.jev, *checkpoints.jev(tmp_path, layout)), device, states=[*STATES, LIST_STATE]
    )


@pytest.mark.parametrize("has_judge_config", [True, False])
def test_jev_may_say_in_its_head_that_it_is_merged(tmp_path, has_judge_config):
    oracle = partial(oracles.jev, *checkpoints.jev(tmp_path, "merged"))
    setting("adapter_vllm/decision_head.json", merged=True)(tmp_path)
    setting("judge_config.json", weights_mode=None)(tmp_path)
    if not has_judge_config:
        (tmp_path / "judge_config.json").unlink()
    assert_parity(tmp_path, oracle, states=STATES[:1])


def test_jev_refuses_a_list_with_an_image_that_was_not_sent(tmp_path):
    checkpoints.jev(tmp_path, "separate")
    with Decider(tmp_path) as decider:
        for part in ({"image": "cat.png"}, {"type": "image_url", "image_url": {"url": "cat.png"}}):
            with pytest.raises(BadRequest, match="must be a reference"):
                decider.decide(["Look: ", part], QUESTIONS)
            assert decider.decide({"items": [part]}, QUESTIONS)["answers"].keys() == QUESTIONS.keys()


@needs_decision
def test_jev_against_transformers(tmp_path):
    checkpoints.jev(tmp_path, "separate")
    questions = {name: QUESTIONS[name] for name in ("noul", "choice", "digits")}
    assert_parity(tmp_path, pipeline_oracle(tmp_path), questions=questions, states=[*STATES, LIST_STATE, []])


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("text", {}),
        ("wrapper", {"decision_depth": 2, "decision_final_norm": True}),
        ("full", {"normalize_state": True}),
    ],
)
def test_jeva(tmp_path, layout, settings, device):
    model = checkpoints.jeva(tmp_path, layout, **settings)
    oracle = partial(oracles.jeva, model, torch.load(tmp_path / "head.pt"), settings)
    assert_parity(tmp_path, oracle, device, states=STATES[:2])


def test_jeva_reads_its_options_once_and_keeps_its_limits(tmp_path):
    checkpoints.jeva(tmp_path, "text")
    with Decider(tmp_path, dtype="float32") as decider:
        decider.decide("first", {"q": QUESTIONS["many"]})
        before = decider.statistics().tokens
        decider.decide("late", {"q": QUESTIONS["many"]})
        assert decider.statistics().tokens - before < 10
        with pytest.raises(TooManyTokens, match="300"):
            decider.decide("x", {"q": {"type": "choice", "criteria": {"a": tiny.words(400)}}})
        with pytest.raises(TooManyTokens, match="9,000"):
            decider.decide(tiny.words(9000), {"q": QUESTIONS["noul"]})


def test_agent_decision(tmp_path, device):
    model = checkpoints.agent_decision(tmp_path / "agent")
    assert_parity(tmp_path / "agent", partial(oracles.agent_decision, model), device)
    with Decider(tmp_path / "agent") as decider:
        assert "Licence  cc-by-nc-4.0" in decider.summary()


@pytest.mark.makers
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("hybrid", {}),
        ("hybrid", {"layout": "chat", "temperature_by_options": {"a": 2.0, "b": -0.2}, "neutralize_none": False}),
        ("hybrid_moe", {"isolated_levels": True, "temperature_by_type": {"noul": 2.2, "score": 0.7}}),
    ],
)
def test_decider_against_its_makers(tmp_path, kind, settings):
    from decider import infer, systemone, temperature

    theirs = infer.Decider(str(checkpoints.decider(tmp_path, kind, **settings)), device="cpu")

    def oracle(state, question):
        _, [(_, how, _, _)], items = theirs._system_one_items(state, {"q": question})
        rows = theirs._system_one_probs(
            items, "state_first", temperature=temperature.for_items(theirs.T, theirs.T_by_type, items)
        )
        shares = (
            systemone.combine_isolated([row[1] for row in rows])[0] if how == "iso" else rows[0][: items[0]["nopts"][0]]
        )
        return shares, [item["ids"] for item in items]

    assert_parity(tmp_path, oracle)


@pytest.mark.makers
def test_strands_against_its_makers(tmp_path):
    from strands_decider import infer, modeling, prompting, schema

    folder = checkpoints.strands(tmp_path / "strands")
    theirs = infer.SystemOneEngine(modeling.StrandsDeciderModel.load(str(folder)), infer.EngineConfig(device="cpu"))

    def oracle(state, question):
        asked = prompting.render_question(schema.SystemOneRequest(state="x", questions={"q": question}).questions["q"])
        trunk, branches, offsets = theirs._fit(prompting.render_state(state), [asked.text])
        shares, _ = theirs._slot_probs_batched(trunk, branches, [asked.n_slots], [asked.kind], offsets, [asked])
        return shares[0], [trunk + branches[0]]

    assert_parity(folder, oracle, questions=QUESTIONS)
    theirs.model.save_pretrained(str(tmp_path / "theirs"))  # Their own writer, whose head is a .pt file.
    assert_parity(tmp_path / "theirs", oracle, questions=QUESTIONS, states=STATES[:1])


@needs_decision
@pytest.mark.parametrize("settings", [checkpoints.D3, {}, {"attention_mode": "causal"}], ids=["d3", "pplx", "causal"])
def test_readouts_against_transformers(tmp_path, settings, device):
    checkpoints.readout(tmp_path, **settings)
    assert_parity(tmp_path, pipeline_oracle(tmp_path), device)


@pytest.mark.parametrize("joint", [True, False])
def test_the_joint_prompt_and_d3_turbo(tmp_path, joint, device):
    settings = {"format_version": 2} if joint else checkpoints.D3 | {"attention_mode": "prefix_bidir"}
    model = checkpoints.readout(tmp_path, **settings)

    def oracle(state, question):
        return oracles.readout(model, settings, {"state": state, "questions": {"q": question}})["q"]

    assert_parity(tmp_path, oracle, device)


@needs_decision
@pytest.mark.parametrize("own_template", [False, True])
def test_decision_json(tmp_path, own_template):
    checkpoints.save(checkpoints.text_model(), tmp_path)
    settings = {"temperature": {"noul": 2, "choice": 0.7}, "labels": {"choice": checkpoints.CODES[:200]}}
    if own_template:
        checkpoints.lora(checkpoints.text_model(), tmp_path / "lora")
        settings |= {"noul_options": ["false", "true"], "adapter": "lora"}
        template = "<|im_start|>{{ state|tojson }}.\n{{ question.instructions }} {{ question.options }}:<|mark|> after"
        (tmp_path / "decision_template.jinja").write_text(template)
    checkpoints.write(tmp_path / "decision.json", settings)
    assert_parity(tmp_path, pipeline_oracle(tmp_path, tiny.stock(tmp_path)))
    with Decider(tmp_path) as decider, pytest.raises(BadRequest, match="control token"):
        decider.decide({"<|im_end|>": 1}, QUESTIONS)


@pytest.mark.parametrize("kind", WRITERS)
def test_users_text_stays_text_and_order_never_matters(tmp_path, kind):
    WRITERS[kind](tmp_path / "model")

    def question(word):
        return {"type": "choice", "instructions": word, "criteria": {"z" + word: word, "a": None, "m": "{0}"}}

    with Decider(tmp_path / "model", dtype="float32") as decider:
        controls = decider.default.format.vocabulary.tokenizer.get_added_vocab()

        def markers(word):
            [readout] = decider.default.format.render(
                parse(Request, {"state": word, "questions": {word: question(word)}})
            )
            segments = readout.segments + (readout.options.segments if readout.options else [])
            return [token for segment in segments for token in segment.path() if token in controls.values()]

        assert markers("".join(controls)) == markers("plain")
        alone = {"type": "choice", "criteria": {"only": None}}
        answers = decider.decide("x", {"q": question("a"), "alone": alone})["answers"]
        assert answers == decider.decide("x", {"q": in_order(question("a")), "alone": alone})["answers"]
        assert answers["alone"]["probabilities"] == {"only": 1}


TOO_FEW = {"max_questions": [1], "temperature": [1.05]}


def tensors(name, change):
    return lambda folder: save_file(change(load_file(folder / name)), folder / name)


def without(part):
    return lambda found: {name: tensor for name, tensor in found.items() if part not in name}


def plus(name):
    return lambda found: found | {name: torch.ones(3, 3)}


@pytest.mark.parametrize(
    ("kind", "damage", "named"),
    [
        ("jev", tensors("head.safetensors", without("proj.bias")), "proj.bias"),
        ("jev", tensors("head.safetensors", plus("proj.weight")), "proj.weight"),
        ("jev", tensors("adapter/adapter_model.safetensors", without("1.mlp.up_proj")), "1.mlp.up_proj"),
        ("jev", lambda folder: (folder / "adapter/adapter_config.json").unlink(), "adapter_config.json"),
        ("jev", lambda folder: (folder / "calibration.json").unlink(), "calibration.json"),
        ("jev", setting("judge_config.json", softcap=30), "softcap"),
        ("jev", setting("judge_config.json", verbalizer_ids=list(range(24))), "verbalizer_ids"),
        ("jeva", lambda folder: (folder / "config.yaml").write_text("model: {pooling: mean}"), "pooling"),
        ("jeva", lambda folder: (folder / "config.yaml").write_text("model: {gating: true}"), "gating"),
        ("jeva", lambda folder: torch.save({"core": {}}, folder / "head.pt"), "context_proj.weight"),
        ("jeva", lambda folder: torch.save({"code": print}, folder / "head.pt"), "head.pt"),
        ("agent", setting("calibration.json", buckets=[1.5]), "buckets"),
        ("decider", setting("decider_config.json", schema_first=True), "schema_first"),
        ("decider", setting("decider_config.json", temperature=0), "temperature"),
        ("decider", tensors("model.safetensors", plus("model.extra.weight")), "extra.weight"),
        ("decider", tensors("model.safetensors", plus("lm_head.weight")), "lm_head.weight"),
        ("decider", tensors("model.safetensors", without("lm_head")), "lm_head.weight"),
        ("strands", setting("strands_decider_config.json", head_type="slot"), "head_type"),
        ("strands", tensors("head.safetensors", plus("v.weight")), "v.weight"),
        ("strands", tensors("lora/adapter_model.safetensors", without("0.mlp.down_proj")), "0.mlp.down_proj"),
        ("d3", setting("decision_config.json", attention_mode="windowed"), "attention_mode"),
        ("d3", tensors("model.safetensors", without("layers.1.mlp.up_proj")), "layers.1.mlp.up_proj"),
        ("d3", setting("decision_config.json", prompt_layout="header-v2"), "prompt_layout"),
        ("d3", setting("decision_config.json", temperature_by_questions=TOO_FEW), "temperature_by_questions"),
        ("joint", setting("joint_config.json", readout_offset=1), "readout_offset"),
        ("intern", lambda folder: (folder / "inference.py").unlink(), "inference.py"),
        ("jevk5", setting("jevk5_config.json", method="tree"), "method"),
        ("kev", partial(checkpoints.kev, option_isolation=True), "option_isolation"),
        ("kev", partial(checkpoints.kev, head_dim=16), "k.bias"),
        ("kev", lambda folder: (folder / "adapter_config.json").unlink(), "adapter_config.json"),
        ("kev", lambda folder: torch.save({"base": print}, folder / "head.pt"), "head.pt"),
        ("knowline", lambda folder: (folder / "serve_knowline.sh").write_text("x --header-when-long 9"), "--header"),
        ("knowline", setting("temperatures.json", box=2), "box"),
    ],
)
def test_what_is_missing_extra_or_unknown_stops_the_load_by_name(tmp_path, kind, damage, named):
    WRITERS[kind](tmp_path / "model")
    damage(tmp_path / "model")
    with pytest.raises(LoadError, match=named):
        Decider(tmp_path / "model")
