"""Our own time for each request: what an HTTP client waits, less the model's pass, with tokenising shown apart.

The client is a bare socket in a process of its own, so that it never holds this one's interpreter. Beside Turnout, a
bare uvicorn app shows the floor: it only hands the body to a thread, and all that the thread does is taken off.

A pass on a CPU empties the processor's caches, after which all Python runs several times slower. A pass on a GPU does
not. So everything is measured again with a model of one small layer.
"""

import argparse
import asyncio
import gc
import json
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lean_client
import uvicorn
from interfaces import tiny_model
from starlette.types import Receive, Scope, Send
from workloads import SMALL_MODEL, WORKLOADS

from turnout.engine import Decider
from turnout.server.app import create_app
from turnout.server.listening.listen import bind, http_server
from turnout.server.options import ServerOptions

Ask = Callable[[Any, Any], float]  # From a state and questions to the seconds that the client waited.
WARM_UP_REQUESTS = 2


@contextmanager
def client_of(server: uvicorn.Server) -> Iterator[Ask]:
    """Runs the server on a thread, and its client in another process."""
    listener = bind("127.0.0.1", 0)
    listener.listen()
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    command = [sys.executable, lean_client.__file__, str(listener.getsockname()[1])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:

        def ask(state: Any, questions: Any) -> float:
            assert client.stdin and client.stdout
            print(json.dumps({"state": state, "questions": questions}), file=client.stdin, flush=True)
            return float(client.stdout.readline())

        yield ask
    server.should_exit = True
    thread.join()


class BareApp:
    """The least that any server in Python does, if its model is not to block the event loop."""

    def __init__(self, decider: Decider) -> None:
        self._decider = decider
        self.thread_s = 0.0  # For the latest request.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, has_more = b"", True
        while has_more:
            message = await receive()
            body, has_more = body + message["body"], message["more_body"]
        await asyncio.get_running_loop().run_in_executor(None, self._decide, body)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
        await send({"type": "http.response.body", "body": b"{}"})

    def _decide(self, body: bytes) -> None:
        started = time.perf_counter()
        request = json.loads(body)
        self._decider.decide(request["state"], request["questions"])
        self.thread_s = time.perf_counter() - started


class Tokenising:
    """Adds up the time that a decider spends on it."""

    def __init__(self, decider: Decider) -> None:
        prompt_format: Any = decider.default.format
        self._tokenise = prompt_format.vocabulary.text
        prompt_format.vocabulary.text = self._timed
        self.total_s = 0.0

    def _timed(self, text: str) -> list[int]:
        started = time.perf_counter()
        tokens = self._tokenise(text)
        self.total_s += time.perf_counter() - started
        return tokens


def print_table(decider: Decider, requests: int) -> None:
    rng, tokenising, bare_app = random.Random(0), Tokenising(decider), BareApp(decider)
    ours = http_server(create_app(decider, ServerOptions()))
    bare = uvicorn.Server(uvicorn.Config(bare_app, lifespan="off", log_level="warning", timeout_keep_alive=600))
    gc.freeze()  # As `turnout serve` does.
    print("| Workload | Turnout | A bare uvicorn app | Tokenising the state |\n|---|---|---|---|")
    with client_of(ours) as ask_turnout, client_of(bare) as ask_bare_app:
        for name, (make_state, questions) in WORKLOADS.items():
            rows = []
            for _ in range(WARM_UP_REQUESTS + requests):
                model_s_before, tokenising.total_s = decider.engine.statistics().model_s, 0.0
                waited_s = ask_turnout(make_state(rng), questions)
                model_s, tokenising_s = decider.engine.statistics().model_s - model_s_before, tokenising.total_s
                floor_s = ask_bare_app(make_state(rng), questions) - bare_app.thread_s
                rows.append((waited_s - model_s - tokenising_s, floor_s, tokenising_s))
            medians = [statistics.median(column) for column in zip(*rows[WARM_UP_REQUESTS:], strict=True)]
            print(f"| {name} | {' | '.join(f'{1000 * seconds:.2f} ms' for seconds in medians)} |", flush=True)
    gc.unfreeze()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--requests", type=int, default=15, help="for each workload on MODEL; 0 leaves it out")
    parser.add_argument("--small-requests", type=int, default=100, help="the same on the model of one layer")
    args = parser.parse_args()
    log = logging.getLogger("turnout")  # Each request's line is written, as `turnout serve` writes it.
    log.addHandler(logging.FileHandler(os.devnull))
    log.setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        one_layer = tiny_model(Path(folder) / "one-layer")
        for model, requests in ((args.model, args.requests), (one_layer, args.small_requests)):
            if requests:
                with Decider(model) as decider:
                    print(f"\n{decider.default.name}\n")
                    print_table(decider, requests)


if __name__ == "__main__":
    main()
