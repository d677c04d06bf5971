"""An upstream on loopback that says what a test tells it to."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# Sound answers to `dialects.QUESTIONS`.
ANSWERS = {
    "team": {
        "type": "choice",
        "choice": "billing",
        "confidence": 0.5,
        "probabilities": {"shipping": 0.25, "billing": 0.75},
    },
    "sure": {"type": "noul", "noul": 0.75},
    "rush": {"type": "score", "score": 0.75, "confidence": 0.5, "probabilities": {"0": 0.25, "1": 0.75}},
}


def answering(**changed):
    """Content for `scripted`: the answers to just the questions that were asked."""
    return lambda asked: {"model": "jev", "answers": {name: (ANSWERS | changed)[name] for name in asked["questions"]}}


@contextmanager
def scripted(status, content, headers=None):
    """It notes what it is sent. `content` is bytes, a JSON value, or a function of the request.

    For a test that changes the reply as it goes, `status` may be a function, and `headers` may be edited.
    """
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers["content-length"]))
            seen.append((self.headers, sent))
            reply = content(json.loads(sent)) if callable(content) else content
            self.send_response(status() if callable(status) else status)
            for name, value in {"location": "/elsewhere", **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()
