"""Parity, then timings, on one GPU. It needs no network and no weights, and writes results/gpu.json.

Requests go to the engine in process, as token ids, each with a new state. `--rehearse` runs every
step on tiny shapes on any device, and writes nothing.
"""

import argparse
import gc
import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import get_peft_model
from shapes import CONFIGS, build
from torch.nn.utils.rnn import pad_sequence

from turnout.engine import fp8, weights
from turnout.engine.backbone import Backbone, check_close
from turnout.engine.interface import Counters, Variant
from turnout.engine.plan import whole_pass
from turnout.engine.settings import Settings
from turnout.engine.torch_engine import TorchEngine
from turnout.engine.torch_setup import assemble
from turnout.heads.files import Source
from turnout.heads.segments import Segment
from turnout.training import lora

RESULTS = Path(__file__).parent / "results/gpu.json"
# A state's tokens, the number of questions, and each one's tokens.
SHORT, LONG, SINGLE = (30, 6, 40), (2200, 5, 40), (460, 1, 40)
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "vocab_size": 2048, "head_dim": 32}
TINY |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "moe_intermediate_size": 8, "num_experts": 16}

rng = random.Random(0)


def request(state_tokens: int, questions: int, question_tokens: int) -> list[Segment]:
    state = Segment(rng.choices(range(100, 2000), k=state_tokens))
    read = [(question_tokens - 1, question_tokens)]
    return [Segment(rng.choices(range(100, 2000), k=question_tokens), state, read) for _ in range(questions)]


