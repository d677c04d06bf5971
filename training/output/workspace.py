"""Writing an output folder so that it is there whole or not at all."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from turnout.heads.checkpoint.folder import MANIFEST
from turnout.heads.errors import TurnoutError


@dataclass(frozen=True)
class Workspace:
    """`DIR.partial`, beside the output DIR. It holds the new folder until that is whole, and saved progress."""

    output: Path
    run_id: str  # A digest of the inputs and options, so that progress is taken up only by the same run.
    writes: bool = True  # False in all but one of the processes that train together. Those only read.

    @property
    def root(self) -> Path:
        return self.output.with_name(f"{self.output.name}.partial")

    @property
    def staged(self) -> Path:
        """What becomes the output. It has the output's name, which the decider takes for its own."""
        return self.root / "new" / self.output.name

    @property
    def replaced(self) -> Path:
        """Where the folder that is being overwritten waits, until the new one has taken its place."""
        return self.root / "replaced"

    def load(self, name: str) -> Any:
        """What this run, or an interrupted one like it, saved under `name`. None if there is nothing."""
        path = self._progress_file(name)
        return torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None

    def save(self, name: str, progress: Any) -> None:
        """A crash leaves either what was saved before or all of `progress`."""
        if not self.writes:
            return
        content = io.BytesIO()
        torch.save(progress, content)  # Not straight to the file, since torch's own writer hides why a write failed.
        unfinished = self.root / "saving"
        unfinished.write_bytes(content.getbuffer())
        _flush_to_disk(unfinished)
        unfinished.replace(self._progress_file(name))

    def has_anything_to_keep(self) -> bool:
        return any(self.root.glob("*.pt")) or self.replaced.exists()

    def _progress_file(self, name: str) -> Path:
        return self.root / f"{name}-{self.run_id}.pt"


def check_output(output: Path, overwrite: bool) -> None:
    """Refuse an output that is in use, unless it is a decider's folder and `overwrite` allows replacing it."""
    is_free = not output.exists() or (output.is_dir() and not any(output.iterdir()))
    if is_free:
        return
    if not (output / MANIFEST).exists():
        raise TurnoutError(
            f"{output} exists and is not a decider's folder, so it is never replaced. Choose another --output."
        )
    if not overwrite:
        raise TurnoutError(f"{output} already holds a decider. Choose another folder, or pass --overwrite.")


@contextmanager
def building(work: Workspace, overwrite: bool) -> Iterator[None]:
    """On success, `work.staged` becomes the output. On failure, saved progress stays for the next run."""
    if not work.writes:
        yield
        return
    work.root.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(work.root / "lock", blocking=False):
            _tidy_after_earlier_run(work)
            work.staged.mkdir(parents=True)
            yield
            _move_into_place(work, overwrite)
    except Timeout:
        raise TurnoutError(
            f"Another run is writing {work.output}. Wait for it to end, or choose another --output."
        ) from None
    except SafetensorError as error:
        raise TurnoutError(f"Cannot write {work.output}: {error}") from None
    except BaseException:
        if not work.has_anything_to_keep():
            shutil.rmtree(work.root)
        raise
    shutil.rmtree(work.root)


def _tidy_after_earlier_run(work: Workspace) -> None:
    if work.replaced.exists() and not work.output.exists():  # It was killed between `_move_into_place`'s two renames.
        work.replaced.rename(work.output)
    for leftover in (work.replaced, work.staged):
        shutil.rmtree(leftover, ignore_errors=True)


def _move_into_place(work: Workspace, overwrite: bool) -> None:
    for path in work.staged.iterdir():
        # safetensors makes its files private, whatever the umask. The manifest has the ordinary permissions.
        shutil.copymode(work.staged / MANIFEST, path)
        _flush_to_disk(path)
    check_output(work.output, overwrite)  # Again, since the run may have taken hours.
    if work.output.exists():
        work.output.rename(work.replaced)
    work.staged.rename(work.output)


def _flush_to_disk(path: Path) -> None:
    with path.open("r+b") as stream:
        os.fsync(stream.fileno())
