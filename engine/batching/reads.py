"""How far a segment has been read, and what one pass reads of it.

A segment that is longer than a pass is computed in parts. Each pass then sums the rows that it has of each span, and
the engine adds those sums up.
"""

from __future__ import annotations

from dataclasses import dataclass

from turnout.engine.batching.cache import Block
from turnout.heads.segments import Segment, Span


@dataclass(slots=True, eq=False)
class PendingSegment:
    """A segment whose reads are wanted."""

    segment: Segment
    last_block: Block
    unread_from: int  # A position. What lies before it has been read by earlier passes, or is in no span.

    @classmethod
    def of(cls, segment: Segment, last_block: Block) -> PendingSegment:
        return cls(segment, last_block, segment.start + min(start for start, _ in segment.reads))

    def advance_to(self, block: Block) -> None:
        """A pass has computed up to the end of `block`."""
        self.unread_from = max(self.unread_from, block.end)


@dataclass(slots=True, eq=False)
class PlannedRead:
    """One pass's share of a segment's reads."""

    pending: PendingSegment
    reached: Block  # The last block that the pass computes on the way to the segment's end.
    outputs: slice  # Which of the segment's reads the pass has an output for. All of them, unless it is in parts.

    @classmethod
    def of(cls, pending: PendingSegment, reached: Block) -> PlannedRead:
        segment = pending.segment
        first, end = pending.unread_from - segment.start, reached.end - segment.start
        touched = [number for number, (start, stop) in enumerate(segment.reads) if start < end and stop > first]
        # With no row to read there is still one output, of zeros: a pass shows by its outputs that it is not finite.
        return cls(pending, reached, slice(touched[0], touched[-1] + 1) if touched else slice(0, 1))

    @property
    def is_final(self) -> bool:
        """Whether the pass finishes the segment."""
        return self.reached is self.pending.last_block

    @property
    def spans(self) -> tuple[Span, ...]:
        """The whole span of each output, of which this pass may have only some rows, or none."""
        return self.pending.segment.reads[self.outputs]
