"""Fitted temperatures and thresholds, and how they turn logits into an answer."""

import json
import logging
from collections import defaultdict
from hashlib import blake2b
from typing import Any, Literal

from pydantic import Field

from turnout.heads.answers import Floats, Outcome, answer
from turnout.heads.questions import Choice, Noul, Question, Schema, option_text

log = logging.getLogger(__name__)
MAX_LOGGED_REASONS = 100


class Part(Schema):
    """The fit for ordinary states, or for those after an error."""

    temperature: float = Field(gt=0)
    threshold: float | None  # None accepts nothing.
    labels: int

    def accepts(self, outcome: Outcome) -> bool:
        return self.threshold is not None and outcome.certainty(self.temperature) >= self.threshold


class QuestionFit(Schema):
    name: str
    key: str  # See `question_key`.
    options: frozenset[str] | None  # See `option_keys`. None for a noul whose criteria differed from case to case.
    ordinary: Part
    post_error: Part | None


class Calibration(Schema):
    format_version: Literal[1] = 1
    weights: str  # The checkpoint's digest.
    quantisation: str = "none"
    max_error: float
    temperatures: dict[str, float]  # By type, for questions with no fit of their own.
    questions: list[QuestionFit]


def question_key(question: Question) -> str:
    levels = None if isinstance(question, Choice | Noul) else question.criteria
    return _digest(json.dumps([question.type, question.instructions, levels]))


def option_keys(question: Question) -> frozenset[str]:
    if isinstance(question, Choice):
        return frozenset(option_text(name, text) for name, text in question.criteria.items())
    if isinstance(question, Noul):
        return frozenset([_digest(json.dumps(question.sides))])
    return frozenset()


def after_error(state: Any) -> bool | None:
    """None if the state does not say."""
    said = state.get("after_error") if isinstance(state, dict) else None
    return said if isinstance(said, bool) else None


class Calibrator:
    """Answers for one decider. Without a calibration, the answers are the head's own and have no `x_accept`."""

    def __init__(self, calibration: Calibration | None = None, weights: str = "", quantisation: str = "none") -> None:
        self.calibration = calibration
        self.names = {fit.name for fit in calibration.questions} if calibration else set()
        self._logged: set[str] = set()
        self._fits: dict[str, list[QuestionFit]] = defaultdict(list)
        fitted_to = calibration and (calibration.weights, calibration.quantisation)
        self.applies = fitted_to == (weights, quantisation)
        if calibration and self.applies:
            for fit in calibration.questions:
                self._fits[fit.key].append(fit)
        elif calibration:
            log.warning("The calibration was fitted to other weights or another quantisation, so nothing is accepted.")

    def answer(self, name: str, question: Question, state: Any, logits: Floats) -> dict[str, Any]:
        outcome = Outcome.of(question, logits)
        if self.calibration is None:
            return answer(question, outcome.probabilities(), outcome.none)
        temperature, accepted = 1.0, False
        if self.applies and (fit := self._find(name, question)):
            parts = _parts(fit, after_error(state))
            accepted = all(part.accepts(outcome) for part in parts)
            temperature = max(parts, key=lambda part: 2 if part.threshold is None else part.threshold).temperature
        elif self.applies:
            temperature = self.calibration.temperatures.get(question.type, 1.0)
        return answer(question, outcome.probabilities(temperature), outcome.none) | {"x_accept": accepted}

    def _find(self, name: str, question: Question) -> QuestionFit | None:
        if not (candidates := self._fits.get(question_key(question))):
            self._log_once(name, "no threshold was fitted for its type and instructions")
            return None
        # The name only settles which fit is meant when several would do.
        for fit in sorted(candidates, key=lambda fit: fit.name != name):
            too_many = isinstance(question, Choice) and len(question.criteria) > len(fit.options or ())
            if fit.options is None or (not too_many and option_keys(question) <= fit.options):
                return fit
        self._log_once(name, "it has options or criteria that its threshold was not fitted on")
        return None

    def _log_once(self, name: str, reason: str) -> None:
        # Only a name from the calibration is logged. Any other is a caller's text.
        message = (
            f"{f'The question {name[:80]!r}' if name in self.names else 'A question'} is never accepted: {reason}."
        )
        if message not in self._logged and len(self._logged) < MAX_LOGGED_REASONS:
            self._logged.add(message)
            log.warning(message)


def _parts(fit: QuestionFit, post_error: bool | None) -> list[Part]:
    """The parts that must all accept."""
    if post_error:
        return [fit.post_error or Part(temperature=fit.ordinary.temperature, threshold=None, labels=0)]
    return [fit.ordinary, fit.post_error] if post_error is None and fit.post_error else [fit.ordinary]


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=12).hexdigest()
