"""Our own time for each request: what an HTTP client waits, less the model's pass, with tokenising shown apart."""

import argparse
import json
import random
import socket
import statistics
import threading
import time
from typing import Any

from workloads import SMALL_MODEL, WORKLOADS

from turnout.engine import Decider
from turnout.server.app import create_app
from turnout.server.listening.listen import bind, http_server
from turnout.server.options import ServerOptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--requests", type=int, default=15)
    args = parser.parse_args()
    decider, listener, rng = Decider(args.model), bind("127.0.0.1", 0), random.Random(0)
    listener.listen()
    threading.Thread(
        target=http_server(create_app(decider, ServerOptions())).run, args=([listener],), daemon=True
    ).start()
    client = socket.create_connection(listener.getsockname())  # An HTTP library would add its own time.
    prompt_format: Any = decider.default.format
    vocabulary, spent = prompt_format.vocabulary, []
    tokenise = vocabulary.text

    def timed(text: str) -> list[int]:
        started, tokens = time.perf_counter(), tokenise(text)
        spent.append(time.perf_counter() - started)
        return tokens

    vocabulary.text = timed
    print("| Workload | HTTP, validation, scheduling and reply | Tokenising the state |\n|---|---|---|")
    for name, (make_state, questions) in WORKLOADS.items():
        outside, tokenising = [], []
        for _ in range(args.requests):
            state = make_state(rng)
            body = json.dumps({"model": "jev-latest", "state": state, "questions": questions}).encode()
            model_s, started = decider.engine.statistics().model_s, time.perf_counter()
            client.sendall(
                b"POST /v1/systemone HTTP/1.1\r\nhost: [::1]\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
            )
            reply = b""
            while not reply.endswith(b"}"):
                reply += client.recv(1 << 20)
            outside.append(time.perf_counter() - started - (decider.engine.statistics().model_s - model_s))
            assert reply.startswith(b"HTTP/1.1 200")
            tokenising.append(sum(spent))
            spent.clear()
            outside[-1] -= tokenising[-1]
        print(
            f"| {name} | {1000 * statistics.median(outside):.2f} ms | {1000 * statistics.median(tokenising):.2f} ms |"
        )


if __name__ == "__main__":
    main()
