"""Checks on the numbers in another server's answer, before it reaches a caller as good or becomes a label."""

from collections.abc import Sequence
from typing import Any

# Hosted APIs round to two decimals, so each number may be off by this much.
ROUNDING = 0.005 + 1e-6


class MalformedAnswer(ValueError):
    """Its message holds nothing of the request or the reply, so it is safe to log."""


def check_number(value: Any, what: str, most: int) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not 0 <= value <= most + 1e-6:
        raise MalformedAnswer(f"{what} is not a number from 0 to {most}")


def checked_probabilities(outcomes: Sequence[str], answer: dict[str, Any]) -> dict[str, float] | None:
    """Checks the answer's probabilities and its confidence, either of which a server may leave out."""
    shares = answer.get("probabilities")
    if shares is not None:
        _check_distribution(outcomes, shares)
    if answer.get("confidence") is not None:
        check_number(answer["confidence"], "a confidence", most=1)
    return shares


def is_likeliest(outcome: str, shares: dict[str, float]) -> bool:
    return outcome in shares and shares[outcome] >= max(shares.values()) - 2 * ROUNDING


def only_fields(answer: dict[str, Any], *fields: str) -> dict[str, Any]:
    return {field: answer[field] for field in fields if answer.get(field) is not None}


def _check_distribution(outcomes: Sequence[str], shares: Any) -> None:
    if not isinstance(shares, dict) or shares.keys() != set(outcomes):
        raise MalformedAnswer("the probabilities are not those of the question's options or levels")
    for share in shares.values():
        check_number(share, "a probability", most=1)
    least = sum(max(share - ROUNDING, 0) for share in shares.values())
    most = sum(share + ROUNDING for share in shares.values())
    if not least <= 1 <= most or not any(shares.values()):
        raise MalformedAnswer(f"the probabilities add up to {sum(shares.values()):.2f}")
