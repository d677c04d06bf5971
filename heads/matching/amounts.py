"""How the numbers in a state and in its options compare, as the names of features.

To a model that goes by words, 7 is no nearer to 8 than to 700. Yet an agent's step often turns on whether one number is
above another, or on which option has the least. Stored deciders depend on these names.
"""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, islice
from typing import NamedTuple

_AMOUNT = re.compile(
    r"""
    (?<![a-z\d_.-])  # The digits of an id, such as u4417 or A-17, are no amount.
    (?P<number> -? (?: \d{1,3} (?:,\d{3}){1,4} | \d{1,15} ) (?:\.\d{1,20})? (?:e[+-]\d\d)? )
    (?: [ ]? (?P<unit> [a-z]{1,3} ) )? (?![a-z\d])
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LETTERS = re.compile(r"[^\W\d_]+")
LOOK_BACK_CHARACTERS = 40  # For the word before a number.
MOST_IN_A_STATE = 16  # Each pair of them is compared.
MOST_IN_AN_OPTION = 4
MOST_UNITS = 6  # With more among the options, they are not units but the names of things.
LAST_RANK = 4  # Ranks past this are all alike.


class Amount(NamedTuple):
    name: str  # It says where the number stands, and so comes again in other requests.
    value: float
    unit: str  # Any very short word after it. Nothing is converted: that "g" is less than "kg" is learned.


def amounts_of_state(fields: Sequence[str]) -> list[Amount]:
    """Those of as many whole fields as fit, from the field with the fewest. A log or a table is thus left out."""
    by_field = [list(islice(_amounts(text, str(number)), MOST_IN_A_STATE + 1)) for number, text in enumerate(fields)]
    amounts: list[Amount] = []
    for own in sorted(by_field, key=len):
        if len(amounts) + len(own) <= MOST_IN_A_STATE:
            amounts += own
    return sorted(amounts)


def comparisons_in_state(amounts: Sequence[Amount]) -> list[str]:
    return [name for one, other in combinations(amounts, 2) for name in _compared(one, other)]


def comparisons_of_options(options: Sequence[str], of_state: Sequence[Amount]) -> list[list[str]]:
    """For each option, how its amounts compare with the state's, and how they rank among those of its rivals."""
    amounts = [list(islice(_amounts(option, "option"), MOST_IN_AN_OPTION)) for option in options]
    values_among: dict[_Rivals, set[float]] = defaultdict(set)
    units_of: dict[str, set[str]] = defaultdict(set)  # By the amounts' name.
    for option, own in zip(options, amounts, strict=True):
        for amount in own:
            units_of[amount.name].add(amount.unit)
            for rivals in _rivals_of(amount, option):
                values_among[rivals].add(amount.value)
    ascending = {rivals: sorted(values) for rivals, values in values_among.items()}

    def features(amount: Amount, option: str) -> Iterator[str]:
        for rivals in _rivals_of(amount, option):
            lower = bisect_left(ascending[rivals], amount.value)
            higher = len(ascending[rivals]) - 1 - lower
            yield f"{amount.name} by {rivals.alike_in} is above {min(lower, LAST_RANK)}"
            yield f"{amount.name} by {rivals.alike_in} is below {min(higher, LAST_RANK)}"
        if len(units_of[amount.name]) <= MOST_UNITS:
            yield from (f"{amount.name} in {amount.unit} beside {unit}" for unit in units_of[amount.name])
        for other in of_state:
            yield from _compared(amount, other)

    return [
        [name for amount in own for name in features(amount, option)]
        for option, own in zip(options, amounts, strict=True)
    ]


class _Rivals(NamedTuple):
    """The options that have an amount of one name, and are alike in some way."""

    name: str
    alike_in: str
    shared: str


def _rivals_of(amount: Amount, option: str) -> list[_Rivals]:
    words = " ".join(word for word in option.split() if not any(map(str.isdigit, word)))  # Ids go too.
    ways = {"nothing": "", "unit": amount.unit, "words": words}
    return [_Rivals(amount.name, alike_in, shared) for alike_in, shared in ways.items()]


def _amounts(text: str, source: str) -> Iterator[Amount]:
    """Each is named by the last word before it, and by how many earlier numbers in the text had that word."""
    counts = Counter[str]()
    for found in _AMOUNT.finditer(text):
        words_before = _LETTERS.findall(text, max(found.start() - LOOK_BACK_CHARACTERS, 0), found.start())
        word = words_before[-1].casefold() if words_before else ""
        value = float(found["number"].replace(",", ""))
        yield Amount(f"{source} {word} {counts[word]}", value, (found["unit"] or "").casefold())
        counts[word] += 1


def _compared(one: Amount, other: Amount) -> tuple[str, ...]:
    difference = one.value - other.value
    if difference == 0:
        return (f"{one.name} equals {other.name}",)
    relation = f"{one.name} {'above' if difference > 0 else 'below'} {other.name}"
    return relation, f"{relation} by {math.floor(math.log2(abs(difference)))} octaves"
