"""Times a fitted decider over HTTP, beside all-MiniLM-L6-v2 and a logistic regression behind FastAPI.

All are sent the same requests, whole, and no state twice. A peer reads only the state, and checks nothing.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import psutil
import uvicorn
from fastapi import FastAPI
from peers_trained import Peer, few_for_each_label, onnx_peer, sentence_transformers_peer
from processes import server
from serving import SETTLE_S, Timing, drive

from turnout.heads.cases import Case
from turnout.heads.questions import as_text
from turnout.training.cases.truth import read_labelled

WARM_UP_S = 2
FitPeer = Callable[[list[Case]], Peer]
PEERS: dict[str, FitPeer] = {
    "sentence-transformers": sentence_transformers_peer,
    "onnx-int8": onnx_peer,
    "onnx-int8-1-thread": partial(onnx_peer, threads=1),  # On a few cores this may be quicker than the default.
}


def serve_peer(cases: list[Case], fit: FitPeer, listener: socket.socket, is_fitted: Event) -> None:
    """As such a script is usually written: one worker, whose plain `def` route FastAPI runs in its pool of threads."""
    classifiers = fit(cases).classifiers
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
def peer_server(cases: list[Case], fit: FitPeer) -> Iterator[tuple[str, psutil.Process]]:
    """Yields its URL and its process."""
    context = multiprocessing.get_context("spawn")
    is_fitted = context.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # As on a socket that uvicorn opens itself.
        process = context.Process(target=serve_peer, args=(cases, fit, listener, is_fitted))
        process.start()
        try:
            while not is_fitted.wait(1):
                if not process.is_alive():
                    raise SystemExit("The peer did not start.")
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", psutil.Process(process.pid)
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
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--seconds", type=float, default=10, help="for each server and count of clients")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    cases = read_labelled([args.cases])
    with ExitStack() as stack:
        servers = {"Turnout": stack.enter_context(server(args.decider))}
        for name in args.peers:
            servers[name] = stack.enter_context(peer_server(few_for_each_label(cases, 2), PEERS[name]))
        next_body = {name: bodies(cases).__next__ for name in servers}
        for name, (url, _) in servers.items():
            asyncio.run(drive(url, next_body[name], max(args.clients), WARM_UP_S, Timing()))
        print("| Clients | Server | Requests a second | Median | Its CPU time for each | Turnout's ratio |")
        print("|---|---|---|---|---|---|")
        for clients in args.clients:
            timings, cpu_s = {name: Timing() for name in servers}, dict.fromkeys(servers, 0.0)
            for name in [*servers] * args.rounds:  # In turns, so that a change in the machine's load falls on all.
                url, process = servers[name]
                time.sleep(SETTLE_S)
                before_s = sum(process.cpu_times())
                asyncio.run(drive(url, next_body[name], clients, args.seconds / args.rounds, timings[name]))
                cpu_s[name] += sum(process.cpu_times()) - before_s
            for name, timing in timings.items():
                cpu_ms, ratio = 1000 * cpu_s[name] / len(timing.latencies_s), timings["Turnout"].per_s / timing.per_s
                figures = f"{timing.per_s:,.0f} | {timing.median_ms:.1f} ms | {cpu_ms:.2f} ms | {ratio:.1f}x"
                print(f"| {clients} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
