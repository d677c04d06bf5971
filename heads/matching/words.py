"""A text's exact words, as 32-bit hashes. An encoder's one vector blurs them, and a decision often turns on one.

Stored deciders depend on how words are split and hashed.
"""

import math
import re
from collections.abc import Iterable
from functools import cached_property
from zlib import crc32

import numpy as np

from turnout.heads.calibration.guard import ONE_CHARACTER_WORDS, Hashes

# Each mark of punctuation is a word, since it matters in code. So is each character of a script without spaces.
_WORD = re.compile(f"[{ONE_CHARACTER_WORDS}]|[^\\W_{ONE_CHARACTER_WORDS}]+|\\S")
_LONG_NUMBER = re.compile(r"\d{4,}")  # An id or a time never comes again. A status code or an amount may.
_AMOUNT = re.compile(r"(?<![\w.])[1-9]\d\d?\b")
_NUMBER = re.compile(r"-?\d{1,30}(\.\d+)?")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_JOINERS = re.compile(r"(?<=\w)[_.\-]+(?=\w)")
_MIXER = np.uint32(0x9E3779B1)  # Odd, so that a product with it loses no bits.
LETTER_RUNS = (3, 4, 5)
STEM_LETTERS = 5  # "Refunded" and "refunds" are one word to a comparison.
OCTAVES_IN_A_BAND = (0.25, 0.5, 1, 2, 4)


class Words:
    """Each view of the text is worked out when it is first needed."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def _folded(self) -> str:
        return _LONG_NUMBER.sub("0000", self.text.casefold())

    @cached_property
    def words(self) -> Hashes:
        """In order, and then the size of each number, so that 120 and 135 have something in common."""
        sizes = [f"{digits[0]} of {len(digits)} digits" for digits in _AMOUNT.findall(self._folded)]
        return _hashed(_WORD.findall(self._folded) + sizes)

    @cached_property
    def words_and_pairs(self) -> Hashes:
        """With repeats. A text that is one number also gets the bands that it falls in, so near numbers are alike."""
        words = self.words
        parts = [words, words[:-1] * _MIXER + words[1:]]
        if _NUMBER.fullmatch(self.text):
            number = float(self.text)
            octaves = math.log2(abs(number) + 2**-10)
            parts.append(_hashed(f"{number < 0} {width} {octaves // width}" for width in OCTAVES_IN_A_BAND))
        return np.concatenate(parts)

    @cached_property
    def letter_runs(self) -> Hashes:
        """With repeats. They survive a typing error or another ending."""
        spaced = f" {' '.join(self._folded.split())} "
        letters = np.frombuffer(spaced.encode("utf-32-le", "surrogatepass"), dtype="<u4")
        run, runs = letters, []
        for length in range(2, LETTER_RUNS[-1] + 1):
            run = run[:-1] * _MIXER + letters[length - 1 :]
            if length in LETTER_RUNS:
                runs.append(run)
        return np.concatenate(runs)

    @cached_property
    def distinct_words(self) -> frozenset[int]:
        return frozenset(self.words.tolist())

    @cached_property
    def stems(self) -> frozenset[str]:
        """For comparing a text with an option. Punctuation is left out."""
        words = _WORD.findall(_CAMEL_CASE.sub(" ", self.text).casefold())
        return frozenset(word[:STEM_LETTERS] for word in words if word.isalnum())


def crossed(word: np.uint32 | Hashes, others: Hashes) -> Hashes:
    """A hash for each of `others` together with `word`, which is one for them all or one for each."""
    return others * _MIXER + word


def spelt_out(name: str) -> str:
    """An option's name as words: "cards.reportLost_v2" is "cards report Lost v2"."""
    return _JOINERS.sub(" ", _CAMEL_CASE.sub(" ", name))


def _hashed(words: Iterable[str]) -> Hashes:
    return np.array([crc32(word.encode(errors="surrogatepass")) for word in words], dtype=np.uint32)
