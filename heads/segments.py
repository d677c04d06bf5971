"""Segments: the runs of tokens that formats write and engines compute."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from hashlib import blake2b

Span = tuple[int, int]


class Segment:
    """Tokens that see their ancestors and themselves, at positions that continue from the parent's.

    Each of `reads` is a half-open span of offsets into `tokens`, and asks for the mean hidden state
    over that span. Segments with the same `key` have the same hidden states.

    In a `two_way` segment, attention also sees the segment's later tokens. Recurrent layers never do.
    """

    __slots__ = ("end", "key", "parent", "reads", "start", "tokens", "two_way")

    def __init__(
        self, tokens: Sequence[int], parent: Segment | None = None, reads: Sequence[Span] = (), two_way: bool = False
    ) -> None:
        if not tokens or not all(0 <= start < stop <= len(tokens) for start, stop in reads):
            raise ValueError(f"A segment needs tokens and reads within them: got {len(tokens)} tokens, reads {reads}")
        self.tokens = array("q", tokens)  # As int64, which hashes and becomes a tensor with no further loop.
        self.parent = parent
        self.reads = tuple(reads)
        self.start: int = parent.end if parent else 0
        self.end: int = self.start + len(tokens)
        self.two_way = two_way
        self.key: bytes = chain_key((parent.key if parent else ROOT_KEY) + b"<" * two_way, self.tokens)

    def path(self) -> array[int]:
        """Its ancestors' tokens, then its own."""
        return self.parent.path() + self.tokens if self.parent else self.tokens


ROOT_KEY = bytes(16)


def chain_key(parent_key: bytes, tokens: array[int]) -> bytes:
    """Names `tokens` together with all that precedes them. A collision would swap two answers."""
    return blake2b(parent_key + tokens.tobytes(), digest_size=len(ROOT_KEY)).digest()


def last(tokens: Sequence[int], count: int = 1) -> Span:
    return max(0, len(tokens) - count), len(tokens)
