"""Trains with default options on a public task, and reports on its test split beside a TF-IDF baseline."""

import argparse
import json
import logging
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import convert
import numpy as np
from scipy.sparse import hstack
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from workloads import SMALL_MODEL

from turnout.engine import Decider
from turnout.heads.cases import Case
from turnout.heads.questions import as_text
from turnout.training.cases.truth import is_post_error, read_labelled, truths
from turnout.training.fitting.recipe import Recipe
from turnout.training.fitting.splits import split
from turnout.training.judging.evaluate import evaluate
from turnout.training.judging.predictions import Answers, Local
from turnout.training.judging.report import as_lines
from turnout.training.train import train


class TfIdf:
    """Logistic regression on words and word pairs of the state, the proposed call, and the newest step alone."""

    def __init__(self, cases: Sequence[Case], newest_step: bool) -> None:
        self.name = "TF-IDF with the newest step apart" if newest_step else "TF-IDF"
        # Each view is a text that is taken from a case, and has word counts of its own.
        self.views = [self._whole, self._newest] if newest_step else [self._whole]
        self.words = [
            TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True, max_features=50_000) for _ in self.views
        ]
        for words, view in zip(self.words, self.views, strict=True):
            words.fit(map(view, cases))
        labels = [truth.label for case in cases for truth in truths(case).values()]
        self.model = LogisticRegression(C=10, max_iter=200).fit(self._features(cases), labels)

    def answer(self, cases: Iterable[Case]) -> Iterator[Answers]:
        cases = list(cases)
        if not cases:
            return
        for case, row in zip(cases, self.model.predict_proba(self._features(cases)), strict=True):
            ((name, question),) = case.questions.items()
            known = dict(zip(self.model.classes_, row, strict=True))
            if question.type == "noul":
                yield {name: {"noul": known["true"]}}
            else:
                offered = {option: known.get(option, 0) + 1e-9 for option in question.outcomes}
                yield {name: {"probabilities": offered, "choice": max(offered, key=offered.__getitem__)}}

    def _features(self, cases: Sequence[Case]) -> np.ndarray:
        return hstack([words.transform(map(view, cases)) for words, view in zip(self.words, self.views, strict=True)])

    @staticmethod
    def _whole(case: Case) -> str:
        return as_text(case.state) + "".join(as_text(q.criteria) for q in case.questions.values() if q.type == "noul")

    @staticmethod
    def _newest(case: Case) -> str:
        proposed = [q.criteria for q in case.questions.values() if q.type == "noul"]
        state: Any = case.state  # An agent's, so an object with its steps.
        return as_text(proposed or state["steps"][-2:])


def sixteen_options(case: Case, absent: bool) -> Case:
    """The case with 16 of its options, chosen at random. If `absent`, the right one is not among them."""
    ((name, question),) = case.questions.items()
    right = case.labels[name]
    options = random.Random(case.id).sample([option for option in question.outcomes if option != right], 16)
    criteria = dict.fromkeys(options if absent else [right, *options[1:]])
    changes = {"questions": {name: question.model_copy(update={"criteria": criteria})}}
    return case.model_copy(update=changes | {"labels": {name: None if absent else right}})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["banking77", "next-tool", "intercode"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument(
        "--output", type=Path, required=True, help="a folder for the cases, the decider and the figures"
    )
    parser.add_argument("--frozen", action="store_true")
    parser.add_argument("--no-post-error", action="store_true", help="train and calibrate without post-error steps")
    args = parser.parse_args()
    logging.getLogger("turnout").addHandler(logging.StreamHandler())
    logging.getLogger("turnout").setLevel(logging.INFO)
    args.output.mkdir(parents=True, exist_ok=True)

    started, test = time.perf_counter(), None
    if args.task == "banking77":
        cases, test = (read_labelled([args.data / f"banking77/{name}.jsonl.gz"]) for name in ("train", "test"))
    elif args.task == "next-tool":
        cases = convert.cases(convert.tau(args.data), "next_tool", args.output)
    else:
        cases = convert.cases(convert.intercode(args.data), "call_works", args.output)
    splits = split(cases, 0, test)
    if args.no_post_error:
        cases = [case for case in splits.training + splits.validation + splits.calibration if not is_post_error(case)]
        test = splits.test
    recipe = Recipe(base=SMALL_MODEL, frozen=args.frozen)
    evaluation = train(cases, args.output / "decider", recipe, test, overwrite=True)
    minutes = (time.perf_counter() - started) / 60
    evaluation["thresholds"] = [str(finding) for finding in evaluation["thresholds"]]  # As text, for the JSON file.
    print(*evaluation["thresholds"], f"From the files to the report: {minutes:.1f} minutes", sep="\n")
    results = [evaluation]

    if args.task == "banking77":
        with Decider(args.output / "decider") as decider:
            halved = [sixteen_options(case, absent=n % 2 == 0) for n, case in enumerate(splits.test)]
            results.append(evaluate(Local(decider), halved) | {"model": "16 options, the right one absent in half"})
    elif not args.no_post_error:
        results += [evaluate(TfIdf(splits.training, newest_step), splits.test) for newest_step in (False, True)]
    print(*as_lines(results), sep="\n")
    (args.output / "results.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
