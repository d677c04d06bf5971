"""`turnout` as a user runs it."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-c", "from turnout.cli.main import main; main()"]


def turnout(*args: str | Path | int) -> str:
    return subprocess.run([*COMMAND, *map(str, args)], stdout=subprocess.PIPE, text=True, check=True).stdout


@contextmanager
def server(*args: str | Path | int) -> Iterator[tuple[str, psutil.Process]]:
    """Yields its URL and its process. Its log is dropped."""
    command = [*COMMAND, "serve", *map(str, args), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            found = next(filter(None, (re.match(r"Listening on (\S+)", line) for line in process.stdout or ())), None)
            if not found:
                raise SystemExit(f"`turnout serve {' '.join(map(str, args))}` did not start. Run it to see why.")
            yield found[1], psutil.Process(process.pid)
        finally:
            process.terminate()
            process.communicate()
