"""What is kept between passes: which blocks of tokens have their keys, values and states in the pools."""

from __future__ import annotations

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from turnout.engine.batching.views import ViewPart, parts_key, parts_within, rotary_position
from turnout.heads.segments import ROOT_KEY, Segment, chain_key

BLOCK_TOKENS = 32


@dataclass(slots=True, eq=False)
class Block:
    """Up to BLOCK_TOKENS tokens of one segment: the unit that is shared, cached and scheduled."""

    # A hash of its tokens and images, and of all before them. Blocks with the same key have the same hidden states.
    key: bytes
    tokens: array[int]
    parent: Block | None
    start: int  # Its first token's position in the sequence.
    end: int
    ends_segment: bool
    depth: int  # The number of blocks in its lineage.
    two_way_segment: bytes  # Its segment's key if that attends both ways, else empty.
    rotary_start: int  # The position that the model gives to its first token. It is `start`, but for images.
    view_parts: tuple[ViewPart, ...]  # Those of its tokens that stand for images.

    def lineage(self) -> Iterator[Block]:
        """This block, then its ancestors up to the root."""
        block: Block | None = self
        while block:
            yield block
            block = block.parent


def last_block(segment: Segment, known: dict[bytes, Block], salt: bytes = ROOT_KEY) -> Block:
    """Cut a segment and its ancestors into blocks, and return the last, whose lineage has them all.

    `known` gains the last block of each segment that is cut, so that a shared ancestor is cut once. `salt` goes into
    every key, and keeps the blocks of different weights apart.
    """
    if segment.key in known:
        return known[segment.key]
    parent = last_block(segment.parent, known, salt) if segment.parent else None
    # A block that attends both ways depends on its segment's later tokens, so its key must too.
    two_way_segment = segment.key if segment.two_way else b""
    for offset in range(0, len(segment.tokens), BLOCK_TOKENS):
        tokens = segment.tokens[offset : offset + BLOCK_TOKENS]
        start = segment.start + offset
        end = start + len(tokens)
        context = (parent.key if parent else salt) + two_way_segment
        view_parts = parts_within(segment, offset, offset + len(tokens))
        if view_parts:
            context += parts_key(view_parts)
        depth = parent.depth + 1 if parent else 1
        block = Block(
            key=chain_key(context, tokens),
            tokens=tokens,
            parent=parent,
            start=start,
            end=end,
            ends_segment=end == segment.end,
            depth=depth,
            two_way_segment=two_way_segment,
            rotary_start=rotary_position(segment, offset),
            view_parts=view_parts,
        )
        parent = block
    known[segment.key] = block
    return block


class Slots:
    """Lends the numbered places of a pool to keys, and takes back the least recently used.

    Place 0 is never lent: it stands for "none", and holds zeros. An entry that was touched since
    `begin` is never taken back.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free = list(range(capacity, 0, -1))
        self._entries: OrderedDict[bytes, int] = OrderedDict()
        self._pinned: set[bytes] = set()

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def __getitem__(self, key: bytes) -> int:
        return self._entries[key]

    def begin(self) -> None:
        """Unpin every entry."""
        self._pinned.clear()

    def touch(self, key: bytes) -> None:
        """Make the entry, if there is one, the most recently used, and pin it."""
        if key in self._entries:
            self._entries.move_to_end(key)
            self._pinned.add(key)

    def take(self) -> int | None:
        """A place to write to, or None if all are pinned. The caller must `put` it or `give_back` it."""
        if self._free:
            return self._free.pop()
        if self._entries and next(iter(self._entries)) not in self._pinned:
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

    def begin(self, frontiers: Sequence[Block]) -> None:
        """Start a pass, which will evict nothing that is needed to go on from the `frontiers`."""
        self.pages.begin()
        self.states.begin()
        for frontier in frontiers:
            for block in frontier.lineage():
                self.pages.touch(block.key)
                if block is frontier or block.ends_segment:
                    self.states.touch(block.key)
