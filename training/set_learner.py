"""Training the `set` head: first alone on a frozen base, which also settles the depth, then with a LoRA."""

import logging
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from turnout.engine.backbone import Backbone, means
from turnout.engine.interface import Variant
from turnout.engine.plan import whole_pass
from turnout.heads.cases import Case
from turnout.heads.segments import Segment
from turnout.heads.set import SetFormat, SetHead
from turnout.heads.vocabulary import Vocabulary
from turnout.training.batches import Pack, by_tokens, oversampled
from turnout.training.lora import PASS_TOKENS, mixed_precision
from turnout.training.losses import Targets, answer_loss, none_loss
from turnout.training.recipe import BATCH_CASES
from turnout.training.rendered import Rendered

log = logging.getLogger(__name__)

DEPTH_SHARES = (1 / 8, 1 / 4, 1 / 2, 1)
TRIAL_CASES, TRIAL_TOKENS = 1500, 120_000  # Depths are compared on this much of the training split.
HEAD_BATCH, HEAD_EPOCHS, BRIEF_EPOCHS = 128, 30, 4
EPOCH_STEPS = (7, 150)  # A very small set is gone over more often than that, and a very large one less.
ABSENT_WEIGHT = 0.2  # The share of made-up option lists that lack the right option.


class SetLearner:
    learning_rates = (1e-3, 1.5e-4)

    def __init__(
        self, backbone: Backbone, vocabulary: Vocabulary, training: list[Case], validation: list[Case], seed: int
    ) -> None:
        self.backbone, self.seed = backbone, seed
        self.width = backbone.output_rows([0])[0].shape[1]
        self.head = SetHead(self.width).to(backbone.device)
        self.format = SetFormat(vocabulary, self.head)  # For its layout only.
        self.training, self.validation = (Rendered(cases, self.format, vocabulary) for cases in (training, validation))
        lists = {r.options.key: r.options for r in self.training.readouts + self.validation.readouts if r.options}
        self.options = list({s.key: s for options in lists.values() for s in options.segments}.values())
        index = {segment.key: n for n, segment in enumerate(self.options)}
        self._members = {key: torch.tensor([index[s.key] for s in options.segments]) for key, options in lists.items()}
        self._option_features = torch.empty(0)
        # Options take no gradient, and are encoded again often enough to cost a fraction of what the states do.
        step_tokens = BATCH_CASES * sum(pack.tokens for pack in self.training.packs) / len(training)
        self._refresh_steps = math.ceil(2 * sum(len(s.tokens) for s in self.options) / step_tokens)

    def fit_frozen(self, max_work: float, for_adapter: bool) -> dict[str, Any]:
        """Choose a depth and fit the head there. The result is for `take`, and can be saved.

        Deep cuts are tried only if an epoch on them, in parameters times tokens, is within `max_work`.
        """
        layers, tokens = self.backbone.layers, sum(pack.tokens for pack in self.training.packs)
        cuts = sorted({max(1, round(share * len(layers))) for share in DEPTH_SHARES})
        depths = cuts[:2] + [
            d for d in cuts[2:] if tokens * sum(w.numel() for w in layers[:d].parameters()) <= max_work
        ]
        options = self._encode_options(depths)
        trial, checks = self._sample(self.training.packs, 1), self._sample(self.validation.packs, 1 / 2)
        (rows, features), (check_rows, check_features) = (
            self._features(data, packs, depths, "Comparing depths")
            for data, packs in ((self.training, trial), (self.validation, checks))
        )
        losses = {}
        for n, depth in enumerate(depths):
            self._option_features = options[n]
            losses[depth] = self._fit_head(rows, features[n], check_rows, check_features[n], HEAD_EPOCHS)
        best = min(losses.values(), key=lambda loss: float(loss.mean()))
        # Within two standard errors of the paired difference, the data cannot tell two depths apart. A frozen
        # base then takes the cheaper one. An adapter gains from more layers, so it takes the best.
        margin = 0 if for_adapter else 2
        depth = next(d for d, loss in losses.items() if (loss - best).mean() <= margin * _standard_error(loss - best))
        scores = ", ".join(f"{loss.mean():.3f} at {d}" for d, loss in losses.items())
        log.info("Validation loss by depth: %s. Using %d of %d layers.", scores, depth, len(self.backbone.layers))

        self._option_features = options[depths.index(depth)]
        (brief_loss, brief), (loss, long) = self._fit_heads(depth)
        log.info(
            "Validation loss with the base frozen: %.4f after a brief fit, %.4f after a long one", brief_loss, loss
        )
        return {"depth": depth, "best": brief if brief_loss < loss else long, "brief": brief}

    def take(self, fitted: dict[str, Any]) -> int:
        """Take up the result of `fit_frozen`, and return its depth."""
        self.head.to(self.backbone.device).load_state_dict(fitted["best"])
        self._brief = fitted["brief"]
        self.backbone.select(Variant(depth=fitted["depth"]))
        return int(fitted["depth"])

    def begin(self) -> None:
        # A head that already knows the training split by heart would leave the adapter nothing to learn from.
        self.head.load_state_dict(self._brief)

    def finish(self) -> None:
        # The head has had only the adapter's few epochs. With the adapter fixed, it can have as many as it needs.
        depth, head = len(self.backbone.decoder.layers), self.head
        self._option_features = self._encode_options([depth])[0]
        fits = [(self.validation_loss(), head.state_dict()), *self._fit_heads(depth)]
        self.head = head
        head.load_state_dict(min(fits, key=lambda fit: fit[0])[1])

    def begin_step(self, step: int, resumed: bool) -> bool:
        if fresh := step % self._refresh_steps == 0 or resumed:
            self._option_features = self._encode_options([len(self.backbone.decoder.layers)])[0]
        return fresh

    def loss(self, cases: Sequence[int], step: int) -> Tensor:
        rows = self.training.rows_of(cases)
        with mixed_precision(self.backbone):
            features = torch.cat(self.backbone.vectors(_segments(self.training, rows))).view(len(rows), -1)
        return self._losses(self.training, rows, features).sum()

    def validation_loss(self) -> float:
        depth, kept = [len(self.backbone.decoder.layers)], self._option_features
        self._option_features = self._encode_options(depth)[0]
        rows, features = self._features(self.validation, self.validation.packs, depth, None)
        loss = float(self._check(rows, features[0]).mean())
        self._option_features = kept
        return loss

    def _losses(self, data: Rendered, rows: Sequence[int], features: Tensor) -> Tensor:
        """Each row's weighted loss. In training, a choice also teaches "none of these"."""
        device = self.backbone.device
        lists = [self._members[options.key] for row in rows if (options := data.readouts[row].options)]
        members = pad_sequence(lists, batch_first=True, padding_value=-1).to(device)
        used, columns = members.clamp(min=0).unique(return_inverse=True)
        with mixed_precision(self.backbone):
            vectors, none = self.head.encode_requests(features.to(device))
            encoded = self.head.encode_options(self._option_features[used.cpu()].to(device))
        logits = (vectors @ encoded.T).gather(1, columns).masked_fill(members < 0, -torch.inf)
        targets = Targets.of([data.targets[row] for row in rows], device)
        losses = answer_loss(logits, targets)
        if self.head.training:
            losses = losses + _subset_loss(logits, none[:, 0], targets) * targets.is_choice
        return losses * targets.weights

    def _fit_heads(self, depth: int) -> list[tuple[float, dict[str, Tensor]]]:
        """New heads on the whole training split, fitted briefly and at length, each after its validation loss."""
        rows, features = self._features(self.training, self.training.packs, [depth], "Reading cases")
        check_rows, check_features = self._features(self.validation, self.validation.packs, [depth], None)
        fits = []
        for epochs in (BRIEF_EPOCHS, HEAD_EPOCHS):
            loss = float(self._fit_head(rows, features[0], check_rows, check_features[0], epochs).mean())
            fits.append((loss, self.head.cpu().state_dict()))
        return fits

    def _fit_head(
        self, rows: list[int], features: Tensor, check_rows: list[int], check_features: Tensor, epochs: int
    ) -> Tensor:
        """Replaces `self.head`, and returns its loss on each validation row."""
        torch.manual_seed(self.seed)
        self.head = SetHead(self.width).to(self.backbone.device)
        for tower, seen in ((self.head.request, features), (self.head.option, self._option_features)):
            spread, mean = torch.std_mean(seen.float(), dim=0, correction=0)
            tower.mean.copy_(mean)
            tower.spread.copy_(spread + 0.1 * spread.mean() + 1e-4)
        place = {row: n for n, row in enumerate(rows)}
        repeated = self.training.rows_of(
            [n for p in oversampled(self.training.cases, self.training.packs) for n in p.cases]
        )
        pool = torch.tensor([place[row] for row in repeated if row in place])
        steps = int(epochs * min(max(len(pool) / HEAD_BATCH, EPOCH_STEPS[0]), EPOCH_STEPS[1]))
        optimizer = torch.optim.AdamW(self.head.parameters(), weight_decay=0.05, fused=True)
        rate = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=steps, pct_start=0.1)
        best, best_state = None, {}
        for step, batch in zip(range(1, steps + 1), _endless(pool), strict=False):
            self.head.train()
            self._losses(self.training, [rows[n] for n in batch.tolist()], features[batch]).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            rate.step()
            if (steps - step) % (steps // 15) == 0:
                losses = self._check(check_rows, check_features)
                if best is None or losses.mean() < best.mean():
                    best, best_state = losses, deepcopy(self.head.state_dict())
        assert best is not None
        self.head.load_state_dict(best_state)
        return best

    @torch.no_grad()
    def _check(self, rows: list[int], features: Tensor) -> Tensor:
        """Validation losses at the best of a few temperatures, since calibration will mend over-confidence."""
        self.head.eval()
        scale, trials = self.head.log_scale.clone(), []
        for temperature in (0.8, 1, 1.3, 1.7, 2.3, 3):
            self.head.log_scale.copy_(scale - math.log(temperature))
            trials.append(self._losses(self.validation, rows, features))
        self.head.log_scale.copy_(scale)
        return min(trials, key=lambda losses: float(losses.mean()))

    def _features(
        self, data: Rendered, packs: Sequence[Pack], depths: list[int], title: str | None
    ) -> tuple[list[int], Tensor]:
        """The packs' rows, and their features as [depths, rows, features]."""
        passes = [data.rows_of(cases) for cases in by_tokens(packs, PASS_TOKENS)]
        parts = [
            self._read(_segments(data, rows), depths).view(len(depths), len(rows), -1)
            for rows in tqdm(passes, title, unit="pass", disable=title is None)
        ]
        return [row for rows in passes for row in rows], torch.cat(parts, dim=1)

    def _encode_options(self, depths: list[int]) -> Tensor:
        passes = by_tokens([Pack([n], len(s.tokens)) for n, s in enumerate(self.options)], PASS_TOKENS)
        return torch.cat([self._read([self.options[n] for n in chosen], depths) for chosen in passes], dim=1)

    @torch.no_grad()
    def _read(self, segments: list[Segment], depths: list[int]) -> Tensor:
        """[depths, reads, width] from one pass. A shallower depth is that layer's output under the final norm."""
        backbone, inner = self.backbone, list[Tensor]()
        backbone.select(Variant(depth=depths[-1]))
        batch = whole_pass(segments, backbone.recurrent)

        def tap(_: nn.Module, __: object, output: Tensor) -> None:
            inner.append(backbone.decoder.norm(output[0]))

        with ExitStack() as hooks, mixed_precision(backbone):
            for depth in depths[:-1]:
                hooks.enter_context(backbone.layers[depth - 1].register_forward_hook(tap))
            final = backbone.hidden(batch)
        return torch.stack([means(hidden, batch, segments) for hidden in (*inner, final)]).cpu()

    def _sample(self, packs: Sequence[Pack], share: float) -> list[Pack]:
        chosen, cases, tokens = [], 0, 0
        for pack in random.Random(self.seed).sample(packs, len(packs)):
            if cases >= share * TRIAL_CASES or tokens >= share * TRIAL_TOKENS:
                break
            chosen.append(pack)
            cases, tokens = cases + len(pack.cases), tokens + pack.tokens
        return chosen


def _subset_loss(logits: Tensor, none: Tensor, targets: Targets) -> Tensor:
    """A logit does not depend on the other options, so shorter lists, with the right one or without, come free."""
    right = targets.shares > 0
    kept = torch.rand_like(logits) < 1.5 * torch.rand_like(none)[:, None]
    wrong = logits.masked_fill(right | ~kept, -1e4)
    present = none_loss(torch.where(right, logits, wrong), none, ~targets.answerable)
    absent = none_loss(wrong, none, torch.ones_like(none))
    return (1 - ABSENT_WEIGHT) * present + ABSENT_WEIGHT * absent


def _segments(data: Rendered, rows: Sequence[int]) -> list[Segment]:
    return [segment for row in rows for segment in data.readouts[row].segments]


def _endless(pool: Tensor) -> Iterator[Tensor]:
    while True:
        yield from pool[torch.randperm(len(pool))].tensor_split(math.ceil(len(pool) / HEAD_BATCH))


def _standard_error(values: Tensor) -> float:
    return float(values.std(correction=0)) / math.sqrt(len(values))
