"""How often a decider's accepted answers may be wrong: what `--max-error` and `--max-miss` set.

A stored calibration gives a question's limits by `calibration.limits.of(name)`, whichever release wrote it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

DEFAULT_MAX_ERROR = 0.05


@dataclass(frozen=True)
class QuestionLimits:
    max_error: float  # Of the accepted answers, the share that may be wrong.
    # By outcome: of the cases whose truth it is, the share that may be accepted with another answer.
    max_miss: Mapping[str, float] = field(default_factory=dict)

    def are_as_strict_as(self, other: "QuestionLimits") -> bool:
        misses_as_few = all(self.max_miss.get(outcome, 1.0) <= rate for outcome, rate in other.max_miss.items())
        return self.max_error <= other.max_error and misses_as_few


@dataclass(frozen=True)
class Limits:
    """Of all of a decider's questions. The keys are the questions' names, as its cases had them."""

    max_error: float = DEFAULT_MAX_ERROR  # For a question with no limit of its own.
    max_error_by_question: Mapping[str, float] = field(default_factory=dict)
    max_miss: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # By question, then by outcome.

    def of(self, name: str) -> QuestionLimits:
        return QuestionLimits(self.max_error_by_question.get(name, self.max_error), self.max_miss.get(name, {}))
