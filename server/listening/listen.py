"""The listening socket and the HTTP server on it."""

import socket

from fastapi import FastAPI

from turnout.heads.errors import TurnoutError
from turnout.server.listening.uvicorn_internals import HttpServer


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


def http_server(app: FastAPI) -> HttpServer:
    """For an app from `create_app`."""
    return HttpServer(app, app.state.options)
