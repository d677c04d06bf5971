"""Fitting the scorer that goes by a state's exact words. It needs no model, and is every report's baseline."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from turnout.heads.matching.scorers import BLOCK_SHIFT, BLOCKS_PER_TEXT, NGrams, NGramScorer, Vector
from turnout.heads.matching.words import Words
from turnout.training.matching import ridge
from turnout.training.matching.lessons import Indices, Lessons

MIN_GROUPS = 2  # An n-gram from a single group is not kept, since a text could be pieced together from those.
MAX_TABLE_CELLS = 32_000_000  # 64 MB. Past this, the rarest n-grams are left out.
USUAL_PENALTY = 0.3
COMMON_SHARE = 1 / 25  # An n-gram in this share of the lessons is multiplied faster as a dense column.
ROWS_AT_ONCE = 1024
REMEMBERED_TEXTS = 4096  # An agent's successive steps share most of their texts.


@dataclass(frozen=True)
class NGramFit:
    scorer: NGramScorer
    field_weights: Vector  # [fields]: how much each one's words count.
    held_out: Vector  # [rows, columns]: each row's scores from the head of its own fold.


def fit_ngrams(lessons: Lessons, seed: int) -> NGramFit:
    words_of = lru_cache(REMEMBERED_TEXTS)(Words)
    ngrams = [NGrams.of([words_of(text) for text in texts], lessons.layout.with_letters) for texts in lessons.texts]
    keys, key_numbers = np.unique(np.concatenate([each.keys for each in ngrams]), return_inverse=True)
    starts = np.cumsum([0, *(len(each.keys) for each in ngrams)])
    shape = len(ngrams), len(keys)
    groups_with = _groups_with(lessons, csr_array((np.ones(len(key_numbers), np.float32), key_numbers, starts), shape))
    in_all_folds = groups_with.sum(0)
    min_groups = _least_groups(in_all_folds, lessons.targets.shape[1])

    # Every n-gram that is not kept has one rarity, since a server cannot tell them apart.
    group_count = lessons.groups.max() + 1
    counts = np.append(in_all_folds, 0).clip(min=min_groups - 1)
    rarities = (1 + np.log((1 + group_count) / (1 + counts))).astype(np.float32)
    own_rarities = np.split(rarities[key_numbers], starts[1:-1])
    values = [each.values(own) for each, own in zip(ngrams, own_rarities, strict=True)]
    matrix = csr_array((np.concatenate(values), key_numbers, starts), shape)

    blocks = keys >> BLOCK_SHIFT
    block_weights, penalty = _tune_blocks(lessons, matrix, blocks, seed)
    key_weights = block_weights[blocks]
    used = np.flatnonzero(lessons.weights > 0)
    scaled = csr_array(matrix * np.sqrt(key_weights))
    votes = ridge.votes_by_fold(lessons, lambda members: _gram(scaled[members]), penalty, used)

    kept = np.flatnonzero(in_all_folds >= min_groups)
    matrix, by_key = matrix[:, kept], csr_array((matrix[used][:, kept] * key_weights[kept]).T)
    held_out = np.zeros((len(lessons.rows), votes.shape[-1]), np.float32)
    for fold in range(lessons.fold_count):
        # A fold's head keeps an n-gram by the same rule as the whole one, counting only the other folds' groups.
        is_kept = (in_all_folds - groups_with[fold])[kept] >= min_groups
        rows = np.flatnonzero(lessons.folds == fold)
        held_out[rows] = matrix[rows] @ ((by_key @ votes[fold]) * is_kept[:, None])
    scorer = NGramScorer(
        keys=np.append(keys[kept], np.iinfo(np.int64).max),
        rarities=rarities[np.append(kept, -1)],
        table=np.pad(by_key @ votes[-1], ((0, 1), (0, 0))).astype(np.float16),
    )
    text_weights = block_weights[:-1].reshape(BLOCKS_PER_TEXT, -1).sum(0)
    return NGramFit(scorer, text_weights[:-1], held_out)


def held_out_tops(lessons: Lessons, fit: NGramFit) -> list[str | None]:
    """Each row's answer from the n-grams alone. None is "no option is right"."""
    shares = [lessons.shares_without(fold) for fold in range(lessons.fold_count + 1)]
    return [
        top_outcome(row.question.outcomes, lessons.known_columns(number), fit.held_out[number] + shares[row.fold])
        for number, row in enumerate(lessons.rows)
    ]


def top_outcome(outcomes: list[str], columns: Indices, estimates: Vector) -> str | None:
    own = np.where(columns >= 0, estimates[columns], 0)
    return None if estimates[-1] > 0.5 else outcomes[int(own.argmax())]


def _groups_with(lessons: Lessons, has_key: csr_array) -> Vector:
    """[folds + 1, keys]: how many of each fold's groups have each key. The last is for lessons in no fold."""
    learned = np.flatnonzero(lessons.weights > 0)
    ones = np.ones(len(learned), np.float32)
    group_count = lessons.groups.max() + 1
    members = csr_array((ones, (lessons.groups[learned], learned)), shape=(group_count, len(lessons.groups)))
    places = (lessons.folds[learned] % (lessons.fold_count + 1), lessons.groups[learned])
    groups_in = csr_array((ones, places), shape=(lessons.fold_count + 1, group_count)).sign()
    return (groups_in @ (members @ has_key).sign()).toarray()


def _least_groups(groups_with: Vector, columns: int) -> int:
    room = MAX_TABLE_CELLS // columns
    return max(MIN_GROUPS, int(np.sort(groups_with)[-room]) + 1 if len(groups_with) > room else 0)


def _tune_blocks(lessons: Lessons, matrix: csr_array, blocks: Indices, seed: int) -> tuple[Vector, float]:
    """Each block's weight, and the penalty. The weights are scaled so that a typical lesson has length 1."""
    sample = ridge.tuning_sample(lessons, seed)
    sampled = matrix[sample].tocsc()
    present = np.unique(blocks[np.diff(sampled.indptr) > 0])
    weights = np.zeros(BLOCKS_PER_TEXT * len(lessons.texts[0]) + 1, np.float32)
    if not len(present):  # Every state is empty.
        return weights, USUAL_PENALTY
    grams = torch.stack([_gram(sampled[:, np.flatnonzero(blocks == block)]) for block in present])
    lengths = grams.diagonal(dim1=1, dim2=2).mean(-1)

    def of_length_1(settings: Tensor) -> Tensor:
        return settings / (settings @ lengths)

    start = np.where(present % len(lessons.texts[0]) == 0, 2, 1).astype(np.float32)  # The first field is likeliest.
    settings, penalty = ridge.tune(
        lessons, sample, lambda settings: torch.tensordot(of_length_1(settings), grams, 1), start, USUAL_PENALTY
    )
    weights[present] = of_length_1(torch.from_numpy(settings)).numpy()
    return weights, penalty


def _gram(matrix: csr_array) -> Tensor:
    """`matrix @ matrix.T`, dense."""
    by_column, count = matrix.tocsc(), matrix.shape[0]
    is_common = np.diff(by_column.indptr) > COMMON_SHARE * count
    common = torch.from_numpy(by_column[:, is_common].toarray())
    gram = common @ common.T
    rare, rare_transposed = by_column[:, ~is_common].tocsr(), by_column[:, ~is_common].T
    for start in range(0, count, ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        gram[rows] += torch.from_numpy((rare[rows] @ rare_transposed).toarray())
    return gram
