"""What Turnout makes of a machine: a container's limits, and an NVIDIA card that torch cannot use.

Each test writes the files that such a machine has in /proc, /sys and /dev.
"""

import math

import pytest
import torch
from tickets import make_cases, recipe

from turnout.engine import Decider
from turnout.engine.machine import container, nvidia
from turnout.engine.models.weights import choose_device
from turnout.heads.errors import LoadError
from turnout.training.train import train

MB = 10**6
GROUPS = "sys/fs/cgroup"
ON_BUS = {"sys/bus/pci/devices/0000:01:00.0/vendor": "0x10de\n", "sys/bus/pci/devices/0000:01:00.0/class": "0x030200\n"}


def driver(version):
    text = (
        f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Tue Mar  5 22:18:33 UTC 2024\nGCC version: 12.3.0"
    )
    return {"proc/driver/nvidia/version": text}


def card(version):
    return ON_BUS | driver(version) | {"dev/nvidia0": ""}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def write(files, cuda="13.0"):
        for name, text in files.items():
            (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "root" / name).write_text(text)
        monkeypatch.setattr(torch.version, "cuda", cuda)

    for module in (container, nvidia):
        monkeypatch.setattr(module, "ROOT", tmp_path / "root")
    for variable in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    threads = torch.get_num_threads()
    yield write
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("files", "cores", "free"),
    [
        ({}, None, math.inf),
        (
            {"proc/self/cgroup": "0::/\n", f"{GROUPS}/cpu.max": "max 100000\n", f"{GROUPS}/memory.max": "max\n"},
            None,
            math.inf,
        ),
        (
            {  # Version 2, where the pod's limits are tighter than the container's.
                "proc/self/cgroup": "0::/pod/app\n",
                f"{GROUPS}/pod/app/cpu.max": "800000 100000\n",
                f"{GROUPS}/pod/cpu.max": "250000 100000\n",
                f"{GROUPS}/pod/app/memory.max": f"{9000 * MB}\n",
                f"{GROUPS}/pod/memory.max": f"{1000 * MB}\n",
                f"{GROUPS}/pod/memory.current": f"{900 * MB}\n",
                f"{GROUPS}/pod/memory.stat": f"anon {300 * MB}\nactive_file {200 * MB}\ninactive_file {400 * MB}\n",
            },
            2,
            700 * MB,
        ),
        (
            {  # Version 1 under Docker, which names the host's path and mounts that group as the top.
                "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n",
                f"{GROUPS}/cpu/cpu.cfs_quota_us": "50000\n",
                f"{GROUPS}/cpu/cpu.cfs_period_us": "100000\n",
                f"{GROUPS}/memory/memory.limit_in_bytes": f"{500 * MB}\n",
                f"{GROUPS}/memory/memory.usage_in_bytes": f"{300 * MB}\n",
                f"{GROUPS}/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {100 * MB}\n",
            },
            1,
            300 * MB,
        ),
    ],
)
def test_a_containers_limits_are_read(machine, files, cores, free):
    machine(files)
    assert (container.cpu_quota(), container.free_memory_bytes()) == (cores, free)


def test_a_model_that_fits_the_host_but_not_the_container_is_refused(machine, dense):
    machine({"proc/self/cgroup": "0::/\n", f"{GROUPS}/memory.max": "50000\n"})
    with pytest.raises(LoadError, match="needs room"):
        Decider(dense)


@pytest.mark.parametrize(("asked", "used"), [(None, 1), ("2", 2)])
def test_passes_keep_within_a_containers_cores_unless_told_otherwise(machine, dense, monkeypatch, asked, used):
    machine({"proc/self/cgroup": "0::/\n", f"{GROUPS}/cpu.max": "100000 100000\n"})
    if asked:
        monkeypatch.setenv("OMP_NUM_THREADS", asked)
    torch.set_num_threads(2)
    counts = set()
    with Decider(dense) as decider:
        decider.engine.backbone.decoder.register_forward_pre_hook(lambda *_: counts.add(torch.get_num_threads()))
        decider.decide("late", {"q": {"type": "noul", "instructions": "Late?"}})
    assert counts == {used}


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("files", "cuda", "words"),
    [
        (card("550.54.15"), "13.0", r"needs NVIDIA driver 580 or newer, and this machine has 550\.54\.15"),
        (card("470.82") | {".dockerenv": ""}, "12.8", r"driver 525 or newer, and this machine has 470\.82"),
        (ON_BUS, "13.0", "driver 580 or newer, and no NVIDIA driver is loaded"),
        (card("580.65.06"), None, r"built without CUDA.*driver 580 for CUDA 13; this machine has 580\.65\.06"),
    ],
)
def test_a_card_that_torch_cannot_use_stops_the_start(machine, device, files, cuda, words):
    machine(files, cuda)
    with pytest.raises(LoadError, match=f"{words}.*--device cpu"):
        choose_device(device)
    assert choose_device("cpu").type == "cpu"


def test_a_driver_that_is_new_enough_leaves_the_reason_to_cuda(machine, monkeypatch):
    def fail():
        raise RuntimeError("Error 802: system not yet initialized")

    machine(card("580.65.06"))
    monkeypatch.setattr(torch.cuda, "init", fail)
    with pytest.raises(LoadError, match="CUDA says: Error 802"):
        choose_device("auto")


def test_serving_on_either_engine_and_training_all_stop(machine, dense, tmp_path, monkeypatch):
    machine(card("550.54.15"))
    monkeypatch.setattr("turnout.engine.vllm.setup.find_spec", lambda _: True)
    for start in (
        Decider,
        lambda: Decider(dense),
        lambda: Decider(dense, engine="vllm"),
        lambda: train(make_cases(200), tmp_path / "out", recipe(dense, device="auto")),
    ):
        with pytest.raises(LoadError, match="driver 580"):
            start()


@pytest.mark.parametrize(
    ("files", "variables"),
    [
        ({}, {}),
        ({name: text.replace("0x10de", "0x8086") for name, text in ON_BUS.items()}, {}),
        (ON_BUS | driver("550.54.15") | {".dockerenv": ""}, {}),
        (ON_BUS | driver("550.54.15") | {"proc/self/mounts": "overlay / overlay rw 0 0\n"}, {}),
        (ON_BUS | driver("550.54.15"), {"KUBERNETES_SERVICE_HOST": "set"}),
        (card("580.65.06"), {"CUDA_VISIBLE_DEVICES": ""}),
    ],
)
def test_a_process_that_was_given_no_card_takes_the_cpu(machine, monkeypatch, files, variables):
    machine(files)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert choose_device("auto").type == "cpu"


@pytest.mark.parametrize(("capability", "runs"), [((7, 0), False), ((8, 9), True), ((9, 0), True), ((13, 0), True)])
def test_a_card_for_which_torch_has_no_kernels_stops_the_start(monkeypatch, capability, runs):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "sm_120", "compute_120"])
    if runs:
        assert choose_device("auto") == torch.device("cuda", 0)
    else:
        with pytest.raises(LoadError, match=r"no kernels for its compute capability, 7\.0"):
            choose_device("auto")
