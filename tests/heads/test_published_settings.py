"""What published deciders' settings may and may not do: low temperatures, unknown keys, rival formats, revisions."""

import json
import shutil
import subprocess
import sys

import checkpoints
import pytest
import torch
import transformers
import yaml
from hub import COMMIT, commit_of, hub
from published import QUESTIONS, WRITERS, needs_decision, probabilities
from running import ENV
from tickets import make_cases, recipe

from turnout.engine import Decider
from turnout.engine.models import room
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.bases.files import locate
from turnout.heads.bases.releases import PINNED
from turnout.heads.checkpoint import folder as our_folder
from turnout.heads.checkpoint.recognise import Checkpoint, recognise
from turnout.heads.errors import LoadError
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.formats.wording import Wording
from turnout.heads.published import recognise_published
from turnout.heads.questions import Request, parse
from turnout.training.fitting.recipe import CPU_BASE
from turnout.training.train import train

JSON_HEAD = "adapter_vllm/decision_head.json"
STRANDS = "strands_decider_config.json"
ASKED = {name: QUESTIONS[name] for name in ("noul", "choice", "digits")}


def decision_json(folder):
    checkpoints.write(checkpoints.save(checkpoints.text_model(), folder) / "decision.json", {})


def plain_adapter(folder):
    checkpoints.lora(checkpoints.text_model(), folder, checkpoints.save(checkpoints.text_model(), folder / "base"))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    kinds = ("jev", "jeva", "agent", "decider", "strands", "d3", "joint")
    writers = {kind: WRITERS[kind] for kind in kinds} | {
        "jev35": lambda folder: checkpoints.jev(folder, "merged"),
        "decision.json": decision_json,
        "stock": lambda folder: checkpoints.save(checkpoints.text_model(), folder),
        "adapter": plain_adapter,
    }
    folders = {kind: tmp_path_factory.mktemp("original") / "model" for kind in writers}
    for kind, write in writers.items():
        write(folders[kind])
    return folders


@pytest.fixture
def variant(originals, tmp_path_factory):
    """A copy of a tiny checkpoint, with changes to its files. A dot in a key goes down a level."""

    def make(kind, changes):
        folder = shutil.copytree(originals[kind], tmp_path_factory.mktemp("variant") / "model")
        for name, settings in changes.items():
            path = folder / name
            read, dump = (yaml.safe_load, yaml.safe_dump) if path.suffix == ".yaml" else (json.loads, json.dumps)
            content = read(path.read_text()) if path.exists() else {}
            for dotted, value in settings.items():
                *parents, key = dotted.split(".")
                level = content
                for parent in parents:
                    level = level.setdefault(parent, {})
                level[key] = value
            path.write_text(dump(content))
        return folder

    return make


def answers(model):
    with Decider(model, dtype="float32", device="cpu") as decider:
        reply = decider.decide("the parcel is late", ASKED)["answers"]
    return [p for answer in reply.values() for p in probabilities(answer)]


def as_built_by_0_2(base_folder):
    """A checkpoint with the manifest that Turnout 0.2 gave a calibrated copy of the base."""
    base = recognise_published(locate(base_folder))
    manifest = our_folder.Manifest.on(base, base_rules=1, head="published", files=[])
    return Checkpoint(base.source, base, (), manifest)


def zero_rows(ids):
    return torch.zeros(len(ids), checkpoints.WIDTH), torch.zeros(len(ids))


def by_type(noul, choice, score):
    return {"temperature_by_type": {"noul": noul, "choice": choice, "score": score}}


