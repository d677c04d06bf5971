"""Real servers on loopback, and the command line as a user runs it."""

import os
import re
import resource
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from turnout.server.app import create_app
from turnout.server.listening.listen import bind, http_server, local_url
from turnout.server.options import ServerOptions

BIN = Path(sys.executable).parent
ENV = os.environ | {"NO_PROXY": "127.0.0.1"}


@contextmanager
def serving(decider, *keys, **options):
    with running_server(decider, *keys, **options) as (_, url):
        yield url


@contextmanager
def running_server(decider, *keys, **options):
    app = create_app(decider, ServerOptions(keys=tuple(filter(None, keys)), **options))
    listener, server = bind("127.0.0.1", 0), http_server(app)
    listener.listen()
    url, thread = local_url(listener), threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield server, url
    finally:
        server.should_exit = True
        thread.join()


def disk_limit(size):
    """For `preexec_fn`. Writes fail past this many bytes of any one file, as they do on a full disk."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def turnout(*args, env=None, **options):
    command = [BIN / "turnout", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=ENV | (env or {}), timeout=600, **options)


@contextmanager
def started(*args, env=None, **options):
    process = subprocess.Popen(
        [BIN / "turnout", *map(str, args)], stdout=subprocess.PIPE, text=True, env=ENV | (env or {}), **options
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def banner(process):
    """What `turnout serve` prints, up to its example request, and the URL in it."""
    text = ""
    for line in process.stdout:
        text += line
        if line.startswith("curl"):
            return text, re.search(r"Listening on (\S+)", text)[1]
    raise AssertionError(f"The server stopped after printing: {text}")


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
