"""What the adapter's training loop needs of a head."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from turnout.training.fitting.rendered import RenderedCases


class Learner(Protocol):
    """A head, its cases and its loss. The hooks do nothing unless a learner overrides them."""

    adapter_learning_rate: float
    head_learning_rate: float
    validations: int = 4  # How many times in a run. They are evenly spaced, and the last is at the end.
    head: nn.Module
    training: RenderedCases

    def loss(self, cases: Sequence[int], step: int) -> Tensor:
        """The weighted sum of the losses of these training cases' labels."""

    def validation_loss(self) -> float:
        """The mean loss of a validation label."""

    def before_training(self) -> None:
        """Called after the starting weights have been validated and kept. A resumed run skips it."""
        return

    def before_step(self, step: int, first_of_run: bool) -> None:
        """`first_of_run` is true at step 0, and at the step where a run resumes."""
        return

    def after_step(self) -> None:
        """Called in every process, once the weights have been updated."""
        return

    def can_resume_at(self, step: int) -> bool:
        """Whether the weights and the optimizer are all that this step depends on, so that it can be saved."""
        return True

    def after_training(self) -> None:
        """Called after the last step, before the last validation."""
        return


def rate_for_width(rate: float, chosen_at_width: int, width: int) -> float:
    """An adapter's learning rate for a model of this width. The same step changes a wider model's vectors more."""
    return rate * min(1, chosen_at_width / width)