@pytest.mark.parametrize(
    ("kind", "file", "shipped", "applied"),
    [
        ("decider", "decider_config.json", by_type(0.05, 2.098, 3.152), by_type(2.795, 2.098, 3.152)),
        ("decider", "decider_config.json", by_type(0.05, 2.465, 2.833), by_type(3.185, 2.465, 2.833)),
        ("decider", "decider_config.json", by_type(0.05, 0.5, 0.49), by_type(1.3, 0.5, 1.3)),  # 1.3 is its general one.
        ("decider", "decider_config.json", {"temperature": 0.2}, {"temperature": 1}),
        ("decider", "decider_config.json", {"temperature_by_options": {"a": 0.4, "b": -1}}, {"temperature": 1}),
        ("jev", "calibration.json", {"per_kind.choice": 0.1}, {"per_kind.choice": 1}),
        ("agent", "calibration.json", {"buckets.noul:2": 0.05}, {"buckets.noul:2": 1.5}),
        ("agent", "calibration.json", {"global": 0.3}, {"global": 1}),
        (
            "strands",
            STRANDS,
            {"temperature": 0.1, "temperature_by_kind.noul": 0.2},
            {"temperature": 1, "temperature_by_kind.noul": 1},
        ),
        ("d3", "decision_config.json", {"temperature": 0.05}, {"temperature": 1}),
        pytest.param("decision.json", "decision.json", {"temperature.noul": 0.05}, {}, marks=needs_decision),
    ],
)
def test_a_temperature_under_a_half_is_replaced_with_a_warning(variant, caplog, kind, file, shipped, applied):
    expected = answers(variant(kind, {file: applied}))
    assert "temperature" not in caplog.text
    assert answers(variant(kind, {file: shipped})) == pytest.approx(expected, abs=1e-6)
    [warning] = [record for record in caplog.records if "temperature" in record.message]
    assert warning.levelname == "WARNING"
    assert "Turnout uses" in warning.message


def test_training_starts_from_the_mended_logits(variant, tmp_path):
    trained = []
    for noul in (0.05, 2.795):
        base = variant("decider", {"decider_config.json": by_type(noul, 2.098, 3.152)})
        train(make_cases(60), tmp_path / str(noul), recipe(base, epochs=0.5))
        trained.append(answers(tmp_path / str(noul)))
    assert trained[0] == pytest.approx(trained[1], abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "file", "key", "value"),
    [
        ("d3", "decision_config.json", "final_logit_softcapping", 30),
        ("joint", "decision_config.json", "midloop", {"steps": 2}),
        ("joint", "joint_config.json", "separator", "|"),
        ("decider", "decider_config.json", "second_reading", {"below": 0.6}),
        ("decider", "decider_config.json", "add_bos", False),
        ("decider", "decider_config.json", "system_prompt", "Answer with care."),
        ("decider", "config.json", "is_causal", False),
        ("jev", "judge_config.json", "readout.prefix_token", "<bos>"),
        ("jev", "judge_config.json", "slots.abstain", 23),
        ("jev", "calibration.json", "per_option_count", {"2": 1.4}),
        ("jev35", JSON_HEAD, "prefix_token", 2),
        ("agent", "calibration.json", "prior", [0.2, 0.8]),
        ("agent", "calibration.json", "buckets.53-255", 1.1),
        ("jeva", "config.yaml", "model.gating", True),
        ("jeva", "config.yaml", "temperature", 2),
        ("strands", STRANDS, "option_isolation", True),
    ],
)
def test_an_unknown_key_stops_the_load_by_name(variant, kind, file, key, value):
    folder = variant(kind, {file: {key: value}})
    with pytest.raises(LoadError, match=rf"{file} sets {key}\b"):
        recognise(folder)
    if key not in ("model.gating", "option_isolation"):  # Turnout 0.2 refused these too.
        assert as_built_by_0_2(folder).base_rules == 1, "what was fitted to the base as it was read then still opens"


# The keys that the makers' own files have, besides those of the tiny checkpoints. The values do not matter.
REAL_KEYS = {
    "decider": {
        "decider_config.json": "base release_date recipe requires max_options max_state_tokens vllm_attention "
        "schema_first_trained temperature_schema_first temperature_schema_first_by_type noul_temperature_note"
    },
    "jev": {
        "judge_config.json": "base_model_path hidden_size kinds model_name model_version lm_head_included lora "
        "trained_stage source_checkpoint",
        "calibration.json": "per_kind_family fit diagnostic_calibration_split source fit_rows d1_excluded",
    },
    "jev35": {JSON_HEAD: "note"},
    "d3": {"decision_config.json": "base_model revision readout_dtype validated_length"},
    "joint": {
        "decision_config.json": "base_model revision step provenance initial_artifact training_schedule",
        "joint_config.json": "usage",
    },
    "jeva": {"config.yaml": "model.lora model.torch_dtype model.head_path data.train_path train.steps"},
}


