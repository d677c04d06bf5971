"""The temperatures that published deciders ship with, and which of them are applied."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

Kind = Literal["noul", "choice", "score"]

# Some makers ship a temperature such as 0.05, because a leaderboard rewards answers near 0 or 1. It changes no
# answer's winner, and makes every probability look certain.
LOWEST_APPLIED = 0.5


@dataclass(frozen=True)
class ShippedTemperature:
    applies_to: str  # For the warning, such as "noul".
    value: float
    fitted: float | None = None  # What its makers fitted to labels, where they have published that too.
    general: float = 1.0  # The checkpoint's temperature for questions that have none of their own.

    @property
    def is_too_low(self) -> bool:
        return self.value < LOWEST_APPLIED

    @property
    def replacement(self) -> float:
        return self.fitted or max(1.0, self.general)

    def under(self, rules: int) -> float:
        """The number to divide the logits by, under these `BaseRules`."""
        return self.replacement if self.is_too_low and rules >= 2 else self.value


def for_each_kind(
    own: Mapping[Kind, float] | None, general: float = 1.0, fitted: Mapping[Kind, float] | None = None
) -> dict[Kind, ShippedTemperature]:
    """Each kind of question has its `own` temperature, or else the `general` one."""
    own, fitted = own or {}, fitted or {}
    return {
        kind: ShippedTemperature(kind, own.get(kind, general), fitted.get(kind), general) for kind in get_args(Kind)
    }


def start_up_warning(model: str, temperatures: Iterable[ShippedTemperature], rules: int) -> str | None:
    too_low = [temperature for temperature in temperatures if temperature.is_too_low]
    if not too_low:
        return None
    shipped = ", ".join(f"{low.value:g} for {low.applies_to}" for low in too_low)
    problem = f"{model} ships a temperature that pushes its probabilities to 0 or 1: {shipped}."
    if rules < 2:
        return (
            f"{problem} A decider that Turnout 0.2 or earlier built on it keeps that temperature, so that its answers "
            f"stay the same. To be rid of it, run `turnout train` or `turnout calibrate` on {model} itself again."
        )
    used = ", ".join(
        f"{low.replacement:g} for {low.applies_to}" + (" (its makers' fitted value)" if low.fitted else "")
        for low in too_low
    )
    return f"{problem} Turnout uses {used} instead."
