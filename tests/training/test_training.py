"""From cases to a served folder, on tiny models."""

import itertools
import json
import logging
import shutil
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import tiny
import torch
from peft import PeftModel
from running import BIN, ENV, disk_limit, serving, started, turnout
from safetensors.torch import load_file, save_file
from tickets import QUESTIONS, TEAMS, ask, make_cases, recipe, write

from turnout.engine import Decider
from turnout.heads.cases import Case, ImportSettings
from turnout.heads.errors import BadRequest, InvalidRequest, LoadError, TurnoutError
from turnout.heads.formats.format import render
from turnout.heads.questions import parse
from turnout.training.calibrate import calibrate
from turnout.training.fitting import lora
from turnout.training.fitting.losses import Target, Targets, answer_loss
from turnout.training.fitting.recipe import Recipe, choose_head
from turnout.training.fitting.splits import split
from turnout.training.judging.predictions import predict
from turnout.training.judging.remote import Remote
from turnout.training.judging.report import as_html, as_lines
from turnout.training.train import train


@pytest.fixture(scope="module")
def trained(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "mine"
    train(make_cases(600), folder, recipe(dense, head="set", epochs=0.3))
    return folder


@pytest.mark.parametrize("head", ["labels", "set"])
@pytest.mark.parametrize("kind", ["dense", "moe", "hybrid", "hybrid_moe"])
def test_every_backbone_learns_and_serves_the_trainers_probabilities(
    folder_of, tmp_path, monkeypatch, kind, head, device
):
    learners, losses, run = [], [], lora.AdapterTraining.run

    def watched(training):
        learner = training._learner
        losses.append(lora.validation_loss(learner))
        run(training)
        losses.append(lora.validation_loss(learner))
        learners.append(learner)

    monkeypatch.setattr(lora.AdapterTraining, "run", watched)
    result = train(make_cases(60), tmp_path / "out", recipe(folder_of(kind), head=head, epochs=30, device=str(device)))
    assert losses[1] < 0.97 * losses[0] if head == "labels" else result["slices"]["all"]["accuracy"] > 0.9
    assert losses[1] <= losses[0]

    (learner,), case = learners, make_cases(1, seed=9)[0]
    with Decider(tmp_path / "out", dtype="float32", calibrated=False) as decider, torch.no_grad():
        served = ask(decider, case)["team"]
        readout = render(learner.format, case, 9999)[0][0]
        vectors = [vector.cpu() for vector in learner.model.vectors(readout.segments)]
        options = None
        if head == "set":
            learner.format.head = learner.head.cpu()
            options = learner.format.encode_options(torch.cat(learner.model.vectors(readout.options.segments)).cpu())
        logits = learner.format.logits(readout, vectors, options)
    assert [served["probabilities"][team] for team in sorted(TEAMS)] == pytest.approx(
        logits[:3].softmax(0).tolist(), abs=1e-4
    )
    assert served["x_none"] == pytest.approx(float(logits.softmax(0)[3]), abs=1e-4)
    assert PeftModel.from_pretrained(tiny.stock(folder_of(kind)), tmp_path / "out").active_adapter == "default"


@pytest.mark.parametrize(("kind", "head"), [("dense", "labels"), ("hybrid", "set")])
def test_training_in_bfloat16(folder_of, tmp_path, kind, head, device):
    options = recipe(folder_of(kind), head=head, epochs=30, dtype="bfloat16", device=str(device))
    assert train(make_cases(60), tmp_path / "out", options)["slices"]["all"]["log_loss"] < 0.95


def test_the_folder_serves_accepts_and_knows_when_no_option_is_right(trained, dense):
    case = next(case for case in make_cases(9, seed=5) if case.labels["team"] == "sales")
    absent = {"q": QUESTIONS["team"] | {"criteria": {"billing": None, "shipping": None}}}
    with Decider(trained, dtype="float32") as alone, Decider(dense, adapters={"a": trained}, dtype="float32") as shared:
        answers = ask(alone, case)
        assert answers["team"]["choice"] == "sales" and answers["team"]["x_none"] < 0.2
        assert any(ask(alone, other)["team"]["x_accept"] for other in make_cases(5, seed=5))
        without = alone.decide(case.state, absent)["answers"]["q"]
        assert without["x_none"] > 0.8 and not without["x_accept"]
        assert sum(without["probabilities"].values()) == pytest.approx(1)
        assert ask(shared, case, "a")["rank"]["probabilities"] == pytest.approx(
            answers["rank"]["probabilities"], abs=1e-4
        )
        assert "x_accept" not in ask(shared, case)["rank"]
    assert "Calibration" in (trained / "README.md").read_text()


def test_a_set_head_refuses_questions_that_it_never_learned(trained):
    unknown = [
        {"type": "noul", "instructions": "not billing"},
        QUESTIONS["billing"] | {"criteria": {"true": "written in French"}},
        QUESTIONS["team"] | {"criteria": {"cats": None, "dogs": None}},
        QUESTIONS["rank"] | {"criteria": ["broken", "urgent", "late"]},
    ]
    with Decider(trained, dtype="float32") as decider:
        for question in unknown:
            with pytest.raises(
                BadRequest, match=r"questions\.new: .*It knows 'team' \(choice: 'which team'\), 'billing'"
            ):
                decider.decide("card", QUESTIONS | {"new": question})
        described = QUESTIONS["team"] | {"criteria": dict.fromkeys([*TEAMS, "legal"], "a team")}
        assert decider.decide("card", {"renamed": described})["answers"]["renamed"]["x_reason"] == "unknown_option"
        assert decider.default.known_questions() == make_cases(1)[0].questions


def test_a_set_head_that_learned_varied_wordings_answers_new_ones_and_stores_none(dense, tmp_path):
    def asked(n):
        return {"billing": {"type": "noul", "instructions": f"private {n}"}, "team": QUESTIONS["team"]}

    train([make_cases(1, n, asked(n))[0] for n in range(80)], tmp_path / "out", recipe(dense, frozen=True))
    with Decider(tmp_path / "out") as decider:
        assert decider.decide("card", asked(999))["answers"]["billing"]["x_reason"] == "unknown_question"
        with pytest.raises(BadRequest, match="any noul question"):
            decider.decide("card", {"rank": QUESTIONS["rank"]})
    assert not any(b"private" in path.read_bytes() for path in (tmp_path / "out").iterdir())


def test_a_trained_decider_does_not_accept_foreign_states(trained):
    with Decider(trained, dtype="float32") as decider:
        assert sum(ask(decider, case)["team"]["x_accept"] for case in make_cases(700)[600:]) >= 85
        for state in ["", "xqzv wlrk", "What is the tallest mountain?", {"task": "billing"}]:
            assert decider.decide(state, QUESTIONS)["answers"]["team"]["x_reason"] == "unfamiliar_state"


def test_every_file_of_a_folder_is_as_readable_as_the_umask_allows(trained):
    (probe := trained.parent / "probe").touch()
    assert {path.stat().st_mode for path in trained.iterdir()} == {probe.stat().st_mode}


def test_a_new_option_with_ten_examples_is_learned_accepted_and_named(dense, tmp_path, caplog):
    old, new = {"team": QUESTIONS["team"]}, {"team": QUESTIONS["team"] | {"criteria": dict.fromkeys([*TEAMS, "late"])}}
    examples = [
        parse(Case, {"id": n, "state": f"7 {n} the order late late late", "questions": new, "labels": {"team": "late"}})
        for n in range(10)
    ]
    cases = make_cases(700, questions=old) + examples
    assert all("late" in {case.labels["team"] for case in part} for part in list(vars(split(cases, 0)).values())[:4])
    with caplog.at_level(logging.INFO):
        train(cases, tmp_path / "out", recipe(dense, frozen=True))
    assert "cases list 'late'" in caplog.text
    with Decider(tmp_path / "out", dtype="float32") as decider:
        for questions in (old, new):
            assert sum(ask(decider, case)["team"]["x_accept"] for case in make_cases(740, 0, questions)[700:]) > 30
        assert ask(decider, examples[0])["team"]["choice"] == "late"


def test_two_tables_with_one_question_name_are_reported_apart(dense, tmp_path):
    moods = {"team": QUESTIONS["team"] | {"criteria": {"calm": None, "cross": None}}}
    other = [
        parse(
            Case, {"id": n, "state": tiny.words(6, n), "questions": moods, "labels": {"team": ["calm", "cross"][n % 2]}}
        )
        for n in range(150)
    ]
    result = train(
        make_cases(700, questions={"team": QUESTIONS["team"]}) + other, tmp_path / "out", recipe(dense, frozen=True)
    )
    slices = result["slices"]
    assert slices["question team (billing, sales, shipping)"]["accepted"] > 0.8
    assert slices["question team (calm, cross)"]["accepted"] == 0


def test_a_decider_sees_live_secrets_as_it_saw_them_in_its_cases(dense, tmp_path):
    secret = "sk-" + "a1B2c3D4" * 4
    imported = [case.model_copy(update={"imported_with": ImportSettings(mask_secrets=True)}) for case in make_cases(30)]
    question = {"q": {"type": "choice", "criteria": {"sales": None, f"use {secret}": None}}}
    for name, cases in {"masked": imported, "plain": make_cases(30)}.items():
        calibrate(str(dense), cases, tmp_path / name, 0.05, False, dtype="float32")
        with Decider(tmp_path / name, dtype="float32") as decider:
            live, as_imported = (
                decider.decide({"text": "card", "password": value}, question)["answers"]["q"]
                for value in ("hunter22", "[secret]")
            )
        assert list(live["probabilities"]) == list(question["q"]["criteria"])
        assert (live["probabilities"] == pytest.approx(as_imported["probabilities"], abs=1e-6)) == (name == "masked")


def test_a_dropped_connection_does_not_end_a_remote_evaluation():
    class Flaky(BaseHTTPRequestHandler):
        calls = itertools.count()

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            if next(self.calls) != 2:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b'{"answers": {"billing": {"type": "noul", "noul": 0.9}}}')

    with HTTPServer(("127.0.0.1", 0), Flaky) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cases = make_cases(5, questions={"billing": QUESTIONS["billing"]})
        predictions, refusals = predict(Remote(f"http://127.0.0.1:{server.server_port}"), cases)
        server.shutdown()
    assert len(predictions) == 5 and not refusals


