"""Laying out sequences of mixed lengths as the rows of one pass.

Linear layers and norms take all the rows at once. Attention needs a rectangle, so the sequences are sorted by length
into *groups*, each of which has one call. A sequence is padded only where that is cheaper than another call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.heads.segments import Segment

# What one more group costs, in rows of padding. A GPU computes hundreds of rows in the time that it takes to launch.
CPU_GROUP_COST_ROWS = 8
GPU_GROUP_COST_ROWS = 512


@dataclass(frozen=True)
class Group:
    """Consecutive rows that are `count` sequences of `length` each, counting any padding at their ends."""

    count: int
    length: int
    is_token: Tensor | None  # [count, length], false for padding. None if there is none.

    @property
    def rows(self) -> int:
        return self.count * self.length


@dataclass(frozen=True)
class Batch:
    """Its tensors are on the model's device, and all that steers a pass is on the host. So a pass never has to wait."""

    groups: list[Group]
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows], from 0 in each sequence.
    read_rows: Tensor  # The rows of each read's span, one read after another, in the order of the segments as given.
    read_starts: Tensor  # [reads]: where each begins in `read_rows`.

    def by_group(self, rows: Tensor) -> Sequence[Tensor]:
        """[rows, ...] as each group's [group.rows, ...]."""
        return (rows,) if len(self.groups) == 1 else rows.split([group.rows for group in self.groups])

    def means(self, hidden: Tensor) -> Tensor:
        """From the hidden states [rows, width] to each read's mean, [reads, width] in float32."""
        return F.embedding_bag(self.read_rows, hidden.float(), self.read_starts, mode="mean")


def lay_out(segments: Sequence[Segment], padding_token: int, device: torch.device, may_pad: bool = True) -> Batch:
    lengths = [len(segment.tokens) for segment in segments]
    group_cost_rows = CPU_GROUP_COST_ROWS if device.type == "cpu" else GPU_GROUP_COST_ROWS
    members_by_group = _group_by_length(lengths, group_cost_rows if may_pad else 0)
    rows = sum(len(members) * lengths[members[0]] for members in members_by_group)
    tokens = np.full(rows, padding_token, dtype=np.int64)
    positions = np.empty(rows, dtype=np.int64)
    is_token = np.zeros(rows, dtype=np.int64)
    first_rows = np.empty(len(segments), dtype=np.int64)
    row = 0
    for members in members_by_group:
        padded_length = lengths[members[0]]
        positions[row : row + len(members) * padded_length].reshape(-1, padded_length)[:] = np.arange(padded_length)
        for number in members:
            first_rows[number] = row
            tokens[row : row + lengths[number]] = segments[number].tokens
            is_token[row : row + lengths[number]] = 1
            row += padded_length

    parts = [tokens, positions, is_token, *_read_rows(segments, first_rows)]
    joined = torch.from_numpy(np.concatenate(parts)).to(device, non_blocking=True)  # One copy for them all.
    moved_tokens, moved_positions, moved_is_token, read_rows, read_starts = joined.split([len(part) for part in parts])

    groups = []
    for members in members_by_group:
        count, length, start = len(members), lengths[members[0]], first_rows[members[0]]
        is_padded = lengths[members[-1]] < length
        mask = moved_is_token[start : start + count * length].view(count, length).bool() if is_padded else None
        groups.append(Group(count, length, mask))
    return Batch(groups, moved_tokens, moved_positions, read_rows, read_starts)


def _group_by_length(lengths: list[int], group_cost_rows: int) -> list[list[int]]:
    """The numbers of the sequences in each group, longest first. A group ends once its padding would cost another."""
    groups: list[list[int]] = []
    padding = 0
    for number in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if groups:
            padding += lengths[groups[-1][0]] - lengths[number]
        if not groups or padding > group_cost_rows:
            groups.append([])
            padding = 0
        groups[-1].append(number)
    return groups


def _read_rows(segments: Sequence[Segment], first_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A batch's `read_rows` and `read_starts`."""
    spans = chain.from_iterable(segment.reads for segment in segments)
    starts, stops = np.fromiter(chain.from_iterable(spans), dtype=np.int64).reshape(-1, 2).T
    sizes = stops - starts
    first_row_of_read = starts + first_rows.repeat([len(segment.reads) for segment in segments])
    read_starts = sizes.cumsum() - sizes
    return np.arange(sizes.sum()) + (first_row_of_read - read_starts).repeat(sizes), read_starts
