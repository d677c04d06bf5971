"""Running totals by the minute, the hour and the day, so that no view of the console reads the requests themselves."""

import sqlite3

MINUTE_S, HOUR_S, DAY_S = 60, 3600, 86_400
PERIODS = f"(SELECT {MINUTE_S} AS period_s UNION ALL SELECT {HOUR_S} UNION ALL SELECT {DAY_S})"
PERIOD_START = "CAST(time / period_s AS INTEGER) * period_s"

# Each column of a table of tallies, with what one row of `summaries` or `verdicts` adds to it.
REQUEST_TALLIES = {
    "requests": "1",
    "all_accepted": "all_accepted",
    "saved": "saved",
    "accepted_characters": "all_accepted * characters",
    "saved_characters": "saved * characters",
    "metered_characters": "(metered_tokens > 0) * characters",
    "metered_tokens": "metered_tokens",
}
QUESTION_TALLIES = {
    "asked": "1",
    "blocked_alone": "blocks_alone",
    "compared": "ours IS NOT NULL AND theirs IS NOT NULL",
    "disagreed": "coalesce(ours != theirs AND NOT ours_near_theirs, 0)",
    "fair_labels": "coalesce(label_source != 'picked', 0)",
    "wrong": "coalesce(label_source != 'picked', 0) AND ours IS NOT NULL AND ours IS NOT truth AND NOT ours_near_truth",
    "picked_labels": "label_source IS 'picked'",
}


def _statement(table: str, key: dict[str, str], tallies: dict[str, str], rows: str) -> str:
    sums = ", ".join(f":sign * sum({added})" for added in tallies.values())
    additions = ", ".join(f"{column} = {column} + excluded.{column}" for column in tallies)
    return f"""
        INSERT INTO {table} ({", ".join([*key, *tallies])})
        SELECT {", ".join(key.values())}, {sums} FROM {rows} CROSS JOIN {PERIODS}
        WHERE position IN (SELECT position FROM batch) GROUP BY {", ".join(key.values())}
        ON CONFLICT ({", ".join(key)}) DO UPDATE SET {additions}"""


STATEMENTS = (
    _statement(
        "request_tallies",
        {"decider": "decider", "period_s": "period_s", "start": PERIOD_START},
        REQUEST_TALLIES,
        rows="summaries",
    ),
    _statement(
        "question_tallies",
        {"topic": "topic", "period_s": "period_s", "start": PERIOD_START, "reason": "reason"},
        QUESTION_TALLIES,
        rows="summaries JOIN verdicts USING (position)",
    ),
)


def tally(database: sqlite3.Connection, sign: int) -> None:
    """Add the requests whose positions are in the temporary table `batch`, or with a sign of -1, take them out."""
    for statement in STATEMENTS:
        database.execute(statement, {"sign": sign})
