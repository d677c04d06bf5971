"""The `set` head's loss, and fitting a new head to vectors that were computed beforehand."""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from turnout.heads.formats.set import SetHead
from turnout.training.fitting.batches import with_post_error_repeats
from turnout.training.fitting.losses import Targets, answer_loss, none_loss
from turnout.training.fitting.set_features import Features
from turnout.training.fitting.trainable import TrainableModel, mixed_precision

BATCH_ROWS = 128
# An "epoch" is kept within these many steps, so a very small set is gone over more often, and a very large one less.
MIN_EPOCH_STEPS = 7
MAX_EPOCH_STEPS = 150
VALIDATIONS = 15  # About how many times a fit is validated.
TEMPERATURES = (0.8, 1, 1.3, 1.7, 2.3, 3)
ABSENT_WEIGHT = 0.2  # The share of made-up option lists that lack the right option.
PADDING = -1


@dataclass(frozen=True)
class HeadFit:
    weights: dict[str, Tensor]  # A `SetHead`'s state dict.
    row_losses: Tensor  # On each validation row.

    @property
    def loss(self) -> float:
        return float(self.row_losses.mean())


@dataclass(frozen=True)
class SetObjective:
    """The loss of any `SetHead`, given the base model's vectors for the options."""

    model: TrainableModel  # Only for its device and precision.
    option_vectors: Tensor  # [options, width], for the options of all questions.
    option_indices: dict[bytes, Tensor]  # By the key of a list of options: where they are in `option_vectors`.

    def losses(self, head: SetHead, features: Features) -> Tensor:
        """Each row's weighted loss. While the head is in training mode, a choice also teaches "none of these"."""
        logits, none_logits = self._logits(head, features)
        targets = Targets.of([features.data.targets[row] for row in features.rows], self.model.device)
        losses = answer_loss(logits, targets)
        if head.training:
            losses = losses + _none_loss_on_sublists(logits, none_logits, targets) * targets.has_options
        return losses * targets.weights

    @torch.no_grad()
    def validation_losses(self, head: SetHead, features: Features) -> Tensor:
        """`losses` at the best of a few temperatures, since calibration will mend over-confidence later."""
        head.eval()
        log_scale = head.log_scale.clone()
        trials = []
        for temperature in TEMPERATURES:
            head.log_scale.copy_(log_scale - math.log(temperature))
            trials.append(self.losses(head, features))
        head.log_scale.copy_(log_scale)
        return min(trials, key=lambda losses: float(losses.mean()))

    def fit(
        self, training: Features, validation: Features, epochs: int, seed: int, start: SetHead | None = None
    ) -> HeadFit:
        """Train a new head, or a copy of `start`, and return it as it was when it did best on `validation`."""
        torch.manual_seed(seed)
        head = self._new_head(training)
        if start is not None:
            head.load_state_dict(start.state_dict())
        positions = _positions_in_an_epoch(training)
        epoch_steps = min(max(len(positions) / BATCH_ROWS, MIN_EPOCH_STEPS), MAX_EPOCH_STEPS)
        steps = int(epochs * epoch_steps)
        optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps, pct_start=0.1)
        batches = _shuffled_batches(positions)
        best: HeadFit | None = None
        for steps_left in reversed(range(steps)):
            batch = training.select(next(batches))
            self.losses(head.train(), batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if steps_left % (steps // VALIDATIONS) == 0:
                losses = self.validation_losses(head, validation)
                if best is None or float(losses.mean()) < best.loss:
                    best = HeadFit(deepcopy(head.state_dict()), losses)
        assert best is not None  # The last step is always validated.
        return HeadFit({name: weight.cpu() for name, weight in best.weights.items()}, best.row_losses)

    def _new_head(self, training: Features) -> SetHead:
        """Random weights, and the statistics with which each tower standardises its input."""
        head = SetHead(self.model.width).to(self.model.device)
        for tower, inputs in ((head.request, training.values), (head.option, self.option_vectors)):
            spread, mean = torch.std_mean(inputs.float(), dim=0, correction=0)
            tower.mean.copy_(mean)
            tower.spread.copy_(spread + 0.1 * spread.mean() + 1e-4)  # The floor keeps a flat dimension from blowing up.
        return head

    def _logits(self, head: SetHead, features: Features) -> tuple[Tensor, Tensor]:
        """[rows, most options], padded with -inf, and the [rows] logits of "none of these"."""
        device = self.model.device
        option_lists = []
        for row in features.rows:
            options = features.data.readouts[row].options
            assert options is not None  # The set format gives every question its options.
            option_lists.append(self.option_indices[options.key])
        indices = pad_sequence(option_lists, batch_first=True, padding_value=PADDING).to(device)
        # Only the options that these rows use are encoded, each once. `columns` finds a row's own among them.
        used, columns = indices.clamp(min=0).unique(return_inverse=True)
        with mixed_precision(self.model):
            requests, none_logits = head.encode_requests(features.values.to(device))
            encoded_options = head.encode_options(self.option_vectors[used.cpu()].to(device))
        logits = (requests @ encoded_options.T).gather(1, columns).masked_fill(indices == PADDING, -torch.inf)
        return logits, none_logits[:, 0]


def _none_loss_on_sublists(logits: Tensor, none_logits: Tensor, targets: Targets) -> Tensor:
    """Teaches "none of these" on a random part of each row's list, once with the right option and once without.

    An option's logit does not depend on the other options, so these shorter lists need no further pass.
    """
    is_right = targets.shares > 0
    # Each row keeps its own share of the wrong options. A third of the rows draw a share above 1, and keep them all.
    is_kept = torch.rand_like(logits) < 1.5 * torch.rand_like(none_logits)[:, None]
    without_right = logits.masked_fill(is_right | ~is_kept, -1e4)  # Not -inf, since no option may be left.
    with_right = torch.where(is_right, logits, without_right)
    loss_if_present = none_loss(with_right, none_logits, ~targets.answerable)
    loss_if_absent = none_loss(without_right, none_logits, torch.ones_like(none_logits))
    return (1 - ABSENT_WEIGHT) * loss_if_present + ABSENT_WEIGHT * loss_if_absent


def _positions_in_an_epoch(training: Features) -> Tensor:
    """Indices into `training.rows`: each row once, and those that follow an error several times."""
    data = training.data
    position_of_row = {row: position for position, row in enumerate(training.rows)}
    packs = with_post_error_repeats(data.cases, data.packs)
    rows = data.rows_of([case for pack in packs for case in pack.cases])
    return torch.tensor([position_of_row[row] for row in rows if row in position_of_row])


def _shuffled_batches(positions: Tensor) -> Iterator[Tensor]:
    """Never ends."""
    while True:
        shuffled = positions[torch.randperm(len(positions))]
        yield from shuffled.tensor_split(math.ceil(len(positions) / BATCH_ROWS))
