"""From the blocks that a plan chose to the index tensors of a `Pass`."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile

import numpy as np
import torch
from torch import Tensor

from turnout.engine.batching.cache import BLOCK_TOKENS, Block, PrefixCache
from turnout.engine.batching.passes import Pass
from turnout.engine.batching.reads import PlannedRead
from turnout.engine.batching.views import hold_positions_in_grids


@dataclass(slots=True)
class _Run:
    """Consecutive rows with no fork inside. The fields are those of `Pass` that start with `run_`."""

    start: int
    length: int = 0
    parent: int = -1
    state_in: int = 0
    state_out: int = 0


class PassLayout:
    """Gives each computed block its rows.

    `tree` is the computed blocks and their cached ancestors, depth first. `new_pages` and `new_states` are the places
    in the cache that the pass will fill. All keys are blocks' keys.
    """

    def __init__(
        self,
        tree: Sequence[Block],
        computed: Container[bytes],
        cache: PrefixCache,
        new_pages: Mapping[bytes, int],
        new_states: Mapping[bytes, int],
    ) -> None:
        self._tree, self._cache = tree, cache
        self._new_pages, self._new_states = new_pages, new_states
        self._computed: list[Block] = []
        self._cached: list[Block] = []

        # A cached block has no rows. Its first row is that of its first computed descendant.
        self._first_row: dict[bytes, int] = {}
        self._rows = 0
        for block in tree:
            self._first_row[block.key] = self._rows
            if block.key in computed:
                self._computed.append(block)
                self._rows += len(block.tokens)
            else:
                self._cached.append(block)

        # The row after a block's last descendant. A subtree ends where that of its last child does.
        self._subtree_end: dict[bytes, int] = {}
        for block in reversed(tree):
            end = self._subtree_end.setdefault(block.key, self._first_row[block.key] + len(block.tokens))
            if block.parent:
                self._subtree_end.setdefault(block.parent.key, end)

    def to_pass(self, reads: Sequence[PlannedRead]) -> Pass:
        first_row, subtree_end, pages = self._first_row, self._subtree_end, self._cache.pages
        rows = _PerToken(self._computed)
        context = _PerToken(self._cached)
        written = _PerToken([block for block in self._computed if block.key in self._new_pages])
        runs = self._runs() if self._cache.recurrent else []
        rows_of_outputs = [output for read in reads for output in self._rows_of_outputs(read)]
        output_sizes = [len(output) for output in rows_of_outputs]
        positions = rows.count_from(lambda block: block.start)
        return Pass(
            tokens=torch.frombuffer(bytearray().join(block.tokens for block in self._computed), dtype=torch.int64),
            positions=positions,
            rotary_positions=self._rotary_positions(rows, positions),
            row_seen_from=self._seen_from(rows),
            row_seen_until=rows.repeat(lambda block: subtree_end[block.key]),
            context_slots=context.count_from(lambda block: pages[block.key] * BLOCK_TOKENS),
            context_positions=context.count_from(lambda block: block.start),
            context_seen_from=context.repeat(lambda block: first_row[block.key]),
            context_seen_until=context.repeat(lambda block: subtree_end[block.key]),
            write_rows=written.count_from(lambda block: first_row[block.key]),
            write_slots=written.count_from(lambda block: self._new_pages[block.key] * BLOCK_TOKENS),
            run_starts=_tensor([run.start for run in runs]),
            run_lengths=_tensor([run.length for run in runs]),
            run_parents=_tensor([run.parent for run in runs]),
            run_state_in=_tensor([run.state_in for run in runs]),
            run_state_out=_tensor([run.state_out for run in runs]),
            read_rows=_tensor(list(chain.from_iterable(rows_of_outputs))),
            read_outputs=torch.from_numpy(np.arange(len(output_sizes)).repeat(output_sizes)),
            outputs=len(rows_of_outputs),
            view_parts=tuple(
                replace(part, start=first_row[block.key] + part.start)
                for block in self._computed
                for part in block.view_parts
            ),
        )

    def _rotary_positions(self, rows: "_PerToken", positions: Tensor) -> Tensor:
        if not any(block.view_parts or block.rotary_start != block.start for block in self._computed):
            return positions
        rotary_positions = rows.count_from(lambda block: block.rotary_start)
        for block in self._computed:
            start = self._first_row[block.key]
            hold_positions_in_grids(rotary_positions.numpy()[start : start + len(block.tokens)], block.view_parts)
        return rotary_positions

    def _seen_from(self, rows: "_PerToken") -> Tensor:
        """The first row that attends to each row: itself, or in a two-way segment, that segment's first row."""
        segment_starts: dict[bytes, int] = {}
        for block in self._computed:
            if block.two_way_segment:
                segment_starts.setdefault(block.two_way_segment, self._first_row[block.key])
        own_rows = torch.from_numpy(np.arange(self._rows))
        if not segment_starts:
            return own_rows
        after_every_row = self._rows  # For a causal block, so that the minimum is the row itself.
        return rows.repeat(lambda block: segment_starts.get(block.two_way_segment, after_every_row)).minimum(own_rows)

    def _runs(self) -> list[_Run]:
        """A run ends at a fork, and where a state is kept, since a scan gives a state only at the end of a run."""
        children = Counter(block.parent.key for block in self._tree if block.parent)
        runs: list[_Run] = []
        run_of_block: dict[bytes, int] = {}
        for block in self._computed:
            start, parent = self._first_row[block.key], block.parent
            if parent is None:
                runs.append(_Run(start))
            elif parent.key not in run_of_block:
                runs.append(_Run(start, state_in=self._cache.states[parent.key]))
            elif children[parent.key] > 1 or parent.key in self._new_states:
                runs.append(_Run(start, parent=run_of_block[parent.key]))
            # Otherwise the block is the only child of the one before it, and extends that one's run.
            run_of_block[block.key] = len(runs) - 1
            runs[-1].length += len(block.tokens)
            runs[-1].state_out = self._new_states.get(block.key, 0)
        return runs

    def _rows_of_outputs(self, read: PlannedRead) -> list[list[int]]:
        """For each of the read's spans, the rows of it that this pass has and no earlier pass has read."""
        offset, unread_from = read.pending.segment.start, read.pending.unread_from
        # A segment's blocks need not have consecutive rows: another branch may fork off between them.
        blocks = list(takewhile(lambda block: block.end > unread_from, read.reached.lineage()))[::-1]
        outputs = []
        for span_start, span_stop in read.spans:
            start, stop = max(offset + span_start, unread_from), min(offset + span_stop, read.reached.end)
            rows: list[int] = []
            if start < stop:
                # All blocks of a segment are full, but for its last.
                first, last = ((position - blocks[0].start) // BLOCK_TOKENS for position in (start, stop - 1))
                for block in reversed(blocks[first : last + 1]):
                    position_to_row = self._first_row[block.key] - block.start
                    rows += range(max(start, block.start) + position_to_row, min(stop, block.end) + position_to_row)
            outputs.append(rows)
        return outputs


def _tensor(values: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.int64))


class _PerToken:
    """Turns one number for each block into one for each of the blocks' tokens."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self._lengths = lengths = np.array([len(block.tokens) for block in blocks], dtype=np.int64)
        first_of_block = (lengths.cumsum() - lengths).repeat(lengths)
        self._offset_in_block = np.arange(len(first_of_block)) - first_of_block

    def repeat(self, value: Callable[[Block], int]) -> Tensor:
        """All of a block's tokens get its value."""
        return torch.from_numpy(self._spread(value))

    def count_from(self, value: Callable[[Block], int]) -> Tensor:
        """A block's tokens get its value, the value + 1, and so on."""
        return torch.from_numpy(self._spread(value) + self._offset_in_block)

    def _spread(self, value: Callable[[Block], int]) -> np.ndarray:
        return np.fromiter(map(value, self._blocks), np.int64, len(self._blocks)).repeat(self._lengths)
