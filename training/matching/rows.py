"""Labelled cases as rows, one for each label, sorted by the part of the head that will learn them."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from turnout.heads.calibration.repertoire import VARIED_WORDINGS
from turnout.heads.cases import Case
from turnout.heads.matching.head import question_keys
from turnout.heads.matching.scorers import Vector
from turnout.heads.questions import Question
from turnout.training.cases.titles import RECURRING_GROUPS
from turnout.training.cases.truth import Truth, group_key, stands_for_traffic, truths
from turnout.training.fitting.splits import by_group, by_rarest_label

NO_FOLD = -1  # Of a row that every fold learns from.
# Up to so many cases, so many folds. A fold's head lacks only its own share of the labels, so more folds judge it
# more fairly. The work grows with the cube of the cases.
FOLDS_BY_CASES = ((1500, 20), (4000, 10))
LEAST_FOLDS = 5
MOST_FIXED_CRITERIA = 32  # A noul's wording with up to so many recurring criteria is that many questions.


@dataclass(frozen=True)
class Row:
    case: Case
    name: str
    truth: Truth
    group: str
    fold: int
    weight: float  # In learning. A row of weight 0 is only answered.

    @property
    def question(self) -> Question:
        return self.case.questions[self.name]

    @property
    def shares(self) -> Vector:
        """[outcomes]: each one's share of the label. All are zero if no option is right."""
        return np.array([self.truth.shares.get(outcome, 0) for outcome in self.question.outcomes], np.float32)

    @property
    def is_real(self) -> bool:
        return stands_for_traffic(self.case)


def deal_folds(cases: Sequence[Case], seed: int) -> dict[str, int]:
    """Each group's fold. The groups of one label are dealt round in turn, so each fold has its share of them."""
    count = next((folds for most, folds in FOLDS_BY_CASES if len(cases) <= most), LEAST_FOLDS)
    in_turn = (key for stratum in by_rarest_label(by_group(cases), random.Random(seed)) for key in stratum)
    return {key: turn % count for turn, key in enumerate(in_turn)}


def rows_of(cases: Sequence[Case], folds: dict[str, int], learned_from: bool = True) -> list[Row]:
    rows = []
    for case in cases:
        group = group_key(case)
        weight = case.weight if learned_from else 0.0
        fold = folds.get(group, NO_FOLD)
        rows += [Row(case, name, truth, group, fold, weight) for name, truth in truths(case).items()]
    return rows


def rows_by_key(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """By the one of `question_keys` under which each is learned. A key with nothing to learn from is left out."""
    by_wording: dict[str, list[tuple[list[str], Row]]] = defaultdict(list)
    wordings_of_type: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        keys = question_keys(row.question)
        by_wording[keys[-2]].append((keys, row))
        wordings_of_type[row.question.type].add(keys[-2])
    by_key = defaultdict(list)
    for alike in by_wording.values():
        kind, groups = alike[0][1].question.type, {row.group for _, row in alike}
        criteria = {keys[0] for keys, _ in alike}
        if len(wordings_of_type[kind]) >= VARIED_WORDINGS and len(groups) < RECURRING_GROUPS:
            level = -1  # The wordings were made for their states, so the head must read them.
        elif len(criteria) <= min(MOST_FIXED_CRITERIA, max(1, len(groups) / RECURRING_GROUPS)):
            level = 0
        else:
            level = -2
        for keys, row in alike:
            by_key[keys[level]].append(row)
    return {key: some for key, some in by_key.items() if any(row.weight for row in some)}
