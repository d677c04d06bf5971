"""How often words occur in everyday language, by the lists of the `wordfreq` package.

"What", "can" and "my" are in any traffic. Only against everyday language does it show which words mark this one.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import chain, islice
from zlib import crc32

from turnout.heads.calibration.guard import split_words

TELLING_WORDS = 300  # A language is recognised by its commonest words.


def everyday_rates(counts: Mapping[int, int]) -> dict[int, float]:
    """By hashed word, in English and in the language that best explains these counts of hashed words."""
    common = _commonest_words()
    language = max(common, key=lambda code: sum(counts.get(word, 0) for word in common[code]))
    english, own = _rates_in("en"), _rates_in(language)
    return {word: max(english.get(word, 0.0), own.get(word, 0.0)) for word in counts}


@cache
def _commonest_words() -> dict[str, set[int]]:
    import wordfreq  # It takes a fifth of a second, and only calibration needs it.

    return {
        code: {crc32(word.encode()) for word in islice(chain.from_iterable(wordfreq.read_cBpack(path)), TELLING_WORDS)}
        for code, path in sorted(wordfreq.available_languages("small").items())
    }


@cache
def _rates_in(language: str) -> dict[int, float]:
    import wordfreq

    rates: dict[int, float] = defaultdict(float)
    for entry, rate in wordfreq.get_frequency_dict(language, "small").items():
        for word in split_words(entry):  # The guard reads "don't" as two words.
            rates[crc32(word)] += rate
    return dict(rates)
