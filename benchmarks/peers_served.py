"""Times a fitted decider over HTTP, beside sentence-transformers and a logistic regression behind FastAPI.

Both are sent the same requests, whole, and no state twice. The peer reads only the state, and checks nothing.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from peers_trained import MINILM, few_for_each_label, sentence_transformers_peer
from processes import server
from serving import SETTLE_S, Timing, drive

from turnout.heads.cases import Case
from turnout.heads.questions import as_text
from turnout.training.cases.truth import read_labelled

WARM_UP_S = 2


def serve_peer(cases: list[Case], model: str, listener: socket.socket, is_fitted: Event) -> None:
    """As such a script is usually written: one worker, whose plain `def` route FastAPI runs in its pool of threads."""
    classifiers = sentence_transformers_peer(cases, model).classifiers
    app = FastAPI()

    @app.post("/v1/systemone")
    def decide(request: dict[str, Any]) -> dict[str, Any]:
        answers = {}
        for name in request["questions"]:
            (row,) = classifiers[name].probabilities([as_text(request["state"])])
            shares = dict(zip(map(str, classifiers[name].outcomes), row.tolist(), strict=True))
            answers[name] = {"choice": max(shares, key=shares.__getitem__), "probabilities": shares}
        return {"answers": answers}

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # So that it cleans up after itself.
    is_fitted.set()
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


@contextmanager
def peer_server(cases: list[Case], model: str) -> Iterator[str]:
    """Yields its URL."""
    context = multiprocessing.get_context("spawn")
    is_fitted = context.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # As on a socket that uvicorn opens itself.
        process = context.Process(target=serve_peer, args=(cases, model, listener, is_fitted))
        process.start()
        try:
            while not is_fitted.wait(1):
                if not process.is_alive():
                    raise SystemExit("The peer did not start.")
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.terminate()
            process.join()


def bodies(cases: list[Case]) -> Iterator[dict[str, Any]]:
    """Without end. Once the states have all been sent, they go again with a number, so that no cache holds them."""
    plain = [case.model_dump(include={"state", "questions"}, exclude_unset=True) for case in cases]
    for lap in itertools.count():
        for body in plain:
            state = f"{as_text(body['state'])} {lap}" if lap else body["state"]
            yield {"model": "jev-latest", "state": state, "questions": body["questions"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("decider", type=Path, help="a folder that `turnout train` wrote")
    parser.add_argument("--cases", type=Path, required=True, help="to send; the peer is fitted to two for each label")
    parser.add_argument("--peer-model", default=MINILM)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--seconds", type=float, default=10, help="for each server and count of clients")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    cases = read_labelled([args.cases])
    with server(args.decider) as (ours, _), peer_server(few_for_each_label(cases, 2), args.peer_model) as theirs:
        next_body = {url: bodies(cases).__next__ for url in (ours, theirs)}
        for url in next_body:
            asyncio.run(drive(url, next_body[url], max(args.clients), WARM_UP_S, Timing()))
        print("| Clients | Turnout | The script | Ratio |\n|---|---|---|---|")
        for clients in args.clients:
            timings = {url: Timing() for url in next_body}
            for url in [*timings] * args.rounds:  # In turns, so that a change in the machine's load falls on both.
                time.sleep(SETTLE_S)
                asyncio.run(drive(url, next_body[url], clients, args.seconds / args.rounds, timings[url]))
            cells = [f"{timing.per_s:,.0f} a second, median {timing.median_ms:.1f} ms" for timing in timings.values()]
            print(
                f"| {clients} | {' | '.join(cells)} | {timings[ours].per_s / timings[theirs].per_s:.1f}x |", flush=True
            )


if __name__ == "__main__":
    main()
