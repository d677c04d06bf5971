"""The `set` head's loss, and fitting a new head to hidden states that stay as they are."""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from turnout.engine.tree.backbone import Backbone
from turnout.heads.formats.set import SetHead
from turnout.training.fitting.batches import oversampled
from turnout.training.fitting.lora import mixed_precision
from turnout.training.fitting.losses import Targets, answer_loss, none_loss
from turnout.training.fitting.set_features import Features

BATCH = 128
EPOCH_STEPS = (7, 150)  # A very small set is gone over more often than that, and a very large one less.
ABSENT_WEIGHT = 0.2  # The share of made-up option lists that lack the right option.


@dataclass(frozen=True)
class Objective:
    backbone: Backbone  # For its device and precision.
    members: dict[bytes, Tensor]  # Each list's rows in `options`.
    options: Tensor

    def losses(self, head: SetHead, features: Features) -> Tensor:
        """Each row's weighted loss. In training, a choice also teaches "none of these"."""
        device, data = self.backbone.device, features.data
        lists = [self.members[options.key] for row in features.rows if (options := data.readouts[row].options)]
        members = pad_sequence(lists, batch_first=True, padding_value=-1).to(device)
        used, columns = members.clamp(min=0).unique(return_inverse=True)
        with mixed_precision(self.backbone):
            vectors, none = head.encode_requests(features.values.to(device))
            encoded = head.encode_options(self.options[used.cpu()].to(device))
        logits = (vectors @ encoded.T).gather(1, columns).masked_fill(members < 0, -torch.inf)
        targets = Targets.of([data.targets[row] for row in features.rows], device)
        losses = answer_loss(logits, targets)
        if head.training:
            losses = losses + _subset_loss(logits, none[:, 0], targets) * targets.has_options
        return losses * targets.weights

    @torch.no_grad()
    def check(self, head: SetHead, features: Features) -> Tensor:
        """The losses at the best of a few temperatures, since calibration will mend over-confidence."""
        head.eval()
        scale, trials = head.log_scale.clone(), []
        for temperature in (0.8, 1, 1.3, 1.7, 2.3, 3):
            head.log_scale.copy_(scale - math.log(temperature))
            trials.append(self.losses(head, features))
        head.log_scale.copy_(scale)
        return min(trials, key=lambda losses: float(losses.mean()))

    def fit(self, training: Features, validation: Features, epochs: int, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
        """A new head's loss on each validation row at its best step, and its weights then."""
        torch.manual_seed(seed)
        head, data = SetHead(self.options.shape[1]).to(self.backbone.device), training.data
        for tower, seen in ((head.request, training.values), (head.option, self.options)):
            spread, mean = torch.std_mean(seen.float(), dim=0, correction=0)
            tower.mean.copy_(mean)
            tower.spread.copy_(spread + 0.1 * spread.mean() + 1e-4)
        place = {row: n for n, row in enumerate(training.rows)}
        repeated = data.rows_of([n for pack in oversampled(data.cases, data.packs) for n in pack.cases])
        pool = torch.tensor([place[row] for row in repeated if row in place])
        steps = int(epochs * min(max(len(pool) / BATCH, EPOCH_STEPS[0]), EPOCH_STEPS[1]))
        optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.05, fused=True)
        rate = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps, pct_start=0.1)
        best, best_state = None, {}
        for step, batch in zip(range(1, steps + 1), _endless(pool), strict=False):
            self.losses(head.train(), training.only(batch)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            rate.step()
            if (steps - step) % (steps // 15) == 0:
                losses = self.check(head, validation)
                if best is None or losses.mean() < best.mean():
                    best, best_state = losses, deepcopy(head.state_dict())
        assert best is not None
        return best, {name: value.cpu() for name, value in best_state.items()}


def _subset_loss(logits: Tensor, none: Tensor, targets: Targets) -> Tensor:
    """A logit does not depend on the other options, so shorter lists, with the right one or without, come free."""
    right = targets.shares > 0
    kept = torch.rand_like(logits) < 1.5 * torch.rand_like(none)[:, None]
    wrong = logits.masked_fill(right | ~kept, -1e4)
    present = none_loss(torch.where(right, logits, wrong), none, ~targets.answerable)
    absent = none_loss(wrong, none, torch.ones_like(none))
    return (1 - ABSENT_WEIGHT) * present + ABSENT_WEIGHT * absent


def _endless(pool: Tensor) -> Iterator[Tensor]:
    while True:
        yield from pool[torch.randperm(len(pool))].tensor_split(math.ceil(len(pool) / BATCH))