@pytest.mark.parametrize("kind", REAL_KEYS)
def test_the_keys_of_real_releases_and_null_ones_load(originals, variant, kind):
    changes = {file: dict.fromkeys(keys.split(), "x") | {"later": None} for file, keys in REAL_KEYS[kind].items()}
    assert recognise(variant(kind, changes)).base.kind == recognise(originals[kind]).base.kind


@pytest.mark.parametrize(
    ("kind", "own_file", "other_file"),
    [
        ("decider", "decider_config.json", "decision_config.json"),
        ("decider", "decider_config.json", "decision.json"),
        ("decider", "decider_config.json", "adapter_config.json"),
        ("d3", "decision_config.json", "judge_config.json"),
        ("d3", "decision_config.json", "joint_config.json"),
        ("strands", STRANDS, "decider_config.json"),
        ("agent", "calibration.json", "decision.json"),
    ],
)
def test_a_folder_that_two_formats_claim_stops_the_load(variant, kind, own_file, other_file):
    with pytest.raises(LoadError, match=f"(?=.*{own_file})(?=.*{other_file})"):
        recognise(variant(kind, {other_file: {}}))


@pytest.mark.parametrize("kind", ["stock", "adapter", "decider", "jev", "d3"])
def test_a_stray_thresholds_file_claims_nothing(originals, variant, kind):
    found = recognise(variant(kind, {"thresholds.json": {"refund": 0.9}}))
    assert found.base.kind == recognise(originals[kind]).base.kind


def test_agent_decision_without_its_temperatures_is_no_plain_adapter(originals, tmp_path):
    folder = shutil.copytree(originals["agent"], tmp_path / "AgentDecision-4B")
    (folder / "calibration.json").unlink()
    with pytest.raises(LoadError, match=r"calibration\.json"):
        recognise(folder)


@pytest.mark.parametrize("kind", ["d3", "jev35"])
def test_text_is_split_by_the_tokenizer_that_the_folder_names(variant, kind):
    folder = variant(kind, {"tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer"}})
    # One merge that joins a letter to the vowel sign after it, which only Qwen3_5Tokenizer keeps in one word.
    spec = json.loads((folder / "tokenizer.json").read_text())
    [(letters, _)] = checkpoints.tokenizer_once.backend_tokenizer.pre_tokenizer.pre_tokenize_str("क")
    vocab, merges = spec["model"]["vocab"], spec["model"]["merges"]
    vocab[letters[-1] + letters[0]] = vocab.pop("".join(merges.pop()))
    merges.append([letters[-1], letters[0]])
    checkpoints.write(folder / "tokenizer.json", spec)
    request = parse(Request, {"state": "किताब कि", "questions": {"q": QUESTIONS["noul"]}})

    def prompt(checkpoint, tokenizer_class):
        vocabulary = Vocabulary(tokenizer_class.from_pretrained(folder), 1000)
        [readout] = checkpoint.format(vocabulary, zero_rows, checkpoints.WIDTH).render(request)
        return list(readout.segments[0].path())

    as_named = prompt(as_built_by_0_2(folder), transformers.Qwen2Tokenizer)
    assert prompt(recognise(folder), transformers.Qwen3_5Tokenizer) == as_named
    assert prompt(as_built_by_0_2(folder), transformers.Qwen3_5Tokenizer) != as_named


def test_a_folder_from_0_2_still_gives_jev_a_list_as_json(originals):
    def prompt(checkpoint, state):
        request = parse(Request, {"state": state, "questions": {"q": QUESTIONS["noul"]}})
        [readout] = checkpoint.format(
            Vocabulary(checkpoints.tokenizer_once, 1000), zero_rows, checkpoints.WIDTH
        ).render(request)
        return checkpoints.tokenizer_once.decode(list(readout.segments[0].path()))

    assert '[state] ["la", "te"]\n' in prompt(as_built_by_0_2(originals["jev"]), ["la", "te"])
    assert "[state] late\n" in prompt(recognise(originals["jev"]), ["la", "te"])


