"""Tuning a sentence encoder, so that the pooled vectors of states with the same answer lie near each other.

The head that is used here is thrown away afterwards. The decider's own head is fitted afresh on the tuned vectors.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from accelerate.utils import gather_object
from torch import Tensor
from tqdm import tqdm

from turnout.heads.segments import Segment
from turnout.training.fitting.batches import Pack, in_passes
from turnout.training.fitting.encoder_examples import ABSENT, Ballot, EncodedTexts, Examples
from turnout.training.fitting.learner import Learner, rate_for_width
from turnout.training.fitting.losses import Targets, answer_loss
from turnout.training.fitting.rendered import RenderedCases
from turnout.training.fitting.token_dropout import drop_tokens
from turnout.training.fitting.trainable import TrainableModel, mixed_precision

ADAPTER_LEARNING_RATE = 2e-3
RATE_CHOSEN_AT_WIDTH = 384  # On all-MiniLM-L6-v2.
# How much more a nearer example counts. This is so sharp that a state whose nearest examples are right teaches nothing,
# which leaves the encoder as it was wherever it does well.
SHARPNESS = 50
# Validation takes the best of these, since the final head will mend any over-confidence.
VALIDATION_SHARPNESSES = (5, 10, 15, 20, 30, 40)
TEXTS_PER_ROW = 8  # In training, a row brings at most this many of its rare outcomes' texts into the pass.


class EncoderLearner(Learner):
    """A readout's segments are the pieces of its state, and it has a segment for each outcome.

    The first read of any segment must be its pooled vector. `read_examples` must be called before training starts.
    """

    head: Examples
    head_learning_rate = 0.0  # It has no weights.
    validations = 1  # Until `after_training` the examples' vectors lag behind, which makes the encoder look worse.

    def __init__(self, model: TrainableModel, training: RenderedCases, validation: RenderedCases) -> None:
        self.model = model
        self.adapter_learning_rate = rate_for_width(ADAPTER_LEARNING_RATE, RATE_CHOSEN_AT_WIDTH, model.width)
        self.training = training
        self.validation = validation
        self.head = Examples(training, model.width, model.device)
        self._training_ballots = [self.head.ballot(readout) for readout in training.readouts]
        self._validation_ballots = [self.head.ballot(readout) for readout in validation.readouts]
        self._vectors_of_this_step: dict[int, Tensor] = {}  # By row.

    def packs_with_texts(self) -> list[Pack]:
        """The training packs, with their tokens raised by about as many as their rare outcomes' texts will add."""
        # The last entry is for ABSENT.
        text_tokens = torch.tensor([*(len(text.tokens) for text in self.head.texts), 0])
        packs = []
        for pack in self.training.packs:
            tokens = pack.tokens
            for row in self.training.rows_of(pack.cases):
                texts = self._training_ballots[row].texts
                rare_count = int((texts != ABSENT).sum())
                tokens += int(text_tokens[texts].sum()) * TEXTS_PER_ROW // max(rare_count, TEXTS_PER_ROW)
            packs.append(Pack(pack.cases, tokens))
        return packs

    @torch.no_grad()
    def read_examples(self, progress_title: str) -> None:
        """Give every example the vector that the encoder makes of it now."""
        for cases in tqdm(list(in_passes(self.training.packs)), desc=progress_title, unit="batch"):
            rows = self.training.rows_of(cases)
            self.head.vectors[rows] = self._state_vectors(self.training, rows)

    def loss(self, cases: Sequence[int], step: int) -> Tensor:
        rows = self.training.rows_of(cases)
        states = self._state_vectors(self.training, rows, drops_tokens=True)
        self._vectors_of_this_step.update(zip(rows, states.detach().cpu(), strict=True))
        texts = self._encode_texts(torch.cat([self._some_texts(row) for row in rows]))
        ballots = [self._training_ballots[row] for row in rows]
        logits = self.head.logits(states, ballots, texts, SHARPNESS, training_rows=rows)
        targets = Targets.of([self.training.targets[row] for row in rows], self.model.device)
        return answer_loss(logits, targets) @ targets.weights

    def after_step(self) -> None:
        """The examples keep up with the encoder at no cost: each takes the vector from its latest turn in training."""
        for vectors_of_a_process in gather_object([self._vectors_of_this_step]):
            for row, vector in vectors_of_a_process.items():
                self.head.vectors[row] = vector
        self._vectors_of_this_step = {}

    def after_training(self) -> None:
        self.read_examples("Reading training cases with the adapter")

    def validation_loss(self) -> float:
        texts = self._encode_texts(_all_texts(self._validation_ballots))
        totals = dict.fromkeys(VALIDATION_SHARPNESSES, 0.0)
        for cases in in_passes(self.validation.packs):
            rows = self.validation.rows_of(cases)
            states = self._state_vectors(self.validation, rows)
            ballots = [self._validation_ballots[row] for row in rows]
            targets = Targets.of([self.validation.targets[row] for row in rows], self.model.device)
            for sharpness in totals:
                logits = self.head.logits(states, ballots, texts, sharpness)
                totals[sharpness] += float(answer_loss(logits, targets) @ targets.weights)
        return min(totals.values()) / len(self.validation.targets)

    def _state_vectors(self, data: RenderedCases, rows: Sequence[int], drops_tokens: bool = False) -> Tensor:
        """[rows, width], of unit length. Every piece of a state counts the same."""
        segments = [_with_pooled_read_only(segment) for segment in data.segments_of(rows)]
        if drops_tokens:
            # One seed for each distinct piece, so that the questions of a case still share their state.
            seeds = {segment.key: int(torch.randint(2**62, ())) for segment in segments}
            segments = [drop_tokens(segment, seeds[segment.key]) for segment in segments]
        pieces = self._pooled(segments)
        by_row = pieces.split([len(data.readouts[row].segments) for row in rows])
        return F.normalize(torch.stack([own.sum(0) for own in by_row]), dim=-1)

    def _some_texts(self, row: int) -> Tensor:
        """Indices of a training row's texts: those of its right outcomes first, and then others at random."""
        texts = self._training_ballots[row].texts
        priorities = torch.rand(len(texts))
        priorities[list(self.training.targets[row].shares)] += 1
        in_order = texts[priorities.argsort(descending=True)]
        return in_order[in_order != ABSENT][:TEXTS_PER_ROW]

    def _encode_texts(self, indices: Tensor) -> EncodedTexts:
        distinct = indices[indices != ABSENT].unique()
        return EncodedTexts(distinct, self._pooled([self.head.texts[index] for index in distinct.tolist()]))

    def _pooled(self, segments: Sequence[Segment]) -> Tensor:
        """[segments, width], of unit length."""
        if not segments:
            return torch.zeros(0, self.model.width, device=self.model.device)
        with mixed_precision(self.model):
            vectors = self.model.vectors(segments)
        return F.normalize(torch.stack([reads[0] for reads in vectors]), dim=-1)


def _with_pooled_read_only(segment: Segment) -> Segment:
    """A format may also read every token, which is of no use here."""
    return Segment(segment.tokens, segment.parent, segment.reads[:1], segment.two_way)


def _all_texts(ballots: Sequence[Ballot]) -> Tensor:
    distinct = {id(ballot): ballot for ballot in ballots}  # Rows with the same list share one ballot.
    return torch.cat([ballot.texts for ballot in distinct.values()])
