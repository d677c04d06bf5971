"""Compares wordings of the lettered `labels` prompt on training splits: accuracy, and tokens for each case."""

import argparse
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from labelled import accuracy, label_of, sample

from turnout.engine import Decider
from turnout.heads.cases import Case
from turnout.heads.formats.labels import LabelsFormat
from turnout.heads.formats.wording import Wording

BRACKETS = {"option": "\n({label}) {text}", "reply": "("}
TRIALS: dict[str, dict[str, dict[str, Any]]] = {
    "banking77": {"default": {}, "`(A) option`": BRACKETS, "state first": {"list_first_options": None}},
    "banking77, 10 options": {"default": {}, "`(A) option`": BRACKETS},
}


def with_ten_options(case: Case) -> Case:
    ((name, question),) = case.questions.items()
    wrong = [option for option in question.outcomes if option != label_of(case)]
    options = dict.fromkeys([label_of(case), *random.Random(case.id).sample(wrong, 9)])
    return case.model_copy(update={"questions": {name: question.model_copy(update={"criteria": options})}})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model")
    parser.add_argument("--cases", type=int, default=80)
    args = parser.parse_args()
    with Decider(args.model) as decider:
        stock = decider.default
        assert isinstance(stock.format, LabelsFormat)
        for task, wordings in TRIALS.items():
            cases = sample(args.data, task.split(",")[0], "train", args.cases)
            cases = [with_ten_options(case) for case in cases] if "10 options" in task else cases
            for title, changes in wordings.items():
                tried = LabelsFormat(stock.format.vocabulary, decider.engine.output_rows, Wording(**changes))
                decider.default, before = replace(stock, format=tried), decider.engine.statistics().tokens
                replies = decider.decide_many(case.model_dump() for case in cases)
                score = accuracy(cases, (answer for reply in replies for answer in reply["answers"].values()))
                tokens = (decider.engine.statistics().tokens - before) / len(cases)
                print(f"| {task} | {title} | {score:.2f} | {tokens:.0f} |", flush=True)


if __name__ == "__main__":
    main()
