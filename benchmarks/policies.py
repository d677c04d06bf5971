"""Does `calibrate --policy` keep its promise? A simulated decider answers three questions, whose truth is known.

Each run calibrates on new cases. The true error of its thresholds is then counted on 100,000 more, apart from
Turnout's own code. The guard against unfamiliar states takes no part in that count, since the states say nothing.
"""

import argparse
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from turnout.heads.calibration.calibrator import Calibration, Calibrator, StateFacts
from turnout.heads.calibration.limits import Limits
from turnout.heads.cases import Case
from turnout.heads.questions import Choice, Floats, Noul, Question
from turnout.training.calibrate import write_calibration
from turnout.training.calibrating.guards import Guards
from turnout.training.cases.titles import Titles
from turnout.training.cases.truth import truths
from turnout.training.judging.policy import Policy
from turnout.training.judging.predictions import Prediction, prediction

MAX_ERROR = 0.05
QUESTIONS: dict[str, Question] = {
    "team": Choice(type="choice", instructions="Which team?", criteria=dict.fromkeys(["billing", "sales", "shipping"])),
    "refund": Noul(type="noul", instructions="Refund?"),
    "urgent": Noul(type="noul", instructions="Urgent?"),
}
Simulated = list[tuple[Case, dict[str, Floats]]]  # Each case, with the decider's logits by question.


def route(answers: Mapping[str, Any]) -> tuple[str, bool] | None:
    """`refund` matters only to billing."""
    if not all(answers[name]["x_accept"] for name in QUESTIONS):
        return None
    team = answers["team"]["choice"]
    queue = "refunds" if team == "billing" and answers["refund"]["noul"] > 0.5 else team
    return queue, answers["urgent"]["noul"] > 0.5


ROUTE = Policy("policies.py:route", route)


@dataclass(frozen=True)
class World:
    sharpness: float = 9.0
    group_size: int = 1  # A group's cases repeat one situation, so they are right or wrong together.
    blind_share: float = 0.0  # Of the situations: the truth is unrelated to the answers, however sure those are.

    def draw(self, count: int, rng: np.random.Generator) -> tuple[dict[str, Floats], dict[str, NDArray[np.int64]]]:
        """By question: the logits, which are twice too sure, and the indexes of the true outcomes."""
        is_blind = rng.random((count, 1)) < self.blind_share
        logits = {name: self.sharpness * rng.normal(size=(count, q.outcome_count)) for name, q in QUESTIONS.items()}
        labels = {name: (each * ~is_blind + rng.gumbel(size=each.shape)).argmax(1) for name, each in logits.items()}
        return {name: 2 * each for name, each in logits.items()}, labels

    def cases(self, count: int, seed: int, after_error: bool | None = None) -> Simulated:
        logits, labels = self.draw(count // self.group_size, np.random.default_rng(seed))
        made = []
        for number in range(count):
            group, text = number // self.group_size, f"my card was declined {seed} {number}"
            case = Case(
                id=number,
                state=text if after_error is None else {"text": text, "after_error": after_error},
                questions=QUESTIONS,
                labels={name: question.outcomes[labels[name][group]] for name, question in QUESTIONS.items()},
                group=f"{seed} {group}",
            )
            made.append((case, {name: each[group] for name, each in logits.items()}))
        return made


WORLDS = {
    "Independent cases": World(),
    "Groups of three that fail together": World(group_size=3),
    "3% of cases answered blindly": World(blind_share=0.03),
}


def answered(simulated: Simulated, calibrator: Calibrator) -> list[Prediction]:
    """As a server with this calibrator would answer."""
    predictions, titles = [], Titles([])
    for case, logits in simulated:
        state = StateFacts.of(case)
        answers = {name: calibrator.answer(name, each, state, logits[name]) for name, each in case.questions.items()}
        answers = calibrator.hold_together(case.questions, answers)
        predictions += [prediction(case, name, truth, answers[name], titles) for name, truth in truths(case).items()]
    return predictions


def calibrated(simulated: Simulated, policy: Policy = ROUTE) -> tuple[Calibration, str]:
    """The calibration as it is stored, and what the command would print."""
    guards, predictions = Guards([case for case, _ in simulated], Titles([])), answered(simulated, Calibrator())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _, findings = write_calibration("w", "none", predictions, [], guards, Limits(MAX_ERROR), folder, policy=policy)
        return Calibration.model_validate_json((folder / "calibration.json").read_text()), "\n".join(map(str, findings))


def true_figures(world: World, calibration: Calibration, count: int = 100_000) -> dict[str, tuple[float, float]]:
    """The share of cases acted on and the share of those actions that are wrong, under each kind of threshold."""
    logits, labels = world.draw(count, np.random.default_rng(2**32))

    def actions(outcomes: Mapping[str, NDArray[np.int64]]) -> NDArray[np.int64]:
        is_refund = (outcomes["team"] == 0) & (outcomes["refund"] == 1)
        return 2 * np.where(is_refund, 3, outcomes["team"]) + outcomes["urgent"]

    is_wrong = actions({name: each.argmax(1) for name, each in logits.items()}) != actions(labels)
    fits = {fit.name: fit.ordinary for fit in calibration.questions}
    certainty = {name: softmax(logits[name] / fit.temperature, axis=1).max(1) for name, fit in fits.items()}
    assert calibration.joint
    kinds = {
        "apart": {name: fit.threshold for name, fit in fits.items()},
        "joint": {each.name: each.threshold for each in calibration.joint.questions},
    }
    figures = {}
    for kind, thresholds in kinds.items():
        acts = np.all([certainty[name] >= (np.inf if at is None else at) for name, at in thresholds.items()], axis=0)
        figures[kind] = (float(acts.mean()), float(is_wrong[acts].mean()) if acts.any() else 0.0)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--cases", type=int, default=900)
    args = parser.parse_args()
    print(f"| Cases | Thresholds | Acts on | Wrong actions | Runs over {MAX_ERROR:.0%} |\n|---|---|---|---|---|")
    for title, world in WORLDS.items():
        runs = [true_figures(world, calibrated(world.cases(args.cases, seed))[0]) for seed in range(args.runs)]
        for kind in ("apart", "joint"):
            coverage, error = np.array([run[kind] for run in runs]).T
            print(
                f"| {title} | {kind} | {coverage.mean():.0%} | {np.average(error, weights=coverage + 1e-12):.1%} "
                f"| {(error > MAX_ERROR).sum()} of {args.runs} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
