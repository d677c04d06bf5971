"""Each number format's speed on a CPU, and how far its answers drift from float32's on public training cases."""

import argparse
import gc
import random
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from labelled import sample
from timing import median_ms
from workloads import MIXED, text

from turnout.engine import Decider
from turnout.engine.machine.threads import in_passing_thread
from turnout.engine.tree.cpu.linear import PackedLinear
from turnout.heads.errors import TurnoutError

FORMATS: dict[str, dict[str, Any]] = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "bfloat16", "quantize": "int8"},
    "fp8": {"dtype": "bfloat16", "quantize": "fp8"},  # Emulated on a CPU, so only its drift means anything.
}
QUESTIONS = dict(list(MIXED.items())[:5])


@torch.inference_mode()
def ceiling_gflops() -> float:
    linear = PackedLinear(torch.nn.Linear(2048, 8192, False, dtype=torch.bfloat16))
    x = torch.randn(512, 2048).bfloat16()
    return 2 * 512 * 2048 * 8192 / median_ms(lambda: linear(x), 30) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model")
    parser.add_argument("--cases", type=int, default=40, help="from each of three sets")
    args = parser.parse_args()
    cases = [
        case for name in ("strategyqa", "emobank", "banking77") for case in sample(args.data, name, "train", args.cases)
    ]
    rng, reference = random.Random(0), list[np.ndarray]()
    print(f"bfloat16 ceiling: {in_passing_thread(ceiling_gflops):.0f} GFLOP/s")
    for name, settings in FORMATS.items():
        with Decider(args.model, device="cpu", max_tokens=2048, **settings) as decider:
            times = []
            for _ in range(6 if name in ("bfloat16", "int8") else 0):
                before, started = decider.statistics().tokens, time.perf_counter()
                decider.decide(text(rng, 344), QUESTIONS)
                times.append(time.perf_counter() - started)
            tokens = decider.statistics().tokens - before if times else 0
            speed = f"{tokens} tokens in {statistics.median(times[1:]):.3f} s; " if times else ""
            shares = []
            for case, decision in zip(cases, decider.outcomes(cases), strict=True):
                if isinstance(decision, TurnoutError):
                    raise decision
                for key, answer in decision.answers.items():
                    shares.append(np.array(list(case.questions[key].shares_in(answer).values())))
        del decider
        gc.collect()
        reference = reference or shares
        changed = sum(ours.argmax() != theirs.argmax() for ours, theirs in zip(shares, reference, strict=True))
        drift = np.mean([abs(ours - theirs).max() for ours, theirs in zip(shares, reference, strict=True)])
        print(f"{name}: {speed}{changed} of {len(shares)} top answers change; mean drift {drift:.4f}", flush=True)


if __name__ == "__main__":
    main()
