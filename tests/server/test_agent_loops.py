"""The loops in examples/, each as a process of its own, against a real server and a stand-in for the chat models."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from agent_runs import import_files
from running import ENV, serving
from tickets import recipe
from upstreams import scripted

from turnout.engine import Decider
from turnout.training.train import train
from turnout.training.user_code import load_callable

EXAMPLES = Path(__file__).parents[2] / "examples"
LOOPS = [
    pytest.param([sys.executable, EXAMPLES / "agent_loop.py"], id="python"),
    pytest.param(["node", EXAMPLES / "agent_loop.ts"], id="typescript", marks=pytest.mark.node),
]
CANCEL = "I no longer need the desk lamp. Order 4354."


@pytest.fixture(scope="module")
def turnout_url(encoder, tmp_path_factory):
    root = tmp_path_factory.mktemp("shop")
    (root / "traces.jsonl").write_text("\n".join((EXAMPLES / "traces.jsonl").read_text().splitlines()[:150]))
    cases, _ = import_files([root / "traces.jsonl"], root / "cases.jsonl", tools=EXAMPLES / "tools.json")
    about_tools = [
        case.model_copy(update={"labels": {"next_tool": case.labels["next_tool"]}})
        for case in cases
        if "next_tool" in case.labels
    ]
    train(about_tools, root / "decider", recipe(encoder, max_error=0.15))
    with Decider(root / "decider", dtype="float32") as decider, serving(decider, "key") as url:
        yield url


def run(loop, task, url, key="key"):
    """Its lines, and the name of the model in each request to one."""
    with scripted(200, load_callable(f"{EXAMPLES}/stand_in_model.py:completion")) as (models, seen):
        command = [*loop, task, "--turnout", url, "--models", models]
        printed = subprocess.check_output(command, text=True, env=ENV | {"TURNOUT_API_KEY": key}, timeout=60)
    assert not any("authorization" in headers for headers, _ in seen)
    return printed.splitlines(), [json.loads(body)["model"] for _, body in seen]


@pytest.mark.parametrize("loop", LOOPS)
def test_accepted_steps_never_reach_the_strong_model_and_others_do(loop, turnout_url):
    lines, models = run(loop, CANCEL, turnout_url)
    assert lines == [
        "find_order: decider, and the small model",
        "cancel_order: decider, and the small model",
        "hand_over: decider alone",
        "reply: decider, and the small model",
        "A colleague has joined.",
    ]
    assert models == ["small"] * 3
    lines, models = run(loop, "Write a sonnet about volcanoes.", turnout_url)
    assert (lines[0], models) == ("reply: strong model (unfamiliar_state)", ["strong"])


@pytest.mark.parametrize("loop", LOOPS)
def test_the_task_is_done_all_the_same_when_turnout_is_down_or_refuses(loop, turnout_url):
    with socket.socket() as not_listening, scripted(200, b"<html>") as (web_page, _):
        not_listening.bind(("127.0.0.1", 0))
        for url in (f"http://127.0.0.1:{not_listening.getsockname()[1]}", web_page, turnout_url):
            lines, models = run(loop, CANCEL, url, key="wrong")
            assert lines[0].startswith("find_order: strong model (no answer: ")
            assert (lines[-1], models) == ("A colleague has joined.", ["strong"] * 4)
