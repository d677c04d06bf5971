"""docs/tutorial.md, run command by command as it is written."""

import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack

import pytest
from running import BIN, ENV
from tutorials import ROOT, commands_on_free_ports, listening

RUNS = 200  # Of the sample's 700, which would take twice as long to train on.


@pytest.mark.pretrained
def test_the_tutorial_ends_with_the_decider_taking_the_agents_steps(tmp_path):
    traces = (
        shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("*.db*"))
        / "traces.jsonl"
    )
    traces.write_text("".join(traces.read_text().splitlines(keepends=True)[:RUNS]))
    env, printed = ENV | {"PATH": f"{BIN}{os.pathsep}{ENV['PATH']}"}, []
    with ExitStack() as servers:
        for command in commands_on_free_ports("tutorial.md"):
            if "--port" in command:
                program, *arguments = shlex.split(command)
                servers.enter_context(listening([BIN / program, *arguments], tmp_path))
            else:
                printed.append(subprocess.check_output(["sh", "-c", command], cwd=tmp_path, env=env, text=True))

    *_, trial, reply, cancelled, joke = printed
    assert float(re.search(r"Chosen: the decider takes ([\d.]+)%", trial)[1]) > 80
    answer = json.loads(reply)["answers"]["next_tool"]
    assert (answer["choice"], answer["x_accept"]) == ("find_order", True)
    assert [cancelled, joke] == re.findall(r"```text\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
