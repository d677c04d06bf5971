"""`turnout serve` and `turnout decide`."""

import gzip
import json
import shlex
import socket
import subprocess
import sys
import time

import httpx
import pytest
import tiny
from faults import poison_with_huge_allocation
from running import banner, disk_limit, started, turnout
from tickets import make_cases, write
from typer.main import get_command
from typesafe_sdk import TypeSafeClient

from turnout.cli.main import app
from turnout.engine import Decider
from turnout.engine.answer_file import answer_file
from turnout.engine.settings import Settings
from turnout.heads.case_files import read_cases
from turnout.heads.errors import TurnoutError

QUESTIONS = {"late": {"type": "noul", "instructions": "Is it late?"}}


def write_cases(path, states):
    path.write_text("".join(json.dumps({"state": state, "questions": QUESTIONS}) + "\n" for state in states))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_serve_takes_variables_and_prints_a_request_that_works(dense, tmp_path):
    adapter = tiny.save_adapter(tmp_path / "lora", dense, 1)
    env = {"TURNOUT_MODEL": str(dense), "TURNOUT_PORT": "0", "TURNOUT_API_KEY": "s3cret", "TURNOUT_DTYPE": "float32"}
    with started("serve", "--adapter", f"mine={adapter}", env=env) as process:
        text, url = banner(process)
        assert url.startswith("http://127.0.0.1:")
        assert "tiny-dense" in text and "float32" in text and "s3cret" not in text
        body, headers = shlex.split(text.splitlines()[-1])[-1], {"authorization": "Bearer s3cret"}
        assert httpx.post(f"{url}/v1/systemone", content=body, headers=headers).json()["model"] == "tiny-dense"
        listed = httpx.get(f"{url}/v1/models", headers=headers).json()["models"]
        assert [model["name"] for model in listed] == ["tiny-dense", "mine", "jev-latest"]


@pytest.mark.pretrained
def test_the_default_model_serves_the_sdk_and_follows_the_text_not_the_label_words():
    asked = {"instructions": "Is the reviewer happy with the product?"}
    questions = {
        "noul": {"type": "noul", **asked},
        "words": {"type": "choice", "criteria": {"yes": None, "no": None}, **asked},
        "letters": {"type": "choice", "criteria": {"A": "happy", "B": "unhappy"}, **asked},
    }
    reviews = {
        "A wonderful kettle. I love it!": (True, "yes", "A"),
        "Junk. It broke in a day. I am furious.": (False, "no", "B"),
    }
    with started("serve", "--port", 0) as process:
        client = TypeSafeClient(api_key="unused", base_url=banner(process)[1], timeout=120)
        for review, expected in reviews.items():
            answers = client.system_one(state=review, questions=questions).answers
            assert (answers["noul"].noul > 0.5, answers["words"].choice, answers["letters"].choice) == expected


@pytest.mark.parametrize("env", [{}, {"TURNOUT_API_KEY": ""}])
def test_an_open_address_needs_a_key(env):
    run = turnout("serve", "--host", "0.0.0.0", env=env)
    assert run.returncode == 1
    assert "TURNOUT_API_KEY" in run.stderr and "--allow-no-key" in run.stderr


def test_a_taken_port_is_named_without_a_traceback(dense):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = turnout("serve", dense, "--port", taken.getsockname()[1])
    assert run.stderr.startswith("error: Cannot listen on 127.0.0.1:")


def test_the_engine_needs_no_fastapi_and_help_needs_no_torch():
    for module, absent in [("turnout.engine.decider", "fastapi"), ("turnout.cli.main", "torch")]:
        check = f"import sys, {module}; sys.exit({absent!r} in sys.modules)"
        assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize("command", ["decide", "calibrate", "eval"])
@pytest.mark.parametrize("option", ["engine", "quantize", "device", "dtype"])
def test_engine_options_reach_the_engine(dense, tmp_path, command, option):
    cases = write(tmp_path / "cases.jsonl", make_cases(30))
    arguments = {
        "decide": [cases, "--model", dense, "-o", tmp_path / "out"],
        "calibrate": [dense, cases, "-o", tmp_path / "out"],
        "eval": [dense, "--cases", cases],
    }[command]
    with pytest.raises(TurnoutError, match="nonsense"):
        app([command, *map(str, arguments), f"--{option}", "nonsense"], standalone_mode=False)


