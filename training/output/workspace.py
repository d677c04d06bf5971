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
    """`DIR.partial`, beside the output. Only the process that `writes` changes it."""

    output: Path
    run: str  # Names the inputs and options, so that progress is taken up only by the same run.
    writes: bool = True

    @property
    def root(self) -> Path:
        return self.output.with_name(f"{self.output.name}.partial")

    @property
    def staged(self) -> Path:
        """What becomes the output. It has the output's name, which the decider takes for its own."""
        return self.root / "new" / self.output.name

    def load(self, name: str) -> Any:
        path = self.root / f"{name}-{self.run}.pt"
        return torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None

    def save(self, name: str, state: Any) -> None:
        if self.writes:
            torch.save(state, content := io.BytesIO())  # torch's own writer hides why a write failed.
            (self.root / "saving").write_bytes(content.getbuffer())
            _sync(self.root / "saving")
            (self.root / "saving").replace(self.root / f"{name}-{self.run}.pt")


def check_output(output: Path, overwrite: bool) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        if not (output / MANIFEST).exists():
            raise TurnoutError(
                f"{output} exists and is not a decider's folder, so it is never replaced. Choose another."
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
            replaced = work.root / "replaced"
            if replaced.exists() and not work.output.exists():  # Killed between the two renames below.
                replaced.rename(work.output)
            for leftover in (replaced, work.staged):
                shutil.rmtree(leftover, ignore_errors=True)
            work.staged.mkdir(parents=True)
            yield
            for path in work.staged.iterdir():
                shutil.copymode(
                    work.staged / MANIFEST, path
                )  # safetensors makes its files private, whatever the umask.
                _sync(path)
            check_output(work.output, overwrite)
            if work.output.exists():
                work.output.rename(replaced)
            work.staged.rename(work.output)
    except Timeout:
        raise TurnoutError(f"Another run is writing {work.output}.") from None
    except SafetensorError as error:
        raise TurnoutError(f"Cannot write {work.output}: {error}") from None
    except BaseException:
        if not any(work.root.glob("*.pt")) and not (work.root / "replaced").exists():
            shutil.rmtree(work.root)
        raise
    shutil.rmtree(work.root)


def _sync(path: Path) -> None:
    with path.open("r+b") as stream:
        os.fsync(stream.fileno())
