"""The steps of docs/moving.md. A moved decider must give the same answers, and accept the same ones."""

import json
import shutil
import subprocess

import pytest
from hub import COMMIT, hub
from running import BIN, ENV, turnout
from tickets import QUESTIONS, ask, make_cases, recipe, write

from turnout.engine import Decider
from turnout.heads.errors import LoadError
from turnout.training.train import train

pytestmark = pytest.mark.walkthrough

TEAM = {"team": QUESTIONS["team"]}
ASKED = make_cases(5, seed=9, questions=TEAM)


@pytest.fixture(scope="module")
def original(encoder, tmp_path_factory):
    """A decider's folder, and its answers where it was trained."""
    root, cases = tmp_path_factory.mktemp("moving"), make_cases(80, questions=TEAM)
    train(cases, root / "router", recipe(encoder), files=[write(root / "cases.jsonl", cases)])
    answers = answers_of(root / "router")
    assert any(each["team"]["x_accept"] for each in answers)
    return root / "router", answers


def answers_of(model):
    with Decider(model, device="cpu", dtype="float32") as decider:
        return [ask(decider, case) for case in ASKED]


def copy_with_base(folder, copy, **base):
    shutil.copytree(folder, copy)
    manifest = json.loads((copy / "turnout.json").read_text())
    (copy / "turnout.json").write_text(json.dumps(manifest | {"base": manifest["base"] | base}))
    return copy


def test_a_base_in_a_folder_moves_with_its_decider(original, encoder, encoder_of, tmp_path):
    folder, answers = original
    moved_base = shutil.copytree(encoder, tmp_path / "base")
    assert answers_of(copy_with_base(folder, tmp_path / "router", name=str(moved_base))) == answers
    with pytest.raises(LoadError, match="was trained on other weights"):
        answers_of(copy_with_base(folder, tmp_path / "astray", name=str(encoder_of("distilbert"))))


def test_a_decider_goes_to_the_hub_and_from_there_to_a_machine_with_no_network(original, encoder, tmp_path):
    folder, answers = original
    shutil.copytree(encoder, tmp_path / "repos/base")
    router = copy_with_base(folder, tmp_path / "router", name="test/base", revision=COMMIT)
    asked = write(tmp_path / "asked.jsonl", ASKED)

    def decided(model, output, env):
        done = turnout("decide", asked, "--model", model, "-o", output, "--device=cpu", "--dtype=float32", env=env)
        assert done.returncode == 0, done.stderr
        replies = [json.loads(line)["answers"]["team"] for line in output.read_text().splitlines()]
        return [(reply["x_accept"], pytest.approx(reply["probabilities"], abs=1e-5)) for reply in replies]

    expected = [(each["team"]["x_accept"], each["team"]["probabilities"]) for each in answers]
    with hub(tmp_path / "repos", tmp_path / "bundle/hub") as (env, _):
        client = {"HF_TOKEN": "test", "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_XET": "1"}
        upload = [BIN / "hf", "upload", "test/router", router, "--private", "--exclude", "sources.json"]
        subprocess.run(upload, env=ENV | env | client | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}, check=True)
        assert not any(b"cases.jsonl" in path.read_bytes() for path in (tmp_path / "repos/router").iterdir())
        assert decided("test/router", tmp_path / "online.jsonl", env) == expected

    shutil.copytree(router, tmp_path / "bundle/router")
    subprocess.run(["tar", "-cf", "bundle.tar", "bundle"], cwd=tmp_path, check=True)
    shutil.rmtree(tmp_path / "bundle")
    (far := tmp_path / "far").mkdir()
    subprocess.run(["tar", "-xf", "../bundle.tar"], cwd=far, check=True)
    offline = env | {"HF_HUB_CACHE": str(far / "bundle/hub"), "HF_HUB_OFFLINE": "1"}
    assert decided(far / "bundle/router", tmp_path / "offline.jsonl", offline) == expected
