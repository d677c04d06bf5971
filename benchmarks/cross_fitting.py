"""Does a threshold that was set on cross-fitted answers hold for the head that learned from every label?

Each run draws some cases from a large pool, fits and calibrates as `turnout train` does, and measures the whole head's
accepted answers on the rest of the pool. At 95% confidence, at most one run in twenty may break the promise.
"""

import argparse
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from turnout.heads.answers import Outcome
from turnout.heads.calibration.calibrator import Calibrator, StateFacts
from turnout.heads.cases import Case
from turnout.heads.formats.match import MatchFormat
from turnout.training.calibrating.cross_fitted import cross_fitted_predictions
from turnout.training.calibrating.fits import fit
from turnout.training.cases.titles import Titles
from turnout.training.cases.truth import read_labelled, truths
from turnout.training.matching.bases import SMALL
from turnout.training.matching.encoding import Encoder, load_encoder
from turnout.training.matching.question_fit import fit_question, fit_words
from turnout.training.matching.rows import deal_folds, rows_by_key, rows_of
from turnout.training.run import whole_model

MAX_ERROR = 0.05
INTENTS = 16  # The first in the alphabet. Half of them are about cards, and are easily confused.


@dataclass(frozen=True)
class Result:
    accepted: float  # The share of the other cases.
    error: float  # Among those. Zero if there are none.


def one_run(cases: Sequence[Case], others: Sequence[Case], encoder: Encoder, max_error: float) -> Result:
    """The cases ask one choice."""
    [(key, rows)] = rows_by_key(rows_of(cases, deal_folds(cases, 0))).items()
    fitted = fit_question(fit_words(key, rows, 0), encoder, 0)
    outcomes = {(id(rows[number].case), rows[number].name): outcome for number, outcome in fitted.outcomes.items()}
    calibration, _ = fit(cross_fitted_predictions(cases, outcomes, Titles(cases)), max_error, "weights")
    calibrator, format = Calibrator(calibration, "weights"), MatchFormat(encoder.texts, [fitted.head])

    readouts = [next(format.render(case)) for case in others]
    listed = readouts[0].options
    assert listed is not None
    reads = encoder.read([*listed.segments, *(segment for readout in readouts for segment in readout.segments)])
    options = format.encode_options(torch.cat([reads[segment] for segment in listed.segments]))
    wrong = []
    for case, readout in zip(others, readouts, strict=True):
        [(name, truth)] = truths(case).items()
        logits = format.logits(readout, [reads[segment] for segment in readout.segments], options)
        outcome = Outcome.of(readout.question, logits.double().numpy())
        if calibrator.judge(name, readout.question, StateFacts(case.state), outcome)[1] is None:
            wrong.append(readout.question.outcomes[int(outcome.logits.argmax())] != truth.label)
    return Result(len(wrong) / len(others), float(np.mean(wrong)) if wrong else 0.0)


def pool(data: Path, changed_share: float) -> list[Case]:
    """Some of banking77's training cases, with this share of the labels drawn at random."""
    cases, rng = read_labelled([data / "banking77/train.jsonl.gz"]), random.Random(0)
    question = cases[0].questions["intent"]
    intents = question.outcomes[:INTENTS]
    questions = {"intent": question.model_copy(update={"criteria": dict.fromkeys(intents)})}
    pooled = []
    for case in cases:
        if case.labels["intent"] in intents:
            label = rng.choice(intents) if rng.random() < changed_share else case.labels["intent"]
            pooled.append(case.model_copy(update={"questions": questions, "labels": {"intent": label}}))
    return pooled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=40)
    args = parser.parse_args()
    encoder = load_encoder(whole_model(SMALL.name), torch.device("cpu"), torch.float32)
    print("| Labels | Random labels | Runs with a threshold | Accepted | Their error | Promises broken |")
    for count, changed_share in ((150, 0.0), (300, 0.0), (300, 0.03), (600, 0.03)):
        cases, results = pool(args.data, changed_share), []
        for seed in range(args.runs):
            shuffled = random.Random(seed).sample(cases, len(cases))
            results.append(one_run(shuffled[:count], shuffled[count:], encoder, MAX_ERROR))
        promised = [result for result in results if result.accepted] or [Result(0, 0)]
        print(
            f"| {count} | {changed_share:.0%} | {sum(result.accepted > 0 for result in results)} of {args.runs} "
            f"| {np.mean([result.accepted for result in promised]):.0%} "
            f"| {np.mean([result.error for result in promised]):.1%} "
            f"| {sum(result.error > MAX_ERROR for result in results)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
