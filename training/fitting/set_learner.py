"""Training the `set` head: first alone on a frozen base, which also settles the depth, then with a LoRA."""

import logging
import math
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turnout.engine.interface import Variant
from turnout.engine.tree.backbone import Backbone
from turnout.heads.cases import Case
from turnout.heads.formats.set import SetFormat, SetHead
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.training.fitting.batches import Pack
from turnout.training.fitting.lora import mixed_precision
from turnout.training.fitting.recipe import BATCH_CASES
from turnout.training.fitting.rendered import Rendered
from turnout.training.fitting.set_features import Features, read_cases, read_options
from turnout.training.fitting.set_fitting import Objective

log = logging.getLogger(__name__)

DEPTH_SHARES = (1 / 8, 1 / 4, 1 / 2, 1)
TRIAL_CASES, TRIAL_TOKENS = 1500, 120_000  # Depths are compared on this much of the training split.
HEAD_EPOCHS, BRIEF_EPOCHS = 30, 4


class SetLearner:
    learning_rates = (1e-3, 1.5e-4)

    def __init__(
        self, backbone: Backbone, vocabulary: Vocabulary, training: list[Case], validation: list[Case], seed: int
    ) -> None:
        self.backbone, self.seed = backbone, seed
        self.head = SetHead(backbone.output_rows([0])[0].shape[1]).to(backbone.device)
        self.format = SetFormat(vocabulary, self.head)  # For its layout only.
        self.training, self.validation = (Rendered(cases, self.format, vocabulary) for cases in (training, validation))
        lists = {r.options.key: r.options for r in self.training.readouts + self.validation.readouts if r.options}
        self.options = list({s.key: s for options in lists.values() for s in options.segments}.values())
        index = {segment.key: n for n, segment in enumerate(self.options)}
        self._members = {key: torch.tensor([index[s.key] for s in options.segments]) for key, options in lists.items()}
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
        objectives = self._objectives(depths)
        trial, checks = (
            read_cases(self.backbone, data, self._sample(data.packs, share), depths, "Comparing depths")
            for data, share in ((self.training, 1), (self.validation, 1 / 2))
        )
        losses = {d: objectives[n].fit(trial[n], checks[n], HEAD_EPOCHS, self.seed)[0] for n, d in enumerate(depths)}
        best = min(losses.values(), key=lambda loss: float(loss.mean()))
        # Within two standard errors of the paired difference, the data cannot tell two depths apart. A frozen
        # base then takes the cheaper one. An adapter gains from more layers, so it takes the best.
        margin = 0 if for_adapter else 2
        depth = next(d for d, loss in losses.items() if (loss - best).mean() <= margin * _standard_error(loss - best))
        scores = ", ".join(f"{loss.mean():.3f} at {d}" for d, loss in losses.items())
        log.info("Validation loss by depth: %s. Using %d of %d layers.", scores, depth, len(self.backbone.layers))

        chosen = depths.index(depth)
        whole = (self._whole(sampled[chosen], depth) for sampled in (trial, checks))
        (brief_loss, brief), (loss, long) = self._fit_heads(objectives[chosen], *whole)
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
        depth, objective = self._depth, self._objective_now()
        training, validation = (self._read(data, depth) for data in (self.training, self.validation))
        fits = [(float(objective.check(self.head, validation).mean()), self.head.state_dict())]
        fits += self._fit_heads(objective, training, validation)
        self.head.load_state_dict(min(fits, key=lambda fit: fit[0])[1])

    def begin_step(self, step: int, resumed: bool) -> bool:
        if fresh := step % self._refresh_steps == 0 or resumed:
            self._objective = self._objective_now()
        return fresh

    def loss(self, cases: Sequence[int], step: int) -> Tensor:
        rows = self.training.rows_of(cases)
        with mixed_precision(self.backbone):
            values = torch.cat(self.backbone.vectors(self.training.segments_of(rows))).view(len(rows), -1)
        return self._objective.losses(self.head, Features(self.training, rows, values)).sum()

    def validation_loss(self) -> float:
        return float(self._objective_now().check(self.head, self._read(self.validation, self._depth)).mean())

    @property
    def _depth(self) -> int:
        return len(self.backbone.decoder.layers)

    def _objectives(self, depths: list[int]) -> list[Objective]:
        return [Objective(self.backbone, self._members, at) for at in read_options(self.backbone, self.options, depths)]

    def _objective_now(self) -> Objective:
        return self._objectives([self._depth])[0]

    def _read(self, data: Rendered, depth: int) -> Features:
        title = "Reading cases" if data is self.training else None
        return read_cases(self.backbone, data, data.packs, [depth], title)[0]

    def _whole(self, sampled: Features, depth: int) -> Features:
        return sampled if len(sampled.rows) == len(sampled.data.targets) else self._read(sampled.data, depth)

    def _fit_heads(self, objective: Objective, training: Features, validation: Features) -> list[tuple[float, Any]]:
        """New heads, fitted briefly and at length, each after its validation loss."""
        fits = (objective.fit(training, validation, epochs, self.seed) for epochs in (BRIEF_EPOCHS, HEAD_EPOCHS))
        return [(float(losses.mean()), state) for losses, state in fits]

    def _sample(self, packs: Sequence[Pack], share: float) -> list[Pack]:
        chosen, cases, tokens = [], 0, 0
        for pack in random.Random(self.seed).sample(packs, len(packs)):
            if cases >= share * TRIAL_CASES or tokens >= share * TRIAL_TOKENS:
                break
            chosen.append(pack)
            cases, tokens = cases + len(pack.cases), tokens + pack.tokens
        return chosen


def _standard_error(values: Tensor) -> float:
    return float(values.std(correction=0)) / math.sqrt(len(values))
