"""Fitting each question's temperature and threshold."""

import json
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from shutil import copyfile
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import betaincinv

from turnout.engine import Decider
from turnout.heads import folder
from turnout.heads.calibration import Calibration, Part, QuestionFit, option_keys, question_key
from turnout.heads.cases import Case
from turnout.heads.checkpoint import Checkpoint
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Noul
from turnout.training.bounds import RISK, labels_needed
from turnout.training.card import write_card
from turnout.training.predictions import Local, Prediction, predict
from turnout.training.splits import MADE, unseen
from turnout.training.thresholds import search
from turnout.training.truth import group_key, is_post_error
from turnout.training.workspace import Workspace, building, check_output

log = logging.getLogger(__name__)
K = TypeVar("K", bound=Hashable)

MIN_LABELS = 10  # For a temperature of a question's own. Below it, that of all questions of its type is used.


def calibrate(
    model: str, cases: Sequence[Case], output: Path, max_error: float, overwrite: bool, **settings: Any
) -> list[str]:
    """Write `output`: the decider with a new calibration. Returns the lines of the report."""
    check_max_error(max_error)
    check_output(output, overwrite)
    work = Workspace(output.resolve(), "calibrate")
    with Decider(model, calibrated=False, **settings) as decider:
        found = decider.default.checkpoint
        usable = unseen([case for case in cases if MADE not in case.tags], read_seen(found))
        if not usable:
            raise TurnoutError(f"{model} was trained on all of these cases. A threshold fitted to them would not hold.")
        lines = (
            [f"Left out {left:,} cases that are made, or that it was trained on."]
            if (left := len(cases) - len(usable))
            else []
        )
        with building(work, overwrite):
            for name in [*found.files, folder.SEEN] if found.files else []:
                if (found.source.path / name).exists():
                    copyfile(found.source.path / name, work.staged / name)
            manifest = folder.Manifest.on(
                found.base,
                found.base_rules,
                head=found.head,
                depth=found.depth,
                wording=found.wording,
                files=list(found.files),
            )
            folder.write_json(work.staged / folder.MANIFEST, manifest)
            lines += write_calibration(decider, usable, max_error, work.staged)
            write_card(work.staged, manifest, {"Calibration": lines})
    return lines


def check_max_error(max_error: float) -> None:
    if not 0 < max_error < 1:
        raise TurnoutError(f"--max-error is {max_error}; it is a share between 0 and 1, such as 0.05.")


def read_seen(found: Checkpoint) -> set[str]:
    path = found.source.path / folder.SEEN
    return set(json.loads(path.read_text())) if found.manifest and path.exists() else set()


def write_calibration(decider: Decider, cases: Sequence[Case], max_error: float, directory: Path) -> list[str]:
    """`decider` must be uncalibrated."""
    predictions, refusals = predict(Local(decider), cases)
    calibration, lines = fit(predictions, max_error, decider.default.checkpoint.digest)
    calibration = calibration.model_copy(update={"quantisation": decider.default.quantisation})
    folder.write_json(directory / folder.CALIBRATION, calibration)
    return lines + [f"{len(refusals):,} cases were refused and are left out; the first was {r}" for r in refusals[:1]]


