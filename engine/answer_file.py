"""Answering a file of cases, in order, in a way that survives being killed.

Line N of the output belongs to case N. A run first asks again the cases whose lines hold a passing failure, and then
appends the lines that are missing.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import islice, tee
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json
from tqdm import tqdm

from turnout.engine.decider import Decider
from turnout.heads.case_files import read_cases
from turnout.heads.cases import Case
from turnout.heads.errors import BadRequest, InvalidRequest, NotFinite, TooManyTokens, TurnoutError
from turnout.heads.images import Asset
from turnout.heads.outputs import only_writer_of

CaseSource = Callable[[], Iterator[Case]]  # Each call starts again at the first case.

LINE_START = b'{"id":'
# The same case would fail in the same way on the same model. Any other failure may pass: a full queue, a lack of
# memory, an engine that stopped.
PERMANENT = (BadRequest, InvalidRequest, NotFinite, TooManyTokens)


class NotThisRun(TurnoutError):
    """A file holds a line that this model did not write for these cases."""


@dataclass
class Contents:
    """What a file of answers holds."""

    lines: int = 0
    errors: int = 0
    to_retry: set[int] = field(default_factory=set)  # The indices of the lines with a passing failure.

    def add(self, line: bytes) -> None:
        reply = from_json(line)
        if "error" in reply:
            self.errors += 1
            if reply.get("x_retry", True):  # Turnout 0.2 did not say, and asking again does no harm.
                self.to_retry.add(self.lines)
        self.lines += 1


def answer_file(decider: Decider, cases: Path, output: Path, *, total: int, overwrite: bool = False) -> int:
    """Give `output` the replies that it lacks. Returns how many cases have an error instead of answers."""
    if output.exists() and output.samefile(cases):
        raise TurnoutError(f"{output} is the file of cases itself. Choose another output.")
    return answer_cases(decider, lambda: read_cases(cases), output, total=total, overwrite=overwrite).errors


def answer_cases(decider: Decider, cases: CaseSource, output: Path, *, total: int, overwrite: bool) -> Contents:
    """As `answer_file`, for cases from anywhere. Returns what `output` then holds."""
    if output.suffix.lower() == ".gz":
        raise TurnoutError(f"Answers are appended as plain text, so {output} must not end in .gz.")
    with only_writer_of(output):
        if overwrite:
            _retry_file(output).unlink(missing_ok=True)
            output.write_bytes(b"")
        contents = _resume(decider, cases, output)
        if contents.to_retry:
            contents = _retry(decider, cases, output, contents)
        remaining = islice(cases(), contents.lines, None)
        lines = tqdm(_answer(decider, remaining), initial=contents.lines, total=total, unit="case")
        _append(output, lines, contents)
    return contents


def _answer(decider: Decider, cases: Iterable[Case]) -> Iterator[bytes]:
    """Each case's line."""
    asked, written = tee(cases)
    for case, outcome in zip(written, decider.outcomes(asked), strict=True):
        reply: dict[str, Any]
        if isinstance(outcome, TurnoutError):
            reply = {"error": str(outcome), "x_retry": not isinstance(outcome, PERMANENT)}
        else:
            reply = outcome.reply()
        yield to_json({"id": case.id, **reply, "x_digest": _digest(decider, case)}) + b"\n"


def _append(path: Path, lines: Iterable[bytes], contents: Contents) -> None:
    with path.open("ab") as stream:
        for line in lines:
            stream.write(line)
            stream.flush()
            contents.add(line)


def _retry(decider: Decider, cases: CaseSource, output: Path, before: Contents) -> Contents:
    """Replace the lines of passing failures.

    Lines change length, so they go to a copy, which takes the output's place once it is whole. The copy is a file of
    answers like any other, so after a kill it is resumed too.
    """
    copy = _retry_file(output)
    try:
        contents = _resume(decider, cases, copy)
    except NotThisRun:  # Left by a run whose output has since been removed.
        copy.unlink()
        contents = _resume(decider, cases, copy)
    shutil.copymode(output, copy)
    wanted = {index for index in before.to_retry if index >= contents.lines}
    asked = (case for index, case in enumerate(cases()) if index in wanted)
    new_lines = _answer(decider, asked)
    with output.open("rb") as old_lines:
        uncopied = islice(enumerate(old_lines), contents.lines, None)
        lines = (next(new_lines) if index in wanted else line for index, line in uncopied)
        _append(copy, tqdm(lines, "Trying again", initial=contents.lines, total=before.lines, unit="case"), contents)
    with copy.open("ab") as stream:
        os.fsync(stream.fileno())  # Or a power cut could leave the output's name on an empty file.
    copy.replace(output.resolve())
    return contents


def _retry_file(output: Path) -> Path:
    return Path(f"{output.resolve()}.retrying")  # Beside the real file, if the output is a link.


def _resume(decider: Decider, cases: CaseSource, path: Path) -> Contents:
    """Check that `path` holds this model's answers to the first of `cases`, and drop a last line that was cut short."""
    contents, whole_bytes, unanswered = Contents(), 0, cases()
    with path.open("a+b") as stream:
        stream.seek(0)
        for line in stream:
            if _is_torn(line):
                break
            case = next(unanswered, None)
            if case is None or not line.endswith(f'"{_digest(decider, case)}"}}\n'.encode()):
                number = contents.lines + 1
                raise NotThisRun(
                    f"Line {number} of {path} is not this model's answer to case {number}, "
                    "so the run cannot go on from it. Choose another output, or pass --overwrite."
                )
            contents.add(line)
            whole_bytes += len(line)
        stream.truncate(whole_bytes)
    return contents


def _is_torn(line: bytes) -> bool:
    """Whether this is the start of a line of ours, and not somebody's file that lacks its last newline."""
    if line.endswith(b"\n") or not LINE_START.startswith(line[: len(LINE_START)]):
        return False
    try:
        return "x_digest" in from_json(line)
    except ValueError:
        return True


def _digest(decider: Decider, case: Case) -> str:
    """Ties a line to its case and to all that decides its answer."""
    asked = to_json([decider.default.fingerprint, decider.default.max_tokens, case.id, case.state, case.questions])
    if case.has_images:
        asked += to_json(list(case.assets)) + b"".join(map(_digest_or_fault, case.all_assets))
    return blake2b(asked, digest_size=8).hexdigest()


def _digest_or_fault(image: Asset) -> bytes:
    """An image that cannot be read makes its case's line an error, and must not stop the others."""
    try:
        return image.digest
    except TurnoutError as error:
        return str(error).encode(errors="replace")
