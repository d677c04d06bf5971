"""How much the process takes on at once, so that it runs out of neither open files nor memory."""

import io
import resource
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from turnout.heads.errors import Overloaded
from turnout.server import body
from turnout.server.options import ServerOptions

MAX_OPEN_FILES = 65_536
MAX_HELD_BYTES = 512 << 20
SMALL_BODY_BYTES = 64 << 10  # Such a body is always taken, so large uploads cannot lock ordinary requests out.


def allow_more_open_files() -> None:
    """Most systems start a process at 1,024 open files, and let it ask for far more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_OPEN_FILES)), hard))


def max_connections(options: ServerOptions) -> int:
    """A quarter of the open files is left for the model, the recording and reloads."""
    open_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], MAX_OPEN_FILES)
    files_per_caller = 2 if options.upstream else 1
    return open_files * 3 // 4 // files_per_caller


class Intake:
    """Reads the bodies of requests, and counts them until they are answered. It runs on one event loop."""

    def __init__(self, options: ServerOptions) -> None:
        self._read_timeout_s = options.read_timeout_s
        # A connection is never closed while it is being answered, so some must stay free for /health.
        self._max_requests = max_connections(options) * 3 // 4
        self._requests = 0
        self._held_bytes = 0

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytes]:
        received = io.BytesIO()  # It hands its bytes over without a copy.

        def hold(chunk: bytes) -> None:
            self._held_bytes += received.write(chunk)
            if received.tell() > SMALL_BODY_BYTES and self._held_bytes > MAX_HELD_BYTES:
                raise Overloaded(f"The server already holds {MAX_HELD_BYTES >> 20} MiB of request bodies. Retry.")

        try:
            await body.receive(request, self._read_timeout_s, hold)
            if self._requests >= self._max_requests:
                raise Overloaded(
                    f"The server is answering {self._requests:,} requests, which is all that its limit on open files "
                    "allows. Retry."
                )
            self._requests += 1
            try:
                yield received.getvalue()
            finally:
                self._requests -= 1
        finally:
            self._held_bytes -= received.tell()
