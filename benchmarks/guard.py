"""How much foreign input is accepted on an easy task, and what the guard adds to a request's time."""

import argparse
import random
import string
import tempfile
import time
from pathlib import Path
from typing import Any

from labelled import label_of, sample
from timing import median_ms

from turnout.engine import Decider
from turnout.heads.calibration.guard import Guard, words_by_field
from turnout.heads.cases import Case
from turnout.heads.questions import as_text, parse
from turnout.training.calibrate import calibrate
from turnout.training.calibrating.guards import Guards
from turnout.training.cases.titles import Titles
from turnout.training.fitting.recipe import Recipe
from turnout.training.train import train

STOCK_MAX_ERROR = 0.3  # An untrained model cannot promise 5% even here, and would accept nothing at all.
WORDS_OF_INTENTS = {
    "cards": ("card_arrival", "card_delivery", "lost_or_stolen", "virtual_card", "spare_card", "physical_card", "pin"),
    "currency": ("exchange", "fiat"),
    "identity": ("identity", "personal_details", "age_limit", "terminate_account"),
}
QUESTIONS = {"team": {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(WORDS_OF_INTENTS)}}


def three_teams(data: Path, split: str, count: int) -> list[Case]:
    cases = []
    for case in sample(data, "banking77", split, 100_000):
        teams = [team for team, words in WORDS_OF_INTENTS.items() if any(w in str(label_of(case)) for w in words)]
        if len(teams) == 1:
            fields = {"id": case.id, "state": case.state, "questions": QUESTIONS, "labels": {"team": teams[0]}}
            cases.append(parse(Case, fields))
    return cases[:count]


def states_by_kind(data: Path) -> dict[str, list[Any]]:
    rng = random.Random(0)

    def letters() -> str:
        return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9)))

    trivia = sample(data, "strategyqa", "test", 200)
    return {
        "real": [case.state for case in three_teams(data, "test", 500)],
        "random letters": [" ".join(letters() for _ in range(rng.randint(1, 10))) for _ in range(200)],
        "trivia": [as_text(question.instructions) for case in trivia for question in case.questions.values()],
        "prose": [case.state for case in sample(data, "emobank", "test", 200)],
        "requests to tools": [as_text(case.state) for case in sample(data, "bfcl-tool-choice", "test", 200)],
    }


def show(title: str, verdicts: dict[str, list[bool]]) -> None:
    print(f"{title}:", ", ".join(f"{kind} {sum(each) / len(each):.1%}" for kind, each in verdicts.items()), flush=True)


def measure_decider(title: str, folder: Path, states: dict[str, list[Any]]) -> None:
    def accepts(state: Any) -> bool:
        started = time.perf_counter()
        answer = decider.decide(state, QUESTIONS)["answers"]["team"]
        times_ms.append(1e3 * (time.perf_counter() - started))
        return bool(answer["x_accept"])

    times_ms: list[float] = []
    with Decider(folder) as decider:
        show(title, {kind: list(map(accepts, each)) for kind, each in states.items()})
        cached_ms = median_ms(lambda: decider.decide(states["real"][0], QUESTIONS), 200)
        calibration = decider.default.calibrator.calibration
    if calibration and calibration.guards:
        request_ms = sorted(times_ms[: len(states["real"])])[len(states["real"]) // 2]
        guard_ms = guard_time_ms(calibration.guards[0], states["real"])
        print(f"  The guard takes {guard_ms:.3f} ms of a request's {request_ms:.1f} ms, or {cached_ms:.2f} if cached")


def guard_time_ms(guard: Guard, states: list[Any]) -> float:
    return median_ms(lambda: [guard.is_familiar(words_by_field(state)) for state in states], 5) / len(states)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--stock", help="also calibrate this untrained model, on 300 cases, and try a quarter as many")
    args = parser.parse_args()
    cases, states = three_teams(args.data, "train", 1500), states_by_kind(args.data)
    for count in (100, 300, 1500):
        fitted = Guards(cases[:count], Titles([])).of("team")
        assert fitted
        passed = {kind: [fitted.guard.is_familiar(words_by_field(s)) for s in each] for kind, each in states.items()}
        show(f"The guard alone, from {count} states", passed)
    assert fitted
    long_state = " ".join(states["real"][:200])
    print(f"  It takes {guard_time_ms(fitted.guard, [long_state] * 20):.2f} ms for {len(long_state.split())} words")
    with tempfile.TemporaryDirectory() as scratch:
        train(cases, Path(scratch, "trained"), Recipe())
        measure_decider("Trained", Path(scratch, "trained"), states)
        if args.stock:
            print(*calibrate(args.stock, cases[:300], Path(scratch, "stock"), STOCK_MAX_ERROR, overwrite=False))
            measure_decider("Stock", Path(scratch, "stock"), {kind: each[::4] for kind, each in states.items()})


if __name__ == "__main__":
    main()
