"""Serves a trained decider and times it over HTTP: on 77 options beside a peer, and as the options multiply."""

import argparse
import asyncio
import json
import random
from itertools import product
from pathlib import Path
from typing import Any

from labelled import sample
from processes import server
from serving import Timing, drive
from workloads import WORDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("decider", help="a folder that was trained on banking77")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--peer", metavar="URL", help="a server that reads the options in its prompt")
    args = parser.parse_args()
    cases = sample(args.data, "banking77", "test", 3000)
    intents, rng = json.loads(cases[0].model_dump_json())["questions"], random.Random()

    def timed(url: str, questions: dict[str, Any], clients: int, seconds: float) -> Timing:
        def make_body() -> Any:  # A random word in front makes a repeated state rare.
            return {
                "model": "jev-latest",
                "state": f"{rng.choice(WORDS)} {rng.choice(cases).state}",
                "questions": questions,
            }

        asyncio.run(drive(url, make_body, 1, 0.5, Timing()))
        asyncio.run(drive(url, make_body, clients, seconds, timing := Timing()))
        return timing

    with server(args.decider) as (ours, _):
        urls = {"Turnout": ours} | ({"peer": args.peer} if args.peer else {})
        for (name, url), clients in product(urls.items(), (1, 16)):
            timing = timed(url, intents, clients, 4)
            print(f"{name}, 77 options, {clients} clients: {timing.per_s:.1f}/s, median {timing.median_ms:.1f} ms")
        names = ["_".join(words) for words in rng.sample(list(product(WORDS, repeat=3)), 2048)]
        for count in (8, 128, 2048):
            question = intents["intent"] | {"criteria": dict.fromkeys(names[:count])}
            print(f"{count:,} cached options: median {timed(urls['Turnout'], {'q': question}, 1, 3).median_ms:.2f} ms")


if __name__ == "__main__":
    main()
