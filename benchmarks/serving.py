"""Times any `/v1/systemone` servers side by side, over HTTP. Ratios are against the first one."""

import argparse
import asyncio
import json
import os
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from workloads import WORKLOADS

SETTLE_S = 1.2  # A server may spin on the cores for a while after its last request.


class Refused(Exception):
    pass


@dataclass
class Timing:
    latencies_s: list[float] = field(default_factory=list)
    elapsed_s: float = 0.0
    tokens: int = 0  # As the server counts them, in its last reply.

    @property
    def per_s(self) -> float:
        return len(self.latencies_s) / self.elapsed_s

    @property
    def median_ms(self) -> float:
        return 1000 * statistics.median(self.latencies_s)


def headers() -> dict[str, str]:
    return {
        "authorization": f"Bearer {os.environ.get('TURNOUT_API_KEY', 'none')}",
        "content-type": "application/json",
    }


async def drive(url: str, make_body: Callable[[], Any], clients: int, seconds: float, timing: Timing) -> None:
    """Each client sends one request after another, and at least one."""
    async with aiohttp.ClientSession(headers=headers(), timeout=aiohttp.ClientTimeout(total=900)) as session:

        async def client() -> None:
            while True:
                body = make_body()
                encoded, sent = json.dumps(body), time.perf_counter()
                async with session.post(f"{url}/v1/systemone", data=encoded) as response:
                    reply = await response.read()
                timing.latencies_s.append(time.perf_counter() - sent)
                if response.status != 200 or json.loads(reply)["answers"].keys() != body["questions"].keys():
                    raise Refused(f"{response.status} {reply[:200]!r}")
                timing.tokens = json.loads(reply).get("usage", {}).get("input_tokens", 0)
                if time.perf_counter() > started + seconds:
                    return

        started = time.perf_counter()
        results = await asyncio.gather(*(client() for _ in range(clients)), return_exceptions=True)
        timing.elapsed_s += time.perf_counter() - started
    for result in results:
        if result is not None:
            raise result


def compare(servers: dict[str, tuple[str, str]], workload: str, clients: int, seconds: float, rounds: int) -> list[str]:
    """Servers take turns, so that a change in the machine's load falls on all of them."""
    make_state, questions = WORKLOADS[workload]
    rng, timings = random.Random(), {name: Timing() for name in servers}  # Unseeded: a rerun finds nothing cached.
    for turn in range(rounds + 1):
        for name in list(timings):
            url, model = servers[name]

            def make_body(model: str = model) -> Any:
                return {"model": model, "state": make_state(rng), "questions": questions}

            time.sleep(SETTLE_S)
            try:
                load = (clients, seconds / rounds, timings[name]) if turn else (1, 0.3, Timing())
                asyncio.run(drive(url, make_body, *load))
            except Refused as refusal:
                if name == next(iter(servers)):
                    raise SystemExit(f"{name} refused {workload}: {refusal}") from None
                del timings[name]
    first, cells = next(iter(timings.values())), []
    for name in servers:
        if (timing := timings.get(name)) is None:
            cells.append("refused")
            continue
        ratio = timing.median_ms / first.median_ms if clients == 1 else first.per_s / timing.per_s
        figure = f"{timing.median_ms:,.0f} ms" if clients == 1 else f"{timing.per_s:.1f}/s"
        cells.append(
            figure + f" ({ratio:.2f}x)" * (timing is not first) + f", {timing.tokens:,} tokens" * (clients == 1)
        )
    return cells


def parse_servers(specs: list[str]) -> dict[str, tuple[str, str]]:
    """Each URL and model, by name."""
    servers = {}
    for spec in specs:
        name, _, address = spec.partition("=")
        url, _, model = address.partition(",")
        servers[name] = (url.rstrip("/"), model or "jev-latest")
    return servers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL[,MODEL]")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--seconds", type=float, default=6, help="for each server, workload and count of clients")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", default="", help="run the workloads whose name contains this")
    args = parser.parse_args()
    servers = parse_servers(args.servers)
    print(f"| Workload | Clients | {' | '.join(servers)} |\n|{'---|' * (len(servers) + 2)}")
    for clients in args.clients:
        for workload in (name for name in WORKLOADS if args.only in name):
            cells = compare(servers, workload, clients, args.seconds, args.rounds)
            print(f"| {workload} | {clients} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
