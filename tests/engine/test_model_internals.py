"""The private API that loading a model uses."""

from pathlib import Path

import pytest

from turnout.engine.models.internals import cpu_multiplies_bfloat16


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux's list of the CPU's features")
def test_torch_says_whether_the_cpu_multiplies_bfloat16():
    assert cpu_multiplies_bfloat16() is ("avx512_bf16" in Path("/proc/cpuinfo").read_text().split())
