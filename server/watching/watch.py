"""The watches on all of a server's questions. They live in memory, so that no disk can keep one from acting."""

import copy
import logging
import random
import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from turnout.heads.calibration.calibrator import Reason, after_error
from turnout.heads.masking.requests import mask_request
from turnout.heads.recording import open_to_read
from turnout.server.exchange import Exchange
from turnout.server.profiles import ProfiledDecider, Promise
from turnout.server.recording.periodic import PeriodicWork
from turnout.server.verdicts import Verdict, verdicts_of
from turnout.server.watching.question import Evidence, QuestionWatch
from turnout.server.watching.stored import WatchRow, read_upstream_errors, read_watches, save_watches

log = logging.getLogger(__name__)

SYNC_S = 1.0
REFRESH_UPSTREAM_ERRORS_S = 10.0
SUSPENDED = {"x_accept": False, "x_reason": Reason.PROMISE_BROKEN.value}

Key = tuple[str, str]  # A decider's key, and the name that a question was calibrated under.


class Watch:
    """Safe to share between threads. Without a recording, it starts afresh with the server."""

    def __init__(self, recording: Path | None) -> None:
        self._lock = threading.Lock()  # Guards the three fields below, and each watch.
        self._watches: dict[Key, QuestionWatch] = {}
        self._unsaved: set[Key] = set()
        self._suspended: frozenset[Key] = frozenset()
        self._deciders_seen: set[str] = set()
        self._refresh_due = 0.0
        self._syncing: PeriodicWork | None = None
        if recording:
            with closing(open_to_read(recording)) as database:  # Before the first request is answered.
                self._merge(read_watches(database))
                self._refresh_upstream_errors(database, list(self._watches))
            self._syncing = PeriodicWork(
                recording, self._sync, "turnout-watch", "Suspensions are not being saved, so a restart may undo one"
            )

    def hold_back_suspended(self, exchange: Exchange) -> None:
        """Take `x_accept` from the answers to suspended questions."""
        if not (self._suspended and exchange.decider and exchange.decision):
            return
        answers = dict(exchange.decision.answers)
        for name, answer in answers.items():
            covering = answer.get("x_accept") and _promise_for(exchange, exchange.decider, name)
            if covering and (exchange.decider.profile.key, covering[0]) in self._suspended:
                answers[name] = answer | SUSPENDED
        exchange.decision = replace(exchange.decision, answers=answers)

    def observe(self, exchange: Exchange, audit_share: float = 1.0) -> None:
        """Once a request has all its answers. `audit_share` is an accepted one's chance of an audit."""
        decider = exchange.decider
        if not (decider and decider.profile.promises and exchange.call and exchange.decision):
            return
        questions = exchange.call.request.questions
        calibrated_as = decider.calibrated_names(questions)
        for name, verdict in verdicts_of(questions, exchange.decision.answers, exchange.opinions).items():
            if verdict.ours is None:
                continue
            covering = _promise_for(exchange, decider, name) if verdict.theirs is not None else None
            question, promise = covering or (calibrated_as.get(name, name), None)
            if question in decider.profile.promises:
                # Every deferred answer has an opinion, so these are thinned out to the audits' rate.
                was_drawn = exchange.decision.answers[name].get("x_accept") or random.random() < audit_share
                self._observe((decider.profile.key, question), verdict, promise, was_drawn)

    def snapshot(self, decider: str, question: str) -> QuestionWatch:
        with self._lock:
            return copy.deepcopy(self._watches.get((decider, question)) or QuestionWatch())

    def restore(self, decider: str, question: str) -> bool:
        """False if the question was not suspended."""
        key = (decider, question)
        with self._lock:
            if key not in self._suspended:
                return False
            watch = self._watches[key]
            watch.restore(max(time.time(), watch.suspended_at))
            self._suspended -= {key}
            self._unsaved.add(key)
        log.warning("The operator restored the question %r, so it is answered here again.", question[:80])
        self._save_soon()
        return True

    def close(self) -> None:
        if self._syncing:
            self._syncing.close()

    def _observe(self, key: Key, verdict: Verdict, promise: Promise | None, is_in_fair_sample: bool) -> None:
        with self._lock:
            if key not in self._watches:
                self._watches[key] = QuestionWatch()
            watch = self._watches[key]
            watch.evidence.windows.add(verdict)
            if promise and not promise.joint:
                watch.test(verdict, promise, is_in_fair_sample)
            self._unsaved.add(key)
            if not watch.is_suspended or key in self._suspended:
                return
            self._suspended |= {key}
        log.warning(
            "The promise for the question %r is broken. %s In fallback mode it now goes to the upstream, until it is "
            "calibrated again or restored in the console.",
            key[1][:80],
            watch.cause,
        )
        self._save_soon()

    def _save_soon(self) -> None:
        if self._syncing:
            self._syncing.wake()

    def _sync(self, database: sqlite3.Connection) -> float:
        with self._lock:
            keys, self._unsaved = self._unsaved, set()
            rows = [_as_row(key, self._watches[key]) for key in keys]
        try:
            save_watches(database, rows)
        except sqlite3.Error:
            with self._lock:
                self._unsaved |= keys
            raise
        self._merge(read_watches(database))
        self._deciders_seen |= {decider for decider, _ in keys}
        if time.monotonic() > self._refresh_due:
            self._refresh_due = time.monotonic() + REFRESH_UPSTREAM_ERRORS_S
            with self._lock:
                in_use = [key for key in self._watches if key[0] in self._deciders_seen]
            self._refresh_upstream_errors(database, in_use)
        return SYNC_S

    def _merge(self, rows: list[WatchRow]) -> None:
        """Replicas share suspensions and restorations. Each goes on testing its own audits."""
        with self._lock:
            for row in rows:
                key = (row.decider, row.question)
                if key not in self._watches:
                    evidence = Evidence.model_validate_json(row.evidence)
                    self._watches[key] = QuestionWatch(evidence, row.suspended_at, row.restored_at, row.cause)
                watch = self._watches[key]
                if row.suspended_at > watch.suspended_at:
                    watch.suspended_at, watch.cause = row.suspended_at, row.cause
                if row.restored_at > watch.restored_at:
                    watch.restore(row.restored_at)
            self._suspended = frozenset(key for key, watch in self._watches.items() if watch.is_suspended)

    def _refresh_upstream_errors(self, database: sqlite3.Connection, keys: list[Key]) -> None:
        for key in keys:
            errors = read_upstream_errors(database, *key)
            with self._lock:
                self._watches[key].upstream_errors = errors


def _promise_for(exchange: Exchange, decider: ProfiledDecider, name: str) -> tuple[str, Promise] | None:
    request = exchange.parse().request.with_numbered_references()
    said = after_error(request.state)
    covering = decider.promise_for(name, request.questions[name], said)
    if covering is None and exchange.decision and exchange.decision.answers[name].get("x_accept"):
        # So it was accepted under its masked wording, which is the one that the decider's cases had.
        masked = mask_request(request.model_copy(update={"state": ""}))
        masked_name = masked.question_names()[name]
        covering = decider.promise_for(masked_name, masked.request.questions[masked_name], said)
    return covering


def _as_row(key: Key, watch: QuestionWatch) -> WatchRow:
    return WatchRow(*key, watch.suspended_at, watch.restored_at, watch.cause, watch.evidence.model_dump_json())
