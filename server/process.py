"""One server process: loading, the start-up text, and signals."""

import faulthandler
import gc
import json
import logging
import shlex
import signal
import socket
import threading
from contextlib import suppress
from itertools import islice
from typing import Any

from turnout.engine import Decider
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Request
from turnout.server.app import create_app
from turnout.server.console.example import example_request
from turnout.server.listening.capacity import allow_more_open_files
from turnout.server.listening.listen import http_server, local_url
from turnout.server.options import ServerOptions

log = logging.getLogger(__name__)

CLOSING_S = 10  # After the drain, for the recording to be flushed and the engine to stop.
MAX_REHEARSED_QUESTIONS = 20
ROLE_OF_UPSTREAM = {
    "shadow": "it answers every request, and this model's answers are only compared with its own",
    "fallback": "it answers the questions that this model is not sure of",
}


def run(listener: socket.socket, settings: dict[str, Any], options: ServerOptions) -> None:
    """`settings` are `Decider`'s keywords."""
    allow_more_open_files()
    with Decider(**settings) as decider:
        rehearse(decider)
        server = http_server(create_app(decider, options))
        # A pass of the model cannot be interrupted, and an ordinary exit would wait for one that hangs.
        # This timer prints where each thread is, and exits with 1.
        server.on_stopping = lambda: faulthandler.dump_traceback_later(options.drain_timeout_s + CLOSING_S, exit=True)
        gc.freeze()  # Otherwise a full collection walks all of torch's objects in the middle of a request.
        signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=_reload, args=[decider], daemon=True).start())
        server.drain_on_sigterm()
        if options.upstream_mode == "fallback" and not decider.default.calibrator.applies:
            log.warning(
                "This decider has no thresholds for accepting its own answers, so every question goes to the "
                "upstream. `turnout calibrate` fits them from labelled cases."
            )
        listener.listen()
        example = example_request(decider.default, max_questions=1)
        print(f"\n{decider.summary()}\n{invitation(local_url(listener), options, example)}", flush=True)
        server.run([listener])
        gc.unfreeze()  # Or Triton reports what stayed frozen as leaked, in dozens of lines.


def rehearse(decider: Decider) -> None:
    """Ask each trained head its own questions, so that no caller waits for their options to be encoded."""
    for name, served in decider.served.items():
        for question in islice(served.known_questions().values(), MAX_REHEARSED_QUESTIONS):
            with suppress(TurnoutError):  # Such as for --max-tokens. The caller who asks it hears why.
                decider.submit(Request(state="Hi", questions={"rehearsed": question}), name).result()


def invitation(url: str, options: ServerOptions, example: dict[str, Any]) -> str:
    """The end of the start-up text: how the server is set up, and a command to try."""
    lines = []
    if options.upstream:
        mode = options.upstream_mode
        lines.append(f"Upstream {options.upstream}, in {mode} mode: {ROLE_OF_UPSTREAM[mode]}")
    if options.record:
        lines.append(f"Records  requests and answers in {options.record}, until it holds {options.record_gib:g} GiB")
    if options.operator_key_file:
        lines.append(f"Console  opens them with the operator's key, which is in {options.operator_key_file}")
    key = ' -H "Authorization: Bearer $TURNOUT_API_KEY"' if options.keys else ""
    if example["questions"]:
        advice = "Try:"
        command = f"curl {url}/v1/systemone{key} --json {shlex.quote(json.dumps(example))}"
    else:
        advice = (
            "This decider answers only the questions that it was trained on, and its folder does not hold their "
            "wording. Send them to /v1/systemone as they are in its cases. To see that it is up:"
        )
        command = f"curl {url}/v1/models{key}"
    lines.append(f"Listening on {url} (a console at /, API docs at /docs). {advice}")
    return "\n".join(lines) + f"\n\n{command}\n"


def _reload(decider: Decider) -> None:
    try:
        decider.reload()
    except Exception as error:
        log.error(
            "The reload failed, so the model that was loaded before still answers: %s",
            error,
            exc_info=not isinstance(error, TurnoutError),
        )
        return
    rehearse(decider)
    gc.unfreeze()  # The old weights are among what was frozen.
    gc.collect()
    gc.freeze()
    log.info("Reloaded.\n%s", decider.summary())
