"""The watches in a recording, where they outlast a restart and reach the other replicas."""

import sqlite3
from typing import NamedTuple

from turnout.server.verdicts import CLEARED
from turnout.server.watching.limits import CheckedOpinion, UpstreamErrors

RECENT_OUTCOMES = 2000

SAVE = """
    INSERT INTO watches VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (decider, question) DO UPDATE SET
        cause = CASE WHEN excluded.suspended_at > suspended_at THEN excluded.cause ELSE cause END,
        evidence = CASE WHEN excluded.restored_at >= restored_at THEN excluded.evidence ELSE evidence END,
        suspended_at = max(suspended_at, excluded.suspended_at), restored_at = max(restored_at, excluded.restored_at)"""
RECENT_LABELS = f"""
    SELECT reason, theirs, theirs IS NOT truth AND NOT theirs_near_truth, chance, label_source
    FROM verdicts INDEXED BY verdicts_labelled
    WHERE topic = (SELECT id FROM topics WHERE decider = ? AND question = ?) AND label_source IS NOT NULL
    ORDER BY position DESC LIMIT {RECENT_OUTCOMES}"""


class WatchRow(NamedTuple):
    decider: str
    question: str
    suspended_at: float
    restored_at: float
    cause: str
    evidence: str  # JSON.


def read_watches(database: sqlite3.Connection) -> list[WatchRow]:
    return [WatchRow(*row) for row in database.execute("SELECT * FROM watches")]


def save_watches(database: sqlite3.Connection, rows: list[WatchRow]) -> None:
    for row in rows:  # Each is a transaction of one statement, so the file is never locked while Python runs.
        database.execute(SAVE, row)


def read_upstream_errors(database: sqlite3.Connection, decider: str, question: str) -> UpstreamErrors:
    """Picked labels are left out. They are mostly of disagreements, where the upstream is wrong far more often."""
    return UpstreamErrors.of(
        [
            CheckedOpinion(reason in CLEARED, theirs, is_wrong=bool(is_wrong), weight=1 / chance)
            for reason, theirs, is_wrong, chance, source in database.execute(RECENT_LABELS, (decider, question))
            if theirs is not None and source != "picked"
        ]
    )
