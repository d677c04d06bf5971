"""Three workloads, timed in this process. They show whether a machine is as quick as it should be, and fail nothing."""

import random
import time
from dataclasses import dataclass
from statistics import median

from turnout.engine import answering
from turnout.engine.checking.questions import PLAIN_CHOICES, PLAIN_QUESTIONS, SENTENCES, uncalibrated
from turnout.engine.loading import Served
from turnout.heads.errors import TooManyTokens
from turnout.heads.questions import Question, Request

SECONDS_EACH, MOST_ROUNDS = 2.0, 50


@dataclass(frozen=True)
class Workload:
    sentences: int
    questions: int
    requests_at_once: int = 1


WORKLOADS = (Workload(2, 1), Workload(40, 6), Workload(2, 1, requests_at_once=32))


def time_workloads(served: Served) -> list[str]:
    questions, rng = _questions_for(served), random.Random(0)
    if not questions:
        return ["not timed, since its folder holds none of the questions that it was trained on"]
    return [_time(uncalibrated(served), workload, questions[: workload.questions], rng) for workload in WORKLOADS]


def _questions_for(served: Served) -> list[Question]:
    """A trained match head takes only its own questions, and an untrained one only choices."""
    if served.checkpoint.head != "match":
        return [plain.question for plain in PLAIN_QUESTIONS[::2]]
    repertoire = served.calibrator.repertoire
    if repertoire is None:
        return [plain.question for plain in PLAIN_CHOICES]
    known_plain = [plain.question for plain in PLAIN_QUESTIONS if repertoire.knows(plain.question)]
    return [*served.known_questions().values(), *known_plain]


def _time(served: Served, workload: Workload, listed: list[Question], rng: random.Random) -> str:
    """Every state is new, so none comes from a cache."""
    questions = {str(number): question for number, question in enumerate(listed)}

    def new_request() -> Request:
        state = f"Note {rng.randrange(10**6)}. {' '.join(rng.choices(SENTENCES, k=workload.sentences))}"
        return Request(state=state, questions=questions)

    asked = "1 question" if len(questions) == 1 else f"{len(questions)} questions"
    seconds: list[float] = []
    while sum(seconds) < SECONDS_EACH and len(seconds) < MOST_ROUNDS:
        requests, started = [new_request() for _ in range(workload.requests_at_once)], time.perf_counter()
        try:
            decisions = [pending.result() for pending in [answering.submit(served, each) for each in requests]]
        except TooManyTokens:
            return f"{asked}: not timed, since the state is over the limit of tokens"
        seconds.append(time.perf_counter() - started)
    size = f"{asked}, {decisions[0].input_tokens:,} tokens"
    if workload.requests_at_once == 1:
        return f"{size}: {1000 * median(seconds):,.1f} ms"
    return f"{size}, {workload.requests_at_once} at once: {workload.requests_at_once / median(seconds):,.1f} a second"
