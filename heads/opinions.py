"""Checking another server's answer, before it reaches a caller as good or becomes a label."""

from typing import Any

from turnout.heads.questions import Choice, Noul, Question, Score

# Hosted APIs round to two decimals, so each number may be off by this much.
ROUNDING = 0.005 + 1e-6


class MalformedAnswer(ValueError):
    """Its message holds nothing of the request or the reply, so it is safe to log."""


def read_opinion(question: Question, answer: dict[str, Any]) -> dict[str, Any] | None:
    """The fields of an answer that say what the server thinks, and no others, since those may repeat the request.

    None is a sound answer that gives no label: a refusal, or a score without probabilities.
    """
    if answer.get("type") == "refusal":
        return None
    if answer.get("type") != question.type:
        raise MalformedAnswer(f"the answer to a {question.type} question is of another type")
    if isinstance(question, Noul):
        _check_number(answer.get("noul"), "a probability", most=1)
        return {"type": "noul", "noul": answer["noul"]}
    shares = answer.get("probabilities")
    if shares is not None:
        _check_distribution(question, shares)
    if answer.get("confidence") is not None:
        _check_number(answer["confidence"], "a confidence", most=1)
    if isinstance(question, Choice):
        _check_choice(question, answer.get("choice"), shares)
    else:
        _check_score(question, answer.get("score"), shares)
        if shares is None:
            return None
    kept = ("type", question.type, "confidence", "probabilities")  # A choice is in `choice`, and a score in `score`.
    return {field: answer[field] for field in kept if answer.get(field) is not None}


def _check_number(value: Any, what: str, most: int) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not is_number or not 0 <= value <= most + 1e-6:
        raise MalformedAnswer(f"{what} is not a number from 0 to {most}")


def _check_distribution(question: Question, shares: Any) -> None:
    if not isinstance(shares, dict) or shares.keys() != set(question.outcomes):
        raise MalformedAnswer("the probabilities are not those of the question's options or levels")
    for share in shares.values():
        _check_number(share, "a probability", most=1)
    least = sum(max(share - ROUNDING, 0) for share in shares.values())
    most = sum(share + ROUNDING for share in shares.values())
    if not least <= 1 <= most or not any(shares.values()):
        raise MalformedAnswer(f"the probabilities add up to {sum(shares.values()):.2f}")


def _is_likeliest(outcome: str, shares: dict[str, float]) -> bool:
    return outcome in shares and shares[outcome] >= max(shares.values()) - 2 * ROUNDING


def _check_choice(question: Choice, choice: Any, shares: dict[str, float] | None) -> None:
    if not isinstance(choice, str) or choice not in question.criteria:
        raise MalformedAnswer("the choice is not one of the options")
    if shares and not _is_likeliest(choice, shares):
        raise MalformedAnswer("the choice is not the option with the highest probability")


def _check_score(question: Score, score: Any, shares: dict[str, float] | None) -> None:
    levels = range(len(question.criteria))
    _check_number(score, "a score", most=levels[-1])
    if shares:
        # Most servers give the expected level, and some the likeliest.
        expected = sum(level * shares[str(level)] for level in levels)
        is_expected = abs(score - expected) <= ROUNDING * (1 + sum(levels))
        if not is_expected and not _is_likeliest(f"{score:g}", shares):
            raise MalformedAnswer("the score does not follow from the probabilities")
