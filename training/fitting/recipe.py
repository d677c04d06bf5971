"""What a training run is asked for, and the defaults that fill in the rest."""

from collections.abc import Sequence
from dataclasses import dataclass

from turnout.heads.calibration.keys import question_key
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.formats.rows import MAX_OPTIONS
from turnout.training.judging.bounds import check_max_error

CPU_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING_ROOM = 2.0  # The memory that a default base must find, in multiples of its weights.
# Parameters times tokens. Work, not time, so that a seeded run is the same on every machine.
WORK_BUDGET = {"cpu": 3.5e13, "cuda": 1e17}
EPOCHS, MIN_STEPS, MAX_EPOCHS = 4, 150, 10
BATCH_CASES = 32


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """docs/training.md describes each. None means a value that suits the data and the hardware."""

    base: str | None = None
    head: str | None = None
    frozen: bool = False
    epochs: float | None = None
    made_errors: bool = True
    max_error: float = 0.05
    seed: int = 0
    device: str = "auto"
    dtype: str = "auto"

    def __post_init__(self) -> None:
        check_max_error(self.max_error)
        if self.head not in (None, "labels", "set"):
            raise TurnoutError(f"--head is {self.head!r}; it is labels or set.")
        if self.frozen and self.head == "labels":
            raise TurnoutError(
                "--frozen needs the set head. To use the labels head untrained, run `turnout calibrate`."
            )
        if self.epochs is not None and not 0 < self.epochs <= 1000:
            raise TurnoutError(f"--epochs is {self.epochs}; it must be above 0, and at most 1,000.")


def choose_head(recipe: Recipe, cases: Sequence[Case], device: str, published: bool = False) -> str:
    """`set` learns the questions that it is shown, cheaply. `labels` keeps what the base knows of other ones."""
    questions = [question for case in cases for question in case.questions.values()]
    most_options = max(len(question.criteria or ()) for question in questions)
    if recipe.head or recipe.frozen or most_options > MAX_OPTIONS:
        return recipe.head or "set"
    if published:  # A new head would throw away what it was trained to do.
        return "labels"
    options = {name for question in questions if question.type == "choice" for name in question.criteria}
    if len(set(map(question_key, questions))) > len(questions) / 5 or len(options) > len(questions) / 2:
        return "labels"
    return "set" if device == "cpu" or (most_options > 26 and len(questions) >= 2000) else "labels"


def choose_epochs(cases: int, work_per_epoch: float, device: str) -> float:
    """A few epochs, more for a small set, and fewer, but at least one, where they would take very long."""
    wanted = min(max(EPOCHS, MIN_STEPS * BATCH_CASES / cases), MAX_EPOCHS)
    return max(1.0, min(wanted, round(WORK_BUDGET[device] / work_per_epoch, 1)))
