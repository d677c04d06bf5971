"""What shadow mode adds to the upstream's time, and how a server holds up under more than it can do."""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections import Counter
from typing import Any, NamedTuple

import aiohttp
import psutil
from aiohttp import web
from processes import server
from workloads import MIXED, SMALL_MODEL, text

UPSTREAM_S = 0.15  # About what hosted APIs are reported to take.
QUESTIONS = dict(list(MIXED.items())[:2])


class TimedReply(NamedTuple):
    status: int
    body: Any
    seconds: float


def body(rng: random.Random, tokens: int) -> dict[str, Any]:
    return {"model": "jev-latest", "state": text(rng, tokens), "questions": QUESTIONS}


async def post(session: aiohttp.ClientSession, url: str, content: Any) -> TimedReply:
    started = time.perf_counter()
    async with session.post(f"{url}/v1/systemone", json=content) as response:
        return TimedReply(response.status, await response.json(), time.perf_counter() - started)


async def shadow(model: str, record: str) -> None:
    """The upstream only waits, as a remote one seems to. The local model runs on the same cores as everything else."""
    shares = dict.fromkeys(QUESTIONS["team"]["criteria"], 0.2)
    answers = {
        "team": {"type": "choice", "choice": "other", "probabilities": shares},
        "refund": {"type": "noul", "noul": 1},
    }

    async def answer(request: web.Request) -> web.Response:
        await request.read()
        await asyncio.sleep(UPSTREAM_S)
        return web.json_response({"model": "hosted", "answers": answers})

    app = web.Application()
    app.router.add_post("/v1/systemone", answer)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    [(host, port)] = runner.addresses
    hosted, rng = f"http://{host}:{port}", random.Random(0)
    with server(model, "--upstream", hosted, "--record", record) as (front, _):
        async with aiohttp.ClientSession() as session:
            for tokens in (100, 1000):  # The local answer comes before the upstream's, and long after it.
                times: dict[str, list[float]] = {hosted: [], front: []}
                for url in [hosted, front] * 30:
                    times[url].append((await post(session, url, body(rng, tokens))).seconds)
                    await asyncio.sleep(tokens / 4000)
                direct, shadowed = (1e3 * statistics.median(each) for each in times.values())
                print(f"Shadow mode, {tokens} tokens: {shadowed - direct:.1f} ms more than {direct:.1f} ms")
    await runner.cleanup()


class Stress:
    """It keeps answers from under load, to ask again alone. One that went to the wrong caller would differ."""

    def __init__(self, session: aiohttp.ClientSession, url: str, process: psutil.Process) -> None:
        self.session, self.url, self.process, self.rng = session, url, process, random.Random(0)
        self.statuses: Counter[int] = Counter()
        self.samples: list[tuple[Any, float]] = []

    async def one(self) -> None:
        name, content = f"q{self.rng.random()}", body(self.rng, self.rng.randint(10, 100))
        content["questions"] = QUESTIONS | {name: QUESTIONS["refund"]}
        status, reply, _ = await post(self.session, self.url, content)
        self.statuses[status] += 1
        if status == 200:
            self.samples.append((content, reply["answers"][name]["noul"]))

    async def run(self, title: str, seconds: float, rate: float | None) -> float:
        """64 clients that wait for their replies, or arrivals at a `rate` a second. Returns the answers a second."""
        self.statuses.clear()
        end, health, memory = time.perf_counter() + seconds, [], []

        async def client() -> None:
            while time.perf_counter() < end:
                await self.one()

        async def watch() -> None:
            while (started := time.perf_counter()) < end:
                async with self.session.get(f"{self.url}/health") as response:
                    response.raise_for_status()
                health.append(time.perf_counter() - started)
                memory.append(self.process.memory_info().rss / 1e9)
                await asyncio.sleep(0.1)

        async with asyncio.TaskGroup() as group:
            group.create_task(watch())
            for _ in range(0 if rate else 64):
                group.create_task(client())
            while rate and time.perf_counter() < end:
                group.create_task(self.one())
                await asyncio.sleep(self.rng.expovariate(rate))
        quarters = ", ".join(f"{memory[len(memory) * n // 4 - 1]:.2f}" for n in range(1, 5))
        print(
            f"{title}: {json.dumps(self.statuses)}; /health within {1e3 * max(health):.0f} ms; GB by quarter {quarters}"
        )
        return self.statuses[200] / (time.perf_counter() - end + seconds)


async def stress(model: str, seconds: float) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        with server(model, "--dtype", "float32") as (url, process):
            load = Stress(session, url, process)
            capacity = await load.run("64 clients", seconds, None)
            await load.run(f"Twice the capacity of {capacity:.1f} a second", seconds, 2 * capacity)
        with server(model, "--dtype", "float32") as (url, _):  # A new one, whose caches hold none of them.
            chosen = random.Random(0).sample(load.samples, 60)
            alone = [(await post(session, url, content)).body["answers"]["refund"]["noul"] for content, _ in chosen]
    worst = max(abs(noul - again) for (_, noul), again in zip(chosen, alone, strict=True))
    print(f"Of 60 answers under load, the furthest from its answer alone is off by {worst:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--record", required=True, help="a file for shadow mode to record to")
    args = parser.parse_args()
    asyncio.run(shadow(args.model, args.record))
    if args.seconds:
        asyncio.run(stress(args.model, args.seconds))


if __name__ == "__main__":
    main()
