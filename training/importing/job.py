"""`turnout import`: trace files, tables and recordings to a file of cases."""

import gzip
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from turnout.heads.case_files import CaseEncoder
from turnout.heads.cases import Case, ImportSettings
from turnout.heads.errors import TurnoutError
from turnout.heads.recording import is_sqlite
from turnout.training.cases.masking import masked
from turnout.training.episodes import chat
from turnout.training.episodes.episode import Episode, whole_episodes
from turnout.training.importing.readers import TRACE_READERS, TraceReader, recording, table
from turnout.training.importing.readers.json_records import read_records, skip_if_malformed
from turnout.training.importing.steps import Asking, step_cases
from turnout.training.importing.summary import Skips, Summary, counted
from turnout.training.importing.table_cases import TableImport, TableOptions
from turnout.training.state import StateOptions

# Hidden files are left out, and so are the ~$ files that Excel keeps beside an open workbook.
NAME_IN_FOLDER = re.compile(r"(?!\.|~\$).+\.(json|jsonl|ndjson|csv|tsv|xlsx|parquet)(\.gz)?", re.IGNORECASE)
RECORDS_TO_RECOGNISE_BY = 200


@dataclass(kw_only=True)
class Import:
    """Making one finds the input files and recognises their formats."""

    paths: Sequence[Path]
    state: StateOptions = field(default_factory=StateOptions)
    asking: Asking = field(default_factory=Asking)
    tools: Path | None = None
    group_by: str | None = None
    tables: TableOptions = field(default_factory=TableOptions)
    opinions: bool = True
    share_questions: bool = True

    def __post_init__(self) -> None:
        self._summary = Summary()
        self._tables = TableImport(self.tables, self.group_by, self.state.mask_secrets, self._summary)
        self._recordings: list[Path] = []
        self._traces: dict[Path, TraceReader] = {}
        self._files = _files_in(self.paths)
        for path in self._files:
            self._summary.files_by_format[self._recognise(path)] += 1

    def write(self, output: Path, overwrite: bool = False) -> list[str]:
        """Returns the lines of a summary. The output appears whole or not at all."""
        with _only_writer_of(output):
            if output.exists() and any(map(output.samefile, self._files)):
                raise TurnoutError(f"{output} is one of the files to import. Choose another output.")
            if output.exists() and not overwrite:
                raise TurnoutError(f"{output} exists. Choose another output, or pass --overwrite.")
            self._write_cases(output)
            self._tables.write_inferred_questions(output)
        return self._summary.lines()

    def cases(self) -> Iterator[dict[str, Any]]:
        yield from self._tables.cases()
        yield from self._with_settings(self._cases_as_read(), ImportSettings(mask_secrets=self.state.mask_secrets))
        yield from self._with_settings(self._trace_cases(), self.state.as_stored())

    def _with_settings(self, cases: Iterator[dict[str, Any]], used: ImportSettings) -> Iterator[dict[str, Any]]:
        settings = {"imported_with": used.model_dump(exclude_none=True)}
        for case in cases:
            if "imported_with" in case:  # From a recording, which the server has masked already.
                if not self.state.mask_secrets:
                    self._summary.note("--no-mask cannot bring back the secrets that the server masked as it recorded.")
                yield case
            elif self.state.mask_secrets:
                yield _masked(case) | settings
            else:
                yield case | settings

    def _recognise(self, path: Path) -> str:
        """File `path` among the tables, the recordings or the traces, and return the name of its format."""
        if path.is_file() and is_sqlite(path):
            self._recordings.append(path)
            return recording.NAME
        if table.has_table_suffix(path):
            self._tables.paths.append(path)
            return table.NAME
        first_fields: list[str] = []
        for _, record in islice(read_records(path, Skips()), RECORDS_TO_RECOGNISE_BY):
            if not isinstance(record, dict):
                continue
            is_table = self._tables.has_its_columns(list(record))
            for reader in () if is_table and self.tables.name_columns else TRACE_READERS:
                if reader.recognises(record):
                    self._traces[path] = reader
                    return reader.NAME
            if is_table:
                self._tables.paths.append(path)
                return table.NAME
            first_fields = first_fields or list(record)
        raise TurnoutError(
            f"{path} is not in a format that Turnout imports. "
            f"Its first record has the fields: {', '.join(first_fields[:12]) or 'none'}.\n"
            "If it is a table of texts and labels, name those two fields with --text-column and --label-column.\n"
            f"An agent's traces must be one of: {'; '.join(reader.NAME for reader in TRACE_READERS)}."
        )

    def _write_cases(self, output: Path) -> None:
        unfinished = output.with_name(f"{output.name}.partial")
        compress = output.suffix.lower() == ".gz"
        encoder = CaseEncoder(self.share_questions)
        try:
            with gzip.open(unfinished, "wb", compresslevel=3) if compress else unfinished.open("wb") as stream:
                for case in self.cases():
                    stream.write(encoder.line(case))
                    self._summary.count_case(case)
            if not self._summary.cases:
                raise TurnoutError("\n".join(["No cases were found, so nothing was written.", *self._summary.lines()]))
            unfinished.replace(output)
        finally:
            unfinished.unlink(missing_ok=True)

    def _cases_as_read(self) -> Iterator[dict[str, Any]]:
        for path in self._recordings:
            yield from recording.RecordingReader(
                path=path, group_by=self.group_by, keep_opinions=self.opinions, summary=self._summary
            ).cases()

    def _trace_cases(self) -> Iterator[dict[str, Any]]:
        skips = self._summary.skips
        for number, episode in enumerate(whole_episodes(self._episodes(skips)), 1):
            episode.tools = episode.tools or self._fallback_tools
            if not episode.tools:
                skips.add("runs that neither list nor call any tool (give their tools with --tools)", episode.place)
            elif not any(message.role == "assistant" for message in episode.messages):
                skips.add("runs in which the agent never acts", episode.place)
            else:
                self._summary.episodes += 1
                yield from step_cases(episode, f"episode{number}", self.group_by, self.state, skips, self.asking)

    def _episodes(self, skips: Skips) -> Iterator[Episode]:
        for path, reader in self._traces.items():
            yield from reader.read(read_records(path, skips), skips)

    @cached_property
    def _fallback_tools(self) -> dict[str, str | None]:
        """For traces that do not say which tools were on offer: those of --tools, or else all that were called."""
        if self.tools:
            return _read_tools(self.tools)
        called: set[str] = set()
        for episode in whole_episodes(self._episodes(Skips())):
            if not episode.tools:
                called.update(call.name for message in episode.messages for call in message.calls)
        if called:
            self._summary.note(
                f"Some runs do not list the agent's tools, so their options are the {counted(len(called), 'tool')} "
                "that those runs called. For the whole list, with descriptions, pass --tools FILE."
            )
        return dict.fromkeys(sorted(called))


