"""The SQLite file that a server records to and `turnout import` reads. docs/formats.md describes it."""

import sqlite3
from pathlib import Path

from turnout.heads.errors import TurnoutError

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"Tout")
TABLES = (
    """CREATE TABLE requests (
        id TEXT PRIMARY KEY, upstream_id TEXT, time REAL NOT NULL, dialect TEXT NOT NULL, session TEXT,
        request TEXT NOT NULL, model TEXT, answers TEXT, upstream_model TEXT, upstream_answers TEXT)""",
    "CREATE INDEX by_upstream_id ON requests (upstream_id) WHERE upstream_id IS NOT NULL",
    """CREATE TABLE outcomes (
        request_id TEXT NOT NULL, question TEXT NOT NULL, label TEXT, time REAL NOT NULL,
        PRIMARY KEY (request_id, question))""",
    "CREATE TABLE lost (reason TEXT PRIMARY KEY, count INTEGER NOT NULL)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


def is_sqlite(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(16) == b"SQLite format 3\0"


def check_version(database: sqlite3.Connection, path: Path) -> None:
    application, version = (
        database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
    )
    if application != APPLICATION_ID:
        raise TurnoutError(f"{path} is a database, but not one of Turnout's recordings.")
    if version != FORMAT_VERSION:
        raise TurnoutError(f"{path} has format version {version}; this Turnout reads {FORMAT_VERSION}. Upgrade it.")
