"""Segments: the sequences of tokens that formats write and engines compute."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from hashlib import blake2b

Span = tuple[int, int]  # A start and a stop: offsets into a segment's tokens, with the stop left out.
ROOT_KEY = bytes(16)  # Stands in for the parent's key where there is no parent.
TWO_WAY_MARK = b"<"  # Keeps a two-way segment's key apart from that of a causal one with the same tokens.


class Segment:
    """Tokens that see their ancestors and themselves, at positions that continue from the parent's.

    `reads` says which hidden states are wanted. Each of its spans gives one vector, the mean over that span, so an
    engine returns [len(reads), width]. For a vector at each position of a span, use `every_position`:

        Segment(tokens, parent, [last(tokens), *every_position(2, 10)])  # 1 + 8 vectors

    In a `two_way` segment, attention also sees the segment's later tokens. Recurrent layers never do.

    `start` and `end` are positions in the whole sequence. Segments with the same `key` have the same hidden states.
    """

    __slots__ = ("end", "key", "parent", "reads", "start", "tokens", "two_way")

    def __init__(
        self, tokens: Sequence[int], parent: Segment | None = None, reads: Sequence[Span] = (), two_way: bool = False
    ) -> None:
        if not tokens:
            raise ValueError("A segment needs at least one token.")
        for start, stop in reads:
            if not 0 <= start < stop <= len(tokens):
                raise ValueError(f"The span ({start}, {stop}) is empty, or outside a segment of {len(tokens)} tokens.")
        self.tokens = array("q", tokens)  # As int64, which hashes and becomes a tensor with no further loop.
        self.parent = parent
        self.reads = tuple(reads)
        self.start: int = parent.end if parent else 0
        self.end: int = self.start + len(tokens)
        self.two_way = two_way
        parent_key = parent.key if parent else ROOT_KEY
        self.key: bytes = chain_key(parent_key + TWO_WAY_MARK if two_way else parent_key, self.tokens)

    def path(self) -> array[int]:
        """Its ancestors' tokens, then its own."""
        return self.parent.path() + self.tokens if self.parent else self.tokens


def chain_key(parent_key: bytes, tokens: array[int]) -> bytes:
    """Names `tokens` together with all that precedes them. A collision would swap two answers."""
    return blake2b(parent_key + tokens.tobytes(), digest_size=len(ROOT_KEY)).digest()


def last(tokens: Sequence[int], count: int = 1) -> Span:
    """The span of the last `count` tokens, or of all of them if there are fewer."""
    return max(0, len(tokens) - count), len(tokens)


def every_position(start: int, stop: int) -> list[Span]:
    """The reads that give the hidden state at each position of a span, in order, in place of their mean."""
    if stop <= start:
        raise ValueError(f"The span ({start}, {stop}) is empty.")
    return [(offset, offset + 1) for offset in range(start, stop)]
