"""What a training run is asked for, and the defaults that fill in the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.calibration.keys import question_key
from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.formats.rows import MAX_OPTIONS
from turnout.heads.formats.vocabulary import NoImages
from turnout.heads.questions import Question
from turnout.training.calibrating.asked_limits import AskedLimits

CPU_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_BASE = "HuggingFaceTB/SmolVLM-256M-Instruct"
TRAINING_ROOM = 2.0  # The memory that a default base must find, in multiples of its weights.
# How much a default run may compute, in parameters times tokens. It counts work and not time, so that a seeded run is
# the same on every machine.
WORK_BUDGET = {"cpu": 3.5e13, "cuda": 1e17}
USUAL_EPOCHS = 4
MIN_STEPS = 150  # A small set gets more epochs to reach this many steps,
MAX_EPOCHS = 10  # but no more than this.
STEP_CASES = 32  # The cases in one optimizer step.
# On a GPU, labels is the default head, but for a list that outgrows the alphabet and has enough labels.
LETTERS = 26
MIN_LABELS_FOR_LONG_LIST = 2000


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """docs/training.md describes each. None means a value that suits the data and the hardware."""

    base: str | None = None
    head: str | None = None
    start_from: str | None = None  # A decider's folder.
    frozen: bool = False
    epochs: float | None = None
    image_size: int | None = None
    made_errors: bool = True
    max_error: float | None = None  # None is 0.05, or that of `start_from`.
    max_error_by_question: Mapping[str, float] = field(default_factory=dict)
    max_miss: Mapping[str, float] = field(default_factory=dict)  # By "QUESTION:OUTCOME".
    seed: int = 0
    device: str = "auto"
    dtype: str = "auto"
    quantize: str = "auto"

    def asked_limits(self) -> AskedLimits:
        return AskedLimits(self.max_error, self.max_error_by_question, self.max_miss)

    def __post_init__(self) -> None:
        self.asked_limits()  # It checks the rates.
        if self.head not in (None, "match", "labels", "set", "patches"):
            raise TurnoutError(f"--head is {self.head!r}; it must be match, labels, set or patches.")
        if self.quantize not in ("auto", "none"):
            raise TurnoutError(
                f"--quantize is {self.quantize!r}; for training it must be auto or none. "
                "To insist on a quantisation, give it to `turnout calibrate` afterwards."
            )
        if self.start_from and (self.base or self.head):
            raise TurnoutError("--from keeps the earlier decider's base and head. Leave out --base and --head.")
        if self.frozen and self.head == "labels":
            raise TurnoutError(
                "--frozen cannot go with --head labels, which learns by training an adapter. Leave one of them out. "
                "To use a model as it is, with thresholds fitted to your cases, run `turnout calibrate`."
            )
        if self.epochs is not None and not 0 < self.epochs <= 1000:
            raise TurnoutError(f"--epochs is {self.epochs}; it must be above 0, and at most 1,000.")


def check_suits_images(recipe: Recipe, has_images: bool, head: str | None, base: BaseCheckpoint | None) -> None:
    """Only a patches head learns from images, and it needs them. `head` is None if it is still to be chosen."""
    if not has_images:
        if head == "patches" or recipe.image_size is not None:
            raise TurnoutError("A patches head and --image-size are for cases with images, and these have none.")
        return
    if head not in (None, "patches"):
        advice = "Leave out --from." if recipe.start_from else "Leave out --head."
        raise TurnoutError(f"These cases have images, which a {head} head would not see. {advice}")
    if base and isinstance(base.tower, NoImages):
        raise TurnoutError(
            f"These cases have images, and {base.source.name} cannot read them: {base.tower.reason} "
            f"Leave out --base, to use {IMAGE_BASE}."
        )


def choose_head(recipe: Recipe, cases: Sequence[Case], device: str, base: BaseCheckpoint | None = None) -> str:
    """`match` and `set` learn the questions that they are shown, cheaply. `labels` keeps what its base knows of others.

    An encoder has only `match`, and a language model the other two. With no `base`, the head chooses one.
    """
    if recipe.head and base and (recipe.head == "match") != bool(base.encoder):
        suitable = "match" if base.encoder else "labels or set"
        raise TurnoutError(f"--head {recipe.head} cannot read {base.source.name}, which takes --head {suitable}.")
    if recipe.head:
        return recipe.head
    if base and base.encoder:
        return "match"
    for_fixed_questions = "set" if base else "match"
    questions = [question for case in cases for question in case.questions.values()]
    most_options = max(len(question.criteria or ()) for question in questions)
    if recipe.frozen or most_options > MAX_OPTIONS:
        return for_fixed_questions
    if base and base.kind:  # A new head would throw away what the base was trained to do.
        return "labels"
    if _wordings_vary(questions) or (base and _options_vary(questions)):
        return "labels"
    has_long_list = most_options > LETTERS and len(questions) >= MIN_LABELS_FOR_LONG_LIST
    return for_fixed_questions if device == "cpu" or has_long_list else "labels"


def _wordings_vary(questions: Sequence[Question]) -> bool:
    """Whether the average question is asked under five times."""
    return len(set(map(question_key, questions))) > len(questions) / 5


def _options_vary(questions: Sequence[Question]) -> bool:
    """Whether there is a new option for every other question."""
    distinct_options = {name for question in questions if question.type == "choice" for name in question.criteria}
    return len(distinct_options) > len(questions) / 2


def choose_epochs(case_count: int, work_per_epoch: float, device: str) -> float:
    """A few epochs, more for a small set, and fewer, but at least one, where they would take very long."""
    epochs_for_min_steps = MIN_STEPS * STEP_CASES / case_count
    wanted = min(max(USUAL_EPOCHS, epochs_for_min_steps), MAX_EPOCHS)
    affordable = round(WORK_BUDGET[device] / work_per_epoch, 1)
    return max(1.0, min(wanted, affordable))
