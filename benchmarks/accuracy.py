"""A model's accuracy on a seeded sample of each public test split, beside always giving the commonest label."""

import argparse
from pathlib import Path

from labelled import accuracy, label_of, majority, sample

from turnout.engine import Decider

SETS = ["banking77", "bfcl-tool-choice", "shell-guard", "strategyqa"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds SET/test.jsonl.gz for each set")
    parser.add_argument("--model")
    parser.add_argument("--cases", type=int, default=200)
    args = parser.parse_args()
    with Decider(args.model) as decider:
        print("| Set | Cases | Accuracy | Majority |\n|---|---|---|---|")
        for name in SETS:
            cases = sample(args.data, name, "test", args.cases)
            replies = decider.decide_many(case.model_dump() for case in cases)
            answers = [answer for reply in replies for answer in reply["answers"].values()]
            print(f"| {name} | {len(cases)} | {accuracy(cases, answers):.3f} | {majority(cases):.3f} |", flush=True)
            answerable = [pair for pair in zip(cases, answers, strict=True) if label_of(pair[0]) is not None]
            if len(answerable) < len(cases):
                cases, answers = map(list, zip(*answerable, strict=True))
                title = f"{name}, where an option is right"
                print(f"| {title} | {len(cases)} | {accuracy(cases, answers):.3f} | {majority(cases):.3f} |")


if __name__ == "__main__":
    main()
