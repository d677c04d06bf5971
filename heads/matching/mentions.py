"""Where a state mentions each option, and in what company, as hashed features.

Options that are made for their state, such as "refund order 4417" or "open the red door", may never come again. What
comes again is their form ("refund order _"), and how the state speaks of the rest: in which field, between which
words, and whether another field has those words too. Stored deciders depend on how these features are hashed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, pairwise
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from turnout.heads.calibration.guard import ONE_CHARACTER_WORDS, Hashes
from turnout.heads.matching.amounts import amounts_of_state, comparisons_in_state, comparisons_of_options
from turnout.heads.matching.words import crossed

Phrase = tuple[str, ...]  # Words, in lower case.

_WORD = re.compile(f"[{ONE_CHARACTER_WORDS}]|[^\\W_{ONE_CHARACTER_WORDS}]+")
_SENTENCE_END = re.compile(r"(?<=[.!?;])\s+|(?<=[\u3002\uff01\uff1f])")  # Chinese marks have no space after them.
_HEADING = re.compile(r"\W{0,4}([^\W\d][^:.\n]{0,40}):(?:\s|$)")  # Such as "Steps so far:", at the start of a line.
# An option's form is in its first words. Other evidence reads all of a long description.
OPTION_WORDS, OPTION_CHARACTERS = 16, 400
PASSAGE_WORDS = 200  # A longer sentence is read as several, which bounds the work for each mention.
PLACES_OF_A_WORD = 12  # A word that a field has more often is looked for only in its last places.
MENTIONS_IN_A_FIELD = 4  # The longest are kept.
LEAST_CHARACTERS = 3  # A shorter word, unless it is a number, is no mention by itself.
WORDS_BEFORE, WORDS_AFTER = 3, 4
# In a list this short, each option has its own weights for how the state's numbers compare, which is quicker to learn.
FEW_OPTIONS = 12
LAST_COUNTED = 12  # Counts and positions past this are all alike.


@dataclass(frozen=True)
class Features:
    of_state: Hashes  # Distinct.
    of_options: Hashes  # One option's after another's, and distinct within each.
    counts: NDArray[np.int64]  # [options]: how many each has, which is at least 1.

    @classmethod
    def of(cls, fields: Sequence[str], options: Sequence[str]) -> "Features":
        """`fields` are the state's texts, as `arrange` gives them."""
        state, amounts = _State(fields), amounts_of_state(fields)
        options = [option[:OPTION_CHARACTERS] for option in options]
        phrases = [_option_words(option) for option in options]
        in_state = _hashed(comparisons_in_state(amounts))
        forms, surroundings, counts = [], [], []
        for option, phrase, comparisons in zip(options, phrases, comparisons_of_options(options, amounts), strict=True):
            pairs = [(0, _own_features(phrase)), *state.mentions_of(phrase, has_description=": " in option)]
            if comparisons:
                pairs.append((0, _hashed(comparisons)))
            if len(in_state) and len(options) <= FEW_OPTIONS:
                pairs.append((crc32(f"chosen {phrase}".encode(errors="surrogatepass")), in_state))
            forms += [form for form, _ in pairs]
            surroundings += [hashes for _, hashes in pairs]
            counts.append(sum(len(hashes) for _, hashes in pairs))
        form_of = np.repeat(np.array(forms, np.uint32), [len(hashes) for hashes in surroundings])
        option_of = np.arange(len(options), dtype=np.uint64).repeat(counts)
        # With the option in the upper half and the hash in the lower, one sort removes every option's repeats.
        both = np.unique(option_of << np.uint64(32) | crossed(form_of, np.concatenate(surroundings)))
        on_offer = _hashed({f"offered {phrase[0]}" for phrase in phrases})
        of_state = np.unique(np.concatenate([state.features(), on_offer, in_state]))
        return cls(of_state, both.astype(np.uint32), np.bincount((both >> np.uint64(32)).astype(np.int64)))


@dataclass(frozen=True)
class _Passage:
    """A line or a sentence."""

    words: Phrase
    heading: str  # The last one above it in its field.
    number: int  # Under that heading, from 0.


class _Run(NamedTuple):
    """Consecutive words that a passage and a phrase have in common."""

    words: int
    passage: int
    in_passage: int  # Where it starts there.
    in_phrase: int


class _Field:
    def __init__(self, text: str) -> None:
        self.passages = list(_passages(text))
        self.places: dict[str, list[tuple[int, int]]] = defaultdict(list)  # A word's passages, and its offsets there.
        for number, passage in enumerate(self.passages):
            for offset, word in enumerate(passage.words):
                self.places[word].append((number, offset))
        self.pairs = {pair for passage in self.passages for pair in pairwise(passage.words)}

    def runs_of(self, phrase: Phrase) -> list[_Run]:
        """The longest run of the phrase's words in each passage that has one, for the passages with the longest."""
        best: dict[int, _Run] = {}
        for start, word in enumerate(phrase):
            for passage, offset in self.places.get(word, [])[-PLACES_OF_A_WORD:]:
                count = _shared_start(self.passages[passage].words[offset:], phrase[start:])
                is_mention = count > 1 or len(word) >= LEAST_CHARACTERS or word.isdigit()
                if is_mention and (passage not in best or count >= best[passage].words):
                    best[passage] = _Run(count, passage, offset, start)
        return sorted(best.values())[-MENTIONS_IN_A_FIELD:]

    def coverage(self, words: Phrase) -> str:
        """How much of another field's passage it has."""
        found = sum(word in self.places for word in words)
        if found == len(words) and self.pairs.issuperset(pairwise(words)):
            return "all"
        return "the end" if words[-2:] in self.pairs else "most" if 2 * found > len(words) else "little"


