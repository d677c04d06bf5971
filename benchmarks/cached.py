"""How many requests a second `turnout serve` answers when it has seen each of them before."""

import argparse
import itertools
import json
import random
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

from lean_client import Connection, as_request, count_replies
from processes import server
from workloads import SMALL_MODEL, WORKLOADS, text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--own-questions", action="store_true", help="ask a trained decider what it was trained on")
    parser.add_argument("--states", type=int, default=8, help="different ones, which are sent in turn")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=5, help="for each workload")
    args = parser.parse_args()
    rng = random.Random(0)
    with server(args.model) as (url, process):
        address, workloads = ("127.0.0.1", urlsplit(url).port or 80), WORKLOADS
        if args.own_questions:
            with build_opener(ProxyHandler({})).open(f"{url}/v1/example") as example:
                workloads = {
                    "20 tokens, its own questions": (lambda rng: text(rng, 20), json.load(example)["questions"])
                }
        print("| Workload | Requests a second | The server's CPU time for each |\n|---|---|---|")
        for name, (make_state, questions) in workloads.items():
            requests = [as_request(make_state(rng), questions) for _ in range(args.states)]
            connection = Connection(address)
            with connection.socket:
                for request in requests:
                    connection.seconds_for(request)
            before = process.cpu_times()
            replies = count_replies(address, itertools.cycle(requests), args.clients, args.seconds)
            after = process.cpu_times()
            cpu_ms = 1000 * (after.user + after.system - before.user - before.system) / replies
            print(f"| {name} | {replies / args.seconds:,.0f} | {cpu_ms:.2f} ms |", flush=True)


if __name__ == "__main__":
    main()
