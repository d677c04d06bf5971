"""Parity, then timings, on one GPU. It needs no network and no weights, and writes results/gpu.json.

Requests go to the engine in process, as token ids, each with a new state. `--rehearse` runs every
step on tiny shapes on any device, and writes nothing.
"""

import argparse
import gc
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import get_peft_model
from PIL import Image
from shapes import (
    CONFIGS,
    IMAGE_TOKEN,
    LONG,
    QWEN_LAYOUT,
    SHORT,
    SHORT_SINGLE,
    SINGLE,
    THREE_LONG,
    TOWER_OF_4B,
    Workload,
    build,
    build_with_tower,
    image_segment,
    request,
)
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen2VLImageProcessorPil

from turnout.engine.batching.plan import whole_pass
from turnout.engine.interface import Variant
from turnout.engine.models import weights
from turnout.engine.models.towers import QwenTower, Tower
from turnout.engine.settings import Settings
from turnout.engine.tree import fp8
from turnout.engine.tree.backbone import Backbone
from turnout.engine.tree.closeness import check_close
from turnout.engine.tree.engine import TorchEngine
from turnout.engine.tree.internals.of_transformers import without_kernel
from turnout.engine.tree.setup import assemble
from turnout.heads.segments import Segment
from turnout.training.fitting import lora
from turnout.training.fitting.batches import PASS_TOKENS
from turnout.training.fitting.causal import CausalModel
from turnout.training.fitting.trainable import mixed_precision

RESULTS = Path(__file__).parent / "results/gpu.json"
CLIENTS = 64
CACHE_GIB = 8
EXPERTS_CARD_BYTES = 75e9
REHEARSAL_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 4,
    "vocab_size": 2048,
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "num_experts": 16,
}
REHEARSAL_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
ON_AN_IMAGE = Workload(30, 5, 40)


class Card:
    """All that the benchmark asks of CUDA. No other step depends on the device, so a rehearsal runs them all."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def total_bytes(self) -> float:
        return torch.cuda.mem_get_info(self.device)[1]

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def forget_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def peak_bytes(self) -> float:
        return torch.cuda.max_memory_reserved(self.device)

    def has_fp8(self) -> bool:
        return torch.cuda.get_device_capability(self.device) >= (8, 9)

    def check_graphs(self, engine: TorchEngine) -> None:
        if not getattr(engine.runner, "shapes", None):
            raise SystemExit(f"CUDA graphs are off, so timings would mislead. It runs on {engine.facts['kernels']}.")


class NoCard(Card):
    """For a rehearsal on a CPU."""

    def name(self) -> str:
        return "cpu"

    def total_bytes(self) -> float:
        return EXPERTS_CARD_BYTES

    def wait(self) -> None:
        """A CPU's work is done when its call returns."""

    def forget_peak(self) -> None:
        """It keeps none."""

    def peak_bytes(self) -> float:
        return 0

    def has_fp8(self) -> bool:
        return True

    def check_graphs(self, engine: TorchEngine) -> None:
        """It has none."""


