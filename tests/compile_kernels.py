"""Compiles every launch of a pass for real cards, with Qwen3.5's head sizes. It needs no GPU, and runs nothing."""

from contextlib import ExitStack

import tiny
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from turnout.engine.backbone import Backbone
from turnout.engine.cuda import kernels, layout, modules, recurrent
from turnout.engine.cuda.runner import FastRunner
from turnout.engine.interface import Variant
from turnout.engine.pools import Pools

SHARED_BYTES = {89: 99 << 10, 90: 227 << 10}  # An RTX 4090, and an H100.


def compile_only(kernel, *args, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    given = dict(zip(kernel.arg_names, args, strict=False))
    constants = named | {name: None for name, value in given.items() if value is None}
    signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
    aligned = {(n,): [["tt.divisibility", 16]] for n, value in enumerate(args) if isinstance(value, torch.Tensor)}
    for capability, most in SHARED_BYTES.items():
        source = ASTSource(kernel, signature, constants, aligned)
        shared = triton.compile(source, GPUTarget("cuda", capability, 32), options).metadata.shared
        assert shared <= most, (kernel.__name__, capability, shared)
        print(kernel.__name__, capability, shared)


for kind, sizes in (("hybrid", {"head_dim": 256}), ("sliding", {"head_dim": 128})):
    model = tiny.model(kind, linear_key_head_dim=128, linear_value_head_dim=128, initializer_range=0.02, **sizes)
    backbone = Backbone(model.bfloat16())
    JITFunction.run = compile_only
    recurrent.chunk_gated_delta_rule = lambda *inputs, initial_state, **_: (inputs[2], initial_state)  # Not ours.
    modules.speed_up(backbone, ExitStack())
    runner = FastRunner(backbone, Pools(backbone.footprint, 4, 2))
    runner.capture([Variant()], [layout.Shape(64, (2, 8) * backbone.recurrent)], lambda step: step())
kernels.to_fp8(torch.ones(4, 9216, dtype=torch.bfloat16))