class Bench:
    def __init__(self, device: torch.device, rehearsal: bool) -> None:
        self.device, self.rehearsal = device, rehearsal
        self.repeats, self.seconds, self.longest = (2, 0.5, 2000) if rehearsal else (30, 8.0, 32_000)
        self.results: dict[str, Any] = {"device": "cpu" if device.type == "cpu" else torch.cuda.get_device_name(device)}
        self.results |= {"torch": torch.__version__, "weights": "random"}
        square = torch.randn(*[256 if rehearsal else 8192] * 2, device=device, dtype=torch.bfloat16)
        self.flops = 2 * len(square) ** 3 / self.median_ms(lambda: square @ square) * 1e3
        self.bytes_per_s = 2 * square.nbytes / self.median_ms(square.clone) * 1e3
        self.note(tflops=self.flops / 1e12, terabytes_per_s=self.bytes_per_s / 1e12)

    def note(self, **figures: Any) -> None:
        self.results |= figures
        print(json.dumps(figures), flush=True)
        if not self.rehearsal:  # After each figure, so that a run that is cut short still leaves what it had.
            RESULTS.parent.mkdir(exist_ok=True)
            RESULTS.write_text(json.dumps(self.results, indent=1) + "\n")

    def elapsed_ms(self, work: Callable[[], Any]) -> float:
        started = time.perf_counter()
        work()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - started)

    def median_ms(self, work: Callable[..., Any], shape: tuple[int, int, int] | None = None, repeats: int = 0) -> float:
        """With a `shape`, `work` gets a new request each time."""
        inputs = [[request(*shape)] if shape else [] for _ in range(1 + (repeats or self.repeats))]
        return float(np.median([self.elapsed_ms(lambda given=given: work(*given)) for given in inputs][1:]))

    def model(self, name: str) -> Any:
        gc.collect()
        torch.cuda.empty_cache()
        config = CONFIGS[name]()
        if self.rehearsal:
            config = type(config)(**TINY)
        return build(config, self.device)

    def floor_ms(self, model: Any, shape: tuple[int, int, int]) -> float:
        """The longer of the arithmetic and of reading the weights once, at this card's measured rates."""
        config, layers = model.config, dict(model.model.layers.named_parameters())
        used = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
        active = sum(weight.numel() * (used if ".experts." in name else 1) for name, weight in layers.items())
        arithmetic = 2 * active * (shape[0] + shape[1] * shape[2]) / self.flops
        return 1e3 * max(arithmetic, sum(weight.nbytes for weight in layers.values()) / self.bytes_per_s)

    def padded(self, model: Any, segments: list[Segment]) -> torch.Tensor:
        """Stock transformers: one right-padded row for each question."""
        rows = pad_sequence([torch.tensor(segment.path()) for segment in segments], True).to(self.device)
        hidden = model.get_decoder()(rows, use_cache=False).last_hidden_state
        return hidden[range(len(segments)), [segment.end - 1 for segment in segments]].float()

    def serve(self, name: str, shapes: dict[str, tuple[int, int, int]], cache_gib: float) -> TorchEngine:
        """Notes parity, and each shape's time beside its floor and beside stock transformers'."""
        model, checks = self.model(name), [request(*shape) for shape in shapes.values()]
        with torch.inference_mode():
            expected = [self.padded(model, segments).cpu() for segments in checks]
            stock = {key: self.median_ms(lambda r: self.padded(model, r), shape, 3) for key, shape in shapes.items()}
        engine = self.start(model, cache_gib, 1024 if len(shapes) == 1 else 8192)
        for segments, plain in zip(checks, expected, strict=True):
            for part in (slice(0, 1), slice(None)):  # The second finds the state in the cache.
                check_close(ask(engine, segments[part]), plain[part], torch.bfloat16, "stock transformers'")
        self.note(**{f"{name}_kernels": engine.facts["kernels"], f"{name}_parity": "passed"})
        for key, shape in shapes.items():
            ours = self.median_ms(lambda segments: ask(engine, segments), shape)
            self.note(
                **{f"{key}_ms": ours, f"{key}_floor_ms": self.floor_ms(model, shape), f"{key}_stock_ms": stock[key]}
            )
        return engine

    def start(self, model: Any, cache_gib: float, batch_tokens: int, quantise: bool = False) -> TorchEngine:
        backbone, settings = Backbone(model), Settings(cache_gib=cache_gib)
        if quantise:
            fp8.quantise(backbone)
        return assemble(backbone, [Variant()], self.longest + 768, batch_tokens, settings, Counters())

    def throughput(self, engine: TorchEngine) -> None:
        def client(_: int) -> int:
            count = 0
            while time.perf_counter() < started + self.seconds:
                ask(engine, request(*SHORT))
                count += 1
            return count

        with ThreadPoolExecutor(64) as pool:
            started = time.perf_counter()
            count = sum(pool.map(client, range(64)))
        self.note(requests_per_s=count / (time.perf_counter() - started))

    def tail(self, engine: TorchEngine) -> None:
        """Every shape is new. Lengths stay within one order of size, or they alone would set the p99."""
        varied = [
            request(rng.randint(20, 300), rng.randint(1, 8), rng.randint(10, 40)) for _ in range(10 * self.repeats)
        ]
        times = [self.elapsed_ms(lambda segments=segments: ask(engine, segments)) for segments in varied]
        self.note(varied_median_ms=float(np.median(times)), varied_p99_ms=float(np.percentile(times, 99)))

    def memory(self, engine: TorchEngine) -> None:
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self.note(longest_state_ms=self.elapsed_ms(lambda: ask(engine, request(self.longest, 2, 40))))
        if on_gpu:
            held = sum(weight.nbytes for weight in engine.backbone.model.parameters()) + engine.budget.total_bytes
            self.note(weights_and_cache_gb=held / 1e9, longest_state_peak_gb=torch.cuda.max_memory_reserved() / 1e9)

    def quantised(self) -> None:
        model, segments = self.model("4B"), request(*LONG)
        with torch.inference_mode():
            plain = self.padded(model, segments).cpu()
        narrow = self.start(model, 4, 2560, quantise=True)
        self.note(fp8_kernels=narrow.facts["kernels"])
        self.note(fp8_hidden_state_drift=float((ask(narrow, segments) - plain).norm() / plain.norm()))
        self.note(fp8_long_5q_ms=self.median_ms(lambda segments: ask(narrow, segments), LONG))
        narrow.close()

    def training(self) -> None:
        """Forward and backward over four cases of five questions. Both sides recompute their activations."""
        backbone, stock = Backbone(self.model("4B"), trains=True), self.model("4B")
        backbone.checkpoint_layers()
        stock.gradient_checkpointing_enable({"use_reentrant": False})
        padded = get_peft_model(stock, lora.attach(backbone, Source("", None, Path())).active_peft_config).train()
        segments = [segment for _ in range(4) for segment in request(300, 5, 40)]

        def step(vectors: Callable[[], torch.Tensor]) -> None:
            with lora.mixed_precision(backbone):
                vectors().square().mean().backward()

        ours = self.median_ms(lambda: step(lambda: torch.cat(backbone.vectors(segments))), repeats=2)
        self.note(
            train_step_ms=ours,
            train_step_peft_ms=self.median_ms(lambda: step(lambda: self.padded(padded, segments)), repeats=2),
        )

    def experts(self) -> None:
        if self.device.type == "cuda" and torch.cuda.mem_get_info()[1] < 75e9:
            self.note(experts_skipped="the 35B shape needs an 80 GB card")
            return
        engine, shares = self.serve("35B-A3B", {"moe_1q": SINGLE}, 2), []
        engine.close()
        backbone = engine.backbone
        for layer in backbone.layers:
            layer.mlp.gate.register_forward_hook(
                lambda gate, _, out: shares.append(len(out[-1].unique()) / len(gate.weight))
            )
        with torch.inference_mode():  # Too long for any graph, so the hooks run.
            engine.runner.start(Variant(), whole_pass(request(1100, 1, 40), True))()
        self.note(moe_share_of_experts_used=float(np.mean(shares)))


def ask(engine: TorchEngine, segments: list[Segment]) -> torch.Tensor:
    return engine.submit(Variant(), segments, torch.cat).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    args, device = parser.parse_args(), weights.choose_device("auto")
    if device.type != "cuda" and not args.rehearse:
        raise SystemExit("There is no CUDA GPU here, so there is nothing to measure. --rehearse checks the script.")
    bench, started = Bench(device, args.rehearse), time.monotonic()
    engine = bench.serve("4B", {"short_6q": SHORT, "long_5q": LONG}, 8)
    for measure in (bench.throughput, bench.tail, bench.memory):
        measure(engine)
    engine.close()
    del engine, measure
    # The headline figures are first. What no longer fits in the 8 minutes is named, and left out.
    for measure, latest_start_s in ((bench.experts, 330), (bench.training, 380), (bench.quantised, 400)):
        if time.monotonic() - started < latest_start_s:
            measure()
        else:
            bench.note(**{f"{measure.__name__}_skipped": "out of time"})


if __name__ == "__main__":
    main()
