"""An HTTP client on a bare socket. An HTTP library would take longer over a request than the server does."""

import json
import re
import selectors
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

Address = tuple[str, int]
CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)\r\n")


def as_request(state: Any, questions: Any) -> bytes:
    body = json.dumps({"model": "jev-latest", "state": state, "questions": questions}).encode()
    lines = ["POST /v1/systemone HTTP/1.1", "host: localhost", "content-type: application/json"]
    return "\r\n".join([*lines, f"content-length: {len(body)}", "", ""]).encode() + body


class Connection:
    def __init__(self, address: Address) -> None:
        self.socket = socket.create_connection(address)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._received = b""

    def receive(self) -> bool:
        """Wait for some of a reply. True if that was the last of it."""
        if not (more := self.socket.recv(1 << 16)):
            raise ConnectionError("The server closed the connection.")
        self._received += more
        head, has_ended, body = self._received.partition(b"\r\n\r\n")
        length = CONTENT_LENGTH.search(head + b"\r\n")
        if not has_ended or not length or len(body) < int(length[1]):
            return False
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"The server refused a request: {body.decode()}")
        self._received = b""
        return True

    def seconds_for(self, request: bytes) -> float:
        started = time.perf_counter()
        self.socket.sendall(request)
        while not self.receive():
            pass
        return time.perf_counter() - started


def count_replies(address: Address, requests: Iterator[bytes], clients: int, seconds: float) -> int:
    """Each client has its own connection, and sends its next request when it has the last one's reply."""
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for _ in range(clients):
            connection = Connection(address)
            selector.register(stack.enter_context(connection.socket), selectors.EVENT_READ, connection)
            connection.socket.sendall(next(requests))
        replies, end = 0, time.perf_counter() + seconds
        while time.perf_counter() < end:
            for key, _ in selector.select():
                if key.data.receive():
                    replies += 1
                    key.data.socket.sendall(next(requests))
        return replies


def main() -> None:
    """Given a port on this machine, sends each line of its input as a body, and prints the seconds that it waited."""
    connection = Connection(("127.0.0.1", int(sys.argv[1])))
    for line in sys.stdin:
        body = json.loads(line)
        print(connection.seconds_for(as_request(body["state"], body["questions"])), flush=True)


if __name__ == "__main__":
    main()
