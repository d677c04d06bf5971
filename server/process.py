"""One server process: loading, the start-up text, and signals."""

import faulthandler
import gc
import json
import logging
import shlex
import signal
import socket
import threading
from typing import Any

from turnout.engine import Decider
from turnout.heads.errors import TurnoutError
from turnout.server.app import create_app
from turnout.server.console.example import example_request
from turnout.server.listening.capacity import allow_more_open_files
from turnout.server.listening.listen import http_server, local_url
from turnout.server.options import ServerOptions

log = logging.getLogger(__name__)

CLOSING_S = 10  # After the drain, for the recording to be flushed and the engine to stop.


def run(listener: socket.socket, settings: dict[str, Any], options: ServerOptions) -> None:
    """`settings` are `Decider`'s keywords."""
    allow_more_open_files()
    with Decider(**settings) as decider:
        server = http_server(create_app(decider, options))
        # A pass of the model cannot be interrupted, and an ordinary exit would wait for one that hangs.
        # This timer prints where each thread is, and exits with 1.
        server.on_stopping = lambda: faulthandler.dump_traceback_later(options.drain_timeout_s + CLOSING_S, exit=True)
        gc.freeze()  # Otherwise a full collection walks all of torch's objects in the middle of a request.
        signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=_reload, args=[decider], daemon=True).start())
        # uvicorn drains on this signal and then raises it again, which must not cut the rest of the exit short.
        signal.signal(signal.SIGTERM, server.handle_exit)
        if options.upstream_mode == "fallback" and not decider.default.calibrator.applies:
            log.warning("This decider has no thresholds, so every question goes upstream. Calibrate it.")
        listener.listen()
        example = example_request(decider.default, max_questions=1)
        print(f"\n{decider.summary()}\n{invitation(local_url(listener), options, example)}", flush=True)
        server.run([listener])
        gc.unfreeze()  # Or Triton reports what stayed frozen as leaked, in dozens of lines.


def invitation(url: str, options: ServerOptions, example: dict[str, Any]) -> str:
    key = ' -H "Authorization: Bearer $TURNOUT_API_KEY"' if options.keys else ""
    if example["questions"]:
        advice, command = "Try:", f"curl {url}/v1/systemone{key} --json {shlex.quote(json.dumps(example))}"
    else:
        advice = (
            "This decider answers only the questions that it was trained on, and its folder does not hold their "
            "wording. Send them to /v1/systemone as they are in its cases. To see that it is up:"
        )
        command = f"curl {url}/v1/models{key}"
    return (
        (f"Upstream {options.upstream}, in {options.upstream_mode} mode\n" if options.upstream else "")
        + (f"Records  {options.record}, up to {options.record_gib:g} GiB\n" if options.record else "")
        + f"Listening on {url} (a console at /, API docs at /docs). {advice}\n\n{command}\n"
    )


def _reload(decider: Decider) -> None:
    try:
        decider.reload()
    except Exception as error:
        log.error("Not reloaded, so the old model goes on: %s", error, exc_info=not isinstance(error, TurnoutError))
        return
    gc.unfreeze()  # The old weights are among what was frozen.
    gc.collect()
    gc.freeze()
    log.info("Reloaded.\n%s", decider.summary())
