"""A model's accuracy and calibration on a seeded sample of each public test split, and what its answers cost."""

import argparse
import json
import random
import time
from pathlib import Path

from labelled import label_of, majority, sample

from turnout.engine import Decider
from turnout.heads.cases import Case
from turnout.training.judging.metrics import measure
from turnout.training.judging.predictions import Local, predict

SETS = ["banking77", "bfcl-tool-choice", "shell-guard", "strategyqa"]
SAME_LEVELS = {"type": "score", "instructions": "How urgent is it?", "criteria": ["urgent"] * 5}


def clinc_cases(path: Path, count: int) -> list[Case]:
    """A seeded sample of CLINC150's test split, as one choice among all its intents."""
    rows = json.loads(path.read_text(encoding="utf-8"))["test"]
    criteria = dict.fromkeys(intent for _, intent in rows)
    questions = {"intent": {"type": "choice", "instructions": "What does the user want?", "criteria": criteria}}
    random.Random(0).shuffle(rows)
    return [
        Case.model_validate({"id": str(number), "state": text, "questions": questions, "labels": {"intent": intent}})
        for number, (text, intent) in enumerate(rows[:count])
    ]


def print_row(decider: Decider, name: str, cases: list[Case]) -> None:
    """The cost leaves out the first case, which fills the caches."""
    first, _ = predict(Local(decider), cases[:1])
    tokens_before, cpu_s_before = decider.engine.statistics().tokens, time.process_time()
    others, _ = predict(Local(decider), cases[1:])
    tokens = (decider.engine.statistics().tokens - tokens_before) / len(others)
    cpu_s = (time.process_time() - cpu_s_before) / len(others)
    figures = measure(first + others)
    low, high = figures["accuracy_interval"]
    print(
        f"| {name} | {figures['labels']} | {figures['accuracy']:.3f} ({low:.2f} to {high:.2f}) | {majority(cases):.3f} "
        f"| {figures['ece']:.3f} | {tokens:.0f} | {cpu_s:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds SET/test.jsonl.gz for each set")
    parser.add_argument("--sets", nargs="*", default=SETS)
    parser.add_argument("--clinc", type=Path, help="data/data_full.json of clinc/oos-eval")
    parser.add_argument("--model")
    parser.add_argument("--list-encoder", default="auto")
    parser.add_argument("--cases", type=int, default=200)
    args = parser.parse_args()
    cases_by_set = {name: sample(args.data, name, "test", args.cases) for name in args.sets}
    if args.clinc:
        cases_by_set["CLINC150"] = clinc_cases(args.clinc, args.cases)
    with Decider(args.model, list_encoder=args.list_encoder) as decider:
        print("| Set | Cases | Accuracy | Majority | ECE | Tokens a case | CPU seconds a case |")
        print("|---" * 7 + "|")
        for name, cases in cases_by_set.items():
            answerable = [case for case in cases if label_of(case) is not None]
            title = name if len(answerable) == len(cases) else f"{name}, where an option is right"
            print_row(decider, title, answerable)
        answer = decider.decide("My card was stolen.", {"q": SAME_LEVELS})["answers"]["q"]
        print(f"Five identical levels: {list(answer['probabilities'].values())}")


if __name__ == "__main__":
    main()
