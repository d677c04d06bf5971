"""One question's rows as the arrays that its scorers learn from."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from turnout.heads.calibration.keys import digest
from turnout.heads.formats.match import asked_text, option_words
from turnout.heads.formats.options import MAX_OPTIONS
from turnout.heads.matching.fields import QUESTION, STATE, arrange, texts_by_field
from turnout.heads.matching.head import Layout
from turnout.heads.matching.scorers import Vector
from turnout.training.matching.rows import NO_FOLD, Row

Indices = NDArray[np.int64]

MAX_FIELDS = 24
FIELD_GROUPS, FIELD_SHARE = 3, 0.02  # A field is read apart if so many groups have it, and this share of them.
PROSE_CHARACTERS = 16  # A field that is shorter on average is a name, a flag or a number.
# Runs of letters triple the n-grams. They help where a state is short, so that each word's spelling counts.
MAX_CHARACTERS_FOR_LETTERS = 600
KNOWN_GROUPS = 2  # An option that fewer groups listed may have been written for its state, and is taken as new.
# Options are compared token by token if this share of the labels is of options with under so many labels.
FEW_LABELS, FEW_LABELS_SHARE = 30, 0.3


@dataclass(frozen=True)
class Lessons:
    """The lessons are the rows, in order, and then each option's own text as one more example of it."""

    rows: Sequence[Row]
    layout: Layout  # Its `encoded_fields` are not chosen yet.
    characters: Vector  # [fields]: the mean length of each, where it is not empty.
    texts: list[list[str]]  # [lessons], as `arrange` gives them.
    targets: Vector  # [lessons, columns]
    weights: Vector  # [lessons], 1 on average among those that are learned from.
    folds: Indices  # [lessons]
    groups: Indices  # [lessons], numbered from 0.
    columns: list[Indices]  # [rows]: those of each row's outcomes, or -1.
    known: NDArray[np.bool_]  # [folds + 1, columns]: which options each fold's head knows. The last is the whole one.

    @property
    def fold_count(self) -> int:
        return len(self.known) - 1

    def learned_without(self, fold: int) -> NDArray[np.bool_]:
        """[lessons]. `fold_count` stands for no fold at all."""
        return (self.weights > 0) & (self.folds != fold)

    def shares_without(self, fold: int) -> Vector:
        """[columns]: each one's share of the labels in the other folds."""
        weights = self.weights * self.learned_without(fold)
        return (weights @ self.targets / max(weights.sum(), 1e-9)).astype(np.float32)

    def known_columns(self, row: int) -> Indices:
        """A row's columns as its own fold's head has them."""
        columns = self.columns[row]
        return np.where(self.known[self.folds[row]][columns] & (columns >= 0), columns, -1)


def lessons_of(key: str, rows: Sequence[Row]) -> Lessons:
    states = [texts_by_field(row.case.state) for row in rows]
    asked = [asked_text(row.question, key) for row in rows]
    groups = np.unique([row.group for row in rows], return_inverse=True)[1]
    lengths = _lengths_by_field(rows, states, asked)
    fields = sorted(lengths, key=lambda name: _likely_importance(name, lengths[name], len(rows)), reverse=True)
    texts = [arrange(state, own, fields) for state, own in zip(states, asked, strict=True)]

    folds = np.array([row.fold for row in rows])
    outcomes, columns, known = _columns(rows, groups, folds)
    targets = np.zeros((len(rows), len(outcomes) + 1), np.float32)
    column_of = {outcome: column for column, outcome in enumerate(outcomes)}
    for number, row in enumerate(rows):
        targets[number, -1] = not row.truth.shares
        for outcome in row.truth.shares.keys() & column_of.keys():
            targets[number, column_of[outcome]] = row.truth.shares[outcome]

    has_options = rows[0].question.has_options
    layout = Layout(
        key=key,
        fields=fields,
        with_letters=float(np.mean([sum(map(len, own)) for own in texts])) <= MAX_CHARACTERS_FOR_LETTERS,
        encoded_fields=[],
        by_token=has_options and _has_few_labels(rows),
        columns=[digest(outcome) for outcome in outcomes],
    )
    # An option's text is like a state only where a state is one text.
    examples = _options_as_examples(rows, outcomes) if has_options and fields == [STATE] else []
    weights = np.array([row.weight for row in rows], np.float32)
    return Lessons(
        rows=rows,
        layout=layout,
        characters=np.array([np.mean(lengths[name]) for name in fields], np.float32),
        texts=texts + [[text, ""] for text in examples],
        targets=np.concatenate([targets, np.eye(len(examples), len(outcomes) + 1, dtype=np.float32)]),
        weights=np.append(weights / weights[weights > 0].mean(), np.ones(len(examples), np.float32)),
        folds=np.append(folds, np.full(len(examples), NO_FOLD)),
        groups=np.append(groups, groups.max() + 1 + np.arange(len(examples))),
        columns=columns,
        known=known,
    )


