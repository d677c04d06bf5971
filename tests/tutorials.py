"""Running the commands of a tutorial as they are written."""

import re
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from running import ENV

ROOT = Path(__file__).parents[1]


def commands_on_free_ports(page):
    text = (ROOT / "docs" / page).read_text()
    with socket.create_server(("127.0.0.1", 0)) as ours, socket.create_server(("127.0.0.1", 0)) as hosted:
        ports = {"8000": ours.getsockname()[1], "8001": hosted.getsockname()[1]}
    text = re.sub(r"\b800[01]\b", lambda found: str(ports[found[0]]), text)
    return [line for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL) for line in block.splitlines()]


@contextmanager
def listening(words, folder):
    with subprocess.Popen(words, cwd=folder, env=ENV, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Listening on" in line for line in process.stdout)
            yield
        finally:
            process.terminate()
