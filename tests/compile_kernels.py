"""Compiles every launch of a pass for real cards, at the published shapes. It needs no GPU, and runs nothing.

`python tests/compile_kernels.py 80 89 90 100 120` chooses the cards, by compute capability.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import counts

from turnout.engine.interface import Variant
from turnout.engine.tree.cuda import attention, kernels, layout
from turnout.engine.tree.pools import Footprint, Pools

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
MOST_SPILLED_BYTES = 128  # For each thread. Registers that do not fit go to memory, which is slow.
MOST_FOR_A_MODEL = 20  # A cold start compiles each of a model's kernels, at about a second apiece.
CAPABILITIES = [int(capability) for capability in sys.argv[1:]] or [89, 90]
compiled = set()


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_launch(kernel, *args, **named):
    """Returns what Triton would tell this launch's program from others by."""
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    given = dict(zip(kernel.arg_names, args, strict=False))
    constants = named | {name: None for name, value in given.items() if value is None}
    signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
    aligned = {
        (number,): [["tt.divisibility", 16]]
        for number, value in enumerate(args)
        if isinstance(value, torch.Tensor) and value.storage_offset() * value.itemsize % 16 == 0
    }
    identity = repr((kernel.__name__, signature, constants, aligned, options))
    for capability in CAPABILITIES if identity not in compiled else ():
        if capability < 89 and kernel.__name__ == "_to_fp8":
            continue
        started, source = time.process_time(), ASTSource(kernel, signature, constants, aligned)
        program = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        shared, spilled = program.metadata.shared, spilled_bytes(program.asm["cubin"])
        print(f"{kernel.__name__} sm_{capability} {shared=} {spilled=} cpu_s={time.process_time() - started:.1f}")
        assert shared <= SHARED_BYTES[capability], kernel.__name__
        assert spilled <= MOST_SPILLED_BYTES, kernel.__name__
        if kernel.__name__ in ("_solve_chunks", "_scan_runs"):
            assert not re.search("wgmma|tcgen05", program.asm["ptx"]), "See the docstring of _scan_runs"
    compiled.add(identity)
    return identity


for name in ("4B", "35B-A3B"):
    runner, programs = counts.meta_runner(name), set()
    with counts.instead_of_launching(lambda *args, seen=programs, **named: seen.add(compile_launch(*args, **named))):
        runner.capture([Variant()], layout.grid(8192)[::13], lambda step: step())
    assert len(programs) <= MOST_FOR_A_MODEL, (name, len(programs))
    print(name, "has", len(programs), "programs", file=sys.stderr)

# What those two lack: FP8, and narrower heads with a window.
with counts.instead_of_launching(compile_launch), torch.device("meta"):
    kernels.to_fp8(torch.ones(4, 9216, dtype=torch.bfloat16))
    heads, shape = torch.ones(64, 8, 128, dtype=torch.bfloat16), layout.Shape(64)
    pools = Pools(Footprint({(0, "keys"): heads[0], (0, "values"): heads[0]}), 4, 0)
    tree = layout.Layout(torch.ones(layout.buffer_size(shape, 0, 1), dtype=torch.int64), shape, 0, pools)
    attention.attend(heads, heads, heads, tree, 0, None, sliding_window=4096)