def test_every_setting_that_is_for_users_is_an_option_of_serve_and_a_variable():
    options = {option.name: option for option in get_command(app).commands["serve"].params}
    for name in Settings.model_fields.keys() - {"background", "calibrated"}:
        assert options[name].envvar == f"TURNOUT_{name.upper()}"
        assert options[name].default == getattr(Settings(), name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_batch_tokens": 8}, "max_batch_tokens is 8; it must be greater than or equal to 32."),
        ({"quantize": "int4"}, "quantize is 'int4'; it must be 'auto', 'none', 'int8' or 'fp8'."),
        ({"cache_gib": float("inf")}, "cache_gib is inf; it must be a finite number."),
        ({"max_token": 5}, "There is no setting max_token. The settings are engine, "),
    ],
)
def test_a_wrong_setting_is_named_with_its_value_and_the_fix(settings, message):
    with pytest.raises(TurnoutError) as refusal:
        Settings(**settings)
    assert str(refusal.value).startswith(message)


def test_decide_resumes_after_a_kill(dense, decider, tmp_path):
    states = [tiny.words(150, seed) for seed in range(1200)]
    cases, output = write_cases(tmp_path / "cases.jsonl", states), tmp_path / "answers.jsonl"
    command = ("decide", cases, "--model", dense, "--dtype", "float32", "-o", output)
    with started(*command) as process:
        while not (output.exists() and output.stat().st_size):
            assert process.poll() is None
            time.sleep(0.005)
    full = turnout(*command, preexec_fn=disk_limit(output.stat().st_size + 1000))
    assert full.stderr.splitlines()[-1] == "error: [Errno 27] File too large"
    first = output.read_bytes().rpartition(b"\n")[0]
    assert turnout(*command).returncode == 0
    lines = read_lines(output)
    assert output.read_bytes().startswith(first)
    assert [line["id"] for line in lines] == list(range(1, 1201))
    for n in range(0, 1200, 97):
        expected = decider.decide(states[n], QUESTIONS)["answers"]["late"]["noul"]
        assert lines[n]["answers"]["late"]["noul"] == pytest.approx(expected, abs=1e-5)


def test_a_file_cut_at_any_byte_resumes_to_the_same_answers(decider, tmp_path):
    cases, output = write_cases(tmp_path / "cases.jsonl", ["a", "7" * 40_000, "c"]), tmp_path / "answers.jsonl"
    assert answer_file(decider, cases, output, total=3) == 1
    whole = output.read_bytes()
    assert "the limit is 32,768" in read_lines(output)[1]["error"]
    for size in [*range(0, len(whole), 37), 3, len(whole) - 1, len(whole)]:
        output.write_bytes(whole[:size])
        assert answer_file(decider, cases, output, total=3) == 1
        assert output.read_bytes() == whole


