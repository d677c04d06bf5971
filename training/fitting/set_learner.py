"""Training the `set` head, which scores each option's vector against a vector for the state and the question.

The head is first fitted alone on the frozen base model, which also settles how many layers to use. It may then be
trained further, together with an adapter.
"""

import logging
import math
from collections.abc import Sequence
from typing import TypedDict

import torch
from safetensors.torch import load_file
from torch import Tensor

from turnout.heads.cases import Case
from turnout.heads.checkpoint import folder
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.formats.format import Readout
from turnout.heads.formats.set import SetFormat, SetHead
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.segments import Segment
from turnout.training.cases.truth import group_key
from turnout.training.fitting.batches import count_tokens
from turnout.training.fitting.learner import Learner, rate_for_width
from turnout.training.fitting.recipe import STEP_CASES
from turnout.training.fitting.rendered import RenderedCases
from turnout.training.fitting.set_depth import choose_depth, depths_to_try, trial_sample
from turnout.training.fitting.set_features import Features, read_cases, read_options
from turnout.training.fitting.set_fitting import HeadFit, SetObjective
from turnout.training.fitting.token_dropout import drop_tokens
from turnout.training.fitting.trainable import TrainableModel, mixed_precision

log = logging.getLogger(__name__)

# A head is fitted for each of these lengths. The brief fit wins where the long one learns the cases by heart.
BRIEF_EPOCHS = 4
LONG_EPOCHS = 30
ADAPTER_LEARNING_RATE = 3e-3
RATE_CHOSEN_AT_WIDTH = 576  # On SmolLM2-135M.


class FrozenFit(TypedDict):
    """The result of the first stage. It is a plain dict, so that it can be saved and loaded without pickled code."""

    depth: int
    best: dict[str, Tensor]  # The weights of the head that did best on the validation cases.
    brief: dict[str, Tensor]  # Those of the briefly fitted head, from which the adapter's training starts.