def _lengths_by_field(
    rows: Sequence[Row], states: Sequence[dict[str, str]], asked: Sequence[str]
) -> dict[str, list[int]]:
    """For each field that is common enough to be read apart, its length in each row that has it."""
    groups: dict[str, set[str]] = defaultdict(set)
    lengths: dict[str, list[int]] = defaultdict(list)
    for row, state, own in zip(rows, states, asked, strict=True):
        for name, text in (state | ({QUESTION: own} if own else {})).items() if row.weight else ():
            groups[name].add(row.group)
            lengths[name].append(len(text))
    least = max(FIELD_GROUPS, FIELD_SHARE * len({row.group for row in rows if row.weight}))
    common = [name for name in groups if len(groups[name]) >= least]
    # The most text first, so that in a table of many columns, the prose is never among the rest.
    common.sort(key=lambda name: -sum(lengths[name]))
    return {name: lengths[name] for name in common[:MAX_FIELDS]} or {STATE: [PROSE_CHARACTERS]}


def _likely_importance(name: str, lengths: Sequence[int], rows: int) -> tuple[bool, bool, bool, float]:
    """What the question shows, then what most rows have. Of those, the newest of a list of texts, then the longest."""
    characters = float(np.mean(lengths))
    is_newest_text = name.endswith("[-1]") and characters >= 2 * PROSE_CHARACTERS
    return name == QUESTION, 3 * len(lengths) >= rows, is_newest_text, characters


def _columns(
    rows: Sequence[Row], groups: Indices, folds: Indices
) -> tuple[list[str], list[Indices], NDArray[np.bool_]]:
    """The outcomes that get a column, each row's columns, and `Lessons.known`. None of it depends on a label."""
    lists: dict[tuple[str, ...], int] = {}
    list_of_row = np.array([lists.setdefault(tuple(row.question.outcomes), len(lists)) for row in rows])
    names = sorted({outcome for listed in lists for outcome in listed})
    number_of = {name: number for number, name in enumerate(names)}
    members = [np.array([number_of[outcome] for outcome in listed]) for listed in lists]
    list_has = _incidence(np.repeat(np.arange(len(lists)), list(map(len, members))), np.concatenate(members))
    learned = np.array([row.weight > 0 for row in rows])
    group_has_list = _incidence(groups[learned], list_of_row[learned], (groups.max() + 1, len(lists)))
    group_lists = (group_has_list @ list_has).sign()  # [groups, names]

    fold_of_group = np.zeros(groups.max() + 1, np.int64)
    fold_of_group[groups] = folds
    counts = np.array([(fold_of_group != fold) @ group_lists for fold in range(folds.max() + 2)])
    # A score's levels and a noul's two sides are the same in every case.
    is_known = counts >= (KNOWN_GROUPS if rows[0].question.has_options else 0)
    commonest = np.sort(np.argsort(-counts[-1], kind="stable")[: min(is_known[-1].sum(), MAX_OPTIONS)])
    column_of = np.full(len(names), -1)
    column_of[commonest] = np.arange(len(commonest))
    columns_by_list = [column_of[listed] for listed in members]
    known = np.pad(is_known[:, commonest], ((0, 0), (0, 1)))
    return [names[number] for number in commonest], [columns_by_list[number] for number in list_of_row], known


def _incidence(rows: Indices, columns: Indices, shape: tuple[int, int] | None = None) -> csr_array:
    return csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=shape)


def _has_few_labels(rows: Sequence[Row]) -> bool:
    counts = Counter(row.truth.label for row in rows if row.weight and row.truth.label is not None)
    return sum(count for count in counts.values() if count < FEW_LABELS) > FEW_LABELS_SHARE * counts.total()


def _options_as_examples(rows: Sequence[Row], outcomes: Sequence[str]) -> list[str]:
    """Each option with the last description that it was given."""
    descriptions: dict[str, object] = {}
    for question in {id(row.question): row.question for row in rows if row.weight}.values():
        descriptions |= question.described_outcomes()
    return [option_words(outcome, descriptions[outcome]) for outcome in outcomes]
