"""Seeded samples of the public labelled sets."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from turnout.heads.case_files import read_cases
from turnout.heads.cases import Case, Label


def sample(data: Path, name: str, split: str, count: int) -> list[Case]:
    """Up to `count` cases of `data/name/split.jsonl.gz`."""
    cases = list(read_cases(data / name / f"{split}.jsonl.gz"))
    random.Random(0).shuffle(cases)
    return cases[:count]


def label_of(case: Case) -> Label:
    (label,) = case.labels.values()
    return label


def picked(answer: dict[str, Any]) -> Label:
    if answer["type"] == "noul":
        return bool(answer["noul"] > 0.5)
    top = max(answer["probabilities"], key=answer["probabilities"].get)
    return int(top) if answer["type"] == "score" else str(top)


def accuracy(cases: Sequence[Case], answers: Iterable[dict[str, Any]]) -> float:
    return sum(picked(answer) == label_of(case) for case, answer in zip(cases, answers, strict=True)) / len(cases)


def majority(cases: Sequence[Case]) -> float:
    return Counter(map(label_of, cases)).most_common(1)[0][1] / len(cases)
