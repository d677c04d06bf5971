"""A server's resident memory over many varied requests, and its peak as the state grows."""

import argparse
import random
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import processes
from workloads import INTENTS, MIXED, SMALL_MODEL, text


@contextmanager
def server(model: str) -> Iterator[tuple[httpx.Client, Path]]:
    """A client for a new server, and that process's folder in /proc."""
    with processes.server(model) as (url, process), httpx.Client(base_url=url, timeout=900, trust_env=False) as client:
        yield client, Path(f"/proc/{process.pid}")


def gigabytes(proc: Path, field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", (proc / "status").read_text())[0]) * 1024 / 1e9


def ask(client: httpx.Client, state: str, questions: dict[str, Any]) -> None:
    client.post(
        "/v1/systemone", json={"model": "jev-latest", "state": state, "questions": questions}
    ).raise_for_status()


def varied(seed: int) -> tuple[str, dict[str, Any]]:
    """Mostly short, with a long tail, and with questions that are often new."""
    rng = random.Random(seed)
    options = dict.fromkeys(text(rng, 1) for _ in range(rng.randint(1, 5)))
    new = {"type": "choice", "instructions": text(rng, rng.randint(1, 6)), "criteria": options}
    pool = [*MIXED.values(), *INTENTS.values(), *[new] * 9]
    questions = rng.sample(pool, rng.choices([1, 2, 6], [90, 9, 1])[0])
    length = min(int(5 * rng.paretovariate(1.1)), 2000)
    return text(rng, length), {str(n): question for n, question in enumerate(questions)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--requests", type=int, default=10_000)
    args = parser.parse_args()
    with server(args.model) as (client, proc), ThreadPoolExecutor(8) as pool:
        print(f"0 requests: {gigabytes(proc, 'VmRSS'):.2f} GB", flush=True)
        for done, _ in enumerate(pool.map(lambda seed: ask(client, *varied(seed)), range(args.requests)), 1):
            if done % (args.requests // 10) == 0:
                print(f"{done:,} requests: {gigabytes(proc, 'VmRSS'):.2f} GB", flush=True)
        print(f"peak: {gigabytes(proc, 'VmHWM'):.2f} GB")
    for tokens in (1000, 2000, 4000, 8000):
        with server(args.model) as (client, proc):
            (proc / "clear_refs").write_text("5")  # Forgets the peak so far.
            before = gigabytes(proc, "VmRSS")
            ask(client, text(random.Random(0), tokens), {"team": MIXED["team"]})
            print(f"a state of {tokens:,} tokens: {gigabytes(proc, 'VmHWM') - before:+.2f} GB at the peak", flush=True)


if __name__ == "__main__":
    main()