def fit(predictions: Sequence[Prediction], max_error: float, weights: str) -> tuple[Calibration, list[str]]:
    # Where a question has true outcomes, opinions are left out. They never add up to one error rate.
    known = {p.name for p in predictions if not p.is_opinion}
    opinions = Counter(p.name for p in predictions if p.is_opinion)
    predictions = [p for p in predictions if not p.is_opinion or p.name not in known]
    by_type: dict[str, float] = {
        kind: temperature(alike) for kind, alike in grouped(predictions, lambda p: p.question.type).items()
    }
    fits, lines = [], []
    for name, named in grouped(predictions, lambda p: p.name).items():
        if name in opinions:
            lines.append(
                f"{name}: fitted to true outcomes, and not to the upstream's {opinions[name]:,} opinions."
                if name in known
                else f"{name}: it has no true outcomes, so an error here means disagreeing with the upstream."
            )
        wordings = grouped(named, lambda p: question_key(p.question))
        for key, alike in wordings.items():
            if len(alike) < MIN_LABELS and len(wordings) > 1:
                continue
            parts: dict[bool, Part] = {}
            kinds = grouped(alike, lambda p: is_post_error(p.case))
            for post_error in sorted({False, *kinds}):
                some = kinds.get(post_error, [])
                pool = some if len(some) >= MIN_LABELS else alike
                fitted = temperature(pool) if len(pool) >= MIN_LABELS else by_type[alike[0].question.type]
                parts[post_error], verdict = _fit_part(some, fitted, max_error)
                lines.append(f"{name}{', after an error' * post_error}: {verdict}")
            fits.append(
                QuestionFit(
                    name=name, key=key, options=_options(alike), ordinary=parts[False], post_error=parts.get(True)
                )
            )
        if len(wordings) > 1 and (rare := sum(len(alike) < MIN_LABELS for alike in wordings.values())):
            lines.append(
                f"{name}: {rare:,} of its wordings have under {MIN_LABELS} labels, and accept nothing. "
                f"A threshold belongs to one wording, and needs at least {labels_needed(max_error)} labels for it."
            )
    return Calibration(weights=weights, max_error=max_error, temperatures=by_type, questions=fits), lines


def temperature(predictions: Sequence[Prediction]) -> float:
    """Minimises the log loss, with a pull towards 1 that is worth about one label. So it never does worse than 1."""
    answerable = grouped((p for p in predictions if p.truth.label is not None), lambda p: len(p.shares))
    batches = [
        (np.stack([p.outcome.logits for p in same]), np.stack([p.shares for p in same])) for same in answerable.values()
    ]

    def cost(log_temperature: float) -> float:
        total = log_temperature**2 / 2
        for logits, shares in batches:
            scaled = (logits - logits.max(-1, keepdims=True)) / math.exp(log_temperature)
            total += np.log(np.exp(scaled).sum(-1)).sum() - (scaled * shares).sum()
        return total

    best = minimize_scalar(cost, bounds=(-5, 5), method="bounded", options={"xatol": 1e-3})
    return math.exp(best.x) if best.fun < cost(0) else 1.0


def grouped(predictions: Iterable[Prediction], key: Callable[[Prediction], K]) -> dict[K, list[Prediction]]:
    groups = defaultdict(list)
    for prediction in predictions:
        groups[key(prediction)].append(prediction)
    return dict(groups)


def group_numbers(predictions: Sequence[Prediction]) -> NDArray[np.int64]:
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(group_key(p.case), len(numbers)) for p in predictions], dtype=np.int64)


def _fit_part(predictions: Sequence[Prediction], fitted: float, max_error: float) -> tuple[Part, str]:
    certainty = np.array([p.outcome.certainty(fitted) for p in predictions])
    wrong = np.array([p.top != p.truth.label for p in predictions], dtype=bool)
    found = search(certainty, wrong, group_numbers(predictions), max_error)
    verdict = f"{len(predictions):,} labels, temperature {fitted:.2f}, "
    if found.threshold is not None:
        verdict += (
            f"threshold {found.threshold:.4f}, which accepts {found.accepted:.0%} at {max_error:.1%} error or less."
        )
    else:
        needed = labels_needed(max_error)
        why = "too few" if found.groups < needed else "too few for this decider's accuracy"
        verdict += (
            f"accepts nothing. They are worth {found.groups:.0f} independent labels, {why}: {max_error:.1%} needs "
            f"{needed} accepted with none wrong, or {_with_errors(max_error)} at half that error. "
            f"With these it could promise {found.bound_for_all:.1%}."
        )
    # A hair lower, so that the answer that set it still clears it after rounding.
    threshold = None if found.threshold is None else found.threshold - 1e-12
    return Part(temperature=fitted, threshold=threshold, labels=len(predictions)), verdict


def _with_errors(max_error: float) -> int:
    counts = (round(labels_needed(max_error) * 1.1**n) for n in range(200))
    return next(n for n in counts if betaincinv(n * max_error / 2 + 1, n - n * max_error / 2, 1 - RISK) <= max_error)


def _options(predictions: Sequence[Prediction]) -> frozenset[str] | None:
    lists = {option_keys(p.question) for p in predictions}
    if isinstance(predictions[0].question, Noul) and len(lists) > 1:
        return None
    return frozenset().union(*lists)