def test_the_room_for_training_is_checked_in_the_type_that_is_loaded(dense, tmp_path, monkeypatch):
    weights = sum(weight.numel() for weight in tiny.stock(dense).parameters())
    monkeypatch.setattr("turnout.engine.models.room.free_bytes", lambda _: 3 * weights)
    with pytest.raises(LoadError):
        train(make_cases(20), tmp_path / "out", recipe(dense, dtype="float16"))


def test_options_are_encoded_once_and_up_to_4096(trained):
    def choice(count, start=0):
        return {"q": {"type": "choice", "criteria": dict.fromkeys(map(str, range(start, start + count)))}}

    with Decider(trained, dtype="float32", calibrated=False) as decider:
        cold, before = decider.decide("card", choice(4096)), decider.engine.statistics().tokens
        assert decider.decide("card", choice(4096)) == cold
        decider.decide("order", choice(4096, start=1))
        assert decider.engine.statistics().tokens - before < 20
        with pytest.raises(InvalidRequest, match="4,096"):
            decider.decide("card", choice(4097))


def test_an_adapter_that_only_does_harm_is_left_untrained_with_a_warning(dense, tmp_path, caplog, monkeypatch):
    cases = make_cases(100, questions={"billing": QUESTIONS["billing"]})
    splits = split(cases, 0)
    monkeypatch.setattr("turnout.training.train.split", lambda *_: splits)  # The labels below would change it.
    taught = {case.id for case in splits.training}
    for case in cases:
        case.labels["billing"] = case.id in taught
    train(cases, tmp_path / "mine", recipe(dense, head="labels", epochs=2))
    assert "left untrained" in caplog.text
    assert not any(
        w.any() for name, w in load_file(tmp_path / "mine/adapter_model.safetensors").items() if "_B" in name
    )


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


