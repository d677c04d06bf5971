"""What is kept on disk so that no work is done twice: the teacher's answers, and a rollout's finished episodes."""

import ast
import json
import sqlite3
import threading
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any, ClassVar

from turnout.heads.errors import TurnoutError

LOCK_TIMEOUT_S = 60  # Several runs may share a file.


def digest_of(*values: Any) -> str:
    """Of JSON values. The order of an object's keys does not count, since many tasks shuffle their options."""
    return blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=16).hexdigest()


def code_digest(task_file: Path) -> str:
    """Of the file and the neighbours that it imports. Comments and layout do not count."""
    trees: dict[Path, str] = {}
    unread = [task_file.resolve()]
    folder = unread[0].parent
    while unread:
        path = unread.pop()
        if path not in trees:
            try:
                tree = ast.parse(path.read_bytes())
            except SyntaxError:  # A module that is never really imported.
                continue
            trees[path] = ast.unparse(tree)
            unread += _imported_files(tree, path, folder)
    return digest_of(sorted(trees.values()))


def _imported_files(tree: ast.AST, path: Path, folder: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            root, modules = folder, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            root = path.parents[node.level - 1] if node.level else folder
            modules = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        else:
            continue
        for module in modules:
            place = root
            for part in filter(None, module.split(".")):
                place = place / part
                yield from filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py"))


class _Database:
    """Safe to share between threads. Each write is committed at once, so a kill loses nothing."""

    schema: ClassVar[str]

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        try:
            self._connection = sqlite3.connect(path, LOCK_TIMEOUT_S, isolation_level=None, check_same_thread=False)
            self._connection.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {self.schema}")
        except sqlite3.Error as error:
            raise TurnoutError(f"Cannot open {path}: {error}.") from None

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _run(self, statement: str, *values: Any) -> list[Any]:
        """The first column of each row."""
        try:
            with self._lock:
                return [row[0] for row in self._connection.execute(statement, values)]
        except sqlite3.Error as error:
            raise TurnoutError(f"Cannot use {self.path}: {error}.") from None


class TeacherStore(_Database):
    """The answers of one version of one task's teacher.

    A step is known by two digests. `moves` is of the seed and every answer played so far, and `requests` is of every
    request so far. An equal request on another seed or path is another step, since a teacher may see hidden state.
    """

    schema = """
        CREATE TABLE IF NOT EXISTS answers (
            task TEXT, version TEXT, moves TEXT, requests TEXT, labels TEXT,
            PRIMARY KEY (task, version, moves, requests)
        ) WITHOUT ROWID;
    """

    def __init__(self, path: Path, task: str, version: str) -> None:
        super().__init__(path)
        self._teacher = (task, version)

    def get(self, moves: str, requests: str) -> Any:
        query = "SELECT labels FROM answers WHERE task = ? AND version = ? AND moves = ? AND requests = ?"
        found = self._run(query, *self._teacher, moves, requests)
        return json.loads(found[0]) if found else None

    def put(self, moves: str, requests: str, labels: Any) -> None:
        self._run(
            "INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?, ?)", *self._teacher, moves, requests, json.dumps(labels)
        )

    def has_moves(self, moves: str) -> bool:
        query = "SELECT 1 FROM answers WHERE task = ? AND version = ? AND moves = ? LIMIT 1"
        return bool(self._run(query, *self._teacher, moves))

    def has_only_other_versions(self) -> bool:
        versions = self._run("SELECT DISTINCT version FROM answers WHERE task = ?", self._teacher[0])
        return bool(versions) and self._teacher[1] not in versions


class EpisodeJournal(_Database):
    """The finished episodes of a rollout. `run` is a digest of all that decides their content."""

    schema = "CREATE TABLE IF NOT EXISTS episodes (run TEXT, seed TEXT, episode TEXT, PRIMARY KEY (run, seed));"

    def __init__(self, path: Path, run: str) -> None:
        super().__init__(path)
        self._run_id = run

    def close(self) -> None:
        """An empty journal is not left lying about."""
        is_empty = not self._run("SELECT 1 FROM episodes LIMIT 1")
        super().close()
        if is_empty:
            self.path.unlink(missing_ok=True)

    def seeds(self) -> set[int]:
        return set(map(int, self._run("SELECT seed FROM episodes WHERE run = ?", self._run_id)))

    def get(self, seed: int) -> Any:
        [episode] = self._run("SELECT episode FROM episodes WHERE run = ? AND seed = ?", self._run_id, str(seed))
        return json.loads(episode)

    def put(self, seed: int, episode: Any) -> None:
        self._run("INSERT OR REPLACE INTO episodes VALUES (?, ?, ?)", self._run_id, str(seed), json.dumps(episode))
