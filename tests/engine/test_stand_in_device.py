"""No tensor is left on the host, or on the device, by the portable path or by training."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.rehearsal
@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run on the GPU itself")
def test_serving_and_training_work_on_a_device_that_refuses_host_tensors():
    command = [sys.executable, "-m", "pytest", "--tb=short", Path(__file__).parent.with_name("on_stand_in_device.py")]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]