class SetLearner(Learner):
    head: SetHead
    head_learning_rate = 5e-4  # High enough for it to follow the vectors as the adapter changes them.

    def __init__(
        self, model: TrainableModel, vocabulary: Vocabulary, training: list[Case], validation: list[Case], seed: int
    ) -> None:
        self.model = model
        self.seed = seed
        self.adapter_learning_rate = rate_for_width(ADAPTER_LEARNING_RATE, RATE_CHOSEN_AT_WIDTH, model.width)
        self.depth = model.layer_count
        self.head = SetHead(model.width).to(model.device)
        self._earlier_head: SetHead | None = None
        self.format = SetFormat(vocabulary, self.head)
        self.training = RenderedCases(training, self.format, vocabulary)
        self.validation = RenderedCases(validation, self.format, vocabulary)
        self._options, self._option_indices = _distinct_options(self.training.readouts + self.validation.readouts)
        # Options take no gradient, so their vectors go stale as the adapter changes. They are computed again as often
        # as keeps their cost within half of the states'.
        option_tokens = sum(len(option.tokens) for option in self._options)
        step_tokens = STEP_CASES * count_tokens(self.training.packs) / len(training)
        self._steps_between_refreshes = math.ceil(2 * option_tokens / step_tokens)

    # The first stage: the head alone.

    def start_from(self, decider: Checkpoint) -> None:
        """Keep an earlier decider's depth, and train its head further where a new one would be fitted."""
        self._use_layers(decider.depth or self.model.layer_count)
        self._earlier_head = SetHead(self.model.width)
        self._earlier_head.load_state_dict(load_file(decider.source.path / folder.HEAD))

    def fit_frozen(self, max_work: float, adapter_follows: bool) -> FrozenFit:
        """Choose a depth and fit a head there. `max_work` bounds an epoch's parameters times tokens."""
        if self._earlier_head is not None:
            training = self._read_training("Reading training cases")
            return self._fit_at_this_depth(self._current_objective(), training, self._read_validation())

        depths = depths_to_try(self.model, count_tokens(self.training.packs), max_work)
        log.info("Finding how many of the base model's %d layers to use. Fewer are faster.", self.model.layer_count)
        self._use_layers(depths[-1])
        objectives = self._objectives(depths)
        training_samples = self._read_sample(self.training, 1, depths, "Reading training cases")
        validation_samples = self._read_sample(self.validation, 1 / 2, depths, "Reading validation cases")
        trials = {
            depth: objectives[depth].fit(training_samples[depth], validation_samples[depth], LONG_EPOCHS, self.seed)
            for depth in depths
        }
        self._use_layers(choose_depth(trials, adapter_follows))
        losses = ", ".join(f"{trial.loss:.3f} with {depth}" for depth, trial in trials.items())
        log.info("Using %d of them. The validation loss (lower is better) was %s.", self.depth, losses)

        training, validation = training_samples[self.depth], validation_samples[self.depth]
        if not training.has_every_row:
            training = self._read_training("Reading all training cases")
        if not validation.has_every_row:
            validation = self._read_validation()
        return self._fit_at_this_depth(objectives[self.depth], training, validation)

    def _fit_at_this_depth(self, objective: SetObjective, training: Features, validation: Features) -> FrozenFit:
        brief, long = self._fit_brief_and_long(objective, training, validation)
        best = brief if brief.loss < long.loss else long
        log.info("Trained the head, with the base model unchanged. Its validation loss is %.4f.", best.loss)
        return FrozenFit(depth=self.depth, best=best.weights, brief=brief.weights)

    def use_frozen_fit(self, fit: FrozenFit) -> None:
        self._use_layers(fit["depth"])
        self.head.load_state_dict(fit["best"])
        self._brief_weights = fit["brief"]

    # The second stage: the head and an adapter together.

    def before_training(self) -> None:
        # A head that already knows the training cases by heart would leave the adapter nothing to learn from.
        self.head.load_state_dict(self._brief_weights)

    def before_step(self, step: int, first_of_run: bool) -> None:
        if first_of_run or self._refreshes_options(step):
            self._step_objective = self._current_objective()

    def can_resume_at(self, step: int) -> bool:
        return self._refreshes_options(step)  # Stale option vectors are not saved.

    def loss(self, cases: Sequence[int], step: int) -> Tensor:
        rows = self.training.rows_of(cases)
        with mixed_precision(self.model):
            vectors = self.model.vectors(self._segments_with_dropped_tokens(cases))
        features = Features(self.training, rows, torch.cat(vectors).view(len(rows), -1))
        return self._step_objective.losses(self.head, features).sum()

    def validation_loss(self) -> float:
        return float(self._current_objective().validation_losses(self.head, self._read_validation()).mean())

    def after_training(self) -> None:
        """The head has had only the adapter's few epochs. With the adapter fixed, new heads are cheap to try."""
        objective = self._current_objective()
        training = self._read_training("Reading training cases with the adapter")
        validation = self._read_validation()
        current = HeadFit(self.head.state_dict(), objective.validation_losses(self.head, validation))
        candidates = [current, *self._fit_brief_and_long(objective, training, validation)]
        self.head.load_state_dict(min(candidates, key=lambda fit: fit.loss).weights)

    def _segments_with_dropped_tokens(self, cases: Sequence[int]) -> list[Segment]:
        """The head has been fitted to these very cases. Left whole, they would teach the adapter little but them."""
        groups = [group_key(self.training.cases[case]) for case in cases]
        seeds = {group: int(torch.randint(2**62, ())) for group in groups}  # A group's states still start alike.
        segments = []
        for case, group in zip(cases, groups, strict=True):
            for row in self.training.rows_of([case]):
                state, question = self.training.readouts[row].segments
                shorter_state = drop_tokens(state, seeds[group])
                segments += [shorter_state, Segment(question.tokens, shorter_state, question.reads)]
        return segments

    # What both stages use.

    def _use_layers(self, depth: int) -> None:
        self.depth = depth
        self.model.use_layers(depth)

    def _refreshes_options(self, step: int) -> bool:
        return step % self._steps_between_refreshes == 0

    def _objectives(self, depths: Sequence[int]) -> dict[int, SetObjective]:
        by_depth = read_options(self.model, self._options, depths)
        return {depth: SetObjective(self.model, vectors, self._option_indices) for depth, vectors in by_depth.items()}

    def _current_objective(self) -> SetObjective:
        return self._objectives([self.depth])[self.depth]

    def _read_sample(self, data: RenderedCases, share: float, depths: list[int], title: str) -> dict[int, Features]:
        return read_cases(self.model, data, trial_sample(data.packs, share, self.seed), depths, title)

    def _read_training(self, title: str) -> Features:
        return read_cases(self.model, self.training, self.training.packs, [self.depth], title)[self.depth]

    def _read_validation(self) -> Features:
        return read_cases(self.model, self.validation, self.validation.packs, [self.depth])[self.depth]

    def _fit_brief_and_long(self, objective: SetObjective, training: Features, validation: Features) -> list[HeadFit]:
        return [
            objective.fit(training, validation, epochs, self.seed, self._earlier_head)
            for epochs in (BRIEF_EPOCHS, LONG_EPOCHS)
        ]


def _distinct_options(readouts: Sequence[Readout]) -> tuple[list[Segment], dict[bytes, Tensor]]:
    """Every option once, and by the key of each list of options, the indices of its members."""
    lists = {readout.options.key: readout.options.segments for readout in readouts if readout.options}
    distinct = {option.key: option for options in lists.values() for option in options}
    index_of = {key: index for index, key in enumerate(distinct)}
    indices = {key: torch.tensor([index_of[option.key] for option in options]) for key, options in lists.items()}
    return list(distinct.values()), indices
