"""Trains with default options on a public task, and reports on its test cases beside what a user might write."""

import argparse
import json
import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from zlib import crc32

import convert
import numpy as np
from scipy.sparse import csr_array, hstack
from scipy.sparse.csgraph import connected_components
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from turnout.heads.cases import Case
from turnout.heads.questions import as_text
from turnout.training.cases.truth import group_key, is_post_error, read_labelled, truths
from turnout.training.fitting.recipe import Recipe
from turnout.training.fitting.splits import split
from turnout.training.judging.evaluate import evaluate
from turnout.training.judging.predictions import Answerer, Answers
from turnout.training.judging.report import as_lines
from turnout.training.train import train

Division = tuple[list[Case], list[Case]]  # Cases to train on, and cases to test on.
NEXT_TOOL_FOLDS = 5


class TfIdf:
    """Logistic regression on words and word pairs of the state, and apart from those, of its newest step or call."""

    name = "TF-IDF with the newest step apart"

    def __init__(self, cases: Sequence[Case]) -> None:
        # Each view is a text that is taken from a case, and has word counts of its own.
        self.views = [self._whole, self._newest]
        self.words = [
            TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True, max_features=50_000, dtype=np.float32)
            for _ in self.views
        ]
        for words, view in zip(self.words, self.views, strict=True):
            words.fit(map(view, cases))
        labels = [truth.label for case in cases for truth in truths(case).values()]
        self.model = LogisticRegression(C=10, max_iter=200).fit(self._features(cases), labels)

    def answer(self, cases: Iterable[Case]) -> Iterator[Answers]:
        cases = list(cases)
        if not cases:
            return
        for case, row in zip(cases, self.model.predict_proba(self._features(cases)).tolist(), strict=True):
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


def banking77(args: argparse.Namespace) -> Iterator[Division]:
    """With --labels, one division for each of --draws."""
    cases, test = (read_labelled([args.data / f"banking77/{name}.jsonl.gz"]) for name in ("train", "test"))
    if not args.labels:
        yield cases, test
        return
    for draw in range(args.draws):
        counts: Counter[object] = Counter()
        drawn = []
        for case in random.Random(draw).sample(cases, len(cases)):
            counts[case.labels["intent"]] += 1
            if counts[case.labels["intent"]] <= args.labels:
                drawn.append(case)
        yield drawn, test


def bfcl(args: argparse.Namespace) -> Iterator[Division]:
    """Cases that share a tool stay together, so no tool of a test case is listed in training. Each side is tested."""
    cases = read_labelled([args.data / "bfcl-tool-choice/test.jsonl.gz"])
    listed = [(number, tool) for number, case in enumerate(cases) for tool in case.questions["tool"].outcomes]
    numbers, tools = zip(*listed, strict=True)
    has_tool = csr_array((np.ones(len(listed)), (numbers, np.unique(tools, return_inverse=True)[1])))
    _, families = connected_components(has_tool @ has_tool.T)
    first_tools: dict[int, str] = {}
    for number, tool in sorted(listed, key=lambda pair: pair[1]):
        first_tools.setdefault(families[number], tool)
    is_tested = [crc32(first_tools[family].encode()) % 3 == 0 for family in families]
    yield _divided(cases, is_tested)
    yield _divided(cases, [not tested for tested in is_tested])


def next_tool(args: argparse.Namespace) -> Iterator[Division]:
    cases = convert.cases(convert.tau(args.data), "next_tool", args.output)
    groups = sorted(set(map(group_key, cases)))
    fold_of = {group: turn % NEXT_TOOL_FOLDS for turn, group in enumerate(random.Random(0).sample(groups, len(groups)))}
    for fold in range(NEXT_TOOL_FOLDS):
        yield _divided(cases, [fold_of[group_key(case)] == fold for case in cases])


def intercode(args: argparse.Namespace) -> Iterator[Division]:
    splits = split(convert.cases(convert.intercode(args.data), "call_works", args.output), 0)
    cases = splits.training + splits.validation + splits.calibration
    yield [case for case in cases if not (args.no_post_error and is_post_error(case))], splits.test


def _divided(cases: Sequence[Case], is_tested: Sequence[bool]) -> Division:
    pairs = list(zip(cases, is_tested, strict=True))
    return [case for case, tested in pairs if not tested], [case for case, tested in pairs if tested]


def peer(name: str) -> Callable[[Sequence[Case]], Answerer]:
    if name == "tf-idf":
        return TfIdf
    import peers_trained

    return peers_trained.setfit_peer if name == "setfit" else peers_trained.sentence_transformers_peer


TASKS = {"banking77": banking77, "bfcl": bfcl, "next-tool": next_tool, "intercode": intercode}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="a folder for the cases, deciders and figures")
    parser.add_argument("--frozen", action="store_true")
    parser.add_argument("--peer", action="append", default=[], choices=["tf-idf", "sentence-transformers", "setfit"])
    parser.add_argument("--labels", type=int, help="for banking77: train on so many labels of each option")
    parser.add_argument("--draws", type=int, default=1, help="with --labels: how many samples to train on, in turn")
    parser.add_argument("--no-post-error", action="store_true", help="for intercode: learn from no post-error step")
    args = parser.parse_args()
    logging.getLogger("turnout").addHandler(logging.StreamHandler())
    logging.getLogger("turnout").setLevel(logging.INFO)
    args.output.mkdir(parents=True, exist_ok=True)

    rounds: list[list[dict[str, Any]]] = []
    for cases, test in TASKS[args.task](args):
        started = time.perf_counter()
        ours = train(cases, args.output / "decider", Recipe(frozen=args.frozen), test, overwrite=True)
        ours |= {"seconds": time.perf_counter() - started, "thresholds": list(map(str, ours["thresholds"]))}
        results = [ours]
        for name in args.peer:
            started = time.perf_counter()
            results.append(evaluate(peer(name)(cases), test) | {"seconds": time.perf_counter() - started})
        print(*results[0]["thresholds"], *as_lines(results), sep="\n")
        print(*(f"{result['model']}: {result['seconds']:.0f} s to train and test" for result in results), sep="\n")
        if ours["slices"]["all"]["none_auroc"] is not None:
            _, accuracies, counts = zip(*ours["slices"]["all"]["reliability"], strict=True)
            accuracy = np.average(accuracies, weights=counts)
            print(f"Where an option is right, it is chosen in {accuracy:.3f} of {sum(counts):,} cases.")
        rounds.append(results)
    (args.output / "results.json").write_text(json.dumps(rounds, indent=1))
    for one_model in zip(*rounds, strict=True):
        figures = [result["slices"]["all"] for result in one_model]
        accuracy = np.average([each["accuracy"] for each in figures], weights=[each["labels"] for each in figures])
        print(f"{one_model[0]['model']}: accuracy {accuracy:.4f} over {len(figures)} division(s)")


if __name__ == "__main__":
    main()
