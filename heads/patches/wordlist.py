"""The words of a question and its state, as the one vector that tells the head what to look for."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from turnout.heads.matching.fields import flat_text, question_text
from turnout.heads.matching.words import Words, crossed
from turnout.heads.questions import Question, Request, Schema

IN_STATE = np.uint32(1)  # Keeps a word of the state apart from the same word in a question.


@dataclass(frozen=True)
class RequestWords:
    """Hashes. Stored deciders depend on how they are made."""

    asked: frozenset[int]
    stated: frozenset[int]

    @classmethod
    def of(cls, request: Request, question: Question, stated: frozenset[int] | None = None) -> Self:
        """`stated` is that of another question of the same request, if there is one."""
        if stated is None:
            state = Words(flat_text(request.without_references(request.state)))
            stated = frozenset(crossed(IN_STATE, state.words_and_pairs).tolist())
        asked = request.without_references(question_text(question, with_instructions=True))
        return cls(Words(asked).distinct_words, stated)


class Wordlist(Schema):
    """The words that came in several groups of the cases. Those that vary most from case to case come first."""

    hashes: list[int]
    shares: list[float]  # Of the cases that have each.
    weights: list[float]
    expects_new_words: bool  # Whether the questions often had words that no other group's had.

    @cached_property
    def _place_of(self) -> dict[int, int]:
        return {word: place for place, word in enumerate(self.hashes)}

    @property
    def width(self) -> int:
        return 1 + len(self.hashes)

    def vector(self, words: RequestWords) -> Tensor:
        """[width]: a constant 1, and then for each word how far its presence is from the usual."""
        present = np.zeros(len(self.hashes))
        present[[self._place_of[word] for word in words.asked | words.stated if word in self._place_of]] = 1
        return torch.tensor(np.append(1, (present - self.shares) * self.weights), dtype=torch.float32)

    def has_new_words(self, words: RequestWords) -> bool:
        """Whether the question has a word that the head cannot read."""
        return any(word not in self._place_of for word in words.asked)

    def is_surprised_by(self, words: RequestWords) -> bool:
        return not self.expects_new_words and self.has_new_words(words)
