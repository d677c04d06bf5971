"""Whole episodes, from whatever the readers found."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby

from turnout.heads.errors import TurnoutError
from turnout.training.episodes.episode import Episode, ModelCall
from turnout.training.importing.assembling import traces
from turnout.training.importing.assembling.chains import Chains
from turnout.training.importing.assembling.results import match_results
from turnout.training.importing.readers.spans import Span
from turnout.training.importing.summary import Skips

SPANS_SCHEMA = """
CREATE TABLE spans (trace TEXT, span BLOB);
CREATE INDEX spans_by_trace ON spans (trace);
"""
SPANS_BY_TRACE = """
SELECT trace, span FROM (SELECT trace, min(rowid) AS first FROM spans GROUP BY trace ORDER BY first)
CROSS JOIN spans USING (trace)
"""


def whole_episodes(found: Iterable[Episode | ModelCall | Span], skips: Skips) -> Iterator[Episode]:
    """Spans and model calls wait until everything is read, since the rest of their run may be in any file."""
    try:
        # With no name, SQLite makes a temporary file that only this process can open, and that ends with it.
        with closing(sqlite3.connect("")) as database:
            for episode in _assembled(found, database, skips):
                match_results(episode, skips)
                yield episode
    except sqlite3.OperationalError as error:
        raise TurnoutError(
            f"Spans and model calls are sorted in a temporary file, and that failed: {error}. "
            "Set TMPDIR to a folder with room for twice the input."
        ) from None


def _assembled(
    found: Iterable[Episode | ModelCall | Span], database: sqlite3.Connection, skips: Skips
) -> Iterator[Episode]:
    database.executescript(SPANS_SCHEMA)
    chains = Chains(database, skips)
    for item in found:
        if isinstance(item, Episode):
            yield item
        elif isinstance(item, ModelCall):
            chains.add(item)
        else:
            database.execute("INSERT INTO spans VALUES (?, ?)", (item.trace, pickle.dumps(item)))
    for _, rows in groupby(database.execute(SPANS_BY_TRACE), key=lambda row: row[0]):
        for call in traces.model_calls((pickle.loads(span) for _, span in rows), skips):
            chains.add(call)
    yield from chains.episodes()
