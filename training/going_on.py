"""`turnout train --from DIR`: the earlier decider's cases with the new ones, in the new ones' words.

A decider's folder holds no case, since it may be shared. It notes where their files were.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from turnout.engine import Decider
from turnout.heads.calibration.keys import listed_texts
from turnout.heads.calibration.limits import Limits
from turnout.heads.cases import Case
from turnout.heads.checkpoint import folder
from turnout.heads.checkpoint.recognise import Checkpoint, recognise
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Question, Schema
from turnout.training.cases.masking import masked
from turnout.training.cases.seen import read_seen
from turnout.training.cases.truth import read_labelled, seen_keys, state_key, truths
from turnout.training.judging.predictions import Local, predict

log = logging.getLogger(__name__)

# A new wording is the same question if, on so many of the new cases, the earlier decider gives their label so often.
MIN_CHECKED_CASES, MAX_CHECKED_CASES, MIN_AGREEMENT = 5, 100, 0.7


class Change(Schema):
    """Cases that ask `before` under this name now ask `after`."""

    name: str
    before: Question
    after: Question


class Sources(Schema):
    """What a later run needs in order to go on from a decider. Serving reads none of it."""

    format_version: Literal[1] = 1
    files: list[str] = Field(default_factory=list)  # Absolute paths, oldest first. Cases from Python have none.
    changes: list[Change] = Field(default_factory=list)  # To apply in this order.
    tuned_on: list[str] = Field(default_factory=list)  # The groups that shaped a match head's adapter.


@dataclass(frozen=True)
class Earlier:
    checkpoint: Checkpoint
    sources: Sources

    @classmethod
    def read(cls, place: str) -> "Earlier":
        checkpoint = recognise(place)
        if not checkpoint.manifest or folder.HEAD not in checkpoint.files:
            raise TurnoutError(
                f"--from needs a folder that `turnout train` wrote, and {place} is not one. "
                "To start from a model, pass it as --base."
            )
        checkpoint.check_base()
        path = checkpoint.source.path / folder.SOURCES
        return cls(checkpoint, folder.read_json(path, Sources) if path.exists() else Sources())

    def limits(self) -> Limits:
        assert self.checkpoint.manifest is not None
        calibration, _ = folder.read_calibration(self.checkpoint.source.path, self.checkpoint.manifest)
        return calibration.limits


def with_earlier_cases(
    earlier: Earlier, cases: Sequence[Case], files: Sequence[str], device: str
) -> tuple[list[Case], Sources, list[str]]:
    """All the cases to learn from, their sources, and lines that tell the user what was done."""
    manifest = earlier.checkpoint.manifest
    assert manifest is not None
    unread = [name for name in earlier.sources.files if name not in files]
    found = [name for name in unread if Path(name).is_file()]
    old = read_labelled(map(Path, found)) if found else []
    if manifest.masks_secrets:
        old, cases = list(map(masked, old)), list(map(masked, cases))
    lines = [f"Going on from {earlier.checkpoint.source.name}, with {len(old):,} cases from its own files."]
    lines += _check_for_lost_cases(earlier, [*old, *cases], [name for name in unread if name not in found])

    changes = list(earlier.sources.changes)
    cases = [_changed(case, changes) for case in cases]
    for name, before in (manifest.questions or {}).items():
        new_changes, line = _changes_to(name, before, cases, earlier, device)
        changes += new_changes
        lines += [line] if line else []
    cases = [_changed(case, changes) for case in cases]
    relabelled = {_label_key(case, name) for case in cases for name in truths(case)}
    old = [kept for case in old if (kept := _without(_changed(case, changes), relabelled, manifest.questions or {}))]
    sources = earlier.sources.model_copy(update={"files": [*found, *files], "changes": changes})
    return [*old, *cases], sources, lines


def _check_for_lost_cases(earlier: Earlier, cases: Sequence[Case], lost_files: Sequence[str]) -> list[str]:
    if read_seen(earlier.checkpoint) <= seen_keys(cases):
        return []
    if earlier.checkpoint.head in ("match", "patches") and (lost_files or not earlier.sources.files):
        where = f"{lost_files[0]} is gone" if lost_files else "it does not know where they are"
        raise TurnoutError(
            f"{earlier.checkpoint.source.name} is fitted again from its earlier cases and the new ones, and {where}. "
            "Pass the earlier files too. To learn from the new cases alone, leave out --from."
        )
    return ["Some of the cases that it was trained on are in none of these files, so it may forget them."]


def _changes_to(
    name: str, before: Question, cases: Sequence[Case], earlier: Earlier, device: str
) -> tuple[list[Change], str]:
    """If the new cases all ask this question in one other way, what makes the old and the new cases agree."""
    asking = [case for case in cases if name in truths(case) and case.questions[name] != before]
    if not asking or any(case.questions[name] != asking[0].questions[name] for case in asking):
        return [], ""
    asked = asking[0].questions[name]
    if not asked.labels_are_outcomes:  # A box with other instructions has another target, and is learned beside it.
        return [], ""
    if asked.type != before.type or (not asked.has_options and asked.outcomes != before.outcomes):
        return [], f"{name}: the new cases ask another kind of question, which is learned from them alone."
    is_reworded = asked.wording() != before.wording() or asked.sides != before.sides
    if is_reworded and not _has_the_same_answers(name, before, asking, earlier, device):
        return [], (
            f"{name}: the new wording is learned from the new cases alone. It takes over the earlier cases only if the "
            f"earlier decider agrees with {MIN_AGREEMENT:.0%} of at least {MIN_CHECKED_CASES} varied labels."
        )
    for_old_cases = for_new_cases = asked
    if before.type == "choice" and asked.type == "choice":
        # The old cases keep their own options here. A new one is added to them later, as in any training.
        options = before.criteria | asked.criteria
        for_new_cases = asked.model_copy(update={"criteria": options})
        for_old_cases = asked.model_copy(update={"criteria": {option: options[option] for option in before.criteria}})
    pairs = [(before, for_old_cases), (asked, for_new_cases)]
    changes = [Change(name=name, before=old, after=new) for old, new in pairs if old != new]
    if for_old_cases != before:
        return changes, f"{name}: the earlier cases now ask it in the new words. Callers must send the new words too."
    return changes, f"{name}: the earlier options are listed in the new cases too." if changes else ""


def _has_the_same_answers(name: str, before: Question, cases: Sequence[Case], earlier: Earlier, device: str) -> bool:
    labels = [(case, truths(case)[name].label) for case in cases]
    as_before = [
        case.model_copy(
            update={"questions": {name: before}, "labels": {name: before.label_of(label)}, "soft_labels": {}}
        )
        for case, label in labels
        if label is not None and label in before.outcomes
    ][:MAX_CHECKED_CASES]
    if len(as_before) < MIN_CHECKED_CASES:
        return False
    with Decider(earlier.checkpoint.source.path, calibrated=False, device=device) as decider:
        predictions, _ = predict(Local(decider), as_before)
    agreed = [p.top for p in predictions if p.top == p.truth.label]
    return len(agreed) >= MIN_AGREEMENT * len(as_before) and len(set(agreed)) > 1


def _changed(case: Case, changes: Sequence[Change]) -> Case:
    for change in changes:
        if case.questions.get(change.name) == change.before:
            case = case.model_copy(update={"questions": case.questions | {change.name: change.after}})
    return case


def _label_key(case: Case, name: str) -> tuple[str, ...]:
    """Equal for two labels of which only one can be right. Boxes around different things may both be."""
    question = case.questions[name]
    return state_key(case), name, *([] if question.labels_are_outcomes else listed_texts(question))


def _without(case: Case, relabelled: set[tuple[str, ...]], fixed_questions: dict[str, Question]) -> Case | None:
    """An old case without the labels that a new case gives anew for the same state. None if it has no other."""
    stale = {name for name in case.questions if name in fixed_questions and _label_key(case, name) in relabelled}
    if not stale:
        return case
    labels = {
        field: {name: value for name, value in getattr(case, field).items() if name not in stale}
        for field in ("labels", "soft_labels")
    }
    case = case.model_copy(update=labels)
    return case if truths(case) else None
