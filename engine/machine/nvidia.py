"""Whether this machine has an NVIDIA card, and why torch cannot use it. A fault here would silently mean the CPU."""

import os
import re
from pathlib import Path

import torch

ROOT = Path("/")
LEAST_DRIVERS = {"12": 525, "13": 580}  # By CUDA's major version, from NVIDIA's table of minor version compatibility.
PCI_VENDOR = "0x10de"
PCI_DISPLAY_CLASS = "0x03"
CONTAINER_MARKS = (".dockerenv", "run/.containerenv", "run/systemd/container", ".singularity.d")
WSL_DRIVER = "usr/lib/wsl/lib/libcuda.so.1"


def has_card() -> bool:
    """Whether this process was given one. A container sees its host's cards and driver even when it was not."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):  # How users and schedulers give none.
        return False
    if any((ROOT / "dev").glob("nvidia[0-9]*")) or (ROOT / WSL_DRIVER).exists():
        return True
    # With no driver there are no device files, so only the bus shows the card.
    return not _in_container() and any(map(_is_card, (ROOT / "sys/bus/pci/devices").glob("*")))


def driver_version() -> str | None:
    path = ROOT / "proc/driver/nvidia/version"
    found = re.search(r"\s(\d{3,}\.\d+(\.\d+)?)\s", path.read_text()) if path.exists() else None
    return found[1] if found else None


def why_unusable() -> str:
    """For when `torch.cuda.is_available()` is false. It ends with what to do."""
    driver, cuda = driver_version(), torch.version.cuda
    if cuda is None:
        needs = " and ".join(f"driver {least} for CUDA {major}" for major, least in LEAST_DRIVERS.items())
        return (
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch. "
            f"Those need at least NVIDIA {needs}; this machine has {driver or 'none'}."
        )
    least = LEAST_DRIVERS.get(cuda.partition(".")[0])
    wanted = f"NVIDIA driver {least} or newer" if least else f"an NVIDIA driver for CUDA {cuda}"
    needs = f"torch {torch.__version__} was built for CUDA {cuda}, which needs {wanted}"
    if driver is None and not (ROOT / WSL_DRIVER).exists():
        return f"{needs}, and no NVIDIA driver is loaded. Install one."
    if driver and least and int(driver.partition(".")[0]) < least:
        return f"{needs}, and this machine has {driver}. Update the driver, or install torch for an older CUDA."
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = f", and that CUDA_VISIBLE_DEVICES={visible} names a card" if visible else ""
    return (
        f"{needs}. This machine has {driver or 'the driver of its Windows host'}, and CUDA says: {_start_error()} "
        f"Check that nvidia-smi works here{chosen}."
    )


def why_no_kernels(device: torch.device) -> str | None:
    """None if torch has code for this card. It counts one as available even if not, and fails on first use."""
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # This build does not say.
        return None
    for kind, built_major, built_minor in built:
        card_is_new_enough = (int(built_major), int(built_minor)) <= (major, minor)
        # Machine code (sm) runs within its own generation. Portable code (compute) also runs on later ones.
        if card_is_new_enough and (kind == "compute" or int(built_major) == major):
            return None
    return (
        f"torch {torch.__version__} has no kernels for its compute capability, {major}.{minor}. It has them for "
        f"{', '.join(torch.cuda.get_arch_list())}. Install a build of torch that supports this card."
    )


def _start_error() -> str:
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0].rstrip(".") + "."
    return "no GPU is available."


def _in_container() -> bool:
    if "KUBERNETES_SERVICE_HOST" in os.environ or any((ROOT / mark).exists() for mark in CONTAINER_MARKS):
        return True
    mounts = ROOT / "proc/self/mounts"  # containerd leaves no mark, but its root is an overlay.
    return mounts.exists() and re.search(r"^\S+ / overlay ", mounts.read_text(), re.MULTILINE) is not None


def _is_card(device: Path) -> bool:
    if (device / "driver").resolve().name == "vfio-pci":  # It is set aside for a virtual machine.
        return False
    is_nvidia = (device / "vendor").read_text().strip() == PCI_VENDOR
    return is_nvidia and (device / "class").read_text().startswith(PCI_DISPLAY_CLASS)
