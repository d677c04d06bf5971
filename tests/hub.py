"""A Hugging Face Hub on loopback, which serves folders, notes what was downloaded, and takes uploads without Xet."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "1" * 40


def commit_of(revision):
    return revision if len(revision) == len(COMMIT) else hashlib.sha1(revision.encode()).hexdigest()


@contextmanager
def hub(root, cache):
    """`root/NAME` is the repository `ANYONE/NAME`, and `root/NAME@REVISION` is another revision of it.

    Yields a client's environment, and the files that were fetched.
    """
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.count("/") < 4:  # Not about a repository.
                return self.send_error(404)
            _, name, action, revision, *rest = (
                unquote(urlsplit(self.path).path).removeprefix("/api/models")[1:].split("/")
            )
            folder, commit = root / name, COMMIT
            for other in root.glob(f"{name}@*"):
                label = other.name.partition("@")[2]
                if revision in (label, commit_of(label)):
                    folder, commit = other, commit_of(label)
            if commit == COMMIT and revision not in ("main", COMMIT):
                return self.send_error(404)
            files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
            hashes = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
            if action == "resolve":
                body = files.get("/".join(rest))
                fetched.extend(["/".join(rest)] * (self.command == "GET"))
            elif action == "tree":
                listed = [{"type": "file", "path": p, "size": len(files[p]), "oid": hashes[p]} for p in files]
                body = json.dumps(listed).encode()
            else:
                info = {"id": f"test/{name}", "sha": commit, "siblings": [{"rfilename": path} for path in files]}
                body = json.dumps(info).encode()
            self.send_response(404 if body is None else 200)
            self.send_header("x-repo-commit", commit)
            self.send_header("etag", hashes.get("/".join(rest), COMMIT))
            self.send_header("content-length", str(len(body or b"")))
            self.end_headers()
            self.wfile.write(body or b"" if self.command == "GET" else b"")

        def do_POST(self):
            sent, path = self.rfile.read(int(self.headers["content-length"])), urlsplit(self.path).path
            address = f"http://{self.headers['host']}/test"
            reply = {"commitUrl": f"{address}/any/commit/{COMMIT}", "commitOid": COMMIT}
            if path == "/api/repos/create":
                reply = {"url": f"{address}/{json.loads(sent)['name']}"}
            elif "/preupload/" in path:
                files = json.loads(sent)["files"]
                reply = {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]}
            elif "/commit/" in path:
                folder = root / path.split("/")[4]
                folder.mkdir(parents=True, exist_ok=True)
                for part in map(json.loads, sent.splitlines()):
                    if part["key"] == "file":
                        (folder / part["value"]["path"]).write_bytes(base64.b64decode(part["value"]["content"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(cache)}, fetched
        finally:
            server.shutdown()
