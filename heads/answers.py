"""What a head says of a question, and the answers to a whole request."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from turnout.heads.questions import Answer, Edges, Floats, Question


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
    edges: Edges | None = None  # A box's. Its logits are then of missing the true box, and of hitting it.
    is_foreign: bool = False  # Whether the head found the image unlike all that it learned from.

    @classmethod
    def of(cls, question: Question, logits: Floats, is_foreign: bool = False) -> "Outcome":
        logits, edges = question.split_logits(logits)
        if question.has_options and len(logits) > question.outcome_count:
            return cls(logits[:-1], float(softmax(logits)[-1]), is_foreign=is_foreign)
        return cls(logits, None, edges, is_foreign)

    def probabilities(self, temperature: float = 1.0) -> Floats:
        return softmax(self.logits / temperature)

    def certainty(self, temperature: float = 1.0) -> float:
        """The probability that the top answer is right, which is what thresholds are set on."""
        if self.edges:
            return float(self.probabilities(temperature)[-1])
        return float(self.probabilities(temperature).max()) * (1 - (self.none or 0))

    def answer(self, question: Question, temperature: float = 1.0) -> Answer:
        return question.answer(self.probabilities(temperature), self.none, self.edges)


def softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()
