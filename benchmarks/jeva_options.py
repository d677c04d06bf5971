"""Jeva's format with a random head on SmolLM2: 100 long options, new against cached."""

import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from workloads import SMALL_MODEL, text

from turnout.engine import Decider
from turnout.heads.published.jeva import ModelSettings, head_shapes


def main() -> None:
    settings: dict[str, Any] = {"backbone": SMALL_MODEL, "tune_mode": "frozen"}
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.yaml").write_text(yaml.safe_dump({"model": settings}))
        shapes = head_shapes(ModelSettings(**settings), width=576)
        torch.save({name: 0.03 * torch.randn(shape) for name, shape in shapes.items()}, Path(folder) / "head.pt")
        with Decider(folder) as decider:

            def seconds(options: dict[str, str]) -> float:
                state, started = text(rng, 300), time.perf_counter()
                decider.decide(state, {"q": {"type": "choice", "instructions": "Which tool?", "criteria": options}})
                return time.perf_counter() - started

            lists = [{f"tool_{n}": text(rng, 100) for n in range(100)} for _ in range(3)]
            new, cached = (statistics.median(map(seconds, lists)) for _ in range(2))
    print(
        f"A 300-token state and 100 options of 100 tokens: {new:.2f} s new, {cached:.3f} s cached ({new / cached:.0f}x)"
    )


if __name__ == "__main__":
    main()
