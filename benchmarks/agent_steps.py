"""Times an agent's successive steps on several servers side by side. Ratios are against the first one.

The first server is a Turnout with a stock chat model, and is sent the raw messages at `/v1/agent/step`. The others are
sent the same states and questions at `/v1/systemone`. Those are built before the clock starts, so only Turnout pays for
building them.
"""

import argparse
import asyncio
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp
from serving import SETTLE_S, Timing, headers, parse_servers
from workloads import TOOLS, text

from turnout.training.state import NEWEST_STATE_VERSION, agent_state, call_works_question, next_tool_question

DESCRIPTIONS = TOOLS["next_tool"]["criteria"]
DEFINITIONS = [{"type": "function", "function": {"name": n, "description": d}} for n, d in DESCRIPTIONS.items()]


@dataclass(frozen=True)
class Step:
    raw: dict[str, Any]  # For /v1/agent/step.
    built: dict[str, Any]  # For /v1/systemone.


def episode(rng: random.Random, steps: int, with_call: bool) -> Iterator[Step]:
    """A task of 40 words, and calls whose results have 10 to 100."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": text(rng, 40)}]
    for number in range(steps):
        function = {"name": rng.choice(list(DESCRIPTIONS)), "arguments": json.dumps({"id": rng.randrange(10_000)})}
        call = {"id": f"call{number}", "type": "function", "function": function}
        questions = {"next_tool": next_tool_question(DEFINITIONS)}
        if with_call:
            questions["call_works"] = call_works_question(function["name"], function["arguments"])
        yield Step(
            raw={"messages": list(messages), "tools": DEFINITIONS, "call": call if with_call else None},
            built={"state": agent_state(messages, state_version=NEWEST_STATE_VERSION), "questions": questions},
        )
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": text(rng, rng.randint(10, 100))})


async def play(url: str, episodes: list[list[str]], timing: Timing) -> None:
    """One agent for each episode, all at once. Each sends a step when the one before has been answered."""
    async with aiohttp.ClientSession(headers=headers(), timeout=aiohttp.ClientTimeout(total=900)) as session:

        async def agent(bodies: list[str]) -> None:
            for body in bodies:
                sent = time.perf_counter()
                async with session.post(url, data=body) as response:
                    reply = await response.read()
                timing.latencies_s.append(time.perf_counter() - sent)
                if response.status != 200 or "next_tool" not in json.loads(reply)["answers"]:
                    raise SystemExit(f"{url} refused a step: {response.status} {reply[:200]!r}")

        started = time.perf_counter()
        await asyncio.gather(*map(agent, episodes))
        timing.elapsed_s += time.perf_counter() - started


def compare(servers: dict[str, tuple[str, str]], agents: int, steps: int, rounds: int, with_call: bool) -> list[str]:
    """Servers take turns on the same episodes. The ratio is of the whole time, since a step's cost varies widely."""
    rng, timings = random.Random(), {name: Timing() for name in servers}  # Unseeded: a rerun finds nothing cached.
    for turn in range(rounds + 1):  # The first only warms up.
        episodes = [list(episode(rng, steps if turn else 2, with_call)) for _ in range(agents)]
        for number, (name, (url, model)) in enumerate(servers.items()):
            route = "/v1/systemone" if number else "/v1/agent/step"
            bodies = [
                [json.dumps((step.built if number else step.raw) | {"model": model}) for step in some]
                for some in episodes
            ]
            time.sleep(SETTLE_S)
            asyncio.run(play(url + route, bodies, timings[name] if turn else Timing()))
    first, *others = timings.values()
    return [f"{first.per_s:.1f}/s", *(f"{each.per_s:.1f}/s ({first.per_s / each.per_s:.2f}x)" for each in others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL[,MODEL]")
    parser.add_argument("--agents", type=int, nargs="+", default=[1, 4], help="how many run at once")
    parser.add_argument("--steps", type=int, default=20, help="in each episode")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    servers = parse_servers(args.servers)
    print(f"| Questions | Agents | {' | '.join(servers)} |\n|{'---|' * (len(servers) + 2)}")
    for agents in args.agents:
        for title, with_call in [("next_tool", False), ("next_tool and call_works", True)]:
            cells = compare(servers, agents, args.steps, args.rounds, with_call)
            print(f"| {title} | {agents} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
