"""Fitting the scorer that goes by how a state mentions each option. Each of its networks lacks one fold of the rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from tqdm import tqdm

from turnout.heads.calibration.guard import Hashes
from turnout.heads.formats.match import option_texts
from turnout.heads.matching.amounts import amounts_of_state
from turnout.heads.matching.mention_scorer import (
    HIDDEN_UNITS,
    OUTPUT_WEIGHTS,
    STATE_SCALE,
    FeatureRows,
    MentionScorer,
    Rows,
    add_rows,
    network_logits,
)
from turnout.heads.matching.mentions import Features
from turnout.heads.matching.scorers import Vector
from turnout.training.matching.blend_fit import BLEND_FOLDS
from turnout.training.matching.lessons import Lessons
from turnout.training.matching.rows import NO_FOLD, Row

LEAST_ROWS = 50
MOST_OPTIONS = 300  # On average. The work on a request grows with its options.
LEAST_LISTS = 10  # With so many different lists, the options depend on the state.
LEAST_STEPS_IN_A_GROUP = 3  # On average. Such groups are an agent's episodes.
LEAST_ERROR = 0.02  # Where the n-grams err less, nothing more is tried.
PROBE_ROWS, PROBE_SLACK = 800, 0.05
MIN_GROUPS = 3  # A feature that fewer groups have would only let a network learn those by heart.
FILLER_KEY = 0  # It always has a row, so that the table is never empty.
MAX_FEATURES = 100_000  # 33 MB. Past this, the rarest are left out.
EPOCHS, ROWS_IN_A_STEP, LEAST_STEPS, MOST_STEPS = 30, 32, 300, 8000
START_SPREAD, DROPOUT = 0.01, 0.2
# Adagrad's. With less to start from, a feature that was seen twice would get as much weight as a common one.
RATE, START_SQUARES = 0.07, 0.1
# A group lasso. A feature that merely goes with a rule in the cases ends with no weight, so the rule also holds where
# that feature is absent. It is applied once in so many steps, since it touches the whole table.
SHRINKAGE, STEPS_TO_SHRINK = 0.004, 8
LEAST_SLOPE = 1e-3  # An option that the loss hardly depends on is left out of a step's gradient.


@dataclass(frozen=True)
class MentionFit:
    scorer: MentionScorer
    held_out: list[Vector]  # For each row, its options' logits from the network that lacked its fold.
    tops: list[str]  # The best option by those.


@dataclass(frozen=True)
class _Example:
    features: FeatureRows
    truth: Vector  # [options]: each one's share of the label, times the row's weight.


def fit_mentions(lessons: Lessons, ngram_rights: Mapping[int, bool], seed: int) -> MentionFit | None:
    """None where it cannot be worth its time. `ngram_rights` says which rows the n-grams answer rightly, held out."""
    rows = lessons.rows
    if not _may_help(lessons) or not ngram_rights or np.mean(list(ngram_rights.values())) >= 1 - LEAST_ERROR:
        return None
    if len(rows) > 2 * PROBE_ROWS and not _probe_is_promising(lessons, ngram_rights, seed):
        return None
    keys, examples = _examples(lessons, range(len(rows)))
    folds = [NO_FOLD if row.fold == NO_FOLD else row.fold % BLEND_FOLDS for row in rows]
    tables = []
    for fold in tqdm(range(BLEND_FOLDS), desc="Learning how states mention their options", unit="fold", delay=2):
        learned = [example for example, own in zip(examples, folds, strict=True) if own != fold]
        tables.append(_fit_network(learned, len(keys), np.random.default_rng([seed, fold])))
    # A row of no fold gets the last network's logits. They are not held out, so nothing may be judged by them.
    held_out = [network_logits(each.features.sums(tables[fold])) for each, fold in zip(examples, folds, strict=True)]
    tops = [row.question.outcomes[int(logits.argmax())] for row, logits in zip(rows, held_out, strict=True)]
    weights = np.stack(tables, axis=1).astype(np.float16)
    is_used = weights.any(axis=(1, 2)) | (keys == FILLER_KEY)
    return MentionFit(MentionScorer(keys[is_used], weights[is_used]), held_out, tops)


def _may_help(lessons: Lessons) -> bool:
    """Whether the states have numbers to compare, or the options depend on the state, or these are an agent's steps."""
    rows = [row for row in lessons.rows if row.weight and row.truth.shares]
    if len(rows) < LEAST_ROWS or np.mean([row.question.outcome_count for row in rows]) > MOST_OPTIONS:
        return False
    sample = lessons.texts[: len(lessons.rows) : len(lessons.rows) // LEAST_ROWS]
    if np.median([len(amounts_of_state(texts)) for texts in sample]) >= 2:
        return True
    if not rows[0].question.has_options:
        return False
    if len(rows) >= LEAST_STEPS_IN_A_GROUP * len({row.group for row in rows}):
        return True
    return len({frozenset(row.question.outcomes) for row in rows}) >= LEAST_LISTS


def _probe_is_promising(lessons: Lessons, ngram_rights: Mapping[int, bool], seed: int) -> bool:
    """Whether one network, from a sample of the rows, comes near the n-grams that learned from them all."""
    random, rows = np.random.default_rng(seed), lessons.rows
    shuffled = random.permutation(len(rows)).tolist()
    judged = [number for number in shuffled if number in ngram_rights and rows[number].fold == 0][: PROBE_ROWS // 2]
    learned = [number for number in shuffled if rows[number].fold != 0][:PROBE_ROWS]
    keys, examples = _examples(lessons, judged + learned)
    table = _fit_network(examples[len(judged) :], len(keys), random)
    gain = 0
    for number, example in zip(judged, examples, strict=False):
        top = rows[number].question.outcomes[network_logits(example.features.sums(table)).argmax()]
        gain += (top == rows[number].truth.label) - ngram_rights[number]
    return gain >= -PROBE_SLACK * len(judged)


def _examples(lessons: Lessons, numbers: Sequence[int]) -> tuple[Hashes, list[_Example]]:
    """The features that get a row of weights, and an example for each of these rows."""
    title = f"Finding the options of {lessons.rows[0].name[:40]!r} in their states"
    features = [
        Features.of(lessons.texts[number], option_texts(lessons.rows[number].question))
        for number in tqdm(numbers, desc=title, unit="case", delay=2)
    ]
    keys = _recurring_keys([lessons.rows[number] for number in numbers], features)
    return keys, [
        _Example(FeatureRows.of(own, keys), lessons.rows[number].shares * lessons.weights[number])
        for number, own in zip(numbers, features, strict=True)
    ]


def _recurring_keys(rows: Sequence[Row], features: Sequence[Features]) -> Hashes:
    by_group: dict[str, list[Hashes]] = defaultdict(list)
    for row, own in zip(rows, features, strict=True):
        if row.weight:
            by_group[row.group] += [own.of_state, own.of_options]
    once_a_group = [np.unique(np.concatenate(hashes)) for hashes in by_group.values()]
    filler = np.full(len(by_group) + MIN_GROUPS, FILLER_KEY, np.uint32)
    keys, groups = np.unique(np.concatenate([*once_a_group, filler]), return_counts=True)
    commonest = np.sort(np.argsort(-groups, kind="stable")[:MAX_FEATURES])
    return keys[commonest][groups[commonest] >= MIN_GROUPS]


def _fit_network(examples: Sequence[_Example], features: int, random: np.random.Generator) -> Vector:
    """Its table, [features, 1 + HIDDEN_UNITS]."""
    table = START_SPREAD * random.standard_normal((features, 1 + HIDDEN_UNITS), np.float32)
    squares = np.full(features, START_SQUARES, np.float32)
    batches = _batches([example for example in examples if example.truth.any()], random)
    for step, batch in enumerate(batches, 1):
        rows, slopes = _gradient(table, batch, random)
        squares[rows] += np.square(slopes[:, 1:]).mean(1)
        slopes[:, 0] /= HIDDEN_UNITS**0.5  # So that the plain sum moves no faster than a hidden unit.
        table[rows] -= RATE * slopes / np.sqrt(squares[rows, None])
        if step % STEPS_TO_SHRINK == 0:
            lengths = np.sqrt(np.einsum("ij,ij->i", table, table)) + 1e-9
            table *= np.maximum(1 - STEPS_TO_SHRINK * SHRINKAGE * RATE / np.sqrt(squares) / lengths, 0)[:, None]
    return table


def _batches(examples: Sequence[_Example], random: np.random.Generator) -> Iterator[list[_Example]]:
    if not examples:
        return
    steps = min(max(EPOCHS * len(examples) // ROWS_IN_A_STEP, LEAST_STEPS), MOST_STEPS)
    epochs = steps * ROWS_IN_A_STEP // len(examples) + 1
    order = np.concatenate([random.permutation(len(examples)) for _ in range(epochs)])
    for numbers in order[: steps * ROWS_IN_A_STEP].reshape(steps, -1):
        yield [examples[number] for number in numbers]


def _gradient(
    table: Vector, batch: Sequence[_Example], random: np.random.Generator, dropout: float = DROPOUT
) -> tuple[Rows, Vector]:
    """The rows of the table that the batch's log loss depends on, and its slope in each.

    It is worked out by hand, since autograd would spend most of its time on options that are plainly wrong.
    """
    lengths = np.array([len(example.truth) for example in batch])
    starts, state_of = lengths.cumsum() - lengths, np.arange(len(batch)).repeat(lengths)
    truth = np.concatenate([example.truth for example in batch])
    # A bag is the features of one option or of one state. The options come first.
    rows = np.concatenate([*(each.features.of_options for each in batch), *(each.features.of_state for each in batch)])
    counts = np.concatenate(
        [*(each.features.counts for each in batch), [len(each.features.of_state) for each in batch]]
    )
    bag_of = np.arange(len(counts)).repeat(counts)
    is_kept = random.random(len(rows), np.float32) >= dropout
    rows, bag_of = rows[is_kept], bag_of[is_kept]
    scales = np.repeat([1, STATE_SCALE], [len(truth), len(batch)]).astype(np.float32)[:, None] / (1 - dropout)

    bags = add_rows(table, rows, np.bincount(bag_of, minlength=len(counts))) * scales
    sums = bags[: len(truth)] + bags[len(truth) :][state_of]
    logits = network_logits(sums)
    probabilities = np.exp(logits - np.logaddexp.reduceat(logits, starts)[state_of])

    by_logit = probabilities * np.add.reduceat(truth, starts)[state_of] - truth
    by_logit[abs(by_logit) < LEAST_SLOPE] = 0
    by_sum = by_logit[:, None] * np.concatenate([np.ones_like(sums[:, :1]), (sums[:, 1:] > 0) * OUTPUT_WEIGHTS], axis=1)
    by_bag = np.concatenate([by_sum, np.add.reduceat(by_sum, starts)]) * scales
    matters: NDArray[np.bool_] = by_bag.any(axis=1)[bag_of]
    touched, places = np.unique(rows[matters], return_inverse=True)
    ones = np.ones(len(places), np.float32)
    return touched, csr_array((ones, (places, bag_of[matters])), shape=(len(touched), len(counts))) @ by_bag
