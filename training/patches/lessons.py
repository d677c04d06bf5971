"""What one part of a `patches` head learns from, as tensors, and the loop that all its fits share."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import get_cosine_schedule_with_warmup

from turnout.heads.patches.wordlist import RequestWords, Wordlist
from turnout.training.matching.rows import Row

FOLDS = 5
WORD_GROUPS = 2  # A word of a single group teaches nothing, and could give away that group's text.
MAX_WORDS = 2048
NEW_WORDS_SHARE = 0.1  # Where this share of the questions have a word of their own, new words are ordinary.
MAX_SQUARED_LENGTH = 4.0  # On average, of the state's words and of the question's. So a long text drowns nothing.
WARM_UP_SHARE = 0.1


@dataclass(frozen=True)
class Lessons:
    """Each tensor has one entry for each row. Folds are numbered from 0, and the number FOLDS holds no row out."""

    rows: Sequence[Row]
    words: list[RequestWords]
    wordlist: Wordlist
    word_vectors: Tensor
    images: Tensor  # The numbers of their images, in the store.
    folds: Tensor
    weights: Tensor

    @classmethod
    def of(cls, rows: Sequence[Row], images: Sequence[int]) -> "Lessons":
        words = [RequestWords.of(row.case, row.question) for row in rows]
        wordlist = _wordlist(words, [row.group for row in rows])
        weights = torch.tensor([row.weight for row in rows])
        return cls(
            rows=rows,
            words=words,
            wordlist=wordlist,
            word_vectors=torch.stack([wordlist.vector(each) for each in words]),
            images=torch.tensor(images),
            folds=torch.tensor([row.fold % FOLDS for row in rows]),
            weights=weights / weights[weights > 0].mean(),
        )

    def learned_without(self, fold: int) -> Tensor:
        return torch.nonzero((self.folds != fold) & (self.weights > 0))[:, 0]


def _wordlist(words: Sequence[RequestWords], groups: Sequence[str]) -> Wordlist:
    groups_with: dict[int, set[str]] = defaultdict(set)
    counts: dict[int, int] = defaultdict(int)
    for each, group in zip(words, groups, strict=True):
        for word in each.asked | each.stated:
            counts[word] += 1
            if len(groups_with[word]) < WORD_GROUPS:
                groups_with[word].add(group)
    asked = frozenset[int]().union(*(each.asked for each in words))
    shares = {word: count / len(words) for word, count in counts.items() if len(groups_with[word]) >= WORD_GROUPS}
    variances = {word: share * (1 - share) for word, share in shares.items()}
    # A question's word that never varies teaches nothing, but it must be listed in order not to count as new.
    useful = [word for word in shares if word in asked or variances[word]]
    kept = sorted(useful, key=lambda word: (word not in asked, -shares[word], word))[:MAX_WORDS]
    kept.sort(key=lambda word: -variances[word])
    weight_by_source = {}
    for is_asked in (True, False):
        squared_length = sum(variances[word] for word in kept if (word in asked) == is_asked)
        weight_by_source[is_asked] = math.sqrt(MAX_SQUARED_LENGTH / max(squared_length, MAX_SQUARED_LENGTH))
    listed = set(kept)
    return Wordlist(
        hashes=kept,
        shares=[shares[word] for word in kept],
        weights=[weight_by_source[word in asked] for word in kept],
        expects_new_words=sum(not each.asked <= listed for each in words) >= NEW_WORDS_SHARE * len(words),
    )


@dataclass(frozen=True, kw_only=True)
class Schedule:
    batch_size: int
    epochs: float
    least_steps: int
    most_steps: int

    def steps_for(self, count: int, epochs: float | None) -> int:
        """`epochs` is what the user asked for, which no bound overrules."""
        steps = math.ceil((epochs or self.epochs) * count / min(self.batch_size, count))
        return steps if epochs else min(max(steps, self.least_steps), self.most_steps)


def descend(
    rates: Iterable[tuple[Iterable[nn.Parameter], float]],
    loss_of: Callable[[Tensor], Tensor],
    rows: Tensor,
    batch_size: int,
    steps: int,
    weight_decay: float = 0.0,
) -> None:
    """`rates` pairs some parameters with their learning rate. `loss_of` takes a batch of `rows`."""
    groups = [{"params": list(parameters), "lr": rate} for parameters, rate in rates]
    optimizer = torch.optim.AdamW(groups, weight_decay=weight_decay, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, round(WARM_UP_SHARE * steps), steps)
    waiting = rows[:0]
    for _ in range(steps):
        if len(waiting) < batch_size:
            waiting = torch.cat([waiting, rows[torch.randperm(len(rows))]])
        batch, waiting = waiting[:batch_size], waiting[batch_size:]
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()
        schedule.step()
