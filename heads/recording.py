"""The SQLite file that a server records to and `turnout import` reads. docs/upstream.md describes it."""

import sqlite3
from pathlib import Path

from turnout.heads.errors import TurnoutError

APPLICATION_ID = int.from_bytes(b"Tout")

# The statements that lead to each version from the one before. A new file goes through all of them, so it cannot
# differ from one that was upgraded. None of them rewrites a row.
MIGRATIONS = {
    1: (
        f"PRAGMA application_id = {APPLICATION_ID}",
        """CREATE TABLE requests (
            id TEXT PRIMARY KEY, upstream_id TEXT, time REAL NOT NULL, dialect TEXT NOT NULL, session TEXT,
            request TEXT NOT NULL, model TEXT, answers TEXT, upstream_model TEXT, upstream_answers TEXT)""",
        "CREATE INDEX by_upstream_id ON requests (upstream_id) WHERE upstream_id IS NOT NULL",
        """CREATE TABLE outcomes (
            request_id TEXT NOT NULL, question TEXT NOT NULL, label TEXT, time REAL NOT NULL,
            PRIMARY KEY (request_id, question))""",
        "CREATE TABLE lost (reason TEXT PRIMARY KEY, count INTEGER NOT NULL)",
    ),
    2: (
        # By question, the chance that it had of going upstream. It is null in the rows that version 1 wrote.
        "ALTER TABLE requests ADD COLUMN chances TEXT",
        "ALTER TABLE requests ADD COLUMN masked INTEGER NOT NULL DEFAULT 0",
    ),
}
FORMAT_VERSION = max(MIGRATIONS)


def is_sqlite(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(16) == b"SQLite format 3\0"


def read_version(database: sqlite3.Connection, path: Path) -> int:
    """It refuses any database but a recording of a version that it knows."""
    (application,) = database.execute("PRAGMA application_id").fetchone()
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if application != APPLICATION_ID:
        raise TurnoutError(f"{path} is a database, but not one of Turnout's recordings.")
    if version not in MIGRATIONS:
        raise TurnoutError(
            f"{path} has format version {version}; this Turnout reads up to {FORMAT_VERSION}. Upgrade Turnout."
        )
    return version


def migrate(database: sqlite3.Connection, path: Path) -> int:
    """Bring an empty database or an older recording up to date, in the caller's transaction.

    Returns the version that it had, which is 0 for an empty one.
    """
    is_empty = database.execute("SELECT 1 FROM sqlite_master").fetchone() is None
    found = 0 if is_empty else read_version(database, path)
    for version in range(found + 1, FORMAT_VERSION + 1):
        for statement in MIGRATIONS[version]:
            database.execute(statement)
        database.execute(f"PRAGMA user_version = {version}")
    return found
