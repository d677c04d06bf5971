"""How much the process takes on at once, so that it runs out of neither open files nor memory."""

import asyncio
import io
import resource
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from starlette.requests import Request

from turnout.heads.errors import Overloaded
from turnout.server.exchange import Exchange
from turnout.server.intake import body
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
        # Parsing takes several times a body's size in memory. So large ones take turns on a thread of
        # their own, where no ordinary request waits behind them.
        self.large_body_thread = ThreadPoolExecutor(1, "turnout-large-bodies")

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator["Upload"]:
        upload = Upload(self._hold)
        try:
            await body.receive(request, self._read_timeout_s, upload.add)
            if self._requests >= self._max_requests:
                raise Overloaded(
                    f"The server is answering {self._requests:,} requests, which is all that its limit on open files "
                    "allows. Retry."
                )
            self._requests += 1
            try:
                yield upload
            finally:
                self._requests -= 1
        finally:
            self._held_bytes -= upload.held_bytes

    async def parse_if_large(self, exchange: Exchange, upload: "Upload") -> None:
        if not body.is_large(exchange.raw, exchange.headers):
            return
        await asyncio.wrap_future(self.large_body_thread.submit(exchange.parse_ahead))
        if exchange.call:  # Its parsed form stays in memory for as long as it is queued.
            upload.hold(max(0, exchange.unpacked_bytes - len(exchange.raw)))

    def close(self) -> None:
        self.large_body_thread.shutdown(wait=False, cancel_futures=True)

    def _hold(self, more_bytes: int, bytes_of_request: int) -> None:
        self._held_bytes += more_bytes
        if bytes_of_request > SMALL_BODY_BYTES and self._held_bytes > MAX_HELD_BYTES:
            raise Overloaded(f"The server already holds {MAX_HELD_BYTES >> 20} MiB of request bodies. Retry.")


class Upload:
    """One request's body, and its share of the memory for all bodies."""

    def __init__(self, on_hold: Callable[[int, int], None]) -> None:
        self._received = io.BytesIO()  # It hands its bytes over without a copy.
        self._on_hold = on_hold
        self.held_bytes = 0

    @property
    def raw(self) -> bytes:
        return self._received.getvalue()

    def add(self, chunk: bytes) -> None:
        self.hold(self._received.write(chunk))

    def hold(self, more_bytes: int) -> None:
        self.held_bytes += more_bytes
        self._on_hold(more_bytes, self.held_bytes)
