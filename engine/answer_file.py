"""Answering a file of cases, in order, in a way that survives being killed."""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import tee
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from pydantic_core import from_json, to_json
from tqdm import tqdm

from turnout.engine.decider import Decider
from turnout.heads.cases import Case, read_cases
from turnout.heads.errors import TurnoutError

LINE_START = b'{"id":'


def answer_file(decider: Decider, cases: Path, output: Path, *, total: int, overwrite: bool = False) -> int:
    """Append the replies that `output` lacks. Returns how many cases have an error instead of answers."""
    if output.exists() and output.samefile(cases):
        raise TurnoutError(f"{output} is the file of cases itself. Choose another output.")
    if output.suffix.lower() == ".gz":
        raise TurnoutError(f"Answers are appended as plain text, so {output} must not end in .gz.")
    try:
        with FileLock(f"{output}.lock", blocking=False), output.open("w+b" if overwrite else "a+b") as stream:
            remaining = read_cases(cases)
            done, refused = _resume(stream, remaining, decider)
            asked, written = tee(remaining)
            results = zip(written, decider.outcomes(asked), strict=True)
            for case, result in tqdm(results, initial=done, total=total, unit="case"):
                failed = isinstance(result, TurnoutError)
                reply = {"error": str(result)} if isinstance(result, TurnoutError) else result.reply()
                stream.write(to_json({"id": case.id, **reply, "x_digest": _digest(decider, case)}) + b"\n")
                stream.flush()
                refused += failed
    except Timeout:
        raise TurnoutError(f"Another run is writing {output}.") from None
    Path(f"{output}.lock").unlink(missing_ok=True)
    return refused


def _resume(stream: BinaryIO, cases: Iterator[Case], decider: Decider) -> tuple[int, int]:
    """Take from `cases` those that the file already answers. Returns their count, and how many were refused."""
    stream.seek(0)
    done = refused = whole_bytes = 0
    for line in stream:
        if not line.endswith(b"\n") and line[: len(LINE_START)] == LINE_START[: len(line)] and _is_torn(line):
            break
        case = next(cases, None)
        if case is None or not line.endswith(f'"{_digest(decider, case)}"}}\n'.encode()):
            raise TurnoutError(
                f"Line {done + 1} of {stream.name} is not this model's answer to case {done + 1}, "
                "so the run cannot go on from it. Choose another output, or pass --overwrite."
            )
        done, refused, whole_bytes = done + 1, refused + ("error" in from_json(line)), whole_bytes + len(line)
    stream.truncate(whole_bytes)
    return done, refused


def _is_torn(line: bytes) -> bool:
    """Whether a last line without a newline is ours, and not somebody's one-line file."""
    try:
        return "x_digest" in from_json(line)
    except ValueError:
        return True


def _digest(decider: Decider, case: Case) -> str:
    """Ties a line to its case and to all that decides its answer."""
    asked = to_json([decider.default.fingerprint, decider.default.max_tokens, case.id, case.state, case.questions])
    return blake2b(asked, digest_size=8).hexdigest()
