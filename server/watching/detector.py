"""A test that a rate has risen above its limit, which stays valid when it is looked at after every observation.

It is the Shiryaev-Roberts procedure, mixed over a few sizes of rise: an e-detector. For each moment at which the rise
may have begun, it has the likelihood ratio of what came since, and it keeps their sum. While the rate is within its
limit, that sum grows by at most 1 an observation on average. So a false alarm takes on average at least `ALARM_LEVEL`
observations, even if the limit changes from one to the next. Good behaviour earns no credit against a later rise.
"""

from pydantic import BaseModel, Field

ALARM_LEVEL = 100_000
ODDS_RATIOS = (1.5, 3.0, 8.0)  # The rises that it looks for, as multiples of the odds at the limit.


class Detector(BaseModel):
    sums: list[float] = Field(default_factory=lambda: [0.0] * len(ODDS_RATIOS))

    def observe(self, is_event: bool, limit: float) -> None:
        self.sums = [
            (total + 1) * (ratio if is_event else 1) / (1 - limit + limit * ratio)
            for total, ratio in zip(self.sums, ODDS_RATIOS, strict=True)
        ]

    @property
    def is_alarmed(self) -> bool:
        return sum(self.sums) / len(self.sums) >= ALARM_LEVEL
