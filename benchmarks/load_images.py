"""How a server holds up with images: reloads under load, overload, a kill while recording, and a full disk.

The callers mix photos (as JSON, as multipart and in Gemini's dialect), agents' steps and repeated text.
"""

import argparse
import asyncio
import base64
import json
import random
import signal
import sqlite3
import tempfile
import time
from collections import Counter
from contextlib import closing
from io import BytesIO
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from PIL import Image
from processes import server, turnout

QUESTIONS = {"damaged": {"type": "noul", "instructions": "Is the parcel damaged?"}}
TOOLS = [{"name": "find_order"}, {"name": "hand_over"}]
KINDS = ("json", "multipart", "gemini", "step", "repeat")
CLIENTS = 32
FULL_DISK_BYTES = 2 << 20


def photo(seed: int) -> bytes:
    file = BytesIO()
    Image.frombytes("RGB", (256, 192), random.Random(seed).randbytes(3 * 256 * 192)).save(file, "JPEG", quality=90)
    return file.getvalue()


def request_of(kind: str, seed: int) -> tuple[str, dict[str, Any]]:
    """A route, and aiohttp's keywords for the body."""
    asked: dict[str, Any] = {"model": "jev-latest", "questions": QUESTIONS}
    if kind == "repeat":
        return "/v1/systemone", {"json": asked | {"state": "Left at the door."}}
    if kind == "step":
        return "/v1/agent/step", {"json": {"messages": [{"role": "user", "content": f"Order {seed}"}], "tools": TOOLS}}
    if kind == "multipart":
        form = aiohttp.FormData({"request": json.dumps(asked | {"state": "<a>", "assets": {"<a>": {"part": "a"}}})})
        form.add_field("a", BytesIO(photo(seed)))
        return "/v1/systemone", {"data": form}
    image = base64.b64encode(photo(seed)).decode()
    if kind == "gemini":
        return "/v1beta/decisions", {"json": asked | {"input": [{"type": "image", "data": image}]}}
    return "/v1/systemone", {"json": asked | {"state": "", "images": [image]}}


class Traffic:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.session, self.url, self.rng = session, url, random.Random(0)
        self.statuses: Counter[int | str] = Counter()
        self.labelled: list[str] = []  # The requests with a photo whose feedback the server has confirmed.

    async def one(self, gives_feedback: bool = False) -> None:
        kind = self.rng.choice(KINDS)
        route, content = request_of(kind, self.rng.getrandbits(32))
        try:
            async with self.session.post(self.url + route, **content) as reply:
                await reply.read()
            self.statuses[reply.status] += 1
            if gives_feedback and reply.ok and kind not in ("step", "repeat"):
                request_id = reply.headers["x-request-id"]
                feedback = {"request_id": request_id, "labels": {"damaged": True}}
                async with self.session.post(f"{self.url}/v1/feedback", json=feedback) as stored:
                    self.labelled += [request_id] if stored.ok else []
        except aiohttp.ClientError:
            self.statuses["no reply"] += 1
            await asyncio.sleep(0.1)

    async def from_waiting_clients(self, seconds: float, gives_feedback: bool = False) -> None:
        async def client() -> None:
            while time.perf_counter() < end:
                await self.one(gives_feedback)

        end = time.perf_counter() + seconds
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def at_rate(self, per_second: float, seconds: float) -> None:
        started = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for number in range(round(per_second * seconds)):
                await asyncio.sleep(started + number / per_second - time.perf_counter())
                group.create_task(self.one())

    def report(self, title: str) -> None:
        print(f"{title}: {json.dumps(self.statuses)}", flush=True)
        self.statuses.clear()


async def signal_at(process: psutil.Process, number: signal.Signals, *moments_s: float) -> None:
    async def send(moment_s: float) -> None:
        await asyncio.sleep(moment_s)
        process.send_signal(number)

    await asyncio.gather(*map(send, moments_s))


async def stress(model: str, seconds: float, folder: Path) -> None:
    recording, cases = folder / "traffic.db", folder / "cases.jsonl"
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        with server(model, "--record", recording) as (url, process):
            traffic = Traffic(session, url)
            await traffic.from_waiting_clients(seconds)
            capacity = traffic.statuses[200] / seconds
            traffic.report(f"{CLIENTS} clients")
            await traffic.at_rate(2 * capacity, seconds)
            traffic.report(f"Twice the capacity of {capacity:.1f} a second")
            reloads = signal_at(process, signal.SIGHUP, 0.1 * seconds, 0.4 * seconds, 0.7 * seconds)
            await asyncio.gather(traffic.from_waiting_clients(seconds), reloads)
            traffic.report("Three reloads")
            kill = signal_at(process, signal.SIGKILL, 0.8 * seconds)
            await asyncio.gather(traffic.from_waiting_clients(seconds, gives_feedback=True), kill)
            traffic.report("A kill")
        turnout("import", recording, "-o", cases)
        imported = {json.loads(line).get("id") for line in cases.read_text().splitlines()}
        print(f"Of {len(traffic.labelled)} labelled photos, the import lacks {len(set(traffic.labelled) - imported)}")

        with server(model, "--record", folder / "full.db") as (url, process):
            traffic, usual_limits = Traffic(session, url), process.rlimit(psutil.RLIMIT_FSIZE)
            process.rlimit(psutil.RLIMIT_FSIZE, (FULL_DISK_BYTES, usual_limits[1]))
            await traffic.from_waiting_clients(seconds)
            process.rlimit(psutil.RLIMIT_FSIZE, usual_limits)
            await traffic.from_waiting_clients(seconds / 4)
            traffic.report("A disk that is full, and then has room")
    with closing(sqlite3.connect(folder / "full.db")) as database:
        [(recorded,)] = database.execute("SELECT count(*) FROM requests")
        [(integrity,)] = database.execute("PRAGMA integrity_check")
        print(f"Recorded {recorded}, lost {dict(database.execute('SELECT * FROM lost'))}; integrity: {integrity}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--seconds", type=float, default=60, help="for each workload")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(stress(args.model, args.seconds, Path(folder)))


if __name__ == "__main__":
    main()
