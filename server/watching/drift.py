"""One question's recent traffic, beside the first that its decider saw. Drift is a warning, and changes no answer."""

import math
from dataclasses import dataclass
from enum import StrEnum

from pydantic import BaseModel

from turnout.heads.calibration.calibrator import Reason
from turnout.server.verdicts import Verdict

WINDOW_ANSWERS = 300
WINDOW_AUDITS = 100
MIN_ANSWERS, MIN_AUDITS = 100, 20
# The windows are compared after every answer, so a change must be far beyond chance, and large enough to matter.
STANDARD_ERRORS = 4.0
MIN_CHANGE = 0.10
MOST_UNFAMILIAR = 0.10  # A guard is fitted to refuse about 6% of the traffic that it knows.

# A window is a string with one of these for each answer or audit, oldest first.
CLEARED, UNFAMILIAR, OTHER = "c", "u", "."
DISAGREED, AGREED = "x", "."


class Sign(StrEnum):
    """These are labels of a metric."""

    UNFAMILIAR_STATES = "unfamiliar_states"
    ACCEPT_RATE = "accept_rate"
    AUDITS = "audits"


@dataclass(frozen=True)
class Share:
    count: int
    total: int

    @property
    def rate(self) -> float:
        return self.count / self.total if self.total else 0.0

    def exceeds(self, limit: float, standard_errors: float) -> bool:
        return self.total > 0 and self.rate - limit > standard_errors * math.sqrt(limit * (1 - limit) / self.total)

    def is_far_above(self, other: "Share") -> bool:
        if min(self.total, other.total) < MIN_ANSWERS:
            return False
        pooled = (self.count + other.count) / (self.total + other.total)
        standard_error = math.sqrt(pooled * (1 - pooled) * (1 / self.total + 1 / other.total))
        return self.rate - other.rate > max(MIN_CHANGE, STANDARD_ERRORS * standard_error)


@dataclass(frozen=True)
class Drift:
    accepted: Share
    unfamiliar: Share
    disagreed: Share  # Of the audits.
    accepted_at_first: Share | None  # None while the first answers are still the recent ones.
    unfamiliar_at_first: Share | None
    signs: list[Sign]


class Windows(BaseModel):
    first: str = ""
    later: str = ""  # The last of those that came after the first.
    audits: str = ""

    def add(self, verdict: Verdict) -> None:
        mark = CLEARED if verdict.cleared else UNFAMILIAR if verdict.reason == Reason.UNFAMILIAR_STATE else OTHER
        if len(self.first) < WINDOW_ANSWERS:
            self.first += mark
        else:
            self.later = (self.later + mark)[-WINDOW_ANSWERS:]
        if verdict.cleared and verdict.theirs is not None:
            self.audits = (self.audits + (AGREED if verdict.agree else DISAGREED))[-WINDOW_AUDITS:]

    def drift(self, allowed_disagreement: float) -> Drift:
        has_moved_on = len(self.later) >= MIN_ANSWERS
        recent = self.later if has_moved_on else (self.first + self.later)[-WINDOW_ANSWERS:]
        accepted, unfamiliar = _share(recent, CLEARED), _share(recent, UNFAMILIAR)
        accepted_at_first = _share(self.first, CLEARED) if has_moved_on else None
        unfamiliar_at_first = _share(self.first, UNFAMILIAR) if has_moved_on else None
        disagreed = _share(self.audits, DISAGREED)

        signs = []
        # The second test is for traffic that was strange from the start.
        has_risen = unfamiliar_at_first and unfamiliar.is_far_above(unfamiliar_at_first)
        if has_risen or (unfamiliar.total >= MIN_ANSWERS and unfamiliar.exceeds(MOST_UNFAMILIAR, STANDARD_ERRORS)):
            signs.append(Sign.UNFAMILIAR_STATES)
        if accepted_at_first and accepted_at_first.is_far_above(accepted):
            signs.append(Sign.ACCEPT_RATE)
        if disagreed.total >= MIN_AUDITS and disagreed.exceeds(allowed_disagreement, standard_errors=3):
            signs.append(Sign.AUDITS)
        return Drift(accepted, unfamiliar, disagreed, accepted_at_first, unfamiliar_at_first, signs)


def _share(window: str, mark: str) -> Share:
    return Share(window.count(mark), len(window))