def test_the_set_layout_that_stored_deciders_depend_on(trained):
    with Decider(trained) as decider:
        readouts, _ = render(decider.default.format, make_cases(1)[0].model_copy(update={"state": "card"}), 9999)

    def texts(segments):
        return [tiny.tokenizer().decode(list(segment.path())) for segment in segments]

    assert texts(readouts[0].segments) == ["Text:\ncard\n", "Text:\ncard\n\nwhich team\n"]
    firsts = [texts(readout.options.segments)[0] for readout in readouts]
    assert firsts == ["Option:\nbilling\n", "Option:\nno\n", "Option:\nlevel 1 of 3: late\n"]


def test_calibrate_takes_a_stock_model_and_refuses_training_rows(trained, dense, tmp_path):
    run = turnout("calibrate", dense, write(tmp_path / "cases.jsonl", make_cases(80)), "-o", tmp_path / "stock")
    assert "accepts nothing" in run.stdout, run.stderr
    with Decider(tmp_path / "stock") as decider:
        assert ask(decider, make_cases(1)[0])["team"]["x_accept"] is False
    with pytest.raises(TurnoutError, match="trained on all"):
        calibrate(str(trained), split(make_cases(600), 0).training, tmp_path / "again", 0.05, False)
    lines = calibrate(str(trained), make_cases(600) + make_cases(50, seed=1), tmp_path / "again", 0.1, False)
    assert lines[0].startswith("Left out 420 cases")
    with Decider(tmp_path / "again") as decider:
        assert decider.default.calibrator.applies and decider.default.calibrator.calibration.max_error == 0.1


