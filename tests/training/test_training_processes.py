"""Training that is killed and resumed, and training in two processes."""

import socket
import subprocess
import time

import pytest
import torch
from running import BIN, ENV, disk_limit, started, turnout
from safetensors.torch import load_file
from tickets import QUESTIONS, make_cases, recipe, write

from turnout.training.train import train


@pytest.mark.parametrize("head", ["labels", "set"])
def test_a_killed_run_resumes_to_the_same_weights(dense, tmp_path, head):
    cases, output = make_cases(100), tmp_path / "out"
    options = ["--base", dense, "--head", head, "--epochs", 10, "--dtype", "float32", "--device", "cpu"]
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
    train(cases, tmp_path / "whole", recipe(dense, head=head, epochs=10))
    adapter = load_file(output / "adapter_model.safetensors")
    assert any(tensor.any() for name, tensor in adapter.items() if "lora_B" in name)  # Or any two runs would agree.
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
