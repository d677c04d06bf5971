"""`turnout import`: trace files, tables, folders of images and recordings to a file of cases."""

import gzip
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from turnout.heads.case_files import CaseEncoder
from turnout.heads.cases import ImportSettings
from turnout.heads.errors import TurnoutError
from turnout.heads.outputs import only_writer_of, whole_or_not_at_all
from turnout.heads.recording import is_sqlite
from turnout.training.importing.masking import masked_case
from turnout.training.importing.readers import jev_harness, recording, review, table
from turnout.training.importing.recognising import UnknownFormat, trace_reader_of
from turnout.training.importing.steps import Asking
from turnout.training.importing.summary import Summary
from turnout.training.importing.table_cases import TableImport, TableOptions
from turnout.training.importing.tables.image_cells import with_relative_paths
from turnout.training.importing.tables.image_folder import holds_images
from turnout.training.importing.trace_cases import TraceImport, read_tools
from turnout.training.state import StateOptions

# Hidden files are left out, and so are the ~$ files that Excel keeps beside an open workbook.
NAME_IN_FOLDER = re.compile(r"(?!\.|~\$).+\.(json|jsonl|ndjson|traj|har|csv|tsv|xlsx|parquet)(\.gz)?", re.IGNORECASE)
JUPYTERS_COPIES = ".ipynb_checkpoints"  # It keeps an older copy there of each file that it has saved.
WRITE_BYTES = 1 << 20  # A case is about as large as the default buffer.
OTHER_FILES = "files that are empty, or in no format that Turnout imports"
UNREADABLE_FILES = "files that cannot be read (import one alone to see why)"
OTHER_TABLES = "tables that lie among traces, and lack a text or a label column or cannot be read"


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
    show: int = 0  # How many runs the summary prints, with their labels.

    def __post_init__(self) -> None:
        self._summary = Summary()
        self._tables = TableImport(self.tables, self.group_by, self.state.mask_secrets, self._summary)
        self._recordings: list[Path] = []
        self._recorded_images: Path | None = None  # The folder for them, once the output is known.
        self._harness_logs: list[Path] = []
        self._reviews: list[Path] = []
        self._traces = TraceImport(
            state=self.state,
            asking=self.asking,
            tools_file=self.tools,
            group_by=self.group_by,
            episodes_to_show=self.show,
            summary=self._summary,
        )
        self._files = self._find_files()
        self._recognise_files()

    def write(self, output: Path, overwrite: bool = False) -> list[str]:
        """Returns the lines of a summary. The output appears whole or not at all."""
        with only_writer_of(output, "import"):
            if output.exists() and any(map(output.samefile, self._files)):
                raise TurnoutError(f"{output} is one of the files to import. Choose another output.")
            if output.exists() and not overwrite:
                raise TurnoutError(f"{output} exists. Choose another output, or pass --overwrite.")
            self._recorded_images = output.with_name(f"{output.name.partition('.')[0]}.images")
            self._write_cases(output)
            self._tables.write_inferred_questions(output)
        return self._summary.lines()

    def describe(self) -> list[str]:
        """The summary that `write` would give, with nothing written."""
        for case in self.cases():
            self._summary.count_case(case)
        return self._summary.lines()

    def cases(self) -> Iterator[dict[str, Any]]:
        yield from self._tables.cases()
        for path in self._reviews:
            yield from review.cases(path, self.tables.files, self._summary)
        yield from self._logged_cases()
        yield from self._traces.cases()

    def _logged_cases(self) -> Iterator[dict[str, Any]]:
        used = ImportSettings(mask_secrets=self.state.mask_secrets)
        settings = {"imported_with": used.model_dump(exclude_none=True)}
        for case in self._cases_as_read():
            if "imported_with" in case:  # From a recording, which the server has masked already.
                if not self.state.mask_secrets:
                    self._summary.note("--no-mask cannot bring back the secrets that the server masked as it recorded.")
                yield case
            elif self.state.mask_secrets:
                yield masked_case(case) | settings
            else:
                yield case | settings

    def _find_files(self) -> list[Path]:
        """The files to import, each once. A folder of images is no such file, and goes straight among the tables."""
        named = {path.resolve(): path for path in self.paths}
        # A folder may also hold the files of --questions and --tools.
        left_out = {path.resolve() for path in (self.tables.questions, self.tools) if path} - named.keys()
        found: list[Path] = []
        for path in named.values():
            files = [file for file in _files_in([path]) if file.resolve() not in left_out]
            if path.is_dir() and self._is_folder_of_images(path, files):
                self._tables.paths.append(path)
                self._summary.image_folders += 1
            else:
                found += files
        return _files_in(found)

    def _is_folder_of_images(self, folder: Path, files: Sequence[Path]) -> bool:
        """Images beside a table or an agent's traces belong to those. `files` are the folder's that might be such."""
        return not any(map(self._is_importable, files)) and holds_images(folder)

    def _is_importable(self, path: Path) -> bool:
        try:
            if jev_harness.is_log(path) or review.is_review(path, self.tables.files):
                return True
            if not trace_reader_of(path, self._tables.has_its_columns, self.tables.columns_were_named):
                self._tables.check_opens(path)
        except (TurnoutError, OSError):
            return False
        return True

    def _recognise_files(self) -> None:
        """Agents keep other files beside their logs. So a file is refused only if it was named, or if all are."""
        named = {path.resolve() for path in self.paths}
        errors = []
        for path in self._files:
            try:
                self._summary.files_by_format[self._recognise(path)] += 1
            except (TurnoutError, OSError) as error:
                if path.resolve() in named:
                    raise
                errors.append(error)
                reason = OTHER_FILES if isinstance(error, UnknownFormat) else UNREADABLE_FILES
                self._summary.skips.add(reason, str(path))
        if errors and len(errors) == len(self._files):
            raise errors[0]
        if self._traces.readers and not self.tables.columns_were_named:
            for path in [path for path in self._tables.paths if path.resolve() not in named]:
                self._skip_unless_labelled(path)

    def _skip_unless_labelled(self, path: Path) -> None:
        try:
            self._tables.check_opens(path)
        except TurnoutError:
            self._tables.paths.remove(path)
            self._summary.files_by_format -= Counter([table.NAME])
            self._summary.skips.add(OTHER_TABLES, str(path))

    def _recognise(self, path: Path) -> str:
        """File `path` among the tables, the recordings or the traces, and return the name of its format."""
        if path.is_file() and is_sqlite(path):
            self._recordings.append(path)
            return recording.NAME
        if jev_harness.is_log(path):
            self._harness_logs.append(path)
            return jev_harness.NAME
        if review.is_review(path, self.tables.files):
            self._reviews.append(path)
            return review.NAME
        if reader := trace_reader_of(path, self._tables.has_its_columns, self.tables.columns_were_named):
            self._traces.readers[path] = reader
            return reader.NAME
        self._tables.paths.append(path)
        return table.NAME

    def _write_cases(self, output: Path) -> None:
        compress = output.suffix.lower() == ".gz"
        encoder = CaseEncoder(self.share_questions)
        with whole_or_not_at_all(output) as unfinished:
            with (
                gzip.open(unfinished, "wb", compresslevel=3)
                if compress
                else unfinished.open("wb", WRITE_BYTES) as stream
            ):
                for case in self.cases():
                    stream.write(encoder.line(with_relative_paths(case, output.parent)))
                    self._summary.count_case(case)
            if not self._summary.cases:
                raise TurnoutError("\n".join(["No cases were found, so nothing was written.", *self._summary.lines()]))

    def _cases_as_read(self) -> Iterator[dict[str, Any]]:
        for path in self._recordings:
            yield from recording.RecordingReader(
                path=path,
                group_by=self.group_by,
                keep_opinions=self.opinions,
                summary=self._summary,
                image_folder=self._recorded_images,
            ).cases()
        if self._harness_logs:
            yield from jev_harness.HarnessLogReader(
                paths=self._harness_logs,
                tools=read_tools(self.tools) if self.tools else {},
                group_by=self.group_by,
                keep_opinions=self.opinions,
                summary=self._summary,
            ).cases()


def _files_in(paths: Sequence[Path]) -> list[Path]:
    """Each file once, however many of the paths lead to it."""
    files = []
    for path in paths:
        if path.is_dir():
            found = (inner for inner in path.rglob("*") if NAME_IN_FOLDER.fullmatch(inner.name))
            files += sorted(file for file in found if file.is_file() and file.parent.name != JUPYTERS_COPIES)
        else:
            files.append(path)
    return list({file.resolve(): file for file in files}.values())
