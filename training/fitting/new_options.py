"""An option that was added late, and so is listed in only a few cases.

Live requests will list it with all the others. Left as they are, the older cases would never teach the decider to
pass over it, and the few new ones could not earn a threshold for the longer list.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from turnout.heads.calibration.keys import question_key
from turnout.heads.cases import Case
from turnout.heads.questions import Choice, Question
from turnout.training.calibrating.strata import STRATUM_GROUPS
from turnout.training.cases.corrections import only_labels_for
from turnout.training.cases.truth import truths
from turnout.training.fitting.splits import Splits

MAX_LISTS = 5  # With more, the lists depend on the state, and a missing option was missing for a reason.
_List = tuple[str, str, str]  # A question's name, its wording's key, and its criteria.


class NewOptions:
    """`calibration_share` is the share of the cases that will set thresholds."""

    def __init__(self, cases: Sequence[Case], calibration_share: float) -> None:
        self._wider, self.lines = _wider_lists(cases, calibration_share)

    def widened(self, cases: Sequence[Case]) -> list[Case]:
        """All the cases, with the longer list in place of each shorter one."""
        if not self._wider:
            return list(cases)
        return [
            case.model_copy(update={"questions": case.questions | _widened_questions(case, self._wider)})
            for case in cases
        ]

    def with_longer_lists(self, cases: Sequence[Case]) -> list[Case]:
        """Copies that ask only what is widened, with the new options."""
        return [_asking_only(case, widened) for case, widened in self._cases_to_widen(cases)]

    def with_shorter_lists(self, cases: Sequence[Case]) -> list[Case]:
        """Copies that ask only what is widened, as it was."""
        return [
            _asking_only(case, {name: case.questions[name] for name in widened})
            for case, widened in self._cases_to_widen(cases)
        ]

    def _cases_to_widen(self, cases: Sequence[Case]) -> Iterator[tuple[Case, dict[str, Choice]]]:
        """Each with its widened questions, by name."""
        if self._wider:
            yield from ((case, widened) for case in cases if (widened := _widened_questions(case, self._wider)))


def with_new_options(splits: Splits) -> tuple[Splits, list[str]]:
    """The splits with each shorter list widened, and a line for each new option. The test split stays as it is."""
    cases = splits.training + splits.validation + splits.calibration
    new = NewOptions(cases, len(splits.calibration) / len(cases))
    # Calibration has each case both ways, so that programs which still send the shorter list keep a threshold.
    calibration = splits.calibration + new.with_longer_lists(splits.calibration)
    training, validation = new.widened(splits.training), new.widened(splits.validation)
    return replace(splits, training=training, validation=validation, calibration=calibration), new.lines


def _list_of(name: str, question: Choice) -> _List:
    return name, question_key(question), repr(sorted(question.criteria.items()))


def _wider_lists(cases: Sequence[Case], calibration_share: float) -> tuple[dict[_List, Choice], list[str]]:
    examples: dict[_List, Choice] = {}
    labels: dict[_List, Counter[str | None]] = defaultdict(Counter)
    for case in cases:
        for name, truth in truths(case).items():
            if isinstance(question := case.questions[name], Choice):
                listed = _list_of(name, question)
                examples.setdefault(listed, question)
                labels[listed][truth.label] += 1
    by_wording: dict[tuple[str, str], list[_List]] = defaultdict(list)
    for listed in examples:
        by_wording[listed[:2]].append(listed)

    wider, lines = {}, []
    for lists in (lists for lists in by_wording.values() if len(lists) <= MAX_LISTS):
        for short in lists:
            supersets = [other for other in lists if other != short and _extends(examples[other], examples[short])]
            if not supersets:
                continue
            long = max(supersets, key=lambda other: len(examples[other].criteria))
            new = examples[long].criteria.keys() - examples[short].criteria.keys()
            count, short_count = labels[long].total(), labels[short].total()
            # Older cases are presumed not to belong to the new option, so it must have examples and be the rarer.
            if new & labels[long].keys() and count < short_count and count * calibration_share < STRATUM_GROUPS:
                wider[short] = examples[long]
                lines.append(
                    f"{short[0]}: only {count:,} cases list {', '.join(map(repr, sorted(new)))}. It is added to "
                    f"{short_count:,} others, whose labels are taken to be still right. Relabel any that belong to it."
                )
    return wider, lines


def _extends(long: Choice, short: Choice) -> bool:
    return len(long.criteria) > len(short.criteria) and short.criteria.items() <= long.criteria.items()


def _widened_questions(case: Case, wider: Mapping[_List, Choice]) -> dict[str, Choice]:
    """Where no option was right, the new one may be, so such a case is left alone."""
    return {
        name: wider[listed]
        for name, truth in truths(case).items()
        if isinstance(question := case.questions[name], Choice)
        and truth.label is not None
        and (listed := _list_of(name, question)) in wider
    }


def _asking_only(case: Case, questions: Mapping[str, Question]) -> Case:
    return only_labels_for(case, questions).model_copy(update={"questions": dict(questions)})
