"""What a case's labels say of each of its questions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

from turnout.heads.calibration.calibrator import after_error
from turnout.heads.case_files import read_cases
from turnout.heads.cases import Case, Label
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Question, as_text

POST_ERROR = "post_error"
MADE = "made"  # Tags a case that was made for training, and never happened.
PICKED = "picked"  # Tags a case that was labelled because a decider was torn over it.
OPINION = "opinion"  # Tags a case whose labels are another model's answers, and not what happened.
MAX_FAULTS_SHOWN = 10


@dataclass(frozen=True)
class Truth:
    label: str | None  # An outcome of the question, or None if no option is right.
    shares: dict[str, float]  # By outcome, summing to 1. Empty if no option is right.


def truths(case: Case) -> dict[str, Truth]:
    """For the labelled questions. A question may have a label, a soft label, both or neither."""
    if stray := (case.labels.keys() | case.soft_labels.keys()) - case.questions.keys():
        raise TurnoutError(f"Case {case.id!r} has a label for {min(stray)!r}, which is not one of its questions.")
    for name in case.soft_labels:
        if not case.questions[name].labels_are_outcomes:
            raise TurnoutError(f"Case {case.id!r} has `soft_labels` for {name!r}, which takes only `labels`.")
    found = {}
    for name, question in case.questions.items():
        soft = {_outcome(case, name, question, key): p for key, p in case.soft_labels.get(name, {}).items() if p}
        shares = {outcome: share / sum(soft.values()) for outcome, share in soft.items()}
        if name not in case.labels or (case.labels[name] is None and not question.has_options):
            if shares:
                found[name] = Truth(max(shares, key=shares.__getitem__), shares)
        elif case.labels[name] is None:
            found[name] = Truth(None, {})
        else:
            label = _outcome(case, name, question, case.labels[name])
            found[name] = Truth(label, shares or {label: 1.0})
    return found


def labelled_part(case: Case) -> Case:
    """The case without the questions that have no label."""
    known = truths(case)
    if len(known) == len(case.questions):
        return case
    return case.model_copy(update={"questions": {name: case.questions[name] for name in known}})


def sampling_weight(case: Case, name: str) -> float:
    """How many requests this label stands for. One from a 2% audit stands for 50."""
    return 1 / case.chances.get(name, 1.0)


def read_labelled(paths: Iterable[Path]) -> list[Case]:
    cases = []
    for path in paths:
        for case in read_cases(path):
            try:
                if not truths(case):
                    raise TurnoutError(f"Case {case.id!r} has no `labels`. Label it, or take it out.")
            except TurnoutError as error:
                raise TurnoutError(f"{path}: {error}") from None
            cases.append(case.with_numbered_references())
    if not cases:
        raise TurnoutError("There are no cases in these files.")
    check_images(cases)
    return cases


def check_images(cases: Iterable[Case]) -> None:
    """Names the images that are missing or broken, all at once and before any model is loaded."""
    faults: dict[bytes | Path, str] = {}
    for case in cases:
        for asset in case.all_assets:
            try:
                asset.digest  # noqa: B018  It decodes the image, and every later step needs the result.
            except TurnoutError as error:
                faults.setdefault(asset.source, f"  case {case.id!r}, {error}")
    if faults:
        shown = list(faults.values())[:MAX_FAULTS_SHOWN]
        more = [f"  and {len(faults) - len(shown):,} more"] if len(faults) > len(shown) else []
        heading = f"{len(faults):,} of the cases' images cannot be read. A path starts from its file of cases' folder."
        raise TurnoutError("\n".join([heading, *shown, *more]))


def stands_for_traffic(case: Case) -> bool:
    """Only such cases may set thresholds and figures. The others are only learned from."""
    return MADE not in case.tags and PICKED not in case.tags


def is_post_error(case: Case) -> bool:
    """What the state says counts first, since that is all that a server sees."""
    said = after_error(case.state)
    return POST_ERROR in case.tags if said is None else said


def state_key(case: Case) -> str:
    """Equal for states that differ only in letter case and spacing, and whose images have the same pixels."""
    state = case.without_references(case.state)
    return _digest(" ".join([*image_keys(case), "state " + " ".join(as_text(state).casefold().split())]))


def image_keys(case: Case) -> list[str]:
    return [_digest(f"image {asset.digest.hex()}") for asset in case.all_assets]


def group_key(case: Case) -> str:
    """Cases with no group are grouped by their images, or else by their state, so that copies stay together."""
    if case.group is not None:
        return _digest(f"group {case.group}")
    return _digest(" ".join(sorted(image_keys(case)))) if case.has_images else state_key(case)


def seen_keys(cases: Sequence[Case]) -> set[str]:
    return {key for case in cases for key in (state_key(case), group_key(case), *image_keys(case))}


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()


def _outcome(case: Case, name: str, question: Question, label: Label) -> str:
    if (text := question.outcome_of(label)) is None:
        raise TurnoutError(f"Case {case.id!r} labels {name!r} as {label!r}, which is not {question.describe_labels()}.")
    return text