def test_a_resume_tries_passing_failures_again_and_keeps_the_rest(dense, tmp_path):
    states = ["the card", "the broken", "7" * 40_000, "refund", "a broken card", "late"]
    cases, output = write_cases(tmp_path / "cases.jsonl", states), tmp_path / "answers.jsonl"
    with Decider(dense, dtype="float32", device="cpu") as decider:
        [token] = decider.default.format.vocabulary.text(" broken")
        with decider.engine.backbone.decoder.embed_tokens.register_forward_hook(poison_with_huge_allocation(token)):
            assert answer_file(decider, cases, output, total=6) == 3
            assert answer_file(decider, cases, output, total=6) == 3
        assert [line.get("x_retry") for line in read_lines(output)] == [None, True, False, None, True, None]
        before = output.read_bytes().splitlines()
        assert answer_file(decider, cases, output, total=6) == 1
        after = output.read_bytes().splitlines()
        assert [n for n in range(6) if after[n] != before[n]] == [1, 4]
        expected = decider.decide("the broken", QUESTIONS)["answers"]["late"]["noul"]
        assert read_lines(output)[1]["answers"]["late"]["noul"] == pytest.approx(expected, abs=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["answers.jsonl", "cases.jsonl"]


def test_what_a_stopped_engine_left_is_answered_by_the_next(dense, decider, tmp_path):
    cases, output = write_cases(tmp_path / "cases.jsonl", ["a", "b"]), tmp_path / "answers.jsonl"
    with Decider(dense, dtype="float32") as stopped:
        pass
    assert answer_file(stopped, cases, output, total=2) == 2
    assert answer_file(decider, write_cases(cases, ["a", "b", "c"]), output, total=3) == 0
    assert [line["id"] for line in read_lines(output) if "answers" in line] == [1, 2, 3]


def test_a_retry_that_is_cut_at_any_byte_goes_on_from_there(decider, tmp_path):
    cases, real = write_cases(tmp_path / "cases.jsonl", ["a", "b", "c", "d"]), tmp_path / "real.jsonl"
    output, copy = tmp_path / "link.jsonl", tmp_path / "real.jsonl.retrying"
    output.symlink_to(real)
    answer_file(decider, cases, output, total=4)
    real.chmod(0o600)
    whole, lines = real.read_bytes(), read_lines(real)
    for n in (0, 2):  # As Turnout 0.2 wrote them, with no `x_retry`.
        lines[n] = {"id": n + 1, "error": "The queue is full.", "x_digest": lines[n]["x_digest"]}
    failed = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    another_runs = b'{"id":1,"x_digest":"0"}\n'
    for left in [*(whole[:size] for size in range(0, len(whole), 61)), whole, another_runs]:
        real.write_text(failed)
        copy.write_bytes(left)
        assert answer_file(decider, cases, output, total=4) == 0
        assert real.read_bytes() == whole
        assert output.is_symlink() and not copy.exists() and real.stat().st_mode & 0o777 == 0o600


def test_decide_never_mixes_runs_or_overwrites_unasked(decider, folder_of, tmp_path):
    cases, output = write_cases(tmp_path / "cases.jsonl", ["a", "b"]), tmp_path / "answers.jsonl"
    answer_file(decider, cases, output, total=2)
    answers = output.read_text()
    with Decider(folder_of("biased"), dtype="float32") as other, pytest.raises(TurnoutError, match="Line 1"):
        answer_file(other, cases, output, total=2)
    with pytest.raises(TurnoutError, match="Line 2"):
        answer_file(decider, write_cases(tmp_path / "edited.jsonl", ["a", "x"]), output, total=2)
    with pytest.raises(TurnoutError, match="itself"):
        answer_file(decider, cases, cases, total=2, overwrite=True)
    assert output.read_text() == answers
    for foreign in ["my notes", '{"id": 1}']:
        output.write_text(foreign)
        with pytest.raises(TurnoutError, match="--overwrite"):
            answer_file(decider, cases, output, total=2)
        assert output.read_text() == foreign
    answer_file(decider, cases, output, total=2, overwrite=True)
    assert output.read_text() == answers


def test_case_files_as_people_save_them(tmp_path):
    clean = write_cases(tmp_path / "cases.jsonl", ["a\u2028b", "é"])
    messy = tmp_path / "cases.jsonl.GZ"
    messy.write_bytes(gzip.compress(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n \r\n")))
    assert list(read_cases(messy)) == list(read_cases(clean))
    (tmp_path / "pandas.jsonl").write_text(
        json.dumps({"id": 1.0, "state": "x", "questions": QUESTIONS, "labels": {"a": 2.0}})
    )
    assert [(repr(case.id), repr(case.labels["a"])) for case in read_cases(tmp_path / "pandas.jsonl")] == [("1", "2")]
    for content, words in [
        (clean.read_text().encode("utf-16"), "not UTF-8"),
        (clean.read_bytes() + b'{"state": "x"}', r"bad\.jsonl:3: questions: Field required"),
        (b"[\n" + clean.read_bytes(), r"bad\.jsonl:1: each line must be one whole JSON value"),
    ]:
        (tmp_path / "bad.jsonl").write_bytes(content)
        with pytest.raises(TurnoutError, match=words):
            list(read_cases(tmp_path / "bad.jsonl"))