def test_every_default_model_is_pinned():
    assert {*room.GPU_DEFAULTS, room.CPU_MODEL, CPU_BASE} <= PINNED.keys()


SHOW_REVISIONS = """
import json, sys
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.errors import LoadError

for model in sys.argv[1:]:
    try:
        source = recognise(model).source
        print(source.name, source.revision, json.loads((source.path / "decider_config.json").read_text())["version"])
    except LoadError as error:
        print(str(error).splitlines()[0])
"""


def test_a_default_is_fetched_at_its_pin_and_any_revision_may_be_named(variant, tmp_path):
    name = "Mapika/decider-4b"
    revisions = {"": {"version": "newest"}, "@v1": {"version": "old"}, "@v9": {"prompt_layout": "new"}}
    # The pinned release's file was never seen whole, so a key that we do not know must not stop the default.
    revisions[f"@{PINNED[name]}"] = {"version": "pinned", "unheard_of": 1}
    for suffix, settings in revisions.items():
        shutil.copytree(variant("decider", {"decider_config.json": settings}), tmp_path / f"repos/decider-4b{suffix}")
    models = [name + suffix for suffix in ("", "@main", "@v1", f"@{commit_of('v1')}", "@v9", "@v2", "@")]
    with hub(tmp_path / "repos", tmp_path / "cache") as (env, _):
        command = [sys.executable, "-c", SHOW_REVISIONS, *models]
        lines = subprocess.run(command, env=ENV | env, capture_output=True, text=True, check=True).stdout.splitlines()
    old = f"{name} {commit_of('v1')} old"
    assert lines[:4] == [f"{name} {PINNED[name]} pinned", f"{name} {COMMIT} newest", old, old]
    assert "sets prompt_layout" in lines[4]
    assert lines[5].startswith(f"{name}@v2 is not a folder, and the Hub did not supply it")
    assert "owner/name@revision" in lines[6]


@pytest.mark.parametrize(
    ("file", "content", "decider"),
    [
        ("joint_head_config.json", {}, "Clef"),
        ("readout.json", {"readout": "slot_lm"}, "elephant-1"),
        ("serve_config.json", {"labels": ["A"]}, "H2O-Lightning"),
    ],
)
def test_a_known_decider_with_no_format_here_is_refused_by_name(variant, file, content, decider):
    with pytest.raises(LoadError, match=f"{decider}.*{file}"):
        recognise(variant("stock", {file: content}))


def test_a_decider_with_none_of_its_own_files_is_known_by_its_name(originals, tmp_path):
    for name, advice in (("OneJev-4B", "does not implement"), ("KnowLine-4B-Gen5.5", "whole repository")):
        with pytest.raises(LoadError, match=advice):
            recognise(shutil.copytree(originals["stock"], tmp_path / name))
    assert recognise(shutil.copytree(originals["adapter"], tmp_path / "JevK5-mine")).adapter


@pytest.mark.parametrize("file", ["jevk5_config.json", "joint_head_config.json"])
def test_what_was_built_on_a_decider_as_on_a_chat_model_keeps_that_reading(variant, tmp_path, file):
    stock = BaseCheckpoint.stock(locate(variant("stock", {file: {}})))
    manifest = our_folder.Manifest.on(stock, head="labels", wording=Wording(), files=[])
    our_folder.write_json(tmp_path / our_folder.MANIFEST, manifest)
    assert recognise(tmp_path).digest == Checkpoint(stock.source, stock, (), manifest).digest


def test_what_0_2_built_on_d3_ultra_has_no_header(variant):
    checkpoint = as_built_by_0_2(variant("d3", {"decision_config.json": checkpoints.D3_ULTRA}))
    format = checkpoint.format(Vocabulary(checkpoints.tokenizer_once, 1000), zero_rows, checkpoints.WIDTH)
    [readout] = format.render(parse(Request, {"state": "late", "questions": {"q": QUESTIONS["noul"]}}))
    assert "user\nState:\nlate" in checkpoints.tokenizer_once.decode(list(readout.segments[0].path()))
    assert readout.temperature == 1.7
