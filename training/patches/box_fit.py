"""Fitting the part that places boxes: once without each fold, to learn how sure it may be, and once on them all."""

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from turnout.heads.patches.head import BOXES, BoxPart, PartAnswer, PartLayout
from turnout.heads.patches.locator import SUPPORT, Locator, closeness_to_middle, overlaps, settle
from turnout.heads.questions.edges import MIN_OVERLAP, Edges
from turnout.training.patches.lessons import FOLDS, Lessons, Schedule, descend
from turnout.training.patches.store import Store

SCHEDULE = Schedule(batch_size=8, epochs=8, least_steps=200, most_steps=5000)
LEARNING_RATE, WEIGHT_DECAY = 0.01, 0.05
OVERLAP_WEIGHT = 4.0  # Of the edges' loss, against that of finding the target.
# With few misses to learn from, the confidence stays near these weights, for each of `BoxPart.all_signs`.
USUAL_SIGN_WEIGHTS = (0.5, 0.5, 0.0, -1.0)
PULL_TO_USUAL = 1.0
# An answer is unusual if it has less support than all but this share of the held-out hits, unless it has this much.
UNUSUAL_SHARE, AMPLE_SUPPORT = 0.05, 3.0  # As log odds, so 95% of the vote.


def fit_boxes(lessons: Lessons, store: Store, epochs: float | None) -> tuple[BoxPart, list[PartAnswer]]:
    """The part, and each row's answer from a locator that lacked its fold."""
    part = BoxPart(PartLayout(key=BOXES, words=lessons.wordlist), store.patches.shape[-1])
    boxes = torch.tensor([Edges.from_text(str(row.truth.label)) for row in lessons.rows])
    edges, signs = torch.zeros(len(boxes), 4), torch.zeros(len(boxes), part.confidence.in_features)
    for fold in tqdm(range(FOLDS + 1), "Learning to place boxes", unit="fit"):
        locator = _fit_locator(lessons, lessons.learned_without(fold), boxes, store, epochs)
        for number in torch.nonzero(lessons.folds == fold)[:, 0].tolist():
            words = lessons.word_vectors[[number]].to(store.device)
            placing = settle(locator(store.patches_of(lessons.images[[number]]), words))
            edges[number], signs[number] = placing.edges[0], part.all_signs(placing.signs[0], lessons.words[number])
    part.locator = locator.cpu()
    hits = overlaps(edges, boxes) >= MIN_OVERLAP
    _fit_confidence(part.confidence, signs, hits)
    if hits.any():
        part.least_support.copy_(signs[hits, SUPPORT].quantile(UNUSUAL_SHARE).clamp(max=AMPLE_SUPPORT))
    return part, [part.answer_from(*each) for each in zip(edges, signs, lessons.words, strict=True)]


def _fit_locator(lessons: Lessons, learned: Tensor, boxes: Tensor, store: Store, epochs: float | None) -> Locator:
    _, rows, columns, width = store.patches.shape
    locator = Locator(lessons.wordlist.width, width).to(store.device)

    def loss_of(batch: Tensor) -> Tensor:
        votes = locator(store.patches_of(lessons.images[batch]), lessons.word_vectors[batch].to(store.device))
        shares = closeness_to_middle(boxes[batch], rows, columns) * lessons.weights[batch, None]
        questions, patches = torch.nonzero(shares, as_tuple=True)  # Only patches on the target vote for its edges.
        misplaced = 1 - overlaps(votes.boxes[questions, patches], boxes[batch][questions].to(store.device))
        losses = OVERLAP_WEIGHT * misplaced - votes.scores.log_softmax(-1)[questions, patches]
        return losses @ shares[questions, patches].to(store.device) / len(batch)

    if len(learned):
        steps = SCHEDULE.steps_for(len(learned), epochs)
        descend([(locator.parameters(), LEARNING_RATE)], loss_of, learned, SCHEDULE.batch_size, steps, WEIGHT_DECAY)
    return locator.requires_grad_(False)


def _fit_confidence(confidence: torch.nn.Linear, signs: Tensor, hits: Tensor) -> None:
    """Logistic regression. As Platt did, it takes each label as slightly unsure, so all hits never give certainty."""
    usual, centre = torch.tensor(USUAL_SIGN_WEIGHTS), signs.mean(0)
    targets = torch.where(hits, (hits.sum() + 1) / (hits.sum() + 2), 1 / ((~hits).sum() + 2))
    weights, bias = usual.clone().requires_grad_(), torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights, bias], max_iter=100, line_search_fn="strong_wolfe")

    def cost() -> Tensor:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits((signs - centre) @ weights + bias, targets, reduction="sum")
        loss = loss + PULL_TO_USUAL * (weights - usual).square().sum()
        loss.backward()
        return loss

    optimizer.step(cost)
    confidence.requires_grad_(False)
    confidence.weight.copy_(weights.detach())
    confidence.bias.copy_((bias - centre @ weights).detach())
