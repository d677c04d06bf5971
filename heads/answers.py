"""From probabilities to the answers that callers read."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from turnout.heads.questions import Choice, Noul, Question

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Decision:
    """The answers to one request, by question name, as they go on the wire."""

    model: str
    answers: dict[str, dict[str, Any]]
    input_tokens: int

    def reply(self) -> dict[str, Any]:
        usage = {"input_tokens": self.input_tokens, "output_tokens": 0}
        return {"model": self.model, "answers": self.answers, "usage": usage}


@dataclass(frozen=True)
class Outcome:
    """What a head says of one question, before calibration."""

    logits: Floats
    none: float | None  # The probability that no option is right, if the head has one.

    @classmethod
    def of(cls, question: Question, logits: Floats) -> "Outcome":
        if isinstance(question, Choice) and len(logits) > len(question.criteria):
            return cls(logits[:-1], float(softmax(logits)[-1]))
        return cls(logits, None)

    def probabilities(self, temperature: float = 1.0) -> Floats:
        return softmax(self.logits / temperature)

    def certainty(self, temperature: float = 1.0) -> float:
        """The probability that the top answer is right, which is what thresholds are set on."""
        return float(self.probabilities(temperature).max()) * (1 - (self.none or 0))


def softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def answer(question: Question, probabilities: Floats, none: float | None = None) -> dict[str, Any]:
    """Every field is derived from the very numbers that are sent, which are not rounded."""
    if isinstance(question, Noul):
        return {"type": "noul", "noul": float(probabilities[1])}
    outcomes = question.outcomes
    count, top = len(outcomes), int(probabilities.argmax())
    by_outcome = dict(zip(outcomes, probabilities.tolist(), strict=True))
    if isinstance(question, Choice):
        confidence = (count * probabilities[top] - 1) / (count - 1) if count > 1 else 1
        return {
            "type": "choice",
            "choice": outcomes[top],
            "confidence": _clamp(confidence, 1),
            "probabilities": question.criteria | by_outcome,  # In the caller's order.
        } | ({} if none is None else {"x_none": none})
    levels = np.arange(count)
    uniform_spread = (count * count // 4) / count
    confidence = 1 - probabilities @ abs(levels - top) / uniform_spread if count > 1 else 1
    return {
        "type": "score",
        "score": _clamp(probabilities @ levels, count - 1),
        "confidence": _clamp(confidence, 1),
        "legend": dict(zip(outcomes, question.criteria, strict=True)),
        "probabilities": by_outcome,
    }


def shares_of(question: Question, answer: dict[str, Any]) -> dict[str, float]:
    """Any server's answer as a probability for each outcome. It raises a built-in error if it is no such answer."""
    if isinstance(question, Noul):
        given = {"false": 1 - answer["noul"], "true": answer["noul"]}
    elif "probabilities" in answer or answer["choice"] not in question.criteria:
        given = {outcome: answer["probabilities"][outcome] for outcome in question.outcomes}
    else:
        given = {outcome: float(outcome == answer["choice"]) for outcome in question.outcomes}
    if not (min(given.values()) >= 0 and 0 < (total := sum(given.values())) < math.inf):
        raise ValueError("the probabilities are not a distribution")
    return {outcome: share / total for outcome, share in given.items()}


def top_of(question: Question, answer: dict[str, Any]) -> str:
    if "choice" in answer:  # A server that rounds may show a tie where it had a winner.
        return answer["choice"]
    shares = shares_of(question, answer)
    return max(shares, key=shares.__getitem__)


def _clamp(value: Any, most: int) -> float:
    return float(min(max(value, 0), most))
