"""How often audits may disagree with us before a promise counts as broken.

An audit is the upstream's opinion. It tests a promise about opinions directly. Where the promise is about true
outcomes, a disagreement may be the upstream's mistake, so the limit is widened by how often the upstream is wrong.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from turnout.heads.calibration.calibrator import Judge
from turnout.server.profiles import MissLimit, Promise

MIN_OUTCOMES = 20  # With fewer, the upstream is taken to be wrong as often as the promise lets us be.
HIGHEST_LIMIT = 0.99


@dataclass(frozen=True)
class CheckedOpinion:
    """An answer of the upstream's whose true outcome is known."""

    cleared: bool  # Whether our own answer cleared its threshold.
    theirs: str
    is_wrong: bool
    weight: float  # One over the chance that the upstream was asked.


@dataclass(frozen=True)
class UpstreamErrors:
    """The upstream's error rates on one question, as far as true outcomes show them."""

    among_cleared: float = 0.0
    by_answer: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, checked: Sequence[CheckedOpinion]) -> "UpstreamErrors":
        by_answer: dict[str, list[CheckedOpinion]] = {}
        for opinion in checked:
            by_answer.setdefault(opinion.theirs, []).append(opinion)
        return cls(
            among_cleared=_error_rate([opinion for opinion in checked if opinion.cleared]),
            by_answer={answer: _error_rate(opinions) for answer, opinions in by_answer.items()},
        )

    def allowed_disagreement(self, promise: Promise) -> float:
        """Among the answers that clear their threshold."""
        return _widened(promise.max_error, promise.judged_by, max(promise.max_error, self.among_cleared))

    def allowed_in_all(self, promises: Iterable[Promise]) -> float:
        """For answers that are counted together, whichever of a question's thresholds they cleared."""
        return max(map(self.allowed_disagreement, promises))

    def allowed_misses(self, promise: Promise, miss: MissLimit) -> float:
        """Among the requests that the upstream answers with this outcome."""
        return _widened(miss.max_miss, miss.judged_by, max(promise.max_error, self.by_answer.get(miss.outcome, 0.0)))


def _widened(limit: float, judged_by: Judge, upstream_error: float) -> float:
    return limit if judged_by == "opinions" else min(limit + upstream_error, HIGHEST_LIMIT)


def _error_rate(opinions: Sequence[CheckedOpinion]) -> float:
    if len(opinions) < MIN_OUTCOMES:
        return 0.0
    return sum(opinion.weight for opinion in opinions if opinion.is_wrong) / sum(opinion.weight for opinion in opinions)
