"""The option lists for which a threshold was shown to hold.

A probability is relative to the other options. With the right option left out, a model is sure of a wrong one, so a
threshold that was fitted on one list says nothing about a part of that list.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import cast

from pydantic import Field

from turnout.heads.calibration.keys import Keys, digest, list_key, listed_texts, option_names
from turnout.heads.questions import Choice, Question, Schema

REMEMBERED_LISTS, MAX_REMEMBERED_CHARACTERS = 128, 1 << 16
PLAIN_DESCRIPTIONS = frozenset({str, type(None)})


class OptionList:
    """One question's list, with its digests worked out only when they are needed."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts
        self.key = list_key(texts)

    @classmethod
    def of(cls, question: Question) -> "OptionList":
        """Most callers send the same list every time, so the digests of recent lists are remembered."""
        if isinstance(question, Choice):
            names, descriptions = tuple(question.criteria), tuple(question.criteria.values())
            is_plain_text = PLAIN_DESCRIPTIONS.issuperset(map(type, descriptions))
            characters = sum(map(len, names)) + sum(map(len, filter(None, descriptions)))
            if is_plain_text and characters <= MAX_REMEMBERED_CHARACTERS:
                return _remembered_list(names, cast("tuple[str | None, ...]", descriptions))
        return cls(listed_texts(question))

    def __len__(self) -> int:
        return len(self.texts)

    @cached_property
    def option_keys(self) -> frozenset[str]:
        return frozenset(map(digest, self.texts))

    @cached_property
    def name_keys(self) -> frozenset[str]:
        return option_names(self.texts)


@lru_cache(REMEMBERED_LISTS)
def _remembered_list(names: tuple[str, ...], descriptions: tuple[str | None, ...]) -> OptionList:
    criteria = dict(zip(names, descriptions, strict=True))
    return OptionList(listed_texts(Choice.model_construct(type="choice", criteria=criteria)))


class Scope(Schema):
    lists: Keys  # Those that came often enough to be judged by name.
    options: Keys  # Every option of the calibration cases.
    # Where the lists changed from case to case, any other list is covered too if it is like those:
    other_sizes: list[int] = Field(default_factory=list)  # it has one of these lengths,
    max_new_share: float = 0.0  # at most this share of its options is new,
    excluded_lists: Keys = frozenset()  # and it is not one on which the calibration cases went wrong.

    def covers(self, listed: OptionList) -> bool:
        if listed.key in self.lists:
            return True
        return len(listed) in self.other_sizes and listed.key not in self.excluded_lists and self.knows_options(listed)

    def knows_options(self, listed: OptionList) -> bool:
        return len(listed.option_keys - self.options) <= self.max_new_share * len(listed)
