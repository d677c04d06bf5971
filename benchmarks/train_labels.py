"""Trains the `labels` head on a few banking77 intents that are easily confused, and tests it before and after."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from labelled import label_of, sample
from workloads import SMALL_MODEL

from turnout.engine import Decider
from turnout.heads.cases import Case
from turnout.heads.questions import parse
from turnout.training.fitting.recipe import Recipe
from turnout.training.judging.evaluate import evaluate
from turnout.training.judging.predictions import Local
from turnout.training.judging.report import as_lines
from turnout.training.train import train

OPTION_OF_INTENT = {
    "declined_transfer": "declined",
    "failed_transfer": "failed",
    "pending_transfer": "pending",
    "transfer_timing": "timing",
    "transfer_not_received_by_recipient": "not received",
    "balance_not_updated_after_bank_transfer": "balance not updated",
}
QUESTION = {
    "type": "choice",
    "instructions": "What about the transfer?",
    "criteria": dict.fromkeys(OPTION_OF_INTENT.values()),
}


def transfer_cases(data: Path, split: str) -> Sequence[Case]:
    """All of the split's cases with one of these intents, in a seeded order."""
    cases = []
    for case in sample(data, "banking77", split, 100_000):
        if option := OPTION_OF_INTENT.get(str(label_of(case))):
            asked = {"questions": {"problem": QUESTION}, "labels": {"problem": option}}
            cases.append(parse(Case, {"id": case.id, "state": case.state} | asked))
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="the folder to write the decider to")
    parser.add_argument("--base", default=SMALL_MODEL)
    parser.add_argument("--labels", type=int, default=400, help="how many, counting those that are held out")
    parser.add_argument("--tested", type=int, default=240, help="how many of the 240 test cases")
    parser.add_argument("--epochs", type=float)
    args = parser.parse_args()
    logging.getLogger("turnout").addHandler(logging.StreamHandler())
    logging.getLogger("turnout").setLevel(logging.INFO)

    cases = transfer_cases(args.data, "train")[: args.labels]
    test = transfer_cases(args.data, "test")[: args.tested]
    recipe = Recipe(base=args.base, head="labels", epochs=args.epochs)
    after = train(cases, args.output, recipe, test, overwrite=True)
    with Decider(args.base) as untrained:
        before = evaluate(Local(untrained), test)
    print(*as_lines([before, after]), sep="\n")


if __name__ == "__main__":
    main()
