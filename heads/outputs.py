"""Writing a command's output file, with one writer at a time and no half-written result."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from turnout.heads.errors import TurnoutError


def check_folder_of(output: Path) -> None:
    if not output.parent.is_dir():
        raise TurnoutError(f"Cannot write {output}: the folder {output.parent} does not exist.")


@contextmanager
def only_writer_of(output: Path, writer: str = "run") -> Iterator[None]:
    """The system drops the lock when its process ends, so one that was killed blocks nobody."""
    check_folder_of(output)
    path = output.with_name(f"{output.name}.lock")
    try:
        with FileLock(path, blocking=False):
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
    except Timeout:
        raise TurnoutError(f"Another {writer} is writing {output}. Wait for it, or choose another output.") from None


@contextmanager
def whole_or_not_at_all(output: Path) -> Iterator[Path]:
    """Gives a path to write to, which takes the output's place if the block ends without an error."""
    unfinished = output.with_name(f"{output.name}.partial")
    try:
        yield unfinished
        unfinished.replace(output)
    finally:
        unfinished.unlink(missing_ok=True)
