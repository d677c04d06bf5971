"""`turnout import`: trace files and tables to a file of cases."""

import gzip
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import to_json

from turnout.heads.cases import Case, ImportSettings
from turnout.heads.errors import TurnoutError
from turnout.heads.recording import is_sqlite
from turnout.training.cases.masking import masked
from turnout.training.episodes import chat
from turnout.training.episodes.episode import Episode, Skips, whole_episodes
from turnout.training.importing.readers import atif, claude_code, conversations, langfuse, otel, recording, table
from turnout.training.importing.readers.records import readable, records
from turnout.training.importing.steps import group_name, step_cases
from turnout.training.state import StateOptions

READERS = (atif, otel, langfuse, claude_code, conversations)
TRACE_NAME = re.compile(r"[^.].*\.(json|jsonl|ndjson|csv|tsv)(\.gz)?", re.IGNORECASE)
RECOGNISE_RECORDS = 200
MAX_LABELS = 4096
YES_NO = [{"yes": True, "no": False}, {"true": True, "false": False}]


@dataclass(kw_only=True)
class Import:
    paths: Sequence[Path]
    state: StateOptions = field(default_factory=StateOptions)
    tools: Path | None = None
    group_by: str | None = None
    columns: table.Columns = field(default_factory=table.Columns)
    opinions: bool = True
    instructions: str = "Which label fits this text?"

    def __post_init__(self) -> None:
        self.skips, self.counts, self.notes = Skips(), Counter[str](), dict[str, None]()
        found = (
            sorted(p for p in path.rglob("*") if TRACE_NAME.fullmatch(p.name)) if path.is_dir() else [path]
            for path in self.paths
        )
        files = {path.resolve(): path for paths in found for path in paths}
        self.readers = {path: self._recognise(path) for path in files.values()}

    def write(self, output: Path, overwrite: bool = False) -> list[str]:
        """Returns the lines of a summary. The output appears whole or not at all."""
        with _only_writer_of(output):
            return self._write(output, overwrite)

    def _write(self, output: Path, overwrite: bool) -> list[str]:
        if output.exists() and (not overwrite or any(map(output.samefile, self.readers))):
            raise TurnoutError(f"{output} exists. Choose another output or, if it is not an input, pass --overwrite.")
        partial = output.with_name(f"{output.name}.partial")
        try:
            with gzip.open(partial, "wb", 3) if output.suffix.lower() == ".gz" else partial.open("wb") as stream:
                for case in self.cases():
                    stream.write(to_json(case) + b"\n")
                    self.counts.update(["cases", *(f"{name} labels" for name in case.get("labels", ()))])
                    self.counts.update(f"{tag} cases" for tag in case.get("tags", ()))
            if not self.counts["cases"]:
                raise TurnoutError("\n".join(["No case came of these files.", *self._summary()]))
            partial.replace(output)
        finally:
            partial.unlink(missing_ok=True)
        return self._summary()

    def cases(self) -> Iterator[dict[str, Any]]:
        settings = {"imported_with": ImportSettings(mask_secrets=self.state.mask_secrets).model_dump()}
        for case in self._cases_as_read():
            if "imported_with" not in case:
                case = (_masked(case) if self.state.mask_secrets else case) | settings
            elif not self.state.mask_secrets:
                self.notes["--no-mask cannot bring back the secrets that the server masked as it recorded."] = None
            yield case

    def _cases_as_read(self) -> Iterator[dict[str, Any]]:
        yield from self._table_cases()
        for path in (path for path, reader in self.readers.items() if reader is recording):
            yield from recording.Reader(
                path=path,
                group_by=self.group_by,
                keep_opinions=self.opinions,
                skips=self.skips,
                counts=self.counts,
                notes=self.notes,
            ).cases()
        for number, episode in enumerate(self._episodes(self.skips), 1):
            episode.tools = episode.tools or self._fallback_tools
            if not episode.tools:
                self.skips.add("episodes with no tools on offer (give --tools)", episode.place)
            elif not any(message.role == "assistant" for message in episode.messages):
                self.skips.add("episodes with no step by the agent", episode.place)
            else:
                self.counts["episodes"] += 1
                yield from step_cases(episode, f"episode{number}", self.group_by, self.state, self.skips)

    def _summary(self) -> list[str]:
        kinds = Counter(reader.NAME for reader in self.readers.values())
        return [
            "Read " + ", ".join(f"{count:,} file{'s' * (count > 1)} ({kind})" for kind, count in kinds.items()),
            "Kept " + (", ".join(f"{count:,} {what}" for what, count in self.counts.items()) or "nothing"),
            *(f"Skipped {line}" for line in self.skips.describe()),
            *self.notes,
        ]

    def _recognise(self, path: Path) -> Any:
        if path.is_file() and is_sqlite(path):
            return recording
        if table.is_delimited(path):
            return table
        fields: list[str] = []
        for _, record in islice(records(path, Skips()), RECOGNISE_RECORDS):
            if isinstance(record, dict):
                if reader := next((reader for reader in READERS if reader.recognises(record)), None):
                    return reader
                if self.columns.find(list(record)):
                    return table
                fields = fields or list(record)
        raise TurnoutError(
            f"{path} is in none of the formats that are read: {'; '.join(reader.NAME for reader in READERS)}; "
            "or a table, whose fields --text-column and --label-column name. "
            f"Its first record has the fields: {', '.join(fields[:12]) or 'none'}."
        )

    def _episodes(self, skips: Skips) -> Iterator[Episode]:
        traces = ((path, reader) for path, reader in self.readers.items() if reader in READERS)
        return whole_episodes(
            episode for path, reader in traces for episode in reader.read(records(path, skips), skips)
        )

    @cached_property
    def _fallback_tools(self) -> dict[str, str | None]:
        """For traces that do not say which tools were on offer."""
        if self.tools:
            problems, offered = Skips(), dict[str, str | None]()
            for place, record in records(self.tools, problems):
                with readable(place, problems):
                    offered |= chat.tools(record.get("tools", [record]))
            if problems.counts or not offered:
                raise TurnoutError(f"{self.tools} is not a list of tool definitions. {' '.join(problems.describe())}")
            return offered
        bare = (episode for episode in self._episodes(Skips()) if not episode.tools)
        called = sorted({call.name for episode in bare for message in episode.messages for call in message.calls})
        if called:
            note = f"Where a trace lists no tools, the {len(called)} that were called stand in. Give --tools."
            self.notes[note] = None
        return dict.fromkeys(called)

    def _table_cases(self) -> Iterator[dict[str, Any]]:
        def rows(skips: Skips) -> Iterator[table.Row]:
            for path in (path for path, reader in self.readers.items() if reader is table):
                yield from table.read(path, self.columns, skips)

        # Labels that differ only in how they were typed are one label, under its commonest spelling.
        spellings = Counter(row.label for row in rows(Skips()))
        names = {_label_key(label): label for label, _ in reversed(spellings.most_common())}
        if len(names) > MAX_LABELS:
            raise TurnoutError(f"The label column has {len(names):,} different values; the limit is {MAX_LABELS:,}.")
        if len(names) < len(spellings):
            self.notes[f"{len(spellings) - len(names)} labels were merged with other spellings of them."] = None
        labels: dict[str, Any] = next((pair for pair in YES_NO if names.keys() == pair.keys()), names)
        question: dict[str, Any] = {"type": "noul", "instructions": self.instructions}
        if labels is names:
            question |= {"type": "choice", "criteria": dict.fromkeys(sorted(names.values()))}
        for number, row in enumerate(rows(self.skips), 1):
            yield {
                "id": f"row{number}",
                "state": row.text,
                "questions": {"label": question},
                "labels": {"label": labels[_label_key(row.label)]},
            } | ({} if row.group is None else {"group": group_name(self.columns.group or "group", row.group)})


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
        raise TurnoutError(f"Another import is writing {output}.") from None


def _label_key(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")


def _masked(fields: dict[str, Any]) -> dict[str, Any]:
    case = Case.model_validate(fields)
    without_secrets = masked(case)
    return fields if without_secrets is case else without_secrets.model_dump(include=set(fields), exclude_unset=True)
