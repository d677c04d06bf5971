"""The shapes of request on which the fast path is compared with the plain one."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from turnout.engine.checking.questions import SENTENCES
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.segments import Segment

# Kernels work in blocks of 32 or 64 rows, and go wrong at their edges: above all when the last block has one row.
SHORT_LENGTHS = (1, 2, 31, 32, 33, 64, 65, 97, 129, 193, 257)
GPU_LENGTHS = (63, 127, 128, 161, 225, 256, *range(289, 1026, 32), 2049, 4097)
# Longer than one pass at the default size, and on a CPU than one block of keys.
LONG_STATE = {"cpu": 2081, "cuda": 8225}
ROWS_READ = 12


@dataclass(frozen=True)
class Trial:
    """Segments that are sent to the engine together."""

    name: str
    segments: list[Segment]


class TrialWriter:
    """Its tokens are ordinary sentences in a fixed random order, after the `first_tokens` of a real prompt.

    Other tokens would magnify rounding, above all in first place: when " It" comes first, granite-3.3-2b's results
    in bfloat16 may move by a quarter.
    """

    def __init__(self, vocabulary: Vocabulary, first_tokens: Sequence[int], reads_last_only: bool = False) -> None:
        self._sentences = [vocabulary.text(f" {sentence}") for sentence in SENTENCES]
        self._first_tokens, self._random = first_tokens, random.Random(0)
        self._max_tokens, self._reads_last_only = vocabulary.max_tokens, reads_last_only

    def start(self, count: int) -> list[int]:
        """Tokens for a segment that has no parent."""
        return [*self._first_tokens, *self.tokens(count)][:count]

    def tokens(self, count: int) -> list[int]:
        tokens: list[int] = []
        while len(tokens) < count:
            tokens += self._random.choice(self._sentences)
        return tokens[:count]

    def read(self, tokens: Sequence[int], parent: Segment | None = None, two_way: bool = False) -> Segment:
        """A segment that is read at rows from its first to its last, and as a whole."""
        last = len(tokens) - 1
        if self._reads_last_only:
            return Segment(tokens, parent, [(last, last + 1)], two_way)
        rows = sorted({last * step // (ROWS_READ - 1) for step in range(ROWS_READ)})
        return Segment(tokens, parent, [*((row, row + 1) for row in rows), (0, len(tokens))], two_way)

    def branches(self, state_tokens: int, question_tokens: Sequence[int], two_way: bool = False) -> list[Segment]:
        state = Segment(self.start(state_tokens), two_way=two_way)
        return [self.read(self.tokens(count), state, two_way) for count in question_tokens]

    def gradient_passes(self) -> list[list[Segment]]:
        """The segments of each pass whose gradients are compared."""
        return [self.branches(33, (12, 20)), self.branches(70, (26, 33))]  # Passes of 65 and 129 rows.

    def trials(self, device_type: str, two_way: bool) -> list[Trial]:
        """In the order in which they must run: a cached state is one that an earlier trial computed."""
        lengths = SHORT_LENGTHS + (GPU_LENGTHS if device_type == "cuda" else ())
        trials = [Trial(f"a new state of length {length:,}", [self.read(self.start(length))]) for length in lengths]

        asked = self.branches(40, (7, 12, 9, 20, 16, 25, 1, 33, 65, 10, 23))
        trials += [
            Trial("six questions on a new state", asked[:6]),
            *(Trial(f"a question of length {len(each.tokens)} on a cached state", [each]) for each in asked[6:9]),
            Trial("two questions on a cached state", asked[9:]),
        ]
        opening = Segment(self.start(20))
        states = [Segment(self.tokens(count), opening) for count in (3, 12, 30, 7, 45, 18)]
        trials.append(Trial("six requests with one opening", [self.read(self.tokens(9), state) for state in states]))
        if two_way:
            first, second = self.branches(64, (33, 65), two_way=True)
            trials += [Trial("a new two-way state", [first]), Trial("a cached two-way state", [second])]

        # The second question starts as the first does, so that one plain sequence serves for both.
        question = self.tokens(97)
        long = Segment(self.start(max(1, min(LONG_STATE[device_type], self._max_tokens - len(question)))))
        trials += [
            Trial(f"a new state of length {long.end:,}", [self.read(question[:20], long)]),
            Trial(f"a cached state of length {long.end:,}", [self.read(question, long)]),
        ]
        return [trial for trial in trials if max(segment.end for segment in trial.segments) <= self._max_tokens]
