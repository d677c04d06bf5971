"""What `turnout review` is worth on banking77.

python benchmarks/review.py labels DATA: how many randomly changed labels it puts near the top.
python benchmarks/review.py picks DATA: how many labels a coverage takes, with its picks and with random ones.
"""

import argparse
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from labelled import label_of, sample
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from turnout.heads.cases import Case
from turnout.training.cases.truth import group_key
from turnout.training.judging.bounds import Sample
from turnout.training.judging.thresholds import Labels, ThresholdSearch
from turnout.training.matching.bases import SMALL
from turnout.training.reviewing.doubts import DOUBTFUL, disputed, label_probability
from turnout.training.reviewing.out_of_fold import out_of_fold
from turnout.training.reviewing.picking import Candidate, choose

ALL = 10**6
CHANGED_SHARE, TOP_SHARE = 0.03, 0.05
FIRST_LABELS, LABELS_A_ROUND, MOST_LABELS = 600, 200, 3000
MAX_ERROR, COVERAGES = 0.05, (0.7, 0.75, 0.8, 0.85)
SHARPNESS, PENALTY = 2.0, 0.1  # Of the kernel ridge regression.


def wrong_labels(data: Path, seed: int) -> None:
    cases, rng = sample(data, "banking77", "train", ALL), random.Random(seed)
    changed = set()
    for number in rng.sample(range(len(cases)), round(CHANGED_SHARE * len(cases))):
        [(name, question)] = cases[number].questions.items()
        other = rng.choice([outcome for outcome in question.outcomes if outcome != label_of(cases[number])])
        cases[number] = cases[number].model_copy(update={"labels": {name: other}})
        changed.add(id(cases[number]))
    listed = disputed(out_of_fold(cases, None, "auto", "auto")[0])
    parts = {
        f"the top {CHANGED_SHARE:.0%}": listed[: len(changed)],
        f"the top {TOP_SHARE:.0%}": listed[: round(TOP_SHARE * len(cases))],
        "the doubtful labels": [p for p in listed if label_probability(p) < DOUBTFUL],
        "all that are listed": listed,
    }
    for title, part in parts.items():
        found = sum(id(p.case) in changed for p in part)
        print(f"{title} ({len(part):,} rows): {found} of {len(changed)} changed labels, {found / len(changed):.1%}")


@dataclass(frozen=True)
class Embedded:
    vectors: NDArray[np.float32]
    labels: NDArray[np.int64]
    groups: list[str]


def embedded(cases: Sequence[Case], cache: Path) -> Embedded:
    if not cache.exists():
        from sentence_transformers import SentenceTransformer

        texts = [str(case.state) for case in cases]
        np.save(cache, SentenceTransformer(SMALL.name).encode(texts, batch_size=128, normalize_embeddings=True))
    labels = np.unique([str(label_of(case)) for case in cases], return_inverse=True)[1]
    return Embedded(np.load(cache), labels, [group_key(case) for case in cases])


class Head:
    """Kernel ridge regression on fixed vectors, in the place of a match head, so that hundreds of fits are quick.

    Its temperature and threshold come from leave-one-out answers to the random cases alone.
    """

    def __init__(self, train: Embedded, drawn: list[int], picked: list[int]) -> None:
        self._vectors, labels = train.vectors[drawn + picked], train.labels[drawn + picked]
        targets = np.eye(train.labels.max() + 1, dtype=np.float32)[labels]
        inverse = np.linalg.inv(self._kernel(self._vectors) + PENALTY * np.eye(len(labels), dtype=np.float32))
        self._votes = inverse @ targets
        held_out, truths = (targets - self._votes / inverse.diagonal()[:, None])[: len(drawn)], labels[: len(drawn)]

        def log_loss(scale: float) -> float:
            return -log_softmax(scale * held_out, axis=1)[np.arange(len(truths)), truths].mean()

        self._scale = minimize_scalar(log_loss, bounds=(1, 60)).x
        errors = Sample(held_out.argmax(1) != truths, np.arange(len(truths)), np.ones(len(truths)))
        certainty = softmax(self._scale * held_out, axis=1).max(1)
        self.threshold = ThresholdSearch(Labels(certainty, errors)).threshold_for(MAX_ERROR) or np.inf

    def probabilities(self, vectors: NDArray[np.float32]) -> NDArray[np.float64]:
        return softmax(self._scale * (self._kernel(vectors) @ self._votes), axis=1)

    def _kernel(self, vectors: NDArray[np.float32]) -> NDArray[np.float32]:
        return np.exp(SHARPNESS * (vectors @ self._vectors.T - 1))


def learning_curve(train: Embedded, test: Embedded, seed: int, with_picks: bool) -> list[tuple[float, float, float]]:
    """After each round, on the test cases: the accuracy, the share that is accepted, and the error of those."""
    order = np.random.default_rng(seed).permutation(len(train.labels)).tolist()
    drawn, pool = order[:FIRST_LABELS], order[FIRST_LABELS:]
    picked: list[int] = []
    curve = []
    while True:
        head = Head(train, drawn, picked)
        answers = head.probabilities(test.vectors)
        accepted, wrong = answers.max(1) >= head.threshold, answers.argmax(1) != test.labels
        curve.append((1 - wrong.mean(), accepted.mean(), wrong[accepted].sum() / max(1, accepted.sum())))
        if len(drawn) + len(picked) >= MOST_LABELS:
            return curve
        picks, random_ones = list[int](), list(range(LABELS_A_ROUND))
        if with_picks:
            answered = zip(pool, head.probabilities(train.vectors[pool]), strict=True)
            candidates = [Candidate(train.groups[case], train.groups[case], {"intent": p}) for case, p in answered]
            picks, random_ones = choose(candidates, LABELS_A_ROUND)
        picked += [pool[place] for place in picks]
        drawn += [pool[place] for place in random_ones]
        taken = {*picks, *random_ones}
        pool = [case for place, case in enumerate(pool) if place not in taken]


def picks_against_random(data: Path, seeds: int, cache: Path) -> None:
    cache.mkdir(exist_ok=True)
    train, test = (embedded(sample(data, "banking77", part, ALL), cache / f"{part}.npy") for part in ("train", "test"))
    counts = np.arange(FIRST_LABELS, MOST_LABELS + 1, LABELS_A_ROUND)
    for title, with_picks in {"random": False, "review": True}.items():
        curves = np.array([learning_curve(train, test, seed, with_picks) for seed in range(seeds)])
        print(f"{title}: labels, accuracy, accepted, their error (means of {seeds} seeds)")
        for count, means in zip(counts, curves.mean(0), strict=True):
            print(f"  {count:5,}", *(f"{value:.3f}" for value in means))
        print(f"  The highest error of the accepted answers in any round was {curves[..., 2].max():.3f}.")
        for coverage in COVERAGES:
            reached = [counts[curve[:, 1] >= coverage] for curve in curves]
            print(f"  Labels to accept {coverage:.0%}:", *(each[0] if len(each) else "more" for each in reached))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["labels", "picks"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cache", type=Path, default=Path("banking77-vectors"), help="A folder for the vectors.")
    args = parser.parse_args()
    if args.what == "picks":
        picks_against_random(args.data, args.seeds, args.cache)
    else:
        for seed in range(args.seeds):
            wrong_labels(args.data, seed)