class Bench:
    def __init__(self, card: Card, rehearsal: bool) -> None:
        self.card = card
        self.device = card.device
        self.rehearsal = rehearsal
        self.repeats = 2 if rehearsal else 30
        self.load_s = 0.2 if rehearsal else 8.0
        self.longest_tokens = 2000 if rehearsal else 32_000
        self.image_size = (256, 256) if rehearsal else (1280, 720)
        self.rng = random.Random(0)
        self.results_file = None if rehearsal else RESULTS
        self.results: dict[str, Any] = {"device": card.name(), "torch": torch.__version__, "weights": "random"}
        # The card's own ceilings, from a large product and a large copy.
        side = 256 if rehearsal else 8192
        square = torch.randn(side, side, device=self.device, dtype=torch.bfloat16)
        self.flops = 2 * len(square) ** 3 / self.median_ms(lambda: square @ square, self.repeats) * 1e3
        self.bytes_per_s = 2 * square.nbytes / self.median_ms(square.clone, self.repeats) * 1e3
        self.note(tflops=self.flops / 1e12, terabytes_per_s=self.bytes_per_s / 1e12)

    def note(self, **figures: Any) -> None:
        self.results |= figures
        print(json.dumps(figures), flush=True)
        if self.results_file:  # After each figure, so that a run that is cut short still leaves what it had.
            self.results_file.parent.mkdir(exist_ok=True)
            self.results_file.write_text(json.dumps(self.results, indent=1) + "\n")

    def elapsed_ms(self, work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        self.card.wait()
        return 1e3 * (time.perf_counter() - started)

    def median_ms(self, work: Callable[[], object], repeats: int) -> float:
        """After one run to warm up."""
        self.elapsed_ms(work)
        return statistics.median(self.elapsed_ms(work) for _ in range(repeats))

    def request_ms(self, answer: Callable[[list[Segment]], object], workload: Workload, repeats: int) -> float:
        """Each request is new, and is made before the clock starts."""
        requests = [request(self.rng, workload) for _ in range(1 + repeats)]
        return self.median_ms(lambda: answer(requests.pop()), repeats)

    def model(self, name: str) -> Any:
        gc.collect()
        torch.cuda.empty_cache()
        config: Any = CONFIGS[name]()
        return build(type(config)(**REHEARSAL_SIZES) if self.rehearsal else config, self.device)

    def arithmetic_ms(self, model: Any, workload: Workload) -> float:
        """The layers' matrix products alone, at this card's measured rate."""
        share_of_experts = getattr(model.config, "num_experts_per_tok", 1) / getattr(model.config, "num_experts", 1)
        active_weights = 0.0
        for name, weight in model.model.layers.named_parameters():
            active_weights += weight.numel() * share_of_experts if ".experts." in name else weight.numel()
        return 1e3 * 2 * active_weights * workload.tokens / self.flops

    def floor_ms(self, model: Any, workload: Workload) -> float:
        """The longer of the arithmetic and of reading the weights once."""
        reading_ms = 1e3 * sum(weight.nbytes for weight in model.model.layers.parameters()) / self.bytes_per_s
        return max(self.arithmetic_ms(model, workload), reading_ms)

    def stock(self, model: Any, segments: list[Segment]) -> Tensor:
        """Stock transformers: one right-padded row for each question."""
        rows = pad_sequence([torch.tensor(segment.path()) for segment in segments], True).to(self.device)
        hidden = model.get_decoder()(rows, use_cache=False).last_hidden_state
        return hidden[range(len(segments)), [segment.end - 1 for segment in segments]].float()

    @contextmanager
    def stock_kernels(self, model: Any) -> Iterator[None]:
        """Stock transformers is timed on flash-linear-attention. 5.17 would call that even on a CPU, and fail."""
        with without_kernel(model) if self.device.type == "cpu" else nullcontext():
            yield

    @torch.inference_mode()
    def reference(self, model: Any, segments: list[Segment]) -> Tensor:
        with without_kernel(model):
            return self.stock(model, segments).cpu()

    def start(
        self, model: Any, cache_gib: float, batch_tokens: int, quantise: bool = False, tower: Tower | None = None
    ) -> TorchEngine:
        backbone, settings = Backbone(model, tower=tower), Settings(cache_gib=cache_gib)
        if quantise:
            fp8.quantise(backbone)
        engine = assemble(backbone, [Variant()], self.longest_tokens + 768, batch_tokens, settings)
        self.card.check_graphs(engine)
        return engine

    def serve(self, name: str, workloads: dict[str, Workload], cache_gib: float, batch_tokens: int) -> TorchEngine:
        """Notes parity, and each workload's time beside its floor and beside stock transformers'."""
        model, checks = self.model(name), [request(self.rng, workload) for workload in workloads.values()]
        expected = [self.reference(model, segments) for segments in checks]
        with torch.inference_mode(), self.stock_kernels(model):
            stock_ms = {key: self.request_ms(partial(self.stock, model), each, 3) for key, each in workloads.items()}
        started = time.perf_counter()
        engine = self.start(model, cache_gib, batch_tokens)
        self.note(**{f"{name}_start_s": time.perf_counter() - started, f"{name}_kernels": engine.facts["kernels"]})
        for segments, plain in zip(checks, expected, strict=True):
            for part in (slice(0, 1), slice(None)):  # The second finds the state in the cache.
                check_close(ask(engine, segments[part]), plain[part], torch.bfloat16, "stock transformers'")
        self.note(**{f"{name}_parity": "passed"})
        for key, workload in workloads.items():
            figures = {
                f"{key}_ms": self.request_ms(partial(ask, engine), workload, self.repeats),
                f"{key}_floor_ms": self.floor_ms(model, workload),
                f"{key}_stock_ms": stock_ms[key],
            }
            self.note(**figures)
        return engine

    def throughput(self, engine: TorchEngine, key: str, workload: Workload) -> None:
        def client(_: int) -> int:
            count = 0
            while time.perf_counter() < started + self.load_s:
                ask(engine, request(self.rng, workload))
                count += 1
            return count

        with ThreadPoolExecutor(CLIENTS) as pool:
            started = time.perf_counter()
            count = sum(pool.map(client, range(CLIENTS)))
        rate = count / (time.perf_counter() - started)
        ceiling = 1e3 / self.arithmetic_ms(engine.backbone.model, workload)
        self.note(**{key: rate, f"{key}_ceiling": ceiling})

    def tail(self, engine: TorchEngine) -> None:
        """Every shape is new. Lengths stay within one order of size, or they alone would set the p99."""
        rng, times = self.rng, []
        for _ in range(10 * self.repeats):
            segments = request(rng, Workload(rng.randint(20, 300), rng.randint(1, 8), rng.randint(10, 40)))
            times.append(self.elapsed_ms(partial(ask, engine, segments)))
        self.note(varied_median_ms=statistics.median(times), varied_p99_ms=float(np.percentile(times, 99)))

    def memory(self, engine: TorchEngine) -> None:
        self.card.forget_peak()
        elapsed_ms = self.elapsed_ms(partial(ask, engine, request(self.rng, Workload(self.longest_tokens, 2, 40))))
        held = sum(weight.nbytes for weight in engine.backbone.model.parameters()) + CACHE_GIB * 2**30
        self.note(
            longest_state_ms=elapsed_ms,
            weights_and_cache_gb=held / 1e9,
            longest_state_peak_gb=self.card.peak_bytes() / 1e9,
        )

    def headline(self) -> None:
        workloads = {"short_1q": SHORT_SINGLE, "short_6q": SHORT, "long_5q": LONG}
        with closing(self.serve("4B", workloads, CACHE_GIB, batch_tokens=8192)) as engine:
            self.throughput(engine, "requests_per_s", SHORT)
            self.throughput(engine, "long_3q_requests_per_s", THREE_LONG)
            self.tail(engine)
            self.memory(engine)

    def quantised(self) -> None:
        if not self.card.has_fp8():
            self.note(quantised_skipped="FP8 needs an Ada or newer card")
            return
        model, segments = self.model("4B"), request(self.rng, LONG)
        plain = self.reference(model, segments)
        with closing(self.start(model, cache_gib=4, batch_tokens=2560, quantise=True)) as engine:
            self.note(
                fp8_kernels=engine.facts["kernels"],
                fp8_hidden_state_drift=float((ask(engine, segments) - plain).norm() / plain.norm()),
                fp8_long_5q_ms=self.request_ms(partial(ask, engine), LONG, self.repeats),
            )

    def new_image(self) -> Image.Image:
        width, height = self.image_size
        return Image.frombytes("RGB", self.image_size, self.rng.randbytes(3 * width * height))

    def stock_on_image(self, whole: Any, pixels: Image.Image, segments: list[Segment]) -> Tensor:
        """Stock transformers and its processor: one row for each question, each with the image."""
        layout = QWEN_LAYOUT
        bounds = {"shortest_edge": layout.min_pixels, "longest_edge": layout.max_pixels}
        processor = Qwen2VLImageProcessorPil(
            size=bounds, patch_size=layout.patch_side, image_mean=list(layout.mean), image_std=list(layout.std)
        )
        once = processor([pixels], return_tensors="pt").to(self.device)
        inputs = {name: values.repeat(len(segments), 1) for name, values in once.items()}
        rows = torch.tensor([list(segment.path()) for segment in segments], device=self.device)
        output = whole(rows, mm_token_type_ids=(rows == IMAGE_TOKEN).long(), use_cache=False, **inputs)
        return output.last_hidden_state[:, -1].float()

    def images(self) -> None:
        """The times start from decoded pixels, so they include resizing."""
        model, pixels = self.model("4B"), self.new_image()
        whole = build_with_tower(model, REHEARSAL_TOWER if self.rehearsal else TOWER_OF_4B)
        image = image_segment(pixels)
        segments = request(self.rng, ON_AN_IMAGE, image)
        with torch.inference_mode():
            with without_kernel(model):
                plain = self.stock_on_image(whole, pixels, segments).cpu()
            with self.stock_kernels(model):
                self.note(image_5q_stock_ms=self.median_ms(partial(self.stock_on_image, whole, pixels, segments), 3))
        tower = QwenTower(whole.visual, QWEN_LAYOUT)
        with closing(self.start(model, cache_gib=4, batch_tokens=2560, tower=tower)) as engine:
            for part in (slice(0, 1), slice(None)):  # The second finds the image in the cache.
                check_close(ask(engine, segments[part]), plain[part], torch.bfloat16, "stock transformers'")
            on_cached = [request(self.rng, SHORT_SINGLE, image) for _ in range(1 + self.repeats)]
            on_new = [request(self.rng, ON_AN_IMAGE, image_segment(self.new_image())) for _ in on_cached]
            self.note(
                image_parity="passed",
                cached_image_1q_ms=self.median_ms(lambda: ask(engine, on_cached.pop()), self.repeats),
                image_5q_ms=self.median_ms(lambda: ask(engine, on_new.pop()), self.repeats),
            )

    def training(self) -> None:
        """Forward and backward over four cases of five questions. Both sides recompute their activations."""
        ours, stock = CausalModel(self.model("4B")), self.model("4B")
        stock.gradient_checkpointing_enable({"use_reentrant": False})
        padded = get_peft_model(stock, ours.add_adapter(lora.RANK, PASS_TOKENS).active_peft_config).train()
        segments = [segment for _ in range(4) for segment in request(self.rng, Workload(300, 5, 40))]

        def step(vectors: Callable[[], Tensor]) -> None:
            with mixed_precision(ours):
                vectors().square().mean().backward()

        self.note(train_step_ms=self.median_ms(partial(step, lambda: torch.cat(ours.vectors(segments))), 2))
        with self.stock_kernels(stock):
            self.note(train_step_peft_ms=self.median_ms(partial(step, partial(self.stock, padded, segments)), 2))

    def experts(self) -> None:
        if self.card.total_bytes() < EXPERTS_CARD_BYTES:
            self.note(experts_skipped="the 35B shape needs an 80 GB card")
            return
        engine = self.serve("35B-A3B", {"moe_1q": SINGLE}, cache_gib=2, batch_tokens=1024)
        engine.close()
        shares = []

        def note_share_used(router: Any, _inputs: object, outputs: tuple[Tensor, ...]) -> None:
            *_, chosen_experts = outputs
            shares.append(len(chosen_experts.unique()) / len(router.weight))

        for name, router in engine.backbone.layers.named_modules():
            if name.endswith("mlp.gate"):
                router.register_forward_hook(note_share_used)
        with torch.inference_mode():  # Too long for any graph, so the hooks run.
            engine.runner.start(Variant(), whole_pass(request(self.rng, Workload(1100, 1, 40)), True))()
        self.note(moe_share_of_experts_used=statistics.mean(shares))

    def run(self) -> None:
        started = time.monotonic()
        self.headline()
        # What no longer fits in 8 minutes is named, and left out.
        later = (self.experts, 330), (self.images, 360), (self.quantised, 380), (self.training, 400)
        for measure, latest_start_s in later:
            if time.monotonic() - started < latest_start_s:
                measure()
            else:
                self.note(**{f"{measure.__name__}_skipped": "out of time"})


def ask(engine: TorchEngine, segments: list[Segment]) -> Tensor:
    return engine.submit(Variant(), segments, torch.cat).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    args, device = parser.parse_args(), weights.choose_device("auto")
    if device.type != "cuda" and not args.rehearse:
        raise SystemExit("There is no CUDA GPU here, so there is nothing to measure. --rehearse checks the script.")
    Bench(Card(device) if device.type == "cuda" else NoCard(device), args.rehearse).run()


if __name__ == "__main__":
    main()
