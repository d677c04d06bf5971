"""The SQLite file that a server records to and `turnout import` reads. docs/upstream.md describes it."""

import sqlite3
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Schema

APPLICATION_ID = int.from_bytes(b"Tout")


class LabelSource(StrEnum):
    """How a true outcome came to be stored."""

    FEEDBACK = "feedback"  # From a caller, who is asked to send a fair sample.
    SAMPLE = "sample"  # From the console, which drew the request at random.
    PICKED = "picked"  # From the console's other views. These are not like the traffic, so no threshold may use them.


class ImageDigests(Schema):
    """A request's `assets` and `images`, each as its key in the `images` table."""

    assets: dict[str, str]
    images: list[str]


class ImageFile(NamedTuple):
    media_type: str
    data: bytes


# A `position` is a request's rowid. Each change to a request gives it a new place in this queue.
_QUEUE_OF_UNCOUNTED_REQUESTS = (
    "CREATE TABLE uncounted (change INTEGER PRIMARY KEY AUTOINCREMENT, position INTEGER NOT NULL UNIQUE)",
    "INSERT INTO uncounted (position) SELECT rowid FROM requests ORDER BY rowid",
    """CREATE TRIGGER request_added AFTER INSERT ON requests BEGIN
        INSERT INTO uncounted (position) VALUES (new.rowid);
    END""",
    """CREATE TRIGGER request_changed AFTER UPDATE ON requests BEGIN
        DELETE FROM uncounted WHERE position = new.rowid;
        INSERT INTO uncounted (position) VALUES (new.rowid);
    END""",
    """CREATE TRIGGER outcome_added AFTER INSERT ON outcomes BEGIN
        DELETE FROM uncounted WHERE position = (SELECT rowid FROM requests WHERE id = new.request_id);
        INSERT INTO uncounted (position) SELECT rowid FROM requests WHERE id = new.request_id;
    END""",
)

# What the console reads. All of it follows from `requests` and `outcomes`, and server/recording/counting.py, which
# keeps it up to date, describes the columns.
_COUNTS = (
    "CREATE TABLE topics (id INTEGER PRIMARY KEY, decider TEXT, question TEXT, UNIQUE (decider, question))",
    """CREATE TABLE summaries (
        position INTEGER PRIMARY KEY, decider TEXT, time REAL, all_accepted INTEGER, saved INTEGER, characters INTEGER,
        metered_tokens INTEGER)""",
    """CREATE TABLE verdicts (
        position INTEGER, name TEXT, topic INTEGER, draw INTEGER, after_error INTEGER, reason TEXT,
        blocks_alone INTEGER, ours TEXT, theirs TEXT, chance REAL, truth TEXT, label_source TEXT,
        PRIMARY KEY (position, name)) WITHOUT ROWID""",
    "CREATE INDEX verdicts_all ON verdicts (topic, position)",
    "CREATE INDEX verdicts_disagreed ON verdicts (topic, position) WHERE ours != theirs",
    "CREATE INDEX verdicts_deferred ON verdicts (topic, position) WHERE reason != 'accepted'",
    "CREATE INDEX verdicts_after_error ON verdicts (topic, position) WHERE after_error",
    "CREATE INDEX verdicts_labelled ON verdicts (topic, position) WHERE label_source IS NOT NULL",
    "CREATE INDEX verdicts_sample ON verdicts (topic, draw) WHERE coalesce(label_source, 'picked') = 'picked'",
    """CREATE TABLE request_tallies (
        decider TEXT, period_s INTEGER, start INTEGER, requests INTEGER, all_accepted INTEGER, saved INTEGER,
        accepted_characters INTEGER, saved_characters INTEGER, metered_characters INTEGER, metered_tokens INTEGER,
        PRIMARY KEY (decider, period_s, start)) WITHOUT ROWID""",
    """CREATE TABLE question_tallies (
        topic INTEGER, period_s INTEGER, start INTEGER, reason TEXT, asked INTEGER, blocked_alone INTEGER,
        compared INTEGER, disagreed INTEGER, fair_labels INTEGER, wrong INTEGER, picked_labels INTEGER,
        PRIMARY KEY (topic, period_s, start, reason)) WITHOUT ROWID""",
)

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
    3: (
        "ALTER TABLE requests ADD COLUMN decider TEXT",
        "ALTER TABLE requests ADD COLUMN calibrated_as TEXT",
        "ALTER TABLE requests ADD COLUMN upstream_tokens INTEGER",
        "ALTER TABLE outcomes ADD COLUMN source TEXT NOT NULL DEFAULT 'feedback'",
        "CREATE TABLE deciders (key TEXT PRIMARY KEY, profile TEXT NOT NULL) WITHOUT ROWID",
        """CREATE TABLE watches (
            decider TEXT, question TEXT, suspended_at REAL NOT NULL, restored_at REAL NOT NULL, cause TEXT NOT NULL,
            evidence TEXT NOT NULL, PRIMARY KEY (decider, question)) WITHOUT ROWID""",
        *_QUEUE_OF_UNCOUNTED_REQUESTS,
        *_COUNTS,
    ),
    4: (
        # The settings with which the server built the state, if the request was an agent's step.
        "ALTER TABLE requests ADD COLUMN agent_state TEXT",
        "CREATE TABLE images (digest TEXT PRIMARY KEY, media_type TEXT NOT NULL, data BLOB NOT NULL)",
        "ALTER TABLE requests ADD COLUMN images TEXT",  # Its `ImageDigests`, if it has any.
        # Two boxes count as the same answer if they overlap enough, although they are not equal.
        "ALTER TABLE verdicts ADD COLUMN ours_near_theirs INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE verdicts ADD COLUMN ours_near_truth INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE verdicts ADD COLUMN theirs_near_truth INTEGER NOT NULL DEFAULT 0",
    ),
}
FORMAT_VERSION = max(MIGRATIONS)


def is_sqlite(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(16) == b"SQLite format 3\0"


def open_to_read(path: Path) -> sqlite3.Connection:
    """In a transaction, so that every query sees the same rows while a server goes on writing."""
    database = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
    database.execute("BEGIN")
    return database


def read_image(database: sqlite3.Connection, digest: str) -> ImageFile:
    found = database.execute("SELECT media_type, data FROM images WHERE digest = ?", (digest,)).fetchone()
    if not found:
        raise TurnoutError(f"The recording lacks the image {digest[:64]}, which one of its requests has.")
    return ImageFile(*found)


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
