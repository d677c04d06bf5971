"""Corrected labels, which take the place of those that the same cases had before."""

from collections.abc import Collection, Sequence

from turnout.heads.cases import Case
from turnout.training.cases.truth import state_key

CORRECTION = "correction"  # Tags a case whose labels replace those of other cases with its state and question.
CORRECTED = "corrected"  # Tags a case in which that has happened.
LABEL_FIELDS = ("labels", "soft_labels", "chances", "opinions", "opinion_chances")


def only_labels_for(case: Case, names: Collection[str]) -> Case:
    """The other questions stay, with no labels. They may refer to the case's images, or sway its answers."""
    kept = {
        field: {name: value for name, value in getattr(case, field).items() if name in names}
        for field in LABEL_FIELDS
        if getattr(case, field)
    }
    return case.model_copy(update=kept)


def was_corrected(case: Case) -> bool:
    return CORRECTION in case.tags or CORRECTED in case.tags


def with_corrections(cases: Sequence[Case]) -> list[Case]:
    """Each correction relabels every copy of its case. One that finds no such case stays, as a case of its own.

    Cases are relabelled where they stand, so the sample stays as it was drawn. Of two corrections, the later counts.
    """
    corrections = [case for case in cases if CORRECTION in case.tags]
    if not corrections:
        return list(cases)
    by_state: dict[str, list[Case]] = {}
    for correction in reversed(corrections):
        by_state.setdefault(state_key(correction), []).append(correction)

    def latest_for(case: Case) -> dict[str, Case]:
        """By the name of each of its questions that has a correction."""
        latest: dict[str, Case] = {}
        for correction in by_state.get(state_key(case), ()):
            for name in correction.labels.keys() & (case.labels.keys() | case.soft_labels.keys()):
                if correction.questions[name] == case.questions[name]:
                    latest.setdefault(name, correction)
        return latest

    result = []
    applied: set[tuple[int, str]] = set()  # By a correction's `id()` and a question's name.
    for case in cases:
        if CORRECTION not in case.tags:
            latest = latest_for(case)
            applied |= {(id(correction), name) for name, correction in latest.items()}
            result.append(_relabelled(case, latest) if latest else case)
    for case in corrections:
        names = [
            name for name, latest in latest_for(case).items() if latest is case and (id(case), name) not in applied
        ]
        if names:
            result.append(only_labels_for(case, names))
    return result


def _relabelled(case: Case, corrections: dict[str, Case]) -> Case:
    changes = {
        "labels": case.labels | {name: correction.labels[name] for name, correction in corrections.items()},
        "soft_labels": {name: shares for name, shares in case.soft_labels.items() if name not in corrections},
        "tags": list(dict.fromkeys([*case.tags, CORRECTED])),
    }
    return case.model_copy(update=changes)
