"""The folder that training writes: its files, its card, and what happens when it is moved or damaged."""

import json
import logging
import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from running import turnout
from safetensors.torch import load_file, save_file
from tickets import ask, make_cases, recipe, write

from turnout.engine import Decider
from turnout.heads.checkpoint.folder import BaseName, Manifest
from turnout.heads.errors import LoadError, TurnoutError
from turnout.training.output.card import write_card
from turnout.training.train import train


def test_every_file_of_a_folder_is_as_readable_as_the_umask_allows(trained):
    (probe := trained.parent / "probe").touch()
    assert {path.stat().st_mode for path in trained.iterdir()} == {probe.stat().st_mode}


def test_a_changed_or_damaged_folder_never_accepts_quietly(trained, folder_of, tmp_path, caplog):
    copy = shutil.copytree(trained, tmp_path / "copy")
    with Decider(copy) as decider:
        assert decider.default.calibrator.applies
    head = load_file(copy / "head.safetensors")
    save_file(head | {"log_scale": head["log_scale"] + 1}, copy / "head.safetensors")
    with caplog.at_level(logging.WARNING), Decider(copy) as decider:
        assert not any(answer["x_accept"] for answer in ask(decider, make_cases(1)[0]).values())
    assert "fitted to other weights" in caplog.text
    with pytest.raises(LoadError, match="trained on other weights"):
        Decider(folder_of("biased"), adapters={"a": trained})
    for name in ["calibration.json", "adapter_model.safetensors"]:
        (copy / name).unlink()
        with pytest.raises(LoadError, match=name):
            Decider(copy)
    (copy / "turnout.json").write_text('{"format_version": 99}')
    with pytest.raises(LoadError, match="format version 99"):
        Decider(copy)


def test_a_hub_id_gives_the_same_calibrated_answers_as_the_folder(trained, tmp_path):
    repository, commit = tmp_path / "hub/models--owner--mine", "a" * 40
    shutil.copytree(trained, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    case, env = make_cases(1, seed=5)[0], {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    options = ["--model", "owner/mine", "--dtype", "float32", "-o", tmp_path / "out.jsonl"]
    assert turnout("decide", write(tmp_path / "case.jsonl", [case]), *options, env=env).returncode == 0
    with Decider(trained, dtype="float32") as decider:
        assert json.loads((tmp_path / "out.jsonl").read_text())["answers"] == ask(decider, case)


def test_nothing_is_overwritten_unasked_and_bad_labels_are_named(trained, dense, tmp_path):
    with pytest.raises(TurnoutError, match="--overwrite"):
        train(make_cases(20), trained, recipe(dense))
    with pytest.raises(TurnoutError, match="never replaced"):
        train(make_cases(20), dense, recipe(dense), overwrite=True)
    bad = write(tmp_path / "bad.jsonl", [make_cases(1)[0].model_copy(update={"labels": {"team": "Sales"}})])
    assert "bad.jsonl: Case 0 labels 'team' as 'Sales'" in turnout("train", bad, "-o", tmp_path / "out").stderr


@pytest.mark.parametrize("revision", [None, "a" * 40])
def test_the_card_names_a_base_on_the_hub_and_never_reads_a_name_as_markup(tmp_path, revision):
    base = BaseName(name="owner/base", revision=revision, digest="0")
    manifest = Manifest(format_version=3, head="set", base=base, depth=2, files=[])
    names = ["<script>", "```\n# heading", "a\r[link](x)", "\n\n<b>", "\n---\nlicense: mit\n---", "{{ 7 * 7 }}"]
    write_card(tmp_path, manifest, {"Calibration": iter(names)})
    card = ModelCard.load(tmp_path / "README.md")
    base_model = {"base_model": "owner/base"} if revision else {}
    assert card.data.to_dict() == {"tags": ["turnout", "decision-model"]} | base_model
    assert "a `set` head on the first 2 layers of `owner/base`" in card.text
    _, section = card.text.split("## Calibration")
    (block,) = MarkdownIt().parse(section)
    assert block.type == "code_block" and block.content.split() == " ".join(names).split()
