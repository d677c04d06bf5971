"""Training the `labels` head."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from turnout.engine.tree.backbone import Backbone
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.cases import Case
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.errors import TurnoutError
from turnout.heads.formats.format import Readout
from turnout.heads.formats.rows import RowsFormat
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.questions import Choice, Question, Request
from turnout.training.cases.truth import Truth, truths
from turnout.training.fitting.batches import by_tokens
from turnout.training.fitting.lora import PASS_TOKENS, mixed_precision
from turnout.training.fitting.losses import Target, Targets, answer_loss, none_loss
from turnout.training.fitting.rendered import Rendered

REMOVED_SHARE = 0.1  # Of choices, how many lose their right option, to teach "none of these".


class Shuffled(Choice):
    """Keeps its options in the order given."""

    @property
    def outcomes(self) -> list[str]:
        return list(self.criteria)


class LabelsLearner:
    learning_rates = (5e-4, 1e-3)

    def __init__(
        self,
        backbone: Backbone,
        base: BaseCheckpoint,
        vocabulary: Vocabulary,
        training: list[Case],
        validation: list[Case],
        seed: int,
    ) -> None:
        self.backbone, self.seed = backbone, seed
        weight, _ = backbone.output_rows([0])
        none = nn.Linear(weight.shape[1], 1)
        nn.init.zeros_(none.weight)
        nn.init.zeros_(none.bias)
        self.head: nn.Module = none
        format = Checkpoint(base.source, base).format(vocabulary, backbone.output_rows)
        if not isinstance(format, RowsFormat):
            raise TurnoutError(
                f"{base.source.name} is not read at label rows, so its own head cannot be trained further. "
                "Pass --head set to train a new head on it, or run `turnout calibrate`."
            )
        self.format, format.none = format, none
        self.training, self.validation = (Rendered(cases, self.format, vocabulary) for cases in (training, validation))

    def begin(self) -> None:
        pass

    def finish(self) -> None:
        pass

    def begin_step(self, step: int, resumed: bool) -> bool:
        return True

    def loss(self, cases: Sequence[int], step: int) -> Tensor:
        return self._loss([self.training.cases[index] for index in cases], step)

    def validation_loss(self) -> float:
        passes = by_tokens(self.validation.packs, PASS_TOKENS)
        total = sum(float(self._loss([self.validation.cases[n] for n in cases], None)) for cases in passes)
        return total / len(self.validation.targets)

    def _loss(self, cases: Sequence[Case], step: int | None) -> Tensor:
        readouts, wanted = list[Readout](), list[Target]()
        for case in cases:
            questions = {}
            for name, truth in truths(case).items():
                questions[name] = case.questions[name]
                if step is not None:
                    questions[name], truth = self._vary(questions[name], truth, step)
                wanted.append(Target.of(questions[name], truth, case.weight))
            readouts += self.format.render(Request.model_construct(state=case.state, questions=questions))
        rows = self._logits(readouts)
        logits = pad_sequence([row[: t.count] for row, t in zip(rows, wanted, strict=True)], True, -torch.inf)
        targets = Targets.of(wanted, logits.device)
        none = none_loss(logits, torch.stack([row[-1] for row in rows]), ~targets.answerable) * targets.has_options
        return (answer_loss(logits, targets) + none) @ targets.weights

    def _logits(self, readouts: Sequence[Readout]) -> list[Tensor]:
        with mixed_precision(self.backbone):
            reads = self.backbone.vectors([segment for readout in readouts for segment in readout.segments])
        parts = torch.stack(reads).cpu().split([len(readout.segments) for readout in readouts])
        results = [self.format.logits(readout, list(part)) for readout, part in zip(readouts, parts, strict=True)]
        unfinished = [result for result in results if isinstance(result, Readout)]
        finals = iter(self._logits(unfinished) if unfinished else ())
        return [next(finals) if isinstance(result, Readout) else result for result in results]

    def _vary(self, question: Question, truth: Truth, step: int) -> tuple[Question, Truth]:
        if not isinstance(question, Choice):
            return question, truth
        # One order for each step, so that its cases can still share a list that comes ahead of the state.
        names = random.Random(f"{self.seed} {step}").sample(question.outcomes, len(question.criteria))
        if len(truth.shares) < len(names) and torch.rand(()) < REMOVED_SHARE:
            names, truth = [name for name in names if name not in truth.shares], Truth(None, {})
        criteria = {name: question.criteria[name] for name in names}
        return Shuffled(type="choice", instructions=question.instructions, criteria=criteria), truth
