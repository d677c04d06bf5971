"""The listening socket and the HTTP server on it."""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any

import uvicorn
from fastapi import FastAPI

from turnout.heads.errors import TurnoutError
from turnout.server.listening.connections import Connection, Connections
from turnout.server.options import ServerOptions

log = logging.getLogger(__name__)

TICKS_PER_SECOND = 10  # How often uvicorn calls `on_tick`.
STALLED_IN_DRAIN_S = 3  # A server that is stopping waits no longer for a caller who has gone quiet.
STOPPING = "The server is stopping. Retry."


def bind(host: str, port: int) -> socket.socket:
    """Claim the port before a model is loaded, so that a clash shows at once. It accepts nobody yet."""
    # asyncio switches Nagle's algorithm off only on sockets that name their protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise TurnoutError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
    return listener


def local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def http_server(app: FastAPI) -> "HttpServer":
    """For an app from `create_app`."""
    return HttpServer(app, app.state.options)


class HttpServer(uvicorn.Server):
    """uvicorn, with a limit on every wait: for a caller, and for the requests that are in flight when it stops."""

    def __init__(self, app: FastAPI, options: ServerOptions) -> None:
        self.options, self.connections = options, Connections(options)
        self.on_stopping: Callable[[], None] = lambda: None
        protocol: Any = partial(Connection, self.connections)
        idle_s = math.ceil(options.idle_timeout_s)
        super().__init__(
            uvicorn.Config(
                app, http=protocol, ws="none", log_level="warning", access_log=False, timeout_keep_alive=idle_s
            )
        )

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_PER_SECOND == 0:
            self.connections.close_overdue()
            self.connections.check_open_files()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn closes the port and the idle connections, and then waits for all the others."""
        log.info("Stopping. Requests in flight have %g s to finish.", self.options.drain_timeout_s)
        self.on_stopping()
        limiting = asyncio.create_task(self._limit_drain())
        try:
            await super().shutdown(sockets)
        finally:
            limiting.cancel()

    async def _limit_drain(self) -> None:
        deadline = time.monotonic() + self.options.drain_timeout_s
        while (now := time.monotonic()) < deadline:
            for connection in self.connections.waiting_for_caller():
                if now - connection.quiet_since > STALLED_IN_DRAIN_S:
                    connection.drop(HTTPStatus.SERVICE_UNAVAILABLE, STOPPING)
            await asyncio.sleep(1 / TICKS_PER_SECOND)
        if unfinished := list(self.connections.open):
            log.warning(
                "Requests still unfinished after --drain-timeout of %g s, and refused with 503: %d.",
                self.options.drain_timeout_s,
                len(unfinished),
            )
        for connection in unfinished:  # A request whose connection is gone is abandoned.
            connection.drop(HTTPStatus.SERVICE_UNAVAILABLE, STOPPING)
