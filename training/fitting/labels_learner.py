"""Training the `labels` head, for which the options are listed in the prompt and the next token picks one.

Nearly all of the learning is the adapter's. The head's only weights are one more output, for "none of these".
"""

import random
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from turnout.heads.cases import Case
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.errors import TurnoutError
from turnout.heads.formats.format import Readout
from turnout.heads.formats.rows import RowsFormat
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.questions import Choice, Question, Request
from turnout.training.cases.truth import Truth, truths
from turnout.training.fitting.batches import in_passes
from turnout.training.fitting.learner import Learner
from turnout.training.fitting.losses import Target, Targets, answer_loss, none_loss
from turnout.training.fitting.recipe import LETTERS
from turnout.training.fitting.rendered import RenderedCases, as_asked
from turnout.training.fitting.trainable import TrainableLanguageModel, mixed_precision

REMOVED_SHARE = 0.1  # The share of choices that lose their right option in training, to teach "none of these".
NONE_LOGIT_STEP = 0.1  # The most that one step of the head may change the logit of "none of these".


class ShuffledChoice(Choice):
    """Lists its options in the order given, where a `Choice` would sort them."""

    @property
    def outcomes(self) -> list[str]:
        return list(self.criteria)


class LabelsLearner(Learner):
    head: nn.Linear
    adapter_learning_rate = 5e-4

    def __init__(
        self,
        model: TrainableLanguageModel,
        start: Checkpoint,
        vocabulary: Vocabulary,
        training: list[Case],
        validation: list[Case],
        seed: int,
    ) -> None:
        """`start` gives the prompt and the head. It is the base itself, or a decider that was trained on it."""
        self.model = model
        self.seed = seed
        self.head = nn.Linear(model.width, 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        format = start.format(vocabulary, model.output_rows, model.width)
        if not isinstance(format, RowsFormat):
            raise TurnoutError(
                f"{start.source.name} has its own kind of head, which Turnout can run but cannot train further. "
                "Pass --head set to train a new head on it, or run `turnout calibrate` to use it as it is."
            )
        if format.none is not None:
            self.head.load_state_dict(format.none.state_dict())
        format.none = self.head
        self.format = format
        self.training = RenderedCases(training, format, vocabulary)
        self.validation = RenderedCases(validation, format, vocabulary)
        # Adam moves every weight by about its rate, so a logit moves by the rate times the sum of its input's sizes.
        # That sum depends on the model, and is about 17,000 for granite-3.1-1b.
        with torch.no_grad(), mixed_precision(model):
            vector = model.vectors(self.training.readouts[0].segments)[0][0]
        self.head_learning_rate = NONE_LOGIT_STEP / float(vector.abs().sum())

    def loss(self, cases: Sequence[int], step: int) -> Tensor:
        return self._summed_loss([self.training.cases[index] for index in cases], step)

    def validation_loss(self) -> float:
        total = 0.0
        for indices in in_passes(self.validation.packs):
            cases = [self.validation.cases[index] for index in indices]
            total += float(self._summed_loss(cases, step=None))
        return total / len(self.validation.targets)

    def _summed_loss(self, cases: Sequence[Case], step: int | None) -> Tensor:
        """In a training step the questions are varied. With no step they are asked as they are."""
        readouts: list[Readout] = []
        wanted: list[Target] = []
        for case in cases:
            questions, labelled = dict(as_asked(case, self.format).questions), truths(case)
            for name, truth in labelled.items():
                question = case.questions[name]
                if step is not None:
                    question, truth = self._vary(question, truth, step)
                questions[name] = question
                wanted.append(Target.of(question, truth, case.weight))
            rendered = self.format.render(Request.model_construct(state=case.state, questions=questions))
            readouts += [readout for name, readout in zip(questions, rendered, strict=True) if name in labelled]

        # A row has a logit for each outcome. A choice's row ends with one more, for "none of these".
        rows = self._logits(readouts)
        outcome_rows = [row[: target.count] for row, target in zip(rows, wanted, strict=True)]
        logits = pad_sequence(outcome_rows, batch_first=True, padding_value=-torch.inf)
        none_logits = torch.stack([row[-1] for row in rows])
        targets = Targets.of(wanted, logits.device)
        none_losses = none_loss(logits, none_logits, ~targets.answerable) * targets.has_options
        return (answer_loss(logits, targets) + none_losses) @ targets.weights

    def _logits(self, readouts: Sequence[Readout]) -> list[Tensor]:
        """Each readout's logits. Some published formats ask for a second round, by returning another readout."""
        with mixed_precision(self.model):
            vectors = self.model.vectors([segment for readout in readouts for segment in readout.segments])
        by_readout = torch.stack(vectors).cpu().split([len(readout.segments) for readout in readouts])
        results = [self.format.logits(readout, list(own)) for readout, own in zip(readouts, by_readout, strict=True)]
        second_round = [result for result in results if isinstance(result, Readout)]
        second_logits = iter(self._logits(second_round) if second_round else ())
        return [next(second_logits) if isinstance(result, Readout) else result for result in results]

    def _vary(self, question: Question, truth: Truth, step: int) -> tuple[Question, Truth]:
        """Shuffle a choice's options, so that no position is favoured, and sometimes remove the right ones."""
        if not isinstance(question, Choice):
            return question, truth
        # A long list may come ahead of the state, so a step's cases share it by having one order. A short one has an
        # order for each case, since with one order the whole step would pull the same way on a label's token.
        is_long = len(question.criteria) > LETTERS
        order_seed = f"{self.seed} {step}" if is_long else int(torch.randint(2**62, ()))
        names = random.Random(order_seed).sample(question.outcomes, len(question.criteria))
        has_wrong_option = len(truth.shares) < len(names)
        if has_wrong_option and torch.rand(()) < REMOVED_SHARE:
            names = [name for name in names if name not in truth.shares]
            truth = Truth(label=None, shares={})
        criteria = {name: question.criteria[name] for name in names}
        return ShuffledChoice(type="choice", instructions=question.instructions, criteria=criteria), truth
