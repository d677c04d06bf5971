"""What `turnout train` gives to the trainer of each kind of base, and what it gets back."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from accelerate import Accelerator
from peft import PeftModel

from turnout.engine.models import weights
from turnout.heads.answers import Outcome
from turnout.heads.bases.base import BaseCheckpoint
from turnout.heads.cases import Case
from turnout.heads.checkpoint.folder import Manifest
from turnout.heads.checkpoint.recognise import recognise
from turnout.heads.errors import TurnoutError
from turnout.training.cases.truth import image_keys, state_key
from turnout.training.fitting.made_errors import made_errors
from turnout.training.fitting.recipe import Recipe
from turnout.training.going_on import Earlier
from turnout.training.judging.metrics import Baseline
from turnout.training.output.workspace import Workspace

CrossFitted = dict[tuple[int, str], Outcome]


@dataclass(frozen=True, kw_only=True)
class Run:
    cases: Sequence[Case]
    test: Sequence[Case] | None
    recipe: Recipe
    base: BaseCheckpoint | None  # None leaves the choice to the trainer.
    earlier: Earlier | None
    device: torch.device
    accelerator: Accelerator
    work: Workspace

    @property
    def dtype(self) -> torch.dtype:
        """Never float16, which would round small gradients to zero."""
        dtype = weights.choose_dtype(self.recipe.dtype, self.device)
        return torch.float32 if dtype == torch.float16 else dtype

    def work_on(self, base: BaseCheckpoint) -> Workspace:
        """Saved progress is taken up only on the same weights."""
        return replace(self.work, run_id=self.work.run_id + base.digest[:16])

    def made_cases(self, training: Sequence[Case]) -> tuple[list[Case], list[str]]:
        """Made-up steps after an error, and a line that says so."""
        made = made_errors(training, self.recipe.seed) if self.recipe.made_errors else []
        line = (
            f"Few cases follow a failed tool call, so {len(made):,} such cases were made up, for training only. "
            "--no-made-errors turns this off."
        )
        return made, [line] if made else []


@dataclass(frozen=True, kw_only=True)
class Fitted:
    """The weights are in the staged folder by now."""

    manifest: Manifest
    lines: list[str]  # How the cases were used, for the model card.
    learned_from: Sequence[Case]
    chosen_by: Sequence[Case] = ()  # Those that shaped the weights only by choosing among them.
    calibration: Sequence[Case]
    test: Sequence[Case]
    # By a case's `id()` and a question's name: the answer of a head that lacked its fold. Without these, the
    # calibration and test cases were held out, and the saved decider is asked.
    cross_fitted: CrossFitted = field(default_factory=dict)
    # It loads the base in int8, and returns a function that gives some cases' `cross_fitted` with those numbers.
    cross_fit_in_int8: Callable[[], Callable[[Sequence[Case]], CrossFitted]] | None = None
    baseline: Baseline
    tuned_on: frozenset[str] = frozenset()


def describe_folds(cases: Sequence[Case], folds: Mapping[str, int], test: Sequence[Case] | None) -> list[str]:
    lines = [
        f"{len(cases):,} cases in {len(folds):,} groups: the decider learns from them all. Each is also answered by a "
        f"head that learned from the other {max(folds.values())} of {max(folds.values()) + 1} folds, and those answers "
        f"set its thresholds{' and measure it' if test is None else ''}."
    ]
    if test is not None:
        lines.append(f"{len(test):,} cases from --test measure the result.")
        trained = set(map(state_key, cases))
        if copies := sum(state_key(case) in trained for case in test):
            lines.append(f"{copies:,} test cases have a state that is also in the training cases")
        shown = {key for case in cases for key in image_keys(case)}
        if copies := sum(not shown.isdisjoint(image_keys(case)) for case in test):
            lines.append(f"{copies:,} test cases have an image that is also in the training cases")
    return lines


def whole_model(name: str) -> BaseCheckpoint:
    checkpoint = recognise(name)
    base = checkpoint.base
    if checkpoint.source != base.source:
        raise TurnoutError(
            f"--base must be a whole model, and {name} only adds to {base.source.name}. "
            f"Pass --base {base.source.name} to train on that, or --from {name} to go on from a decider."
        )
    if base.encoder and base.kind:
        raise TurnoutError(
            f"Training a decider in the {base.kind} format is not implemented. To fit its thresholds to your cases, "
            f"run `turnout calibrate {name} CASES -o FOLDER`."
        )
    return base


def write_adapter(adapter: PeftModel, base: BaseCheckpoint, directory: Path) -> None:
    # By the name that the user gave, and not by its path in this machine's cache, so that peft finds it anywhere.
    config = adapter.active_peft_config
    config.base_model_name_or_path, config.revision = base.source.name, base.source.revision
    adapter.save_pretrained(str(directory), save_embedding_layers=False)


def free_memory() -> None:
    """Of a model that is no longer used, so that the next one has room."""
    gc.collect()
    torch.cuda.empty_cache()
