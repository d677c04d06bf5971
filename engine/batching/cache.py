"""What is kept between passes: which blocks of tokens have their keys, values and states in the pools."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from turnout.heads.segments import ROOT_KEY, Segment, chain_key

BLOCK_TOKENS = 32


@dataclass(slots=True, eq=False)
class Block:
    """Up to BLOCK_TOKENS tokens of one segment: the unit that is shared, cached and scheduled."""

    key: bytes
    tokens: array[int]
    parent: Block | None
    start: int
    end: int
    ends_segment: bool
    depth: int  # The number of blocks in its lineage.
    two_way: bytes  # Its segment's key if that attends both ways, else empty.

    def lineage(self) -> Iterator[Block]:
        """This block, then its ancestors up to the root."""
        block: Block | None = self
        while block:
            yield block
            block = block.parent


def last_block(segment: Segment, known: dict[bytes, Block], salt: bytes = ROOT_KEY) -> Block:
    """Cut a segment and its ancestors into blocks. `salt` keeps different weights' blocks apart."""
    if segment.key not in known:
        block = last_block(segment.parent, known, salt) if segment.parent else None
        two_way = segment.key * segment.two_way  # Such a block depends on all of its segment, so its key does too.
        for start in range(segment.start, segment.end, BLOCK_TOKENS):
            tokens = segment.tokens[start - segment.start : start - segment.start + BLOCK_TOKENS]
            end = start + len(tokens)
            key, depth = chain_key((block.key if block else salt) + two_way, tokens), block.depth + 1 if block else 1
            block = Block(key, tokens, block, start, end, end == segment.end, depth, two_way)
            known[segment.key] = block
    return known[segment.key]


class Slots:
    """Lends the numbered places of a pool to keys, and takes back the least recently used.

    Place 0 is never lent: it stands for "none", and holds zeros. An entry that was touched since
    `begin` is never taken back.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free = list(range(capacity, 0, -1))
        self._entries: OrderedDict[bytes, int] = OrderedDict()
        self._in_use: set[bytes] = set()

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def __getitem__(self, key: bytes) -> int:
        return self._entries[key]

    def begin(self) -> None:
        self._in_use.clear()

    def touch(self, key: bytes) -> None:
        if key in self._entries:
            self._entries.move_to_end(key)
            self._in_use.add(key)

    def take(self) -> int | None:
        """A place to write to. The caller must `put` it or `give_back` it."""
        if self._free:
            return self._free.pop()
        if self._entries and next(iter(self._entries)) not in self._in_use:
            return self._entries.popitem(last=False)[1]
        return None

    def put(self, key: bytes, place: int) -> None:
        if self._entries.setdefault(key, place) != place:  # Two passes that overlapped both computed it.
            self.give_back(place)

    def give_back(self, place: int) -> None:
        self._free.append(place)


class PrefixCache:
    """Pages hold a block's keys and values; states hold the recurrent state at a block's end.

    A block is always touched before its ancestors, so pages leave from the leaves inwards, and a
    block that has a page has pages for its whole lineage.
    """

    def __init__(self, pages: int, states: int, recurrent: bool) -> None:
        self.pages = Slots(pages)
        self.states = Slots(states)
        self.recurrent = recurrent

    def resumes(self, block: Block) -> bool:
        """Whether a child of `block` can be computed without computing `block`."""
        return block.key in self.pages and (not self.recurrent or block.key in self.states)

    def begin(self, held: Sequence[Block]) -> None:
        """Start a pass, which will evict nothing that is needed to go on from the `held` blocks."""
        self.pages.begin()
        self.states.begin()
        for frontier in held:
            for block in frontier.lineage():
                self.pages.touch(block.key)
                if block is frontier or block.ends_segment:
                    self.states.touch(block.key)
