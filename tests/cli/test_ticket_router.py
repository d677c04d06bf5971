"""docs/ticket-router.md, run command by command as it is written."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack

import httpx
import pytest
from running import BIN, ENV, until
from tutorials import ROOT, commands_on_free_ports, listening


def wait_until_the_console_says_ready(url):
    """In shadow mode the decider's own answers come after the replies."""
    with httpx.Client(base_url=url, trust_env=False) as client:
        until(lambda: [each["status"] for each in client.get("/console/overview").json()["questions"]] == ["ready"] * 2)


@pytest.mark.pretrained
def test_the_tutorial_ends_with_most_tickets_answered_locally(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    sent = []
    with ExitStack() as hosted, ExitStack() as turnout:
        for command in commands_on_free_ports("ticket-router.md"):
            program, *arguments = shlex.split(command)
            words = [BIN / program, *arguments]
            if "hosted" in arguments:
                hosted.enter_context(listening(words, tmp_path))
            elif "serve" in arguments:
                turnout.close()
                turnout.enter_context(listening(words, tmp_path))
            else:
                printed = subprocess.check_output(words, cwd=tmp_path, env=ENV, text=True)
                print(f"$ {command}\n{printed}")
                if "send" in arguments:
                    sent.append(printed)
                    wait_until_the_console_says_ready(arguments[2])

    draft, router = (json.loads((tmp_path / name / "report.json").read_text())[0] for name in ("draft", "router"))
    assert router["slices"]["question team"]["accuracy"] > draft["slices"]["question team"]["accuracy"] + 0.02
    shadow, fallback = sent
    assert "local" not in shadow
    for name in ("team", "urgent"):
        local, wrong = map(int, re.search(rf"{name}: (\d+) local, (\d+) of them wrong", fallback).groups())
        assert local > 300 and wrong <= 0.05 * local
