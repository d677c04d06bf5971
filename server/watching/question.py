"""The watch on one calibrated question of one decider."""

import time
from dataclasses import dataclass, field

from pydantic import BaseModel, Field

from turnout.server.profiles import Promise
from turnout.server.verdicts import Verdict
from turnout.server.watching.detector import Detector
from turnout.server.watching.drift import Windows
from turnout.server.watching.limits import UpstreamErrors


class Evidence(BaseModel):
    windows: Windows = Field(default_factory=Windows)
    detectors: dict[str, Detector] = Field(default_factory=dict)  # By the limit that each one tests.


@dataclass
class QuestionWatch:
    """A question is *suspended* from when audits show a promise of it to be broken until the operator restores it.

    Both are kept as times, so that replicas agree by taking the later of each.
    """

    evidence: Evidence = field(default_factory=Evidence)
    suspended_at: float = 0.0
    restored_at: float = 0.0
    cause: str = ""  # Of the last suspension, as a sentence.
    upstream_errors: UpstreamErrors = field(default_factory=UpstreamErrors)

    @property
    def is_suspended(self) -> bool:
        return self.suspended_at > self.restored_at

    def test(self, verdict: Verdict, promise: Promise, is_in_fair_sample: bool) -> None:
        """Weigh one answer that the upstream gave too.

        A limit on misses is about all requests, deferred ones included, so it takes only a fair sample of them.
        """
        after_error = "After an error, t" if promise.after_error else "T"
        if verdict.cleared:
            allowed = self.upstream_errors.allowed_disagreement(promise)
            cause = f"{after_error}he upstream disagreed with more than {allowed:.1%} of the accepted answers."
            self._observe(f"errors {promise.after_error}", not verdict.agree, allowed, cause)
        for miss in promise.misses:
            if is_in_fair_sample and verdict.theirs == miss.outcome:
                allowed = self.upstream_errors.allowed_misses(promise, miss)
                cause = (
                    f"{after_error}he decider accepted another answer for more than {allowed:.1%} of the requests "
                    f"that the upstream answered with {miss.outcome!r}."
                )
                is_missed = verdict.cleared and verdict.ours != miss.outcome
                self._observe(f"misses {promise.after_error} {miss.outcome}", is_missed, allowed, cause)

    def restore(self, at: float) -> None:
        """The tests start afresh."""
        self.restored_at = at
        self.evidence.detectors.clear()
        self.evidence.windows.audits = ""

    def _observe(self, limit_name: str, is_event: bool, allowed: float, cause: str) -> None:
        if self.is_suspended:
            return
        detector = self.evidence.detectors.setdefault(limit_name, Detector())
        detector.observe(is_event, allowed)
        if detector.is_alarmed:
            self.suspended_at, self.cause = max(time.time(), self.restored_at + 1e-3), cause