class _State:
    def __init__(self, texts: Sequence[str]) -> None:
        self._fields = {number: _Field(text) for number, text in enumerate(texts) if text}
        self._is_one_text = len(texts) == 2  # The last text is for the fields that the head does not know.
        self._surroundings: dict[tuple[int, int, int, int], Hashes] = {}

    def features(self) -> Hashes:
        """Each field's words and size, and how much of it the other fields repeat."""
        names = []
        for number, field in self._fields.items():
            names += [f"{number} has {word}" for word in field.places]
            names.append(f"{number} passages {min(len(field.passages), LAST_COUNTED)}")
            for other_number, other in self._fields.items():
                if other is not field:
                    counts = Counter((passage.heading, other.coverage(passage.words)) for passage in field.passages)
                    for (heading, coverage), count in counts.items():
                        name = f"{number} {heading} in {other_number} {coverage}"
                        names += [name, f"{name} {min(count, LAST_COUNTED)}"]
        return _hashed(names)

    def mentions_of(self, phrase: Phrase, has_description: bool) -> Iterator[tuple[int, Hashes]]:
        """For each mention and each of the phrase's forms: that form's hash, and the features of what surrounds it."""
        for field_number, field in self._fields.items():
            for count, passage, offset, start in field.runs_of(phrase):
                key = (field_number, passage, offset, count)
                if key not in self._surroundings:
                    self._surroundings[key] = _hashed(self._around(*key))
                words = field.passages[passage].words
                for form in _forms(phrase, start, count, tuple(word in words for word in phrase), has_description):
                    yield form, self._surroundings[key]

    def _around(self, field_number: int, passage_number: int, offset: int, count: int) -> Iterator[str]:
        passage = self._fields[field_number].passages[passage_number]
        before, after = passage.words[:offset], passage.words[offset + count :]
        near = {f"before {away}": word for away, word in enumerate([*reversed(before), ""][:WORDS_BEFORE])}
        near |= {f"after {away}": word for away, word in enumerate([*after, ""][:WORDS_AFTER])}
        near |= {"first": before[0] if before else "", "last": after[-1] if after else ""}
        yield f"{field_number}"
        yield f"{field_number} under {passage.heading}"
        yield f"{field_number} under {passage.heading} {min(passage.number, LAST_COUNTED)}"
        yield from (f"{field_number} before {word}" for word in before[-WORDS_BEFORE:])
        for position, word in near.items():
            yield f"{field_number} {position} {word}"
            if len(word) > LEAST_CHARACTERS:
                others = self._other_places_of(word, field_number, passage.heading)
                yield from (f"{field_number} {position} is {place}" for place in others)

    def _other_places_of(self, word: str, field_number: int, heading: str) -> Iterator[str]:
        """The other fields that have the word. In a state that is one text, headings do the work of fields."""
        for other_number, other in self._fields.items():
            if other_number != field_number and word in other.places:
                yield f"in {other_number}"
        if self._is_one_text:
            field = self._fields[field_number]
            headings = {field.passages[number].heading for number, _ in field.places[word][-PLACES_OF_A_WORD:]}
            yield from (f"under {other_heading}" for other_heading in headings - {heading})


def _shared_start(one: Phrase, other: Phrase) -> int:
    most = min(len(one), len(other))
    return next((place for place in range(most) if one[place] != other[place]), most)


def _passages(text: str) -> Iterator[_Passage]:
    heading, number = "", 0
    for line in text.casefold().splitlines():
        if found := _HEADING.match(line):
            heading, number = " ".join(_WORD.findall(found[1])[:2]), 0
        for sentence in _SENTENCE_END.split(line):
            words = tuple(_WORD.findall(sentence))
            for start in range(0, len(words), PASSAGE_WORDS):
                yield _Passage(words[start : start + PASSAGE_WORDS], heading, number)
                number += 1


@lru_cache(4096)
def _option_words(option: str) -> Phrase:
    return tuple(_WORD.findall(option.casefold())[:OPTION_WORDS]) or (option,)


@lru_cache(4096)
def _own_features(phrase: Phrase) -> Hashes:
    ends = [f"opens {phrase[0]}", f"opens {phrase[:2]}", f"ends {phrase[-1]}", f"runs {phrase[0]} to {phrase[-1]}"]
    return _hashed([*ends, f"is {phrase}", *(f"says {word}" for word in phrase)])


@lru_cache(16384)
def _forms(phrase: Phrase, start: int, count: int, in_passage: tuple[bool, ...], has_description: bool) -> list[int]:
    """The phrase with the mentioned run blanked out, and more loosely, its first word with which parts were found.

    The first word is usually a verb. Where it is mentioned too, or a description follows, it may be a name or an id
    that never comes again, so one form goes without it.
    """
    marks = ["run" if start <= place < start + count else found for place, found in enumerate(in_passage)]
    parts = [marks[0], *(mark for mark, _ in groupby(marks[1:]))]
    blanked = [phrase[0], *phrase[1:start], "_" if start else "", *phrase[start + count :]]
    forms = [f"blanked {blanked}", f"loose {phrase[0]} {parts}"]
    return _hashed([*forms, f"nameless {parts}"] if in_passage[0] or has_description else forms).tolist()


def _hashed(names: Iterable[str]) -> Hashes:
    return np.array([crc32(name.encode(errors="surrogatepass")) for name in names], dtype=np.uint32)
