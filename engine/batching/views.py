"""Where the views of images lie in blocks and passes, and which positions the model gives to their tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from turnout.heads.segments import Segment, View


@dataclass(frozen=True, slots=True)
class ViewPart:
    """Consecutive tokens of one view. A view is cut wherever its segment is cut into blocks."""

    view: View
    first: int  # Among the view's own tokens.
    count: int
    start: int  # Where the first of them is: an offset into a block, or a row of a pass.

    @property
    def stop(self) -> int:
        return self.start + self.count

    @property
    def ends_view(self) -> bool:
        return self.first + self.count == self.view.token_count


def parts_within(segment: Segment, start: int, stop: int) -> tuple[ViewPart, ...]:
    """What a block has of the segment's views, if it is the segment's tokens from `start` until `stop`."""
    parts = []
    for view in segment.views:
        shared_start, shared_stop = max(start, view.offset), min(stop, view.offset + view.token_count)
        if shared_start < shared_stop:
            parts.append(ViewPart(view, shared_start - view.offset, shared_stop - shared_start, shared_start - start))
    return tuple(parts)


def parts_key(parts: Iterable[ViewPart]) -> bytes:
    """Names the pixels behind a block's tokens. Images of one size have the same tokens, so its key must hold this."""
    return b"".join(part.view.key + part.first.to_bytes(4) + part.start.to_bytes(4) for part in parts)


def rotary_position(segment: Segment, offset: int) -> int:
    """The position that the model gives to one of the segment's tokens.

    All the tokens of a view with grid positions have the same one, to which `grid_positions` adds a row and a column.
    """
    position = offset + (segment.parent.next_position if segment.parent else 0)
    for view in segment.views:
        if view.has_grid_positions and view.offset < offset:
            has_ended = view.offset + view.token_count <= offset
            position -= view.positions_saved if has_ended else offset - view.offset
    return position


def hold_positions_in_grids(positions: NDArray[np.int64], parts: Iterable[ViewPart]) -> None:
    """Turns a block's `positions`, which count up from its first, into each token's `rotary_position`, in place."""
    for part in parts:
        if part.view.has_grid_positions:
            positions[part.start : part.stop] = positions[part.start]
            positions[part.stop :] += max(part.view.rows, part.view.columns) - part.count


def grid_positions(rotary_positions: NDArray[np.int64], parts: Sequence[ViewPart]) -> NDArray[np.int64]:
    """[3, rows]: the time, row and column of each row of a pass. Text has the same position on all three."""
    positions = np.tile(rotary_positions, (3, 1))
    for part in parts:
        cells = np.arange(part.first, part.first + part.count)
        positions[1:, part.start : part.stop] += np.divmod(cells, part.view.columns)
    return positions
