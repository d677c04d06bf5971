"""How often words occur in everyday language, by the lists of the `wordfreq` package.

"What", "can" and "my" are in any traffic. Only against everyday language does it show which words mark this one.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import chain, islice
from zlib import crc32

from turnout.heads.calibration.guard import split_words

TELLING_WORDS = 300  # A language is recognised by its commonest words.


def everyday_rates(counts: Mapping[int, int]) -> dict[int, float]:
    """By hashed word, in English and in the language that best explains these counts of hashed words."""
    english, own = _rates_in("en"), _rates_in(_likeliest_language(counts))
    return {word: max(english.get(word, 0.0), own.get(word, 0.0)) for word in counts}


def language_of(text: str) -> str:
    """Its code. Any text with no sign of another language counts as English, and one in another script as "other"."""
    if 2 * sum(letter.isalpha() and not letter.isascii() for letter in text) > sum(map(str.isalpha, text)):
        return "other"
    counts = Counter(crc32(word) for word in split_words(text) if len(word) > 1)
    language, common = _likeliest_language(counts), _commonest_words()
    return language if len(counts.keys() & common[language]) > 1 + len(counts.keys() & common["en"]) else "en"


def _likeliest_language(counts: Mapping[int, int]) -> str:
    common = _commonest_words()
    return max(common, key=lambda code: sum(counts[word] for word in common[code] & counts.keys()))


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