def _files_in(paths: Sequence[Path]) -> list[Path]:
    """Each file once, however many of the paths lead to it."""
    files = []
    for path in paths:
        if path.is_dir():
            files += sorted(inner for inner in path.rglob("*") if NAME_IN_FOLDER.fullmatch(inner.name))
        else:
            files.append(path)
    return list({file.resolve(): file for file in files}.values())


def _read_tools(path: Path) -> dict[str, str | None]:
    problems = Skips()
    tools: dict[str, str | None] = {}
    for place, record in read_records(path, problems):
        with skip_if_malformed(place, problems):
            tools |= chat.tools(record.get("tools", [record]))
    if problems.counts or not tools:
        advice = (
            f"--tools needs a JSON list of tool definitions, as in a request to OpenAI or Anthropic. {path} is not."
        )
        raise TurnoutError("\n".join([advice, *problems.describe()]))
    return tools


@contextmanager
def _only_writer_of(output: Path) -> Iterator[None]:
    """The system drops the lock when its process ends, so one that was killed blocks nobody."""
    if not output.parent.is_dir():
        raise TurnoutError(f"Cannot write {output}: the folder {output.parent} does not exist.")
    path = output.with_name(f"{output.name}.lock")
    try:
        with FileLock(path, blocking=False):
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
    except Timeout:
        raise TurnoutError(f"Another import is writing {output}. Wait for it, or choose another output.") from None


def _masked(fields: dict[str, Any]) -> dict[str, Any]:
    case = Case.model_validate(fields)
    without_secrets = masked(case)
    return fields if without_secrets is case else without_secrets.model_dump(include=set(fields), exclude_unset=True)