def test_eval_puts_a_folder_and_a_url_side_by_side(trained, decider, tmp_path):
    questions = QUESTIONS | {"<script>\x1b[2J": QUESTIONS["team"]}
    cases = [
        parse(Case, c.model_dump() | {"questions": questions, "labels": c.labels | {"<script>\x1b[2J": None}})
        for c in make_cases(40, seed=3)
    ]
    cases[0] = cases[0].model_copy(update={"state": "7" * 40_000})
    cases[1] = cases[1].model_copy(update={"state": "order " * 300 + cases[1].state, "tags": ["post_error"]})
    outputs = [
        "--json",
        tmp_path / "r.json",
        "--html",
        tmp_path / "r.html",
        "--cases",
        write(tmp_path / "c.jsonl", cases),
    ]
    with serving(decider, "s3cret") as url:
        run = turnout("eval", trained, url, "--key", f"{url}=KEY", *outputs, env={"KEY": "s3cret"})
        assert "replied 401" in turnout("eval", url, *outputs).stderr
    local, remote = json.loads((tmp_path / "r.json").read_text())
    assert local["slices"]["question team"]["accuracy"] > 0.9 > remote["slices"]["question team"]["accuracy"]
    assert local["refused"] == remote["refused"] == 1
    assert local["flips"] is None and remote["flips"] > 0 and remote["score_flips"] > 0
    assert {"question team, after an error", "states of 1,000 to 4,000 characters"} < local["slices"].keys()
    assert f"{url} did not beat the majority baseline on question team" in run.stdout
    page = (tmp_path / "r.html").read_text()
    assert "<svg" in page and "<script" not in page and "\x1b" not in run.stdout and "s3cret" not in page + run.stdout


def test_an_overfitted_model_is_calibrated_on_other_rows(dense, tmp_path):
    cases = make_cases(200, questions={"team": QUESTIONS["team"]}, noise=0.7)
    splits = split(cases, 0)
    assert {case.id for case in splits.training}.isdisjoint(case.id for case in splits.calibration)
    train(cases, tmp_path / "out", recipe(dense, frozen=True))
    (fitted,) = json.loads((tmp_path / "out/calibration.json").read_text())["questions"]
    assert fitted["ordinary"]["labels"] == len(splits.calibration)
    assert fitted["ordinary"]["temperature"] > 1.3 and fitted["ordinary"]["threshold"] is None


def test_a_collapsed_run_says_that_it_did_not_beat_the_baseline(dense, tmp_path):
    cases = [
        parse(
            Case,
            {"id": n, "state": tiny.words(6, n), "questions": {"q": QUESTIONS["billing"]}, "labels": {"q": n % 10 > 0}},
        )
        for n in range(60)
    ]
    result = train(cases, tmp_path / "out", recipe(dense, head="labels", epochs=1))
    assert "did not beat the majority baseline" in "".join(as_lines([result]))
    assert "did not beat the majority baseline" in as_html([result])


