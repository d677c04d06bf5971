"""Reading a recording's tallies. No query here takes longer as the number of requests grows."""

import sqlite3
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from turnout.heads.calibration.calibrator import Reason
from turnout.server.profiles import Profile
from turnout.server.recording.counting import EARLIER
from turnout.server.recording.tallies import DAY_S, HOUR_S, MINUTE_S, QUESTION_TALLIES, REQUEST_TALLIES
from turnout.server.verdicts import CLEARED

PERIODS_S = {"minute": MINUTE_S, "hour": HOUR_S, "day": DAY_S}
CHART_POINTS = 120
MOST_UNCOUNTED_SHOWN = 100_000

REQUEST_SUMS = ", ".join(f"coalesce(sum({column}), 0)" for column in REQUEST_TALLIES)
QUESTION_SUMS = ", ".join(f"sum({column})" for column in QUESTION_TALLIES)


@dataclass
class QuestionTotals:
    """The counters have the keys of `QUESTION_TALLIES`."""

    every: Counter[str] = field(default_factory=Counter)
    cleared: Counter[str] = field(default_factory=Counter)  # Of the answers that cleared their threshold.
    asked_by_reason: Counter[str] = field(default_factory=Counter)

    def add(self, reason: str, sums: list[int]) -> None:
        counts = dict(zip(QUESTION_TALLIES, sums, strict=True))
        self.every.update(counts)
        if reason in CLEARED:
            self.cleared.update(counts)
        self.asked_by_reason += Counter({reason: counts["asked"]})  # It keeps no reason whose count is 0.


@dataclass(frozen=True)
class RecordedDecider:
    profile: Profile
    first_time: int  # To the minute.
    last_time: int


def recorded_deciders(database: sqlite3.Connection) -> list[RecordedDecider]:
    """The one that answered last comes first."""
    profiles = dict(database.execute("SELECT key, profile FROM deciders"))
    found = []
    for (key,) in database.execute("SELECT DISTINCT decider FROM topics").fetchall():
        profile = Profile.model_validate_json(profiles[key]) if key in profiles else _earlier_profile(key)
        if span := _time_span(database, key):
            found.append(RecordedDecider(profile, *span))
    return sorted(found, key=lambda decider: -decider.last_time)


def request_totals(database: sqlite3.Connection, decider: str) -> dict[str, int]:
    sums = database.execute(
        f"SELECT {REQUEST_SUMS} FROM request_tallies WHERE decider = ? AND period_s = {DAY_S}", (decider,)
    )
    return dict(zip(REQUEST_TALLIES, sums.fetchone(), strict=True))


def question_totals(database: sqlite3.Connection, decider: str) -> dict[str, QuestionTotals]:
    totals: dict[str, QuestionTotals] = {}
    for question, reason, *sums in database.execute(
        f"""SELECT question, reason, {QUESTION_SUMS} FROM topics CROSS JOIN question_tallies ON topic = id
            WHERE decider = ? AND period_s = {DAY_S} GROUP BY question, reason""",
        (decider,),
    ):
        totals.setdefault(question, QuestionTotals()).add(reason, sums)
    return {question: counts for question, counts in totals.items() if counts.every["asked"]}


def uncounted_and_lost(database: sqlite3.Connection) -> dict[str, Any]:
    [uncounted] = database.execute(f"SELECT count(*) FROM (SELECT 1 FROM uncounted LIMIT {MOST_UNCOUNTED_SHOWN})")
    return {"uncounted": uncounted[0], "lost": dict(database.execute("SELECT reason, count FROM lost"))}


def history(database: sqlite3.Connection, decider: str, question: str, period: str | None) -> dict[str, Any]:
    """The periods up to the decider's last request. By default, the shortest in which its whole time fits a chart."""
    first, last = _time_span(database, decider) or (0, 0)
    if period is None:
        period = next((name for name, length_s in PERIODS_S.items() if last - first < CHART_POINTS * length_s), "day")
    period_s = PERIODS_S[period]
    starts = range(first // period_s * period_s, last + 1, period_s)[-CHART_POINTS:]
    chosen = {"decider": decider, "question": question, "period_s": period_s, "since": starts[0]}
    in_chart = "decider = :decider AND period_s = :period_s AND start >= :since"

    requests = {
        start: counts
        for start, *counts in database.execute(
            f"SELECT start, requests, all_accepted, saved FROM request_tallies WHERE {in_chart}", chosen
        )
    }
    answers = {start: QuestionTotals() for start in starts}
    for start, reason, *sums in database.execute(
        f"""SELECT start, reason, {", ".join(QUESTION_TALLIES)} FROM topics CROSS JOIN question_tallies ON topic = id
            WHERE question = :question AND {in_chart}""",
        chosen,
    ):
        answers[start].add(reason, sums)
    points = [
        dict(zip(("requests", "all_accepted", "saved"), requests.get(start, (0, 0, 0)), strict=True))
        | {
            "start": start,
            "asked": totals.every["asked"],
            "cleared": totals.cleared["asked"],
            "unfamiliar": totals.asked_by_reason[Reason.UNFAMILIAR_STATE],
            "audited": totals.cleared["compared"],
            "disagreed": totals.cleared["disagreed"],
        }
        for start, totals in answers.items()
    ]
    return {"period": period, "points": points}


def _time_span(database: sqlite3.Connection, decider: str) -> tuple[int, int] | None:
    minutes = f"FROM request_tallies WHERE decider = :decider AND period_s = {MINUTE_S}"
    first, last = database.execute(
        f"SELECT (SELECT min(start) {minutes}), (SELECT max(start) {minutes})", {"decider": decider}
    ).fetchone()
    return None if first is None else (first, last)


def _earlier_profile(key: str) -> Profile:
    name = key.removeprefix(EARLIER) or "no local answer"
    description = f"{name}: recorded by an earlier Turnout, which told deciders apart only by name"
    return Profile(key=key, name=name, description=description, promises={})
