"""Fitting the part for a choice, a score or a noul. The fits for all folds and penalties run side by side."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from turnout.heads.calibration.keys import digest
from turnout.heads.patches.head import OutcomesPart, PartAnswer, PartLayout
from turnout.heads.patches.scorer import Scorer
from turnout.heads.questions import QUESTION_TYPES
from turnout.training.patches.lessons import FOLDS, Lessons, Schedule, descend
from turnout.training.patches.store import Store

MAX_COLUMNS_BY_PATCH = 32  # Scoring every patch costs time for each outcome. A longer list goes by the whole image.
UNLISTED = -1e4  # The logit of an outcome that a row's question does not have.
WORD_RATE, WORD_PENALTY_SHARE = 0.1, 0.1  # The share is of the directions' penalty.
MOST_BLEND_WEIGHT = 4.0


@dataclass(frozen=True, kw_only=True)
class _Method:
    schedule: Schedule
    learning_rate: float
    penalties: Sequence[float]  # On the squared weights, against the sum of the rows' losses. The best one is kept.


OF_WHOLE = _Method(
    schedule=Schedule(batch_size=128, epochs=30, least_steps=150, most_steps=3000),
    learning_rate=0.01,
    penalties=(0.1, 1.0, 10.0),
)
OF_PATCHES = _Method(
    schedule=Schedule(batch_size=16, epochs=10, least_steps=200, most_steps=3000),
    learning_rate=0.02,
    penalties=(0.7, 4.0),
)


class _Targets:
    """[rows, columns]: which outcomes each row's question lists, and their true shares."""

    def __init__(self, lessons: Lessons, layout: PartLayout) -> None:
        self.columns = [layout.columns_of(row.question) or [] for row in lessons.rows]
        self.is_listed = torch.zeros(len(lessons.rows), layout.column_count, dtype=torch.bool)
        self.shares = torch.zeros(self.is_listed.shape)
        for number, (row, columns) in enumerate(zip(lessons.rows, self.columns, strict=True)):
            shares = [row.truth.shares.get(outcome, 0.0) for outcome in row.question.outcomes]
            self.is_listed[number, columns] = True
            self.shares[number, columns] = torch.tensor(shares + [float(row.truth.label is None)] * layout.has_none)
        self._kind = QUESTION_TYPES[lessons.rows[0].question.type]

    def losses(self, scores: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """From [rows, copies, columns] to [rows, copies]."""
        is_listed, shares = (each[rows, None].to(scores.device) for each in (self.is_listed, self.shares))
        return self._kind.loss(scores.masked_fill(~is_listed, UNLISTED).log_softmax(-1), shares.expand_as(scores))


def fit_outcomes(
    key: str, lessons: Lessons, store: Store, epochs: float | None
) -> tuple[OutcomesPart, list[PartAnswer]]:
    """The part, and each row's answer from scorers that lacked its fold."""
    # In the order of their first use, which keeps a score's levels in theirs.
    outcomes = dict.fromkeys(outcome for row in lessons.rows for outcome in row.question.outcomes)
    layout = PartLayout(
        key=key,
        words=lessons.wordlist,
        columns=tuple(map(digest, outcomes)),
        has_none=any(row.truth.label is None for row in lessons.rows),
    )
    part = OutcomesPart(layout, store.patches.shape[-1], store.overall.shape[-1]).requires_grad_(False)
    targets = _Targets(lessons, layout)

    def whole(images: Tensor) -> Tensor:
        return store.overall[images, None].to(store.device)

    def patches(images: Tensor) -> Tensor:
        return store.patches_of(images).flatten(1, 2)

    held_out = [_fit_scorer(part.of_whole, OF_WHOLE, whole, lessons, targets, epochs)]
    if layout.column_count <= MAX_COLUMNS_BY_PATCH:
        held_out.append(_fit_scorer(part.of_patches, OF_PATCHES, patches, lessons, targets, epochs))
    scores = torch.stack(held_out, -1)  # [rows, columns, scorers]
    part.blend[: len(held_out)] = weights = _blend_weights(scores, targets, lessons.weights)
    return part, [
        PartAnswer(row[columns], layout.words.is_surprised_by(words))
        for row, columns, words in zip(scores @ weights, targets.columns, lessons.words, strict=True)
    ]


def _fit_scorer(
    stored: Scorer,
    method: _Method,
    vectors_of: Callable[[Tensor], Tensor],
    lessons: Lessons,
    targets: _Targets,
    epochs: float | None,
) -> Tensor:
    """Sets the weights of `stored`, and returns [rows, columns]: each row's scores from the copy without its fold."""
    learned, device = lessons.learned_without(FOLDS), vectors_of(lessons.images[:1]).device
    copies = torch.cartesian_prod(torch.tensor(method.penalties), torch.arange(FOLDS + 1.0))
    penalties, fold_left_out = copies[:, 0].to(device) / len(learned), copies[:, 1]
    _, _, column_count, width = stored.sought.shape
    scorer = Scorer(lessons.wordlist.width, column_count, width, len(copies)).to(device)

    def scores_of(batch: Tensor) -> Tensor:
        return scorer(vectors_of(lessons.images[batch]), lessons.word_vectors[batch].to(device))

    def loss_of(batch: Tensor) -> Tensor:
        weights = lessons.weights[batch, None] * (lessons.folds[batch, None] != fold_left_out)
        of_words = scorer.by_word[:, 1:].square().sum((1, 2))  # The constant is free.
        sizes = scorer.sought.square().sum((1, 2, 3)) + WORD_PENALTY_SHARE * of_words
        return (targets.losses(scores_of(batch), batch) * weights.to(device)).mean(0).sum() + sizes @ penalties

    rates = [([scorer.sought], method.learning_rate), ([scorer.by_word], WORD_RATE)]
    descend(rates, loss_of, learned, method.schedule.batch_size, method.schedule.steps_for(len(learned), epochs))
    scorer.requires_grad_(False)
    by_batch = []
    for batch in torch.arange(len(lessons.rows)).split(method.schedule.batch_size):
        by_fold = scores_of(batch).cpu().unflatten(1, (len(method.penalties), FOLDS + 1))
        by_batch.append(by_fold[torch.arange(len(batch)), :, lessons.folds[batch]])
    held_out = torch.cat(by_batch)  # [rows, penalties, columns]
    best = int((lessons.weights @ targets.losses(held_out)).argmin())
    on_all_folds = best * (FOLDS + 1) + FOLDS
    stored.load_state_dict({name: tensor[[on_all_folds]] for name, tensor in scorer.state_dict().items()})
    return held_out[:, best]


def _blend_weights(scores: Tensor, targets: _Targets, row_weights: Tensor) -> Tensor:
    """None is negative, and with few rows they stay near an even blend."""
    even = np.full(scores.shape[-1], 1 / scores.shape[-1])

    def cost(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.tensor(point, dtype=torch.float32, requires_grad=True)
        loss = row_weights @ targets.losses((scores @ weights)[:, None])[:, 0]
        (slope,) = torch.autograd.grad(loss, weights)
        return loss.item() + float(np.square(point - even).sum()), slope.numpy() + 2 * (point - even)

    best = minimize(cost, even, jac=True, method="L-BFGS-B", bounds=[(0, MOST_BLEND_WEIGHT)] * len(even))
    return torch.tensor(best.x, dtype=torch.float32)
