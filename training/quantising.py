"""Whether a trained decider is served in int8, which is quicker on a CPU. It is, if its held-out answers stay alike."""

import logging
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from turnout.engine import Decider
from turnout.engine.encoder.setup import obstacle_to_int8
from turnout.engine.models import weights
from turnout.engine.quantising import can_run_int8
from turnout.engine.tree.replacing import LEAST_QUANTISED_WIDTH
from turnout.heads.cases import Case
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.errors import LoadError
from turnout.training.calibrating.cross_fitted import cross_fitted_predictions
from turnout.training.cases.titles import Titles
from turnout.training.judging.predictions import Local, Prediction, predict
from turnout.training.matching.question_fit import LEAST_PROBABILITY, is_gain
from turnout.training.run import Fitted, Run

log = logging.getLogger(__name__)

# So many cases are compared first, so that little time is lost if int8 plainly moves the answers. With fewer held-out
# cases than this, a difference could go unseen, so int8 is not tried.
FIRST_CASES = 50
MOST_DRIFT = 0.02  # About what bfloat16 does to a language model's answers.
LOSS_MARGIN = 0.01  # The share by which the log loss may rise, beyond what chance explains.

Ask = Callable[[Sequence[Case]], list[Prediction]]


@dataclass(frozen=True)
class Comparison:
    count: int
    drift: float  # The largest change among an answer's probabilities, averaged over the answers.
    changed: int  # Top answers.
    is_worse: bool  # By the log loss.

    @classmethod
    def of(cls, in_int8: Sequence[Prediction], unquantised: Sequence[Prediction]) -> "Comparison":
        """`unquantised` has an answer for each of `in_int8`, and perhaps others."""
        by_label = {(id(each.case), each.name): each for each in unquantised}
        pairs = [(each, by_label[id(each.case), each.name]) for each in in_int8]
        rises = [_log_loss(new) - (1 + LOSS_MARGIN) * _log_loss(old) for new, old in pairs]
        return cls(
            count=len(pairs),
            drift=float(np.mean([np.abs(new.probabilities - old.probabilities).max() for new, old in pairs])),
            changed=sum(new.top != old.top for new, old in pairs),
            is_worse=is_gain(rises, [each.group for each in in_int8]),
        )

    @property
    def is_alike(self) -> bool:
        return self.drift <= MOST_DRIFT and not self.is_worse

    def __str__(self) -> str:
        loss = "the log loss rises" if self.is_worse else "the log loss is no worse"
        limit = f" (the limit is {MOST_DRIFT})" if self.drift > MOST_DRIFT else ""
        return (
            f"{self.changed:,} of {self.count:,} held-out answers change, "
            f"probabilities move by {self.drift:.3f} on average{limit}, and {loss}"
        )


def answers_in_int8(
    fitted: Fitted, run: Run, titles: Titles, unquantised: Sequence[Prediction]
) -> tuple[list[Prediction] | None, list[str]]:
    """The same held-out answers in int8, or None if it is not to be used, and a line that says why."""
    answered = list({id(each.case): each.case for each in unquantised}.values())
    if len(answered) < FIRST_CASES or not _is_worth_trying(fitted, run):
        return None, []
    log.info("Trying the decider in int8, which is quicker to serve. --quantize none leaves this out.")
    try:
        with _asking_in_int8(fitted, run, titles) as ask:
            predictions = ask(random.Random(run.recipe.seed).sample(answered, FIRST_CASES))
            if Comparison.of(predictions, unquantised).drift <= MOST_DRIFT:
                predictions = ask(answered)
    except LoadError as error:  # The check at start-up has found that this base is too far off in int8.
        return None, [f"It is not served in int8. {error}"]
    comparison = Comparison.of(predictions, unquantised)
    if not comparison.is_alike:
        return None, [f"It is not served in int8, in which {comparison}."]
    return predictions, [
        f"On a CPU it is served in int8, in which {comparison}. The figures here are for int8. "
        "It has thresholds of its own for a GPU, and for --quantize none."
    ]


def _is_worth_trying(fitted: Fitted, run: Run) -> bool:
    """Someone who names a number type wants that one, and a very narrow model gains nothing."""
    if run.recipe.quantize == "none" or run.recipe.dtype != "auto":
        return False
    base = recognise(run.work.staged).base
    if not can_run_int8(base, run.device, run.dtype) or (fitted.cross_fitted and not fitted.cross_fit_in_int8):
        return False
    is_implemented = not (base.encoder and obstacle_to_int8(base, run.device))
    return is_implemented and weights.load_config(base).hidden_size >= LEAST_QUANTISED_WIDTH


@contextmanager
def _asking_in_int8(fitted: Fitted, run: Run, titles: Titles) -> Iterator[Ask]:
    if fitted.cross_fit_in_int8:
        outcomes_of = fitted.cross_fit_in_int8()
        yield lambda cases: cross_fitted_predictions(cases, outcomes_of(cases), titles)
    else:
        with Decider(run.work.staged, calibrated=False, engine="torch", device="cpu", quantize="int8") as decider:
            yield lambda cases: predict(Local(decider), cases, titles)[0]


def _log_loss(prediction: Prediction) -> float:
    return float(-prediction.shares @ np.log(prediction.probabilities + LEAST_PROBABILITY))
