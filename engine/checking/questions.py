"""A dozen plain questions. Each is asked of two states that have different answers."""

from dataclasses import dataclass, replace
from typing import Any

from turnout.engine import answering
from turnout.engine.loading import Served
from turnout.heads.calibration.calibrator import Calibrator
from turnout.heads.questions import Choice, Noul, Question, Request, Score

NAME = "question"


@dataclass(frozen=True)
class PlainQuestion:
    question: Question
    answers: dict[str, str]  # The right outcome for each of its two states.

    def requests(self) -> list[Request]:
        return [Request(state=state, questions={NAME: self.question}) for state in self.answers]


def _noul(instructions: str, yes: str, no: str) -> PlainQuestion:
    return PlainQuestion(Noul(type="noul", instructions=instructions), {yes: "true", no: "false"})


def _choice(instructions: str, options: list[str], answers: dict[str, str]) -> PlainQuestion:
    return PlainQuestion(Choice(type="choice", instructions=instructions, criteria=dict.fromkeys(options)), answers)


def _score(instructions: str, levels: list[Any], answers: dict[str, str]) -> PlainQuestion:
    return PlainQuestion(Score(type="score", instructions=instructions, criteria=levels), answers)


# Four of each type, so that a fault in one type is enough to fail. Options are not in the order of their outcomes.
PLAIN_QUESTIONS = [
    _noul("Is the customer happy?", "I love this kettle. Thank you!", "I hate this kettle. I am furious."),
    _noul("Did the payment succeed?", "The payment succeeded.", "The payment failed."),
    _noul("Has the parcel arrived?", "The parcel arrived this morning.", "The parcel has not arrived. It is lost."),
    _noul("Is it raining?", "It is raining heavily outside.", "It is dry and sunny, with no rain at all."),
    _choice(
        "Which animal is in the text?",
        ["horse", "dog", "cat"],
        {"The cat sleeps on the sofa.": "cat", "The horse runs across the field.": "horse"},
    ),
    _choice(
        "What colour is the car?", ["red", "blue", "green"], {"The car is red.": "red", "The car is green.": "green"}
    ),
    _choice(
        "Which city does Maria live in?",
        ["Tokyo", "Rome", "London", "Paris"],
        {"Maria lives in Tokyo.": "Tokyo", "Maria lives in Paris.": "Paris"},
    ),
    _choice(
        "On which day is the meeting?",
        ["Monday", "Friday"],
        {"The meeting is on Monday.": "Monday", "The meeting is on Friday.": "Friday"},
    ),
    _score(
        "How good was the meal?",
        ["bad", "average", "excellent"],
        {"The meal was excellent.": "2", "The meal was bad.": "0"},
    ),
    _score(
        "How large is the box?",
        ["small", "medium", "large"],
        {"The box is very large.": "2", "The box is very small.": "0"},
    ),
    _score(
        "How many children does she have?",
        ["none", "one", "two", "three"],
        {"She has three children.": "3", "She has no children.": "0"},
    ),
    _score(
        "How many stars did the guest give?",
        ["0 stars", "1 star", "2 stars", "3 stars"],
        {"The guest gave 3 stars.": "3", "The guest gave 1 star.": "1"},
    ),
]
PLAIN_CHOICES = [plain for plain in PLAIN_QUESTIONS if plain.question.has_options]
SENTENCES = [state for plain in PLAIN_QUESTIONS for state in plain.answers]


def uncalibrated(served: Served) -> Served:
    """It gives its head's own probabilities, and refuses no question as unknown."""
    return replace(served, calibrator=Calibrator())


def probabilities(served: Served, request: Request) -> dict[str, float]:
    """By outcome, for the request's one question."""
    decision = answering.submit(uncalibrated(served), request).result()
    return request.questions[NAME].shares_in(decision.answers[NAME])
