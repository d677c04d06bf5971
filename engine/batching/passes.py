"""One forward pass, described by index tensors.

The pass's tokens are its *rows*, in depth-first order of the token tree. A token's descendants are
therefore consecutive rows, and two integers for each key say which rows may attend to it.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

from turnout.engine.batching.views import ViewPart


@dataclass(frozen=True, kw_only=True)
class Pass:
    """Every tensor is a vector of int64."""

    # For each row. Here and below, a range of rows is `from` the first `until` the one after the last.
    tokens: Tensor
    positions: Tensor  # How many tokens precede it in its sequence.
    rotary_positions: Tensor  # What the model is told. They are the same until an image with grid positions.
    row_seen_from: Tensor  # The rows that attend to it. They start at itself, unless its segment is two-way.
    row_seen_until: Tensor

    # For each cached token that some row attends to.
    context_slots: Tensor  # Where its keys and values are in the pools.
    context_positions: Tensor
    context_seen_from: Tensor
    context_seen_until: Tensor

    # For each row whose keys and values are kept.
    write_rows: Tensor
    write_slots: Tensor

    # For each run: consecutive rows with no fork inside, which a recurrent layer scans in one go.
    # A parent comes before its children. There are none for a model without such layers.
    run_starts: Tensor
    run_lengths: Tensor
    run_parents: Tensor  # The run that it continues, or -1.
    run_state_in: Tensor  # The cached state that it continues, or 0.
    run_state_out: Tensor  # Where its final state is kept, or 0.

    # For each (row, output) pair. An output is the sum of its rows' hidden states.
    read_rows: Tensor
    read_outputs: Tensor
    outputs: int

    # The rows that stand for images, in order.
    view_parts: tuple[ViewPart, ...]

    def to(self, device: torch.device) -> Self:
        """Moves every tensor with one copy."""
        if self.tokens.device == device:
            return self
        names = [field.name for field in fields(self) if field.name not in ("outputs", "view_parts")]
        parts = [getattr(self, name) for name in names]
        moved = torch.cat(parts).to(device).split([len(part) for part in parts])
        return replace(self, **dict(zip(names, moved, strict=True)))
