"""Each interface on a small input and on a large one. The model is a tiny one where its time is beside the point."""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch
from processes import COMMAND, server
from shapes import build
from timing import median_ms
from transformers import AutoTokenizer, LlamaConfig
from workloads import MIXED, SMALL_MODEL, text

from turnout.engine import Decider
from turnout.heads.cases import Case
from turnout.training.calibrating.fits import fit
from turnout.training.cases.seen import unseen
from turnout.training.cases.truth import read_labelled
from turnout.training.judging.evaluate import evaluate
from turnout.training.judging.predictions import predict
from turnout.training.judging.report import as_html

TEAMS = list(MIXED["team"]["criteria"])


def command(title: str, *args: Any) -> float:
    """Prints and returns its seconds, with its peak memory."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen([*COMMAND, *map(str, args)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    seconds = time.perf_counter() - started
    print(f"{title}: {seconds:.2f} s, {peak / 1e9:.2f} GB, exit {process.returncode}", flush=True)
    return seconds


def tiny_model(folder: Path) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        max_position_embeddings=32768,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    build(config, torch.device("cpu")).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def start_up(args: argparse.Namespace, folder: Path) -> None:
    """The first request is timed too, since work that was only put off would show there."""
    command("--help", "--help")
    command("A bad option", "serve", "--nonsense")
    client = httpx.Client(trust_env=False)
    for model in args.serve:
        started = time.perf_counter()
        with server(model) as (url, process):
            seconds, cpu = time.perf_counter() - started, process.cpu_times()
            example, rng = client.get(f"{url}/v1/example").json(), random.Random(0)
            replies = [client.post(f"{url}/v1/systemone", json=example | {"state": text(rng, 20)}) for _ in range(10)]
        first_ms, *later_ms = (1000 * reply.raise_for_status().elapsed.total_seconds() for reply in replies)
        print(
            f"serve {model}, until it listens: {seconds:.1f} s, and {cpu.user + cpu.system:.1f} s of CPU time. "
            f"Its first request: {first_ms:.0f} ms; later ones: {statistics.median(later_ms):.0f} ms"
        )


def dialects(args: argparse.Namespace, folder: Path) -> None:
    """The same request again and again, so that the model does nothing."""
    with (
        server(folder / "model") as (url, _),
        httpx.Client(base_url=url, trust_env=False) as client,
        Decider(folder / "model") as decider,
    ):
        for tokens, count in ((300, 8), (20_000, 200)):
            state = text(random.Random(0), tokens)
            asked = {f"q{n}": {"type": "choice", "instructions": f"Team {n}?"} for n in range(count)}
            questions = {name: q | {"criteria": dict.fromkeys(TEAMS)} for name, q in asked.items()}
            listed = [q | {"name": name, "choices": [{"value": team} for team in TEAMS]} for name, q in asked.items()]
            bodies = {
                "/v1/systemone": {"model": "jev-latest", "state": state, "questions": questions},
                "/api/alpha/decisions": {"model": "jev-latest", "state": state, "questions": questions},
                "/v1/decisions": {"model": "jev-latest", "input": state, "questions": listed},
                "/v4/ai/decision-model": {"stateParts": [{"type": "text", "text": state}], "questions": questions},
            }
            works: dict[str, Callable[..., object]] = {
                path: lambda p=path, b=body: client.post(p, json=b).raise_for_status() for path, body in bodies.items()
            }
            works["Decider"] = lambda state=state, questions=questions: decider.decide(state, questions)
            print(
                f"{tokens:,} tokens, {count} questions:",
                *(f"{name} {median_ms(work, 21):.1f} ms;" for name, work in works.items()),
            )


def write_cases(path: Path, count: int) -> None:
    rng = random.Random(0)
    rows = (
        {"state": text(rng, 12), "questions": {"q": MIXED["team"]}, "labels": {"q": rng.choice(TEAMS)}}
        for _ in range(count)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def training(args: argparse.Namespace, folder: Path) -> None:
    path, shared = folder / "cases.jsonl", ("--base", folder / "model", "-o", folder / "trained", "--overwrite")
    for count in (1000, 100_000):
        write_cases(path, count)
        for options in ("--frozen", "--head set --epochs 1", "--head labels --epochs 1"):
            command(f"train {options}, {count:,} cases", "train", path, *options.split(), *shared)


def cases(args: argparse.Namespace, folder: Path) -> None:
    model, path = folder / "model", folder / "cases.jsonl"
    for count in (1000, 100_000):
        write_cases(path, count)
        command(
            f"decide, {count:,} cases", "decide", path, "--model", model, "-o", folder / "answers.jsonl", "--overwrite"
        )
        command(f"calibrate, {count:,} cases", "calibrate", model, path, "-o", folder / "fitted", "--overwrite")
        command(f"eval, {count:,} cases", "eval", model, "--cases", path, "--html", folder / "report.html")
    apart_from_the_model(path)


class Guesser:
    name = "guesser"

    def answer(self, cases: Iterable[Case]) -> Iterator[dict[str, Any]]:
        for _ in cases:
            yield {"q": {"type": "choice", "probabilities": {team: random.random() ** 4 for team in TEAMS}}}


def apart_from_the_model(path: Path) -> None:
    calibrate_ms = median_ms(lambda: fit(predict(Guesser(), unseen(read_labelled([path]), set()))[0], 0.05, ""), 1)
    eval_ms = median_ms(lambda: as_html([evaluate(Guesser(), read_labelled([path]))]), 1)
    print(f"With random answers for a model: calibrate {calibrate_ms / 1e3:.1f} s, eval {eval_ms / 1e3:.1f} s")


def main() -> None:
    parts = {part.__name__: part for part in (start_up, dialects, training, cases)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--serve", nargs="+", default=[SMALL_MODEL], help="the models whose start-up is timed")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(Path(folder) / "model")
        for name in args.parts:
            parts[name](args, Path(folder))


if __name__ == "__main__":
    main()
