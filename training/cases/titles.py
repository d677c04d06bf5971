"""Telling apart the different questions that share a name, as those of two imported tables do."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from turnout.heads.calibration.keys import list_key, question_key
from turnout.heads.cases import Case
from turnout.heads.questions import Question, as_text
from turnout.training.cases.truth import group_key

RECURRING_GROUPS = 10
SHOWN_OPTIONS, SHOWN_CHARACTERS = 3, 60


def recurs(groups: int, all_groups: int) -> bool:
    """Whether a wording or a list that came in this many groups is a fixture, and not made for its state."""
    return groups >= RECURRING_GROUPS or groups == all_groups > 1 or groups >= max(3, all_groups / 5)


class Titles:
    """A question's title is its name, and where others have that name too, its wording or its first options."""

    def __init__(self, cases: Iterable[Case]) -> None:
        by_name: dict[str, _Uses] = defaultdict(_Uses)
        for case in cases:
            group = group_key(case)
            for name, question in case.questions.items():
                by_name[name].add(question, group)
        self._titles = {
            (name, *variant): f"{name} ({mark})"
            for name, uses in by_name.items()
            for variant, mark in uses.marks().items()
        }
        self._shared_names = {name for name, _, _ in self._titles}

    def of(self, name: str, question: Question) -> str:
        return self._titles.get((name, *_variant(question)), name) if name in self._shared_names else name


_Variant = tuple[str, str]  # The keys of a wording, and of a choice's option names.


def _variant(question: Question) -> _Variant:
    return question_key(question), list_key(question.outcomes if question.has_options else ())


class _Uses:
    """The ways in which one name was used."""

    def __init__(self) -> None:
        self.examples: dict[_Variant, Question] = {}
        self.groups: dict[_Variant, set[str]] = defaultdict(set)

    def add(self, question: Question, group: str) -> None:
        variant = _variant(question)
        self.examples.setdefault(variant, question)
        self.groups[variant].add(group)

    def marks(self) -> dict[_Variant, str]:
        """For each variant that is a question of its own, what tells it from the others."""
        all_groups = len(set().union(*self.groups.values()))
        by_wording: dict[str, list[_Variant]] = defaultdict(list)
        for variant in self.groups:
            by_wording[variant[0]].append(variant)
        marks = {}
        for variants in by_wording.values():
            groups = len(set().union(*(self.groups[variant] for variant in variants)))
            if not recurs(groups, all_groups):
                continue
            question = self.examples[variants[0]]
            wording = _shortened(as_text(question.instructions or question.criteria)) if len(by_wording) > 1 else None
            lists = self._unrelated_lists(variants, groups)
            for variant in variants:
                if mark := "; ".join(filter(None, [wording, lists.get(variant)])):
                    marks[variant] = mark
        return marks

    def _unrelated_lists(self, variants: list[_Variant], all_groups: int) -> dict[_Variant, str]:
        """The first options of each recurring list that shares at most half of its options with all the others."""
        if len(variants) == 1:
            return {}
        options = {variant: self.examples[variant].outcomes for variant in variants}
        lists_with = Counter(option for listed in options.values() for option in listed)
        return {
            variant: _first_options(listed)
            for variant, listed in options.items()
            if recurs(len(self.groups[variant]), all_groups)
            and 2 * sum(lists_with[option] > 1 for option in listed) <= len(listed)
        }


def _first_options(options: list[str]) -> str:
    shown = options if len(options) <= SHOWN_OPTIONS else [*options[:SHOWN_OPTIONS], "..."]
    return _shortened(", ".join(shown))


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."
