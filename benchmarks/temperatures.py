"""Fits a stock chat model's temperatures and list weights on training splits, for `heads/checkpoint/untrained.py`."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from fitting_cases import fitting_tasks
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor

from turnout.engine import Decider
from turnout.engine.loading import Served
from turnout.heads.cases import Case
from turnout.heads.checkpoint.untrained import LIST_ENCODER, UNMEASURED
from turnout.heads.formats.untrained import LongListReadout, RepliesReadout, UntrainedFormat, list_logits
from turnout.heads.formats.wording import ListWeights, Untrained
from turnout.heads.segments import Segment
from turnout.training.cases.truth import truths

LONG_LIST = "long list"


@dataclass(frozen=True)
class Reading:
    """What the models say of one case, before any weight or temperature. Each tensor is by outcome."""

    kind: str  # The question's type, or LONG_LIST.
    truth: Tensor
    logits: Tensor
    prior: Tensor | None = None
    cosines: Tensor | None = None

    def log_probabilities(self, untrained: Untrained) -> Tensor:
        if self.prior is None:
            return (self.logits / untrained.temperatures[self.kind]).log_softmax(0)
        cosines = self.cosines if untrained.encoder else None
        return list_logits(untrained, self.logits, self.prior, cosines).log_softmax(0)


def read(served: Served, case: Case) -> Reading:
    def vectors(segments: Sequence[Segment]) -> Tensor:
        return served.engine.submit(served.variant, segments, torch.cat).result()

    assert isinstance(served.format, UntrainedFormat) and served.list_encoder
    (readout,), (true,) = served.format.render(case), truths(case).values()
    truth = torch.tensor([true.shares.get(outcome, 0.0) for outcome in readout.question.outcomes]).double()
    if not isinstance(readout, RepliesReadout):
        logits = served.format.scores(readout, [vectors(readout.segments)])
        return Reading(readout.question.type, truth, logits.double())
    replied = readout.replies.log_probabilities(vectors(readout.segments)).double()
    if not (comparing := served.list_encoder.compare(case.state, {"q": readout})):
        return Reading(readout.question.type, truth, replied)
    compared = comparing.result()["q"]
    assert isinstance(compared, LongListReadout) and compared.options and compared.cosines is not None
    prior = readout.replies.log_probabilities(vectors(compared.options.segments))
    return Reading(LONG_LIST, truth, replied, prior.double(), compared.cosines.double())


def log_loss(readings: Sequence[Reading], untrained: Untrained) -> float:
    return -sum(float(each.truth @ each.log_probabilities(untrained)) for each in readings) / len(readings)


def fit(tasks: Sequence[Sequence[Reading]], start: Untrained) -> Untrained:
    """`start` names the encoder. The weights without it come first, since they also count where it is not trusted."""
    # Each task gets its own temperature, and the highest is kept: on an unknown task, doubt does the lesser harm.
    temperatures = {
        kind: max(_temperature(task) for task in tasks if task[0].kind == kind) for kind in start.temperatures
    }
    fitted = start.model_copy(update={"temperatures": temperatures})
    lists = [reading for task in tasks for reading in task if reading.kind == LONG_LIST]

    def alone(reply: float, prior: float) -> Untrained:
        return fitted.model_copy(update={"encoder": None, "weights_alone": ListWeights(reply=reply, prior=prior)})

    def with_encoder(reply: float, prior: float, similarity: float) -> Untrained:
        weights = ListWeights(reply=reply, prior=prior, similarity=similarity)
        return fitted.model_copy(update={"encoder": start.encoder, "weights_with_encoder": weights})

    fitted = alone(*_least(lambda *weights: log_loss(lists, alone(*weights)), [0.5, 0.2]))
    return with_encoder(*_least(lambda *weights: log_loss(lists, with_encoder(*weights)), [0.2, 0.1, 10.0]))


def _temperature(task: Sequence[Reading]) -> float:
    def loss(temperature: float) -> float:
        return log_loss(task, UNMEASURED.model_copy(update={"temperatures": {task[0].kind: temperature}}))

    return round(float(minimize_scalar(loss, bounds=(0.5, 50), method="bounded").x), 1)


def _least(loss: Callable[..., float], guess: list[float]) -> list[float]:
    return [float(f"{value:.3g}") for value in minimize(lambda values: loss(*values), guess).x]


def report(readings_by_task: dict[str, list[Reading]], untrained: Untrained) -> None:
    print("| Task | Cases | Accuracy | Mean top probability | Log loss |\n|---|---|---|---|---|")
    for task, readings in readings_by_task.items():
        tops = [each.log_probabilities(untrained).exp().max(0) for each in readings]
        right = sum(int(top.indices == each.truth.argmax()) for top, each in zip(tops, readings, strict=True))
        count, sureness = len(readings), sum(float(top.values) for top in tops)
        figures = (right / count, sureness / count, log_loss(readings, untrained))
        print(f"| {task} | {count} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")
    print(untrained.model_dump(include={"temperatures", "weights_alone", "weights_with_encoder"}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds SET/train.jsonl.gz for each set")
    parser.add_argument("--model")
    args = parser.parse_args()
    with Decider(args.model, list_encoder=LIST_ENCODER) as decider:
        served, tasks = decider.default, fitting_tasks(args.data)
        by_task = {task: [read(served, case) for case in cases] for task, cases in tasks.items()}
    assert served.checkpoint.untrained
    start = UNMEASURED.model_copy(update={"encoder": served.checkpoint.untrained.encoder})
    report(by_task, fit(list(by_task.values()), start))


if __name__ == "__main__":
    main()