def test_splits_keep_episodes_whole_and_count_copies():
    steps = [case.model_copy(update={"group": n // 20}) for n, case in enumerate(make_cases(1000))]
    copies = [
        case.model_copy(update={"group": f"copy {n}", "labels": {"team": "sales"}})
        for n, case in enumerate(steps[::25])
    ]
    made = [case.model_copy(update={"tags": ["made"]}) for case in steps[::20]]
    splits = split(steps + copies + made, 0)
    parts = [splits.training, splits.validation, splits.calibration, splits.test]
    assert sum(len({case.group for case in part}) for part in parts) == 90
    assert sum(map(len, parts)) + splits.made_left_out == 1090
    assert not any("made" in case.tags for part in parts[1:] for case in part)
    trained = {case.state for case in splits.training}
    copied = sum(case.state in trained for case in splits.test)
    assert f"{copied} test cases have a state that is also in the training split" in splits.describe()
    with pytest.raises(TurnoutError, match="in both"):
        split(steps, 0, test=steps[:1])


@pytest.mark.parametrize("kind", ["choice", "score"])
def test_the_loss_is_least_at_the_true_probabilities(kind):
    truth = torch.tensor([0.6, 0.3, 0.1])
    targets = Targets.of([Target(kind, 4, {n: 1.0}, 1.0) for n in range(3)], torch.device("cpu"))
    logits = torch.cat([truth.log(), torch.tensor([-torch.inf])]).requires_grad_()
    (answer_loss(logits.expand(3, -1), targets) @ truth).backward()
    assert logits.grad.abs().max() < 1e-6
    near, far = answer_loss(torch.tensor([[0.0, 3, 0], [0, 0, 3]]), Targets.of([Target(kind, 3, {0: 1}, 1)] * 2, "cpu"))
    assert (near < far - 1e-3) == (kind == "score")


def test_the_default_head_suits_the_questions():
    changing = [
        case.model_copy(
            update={
                "questions": make_cases(1, questions={"billing": {"type": "noul", "instructions": str(case.id)}})[
                    0
                ].questions
            }
        )
        for case in make_cases(50)
    ]
    assert [choose_head(Recipe(), make_cases(50), device) for device in ("cpu", "cuda")] == ["set", "labels"]
    assert choose_head(Recipe(), changing, "cpu") == "labels"


def test_nothing_is_overwritten_unasked_and_bad_labels_are_named(trained, dense, tmp_path):
    with pytest.raises(TurnoutError, match="--overwrite"):
        train(make_cases(20), trained, recipe(dense))
    with pytest.raises(TurnoutError, match="never replaced"):
        train(make_cases(20), dense, recipe(dense), overwrite=True)
    bad = write(tmp_path / "bad.jsonl", [make_cases(1)[0].model_copy(update={"labels": {"team": "Sales"}})])
    assert "bad.jsonl: Case 0 labels 'team' as 'Sales'" in turnout("train", bad, "-o", tmp_path / "out").stderr


@pytest.mark.parametrize("head", ["labels", "set"])
def test_a_killed_run_resumes_to_the_same_weights(dense, tmp_path, head):
    cases, output = make_cases(100), tmp_path / "out"
    options = ["--base", dense, "--head", head, "--epochs", 25, "--dtype", "float32", "--device", "cpu"]
    command = ["train", write(tmp_path / "cases.jsonl", cases), "-o", output, *options]
    with started(*command) as process:
        while not list(tmp_path.glob("out.partial/lora-*.pt")):
            assert process.poll() is None
            time.sleep(0.005)
    assert not output.exists()
    full = turnout(*command, preexec_fn=disk_limit(20_000))
    assert full.stderr.splitlines()[-1].endswith("File too large")
    assert "Traceback" not in full.stderr
    assert "Resuming at step" in turnout(*command).stderr
    assert not (tmp_path / "out.partial").exists()
    train(cases, tmp_path / "whole", recipe(dense, head=head, epochs=25))
    for name in ["adapter_model.safetensors", "head.safetensors"]:
        torch.testing.assert_close(load_file(output / name), load_file(tmp_path / "whole" / name), atol=1e-5, rtol=0)


def test_two_processes_train_as_one_does(dense, tmp_path):
    cases = make_cases(100, questions={name: QUESTIONS[name] for name in ("billing", "rank")})
    options = ["--base", dense, "--head", "labels", "--epochs", 3, "--dtype", "float32", "--device", "cpu"]
    command = [BIN / "turnout", "train", write(tmp_path / "cases.jsonl", cases), "-o", tmp_path / "two", *options]
    with socket.create_server(("127.0.0.1", 0)) as free:
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    group |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen(list(map(str, command)), env=ENV | group | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
    assert [process.wait(300) for process in ranks] == [0, 0]
    train(cases, tmp_path / "one", recipe(dense, head="labels", epochs=3))
    one, two = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("one", "two"))
    assert any(tensor.any() for name, tensor in one.items() if "lora_B" in name)
    torch.testing.assert_close(one, two, atol=2e-4, rtol=0)
