"""One forward pass, described by index tensors.

The pass's tokens are its *rows*, in depth-first order of the token tree. A token's descendants are
therefore consecutive rows, and two integers for each key say which rows may attend to it.
"""

from dataclasses import dataclass, fields, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Pass:
    """Every field is a vector of int64. Slot 0 of the pools takes writes that nobody wants."""

    # For each row.
    tokens: Tensor
    positions: Tensor
    row_seen_from: Tensor  # The rows that attend to it. They start at itself, unless its segment is two-way.
    row_seen_until: Tensor

    # For each cached token that some row attends to.
    context_slots: Tensor
    context_positions: Tensor
    context_seen_from: Tensor
    context_seen_until: Tensor

    # For each row whose keys and values are kept.
    write_rows: Tensor
    write_slots: Tensor

    # For each run: consecutive rows with no fork inside, which a recurrent layer scans in one go.
    run_starts: Tensor
    run_lengths: Tensor
    run_parents: Tensor  # The run that it continues, or -1.
    run_state_in: Tensor  # The cached state that it continues, or 0.
    run_state_out: Tensor  # Where its final state is kept, or 0.

    # For each (row, output) pair. An output is the sum of its rows' hidden states.
    read_rows: Tensor
    read_outputs: Tensor
    outputs: int

    def to(self, device: torch.device) -> Self:
        """Moves every tensor with one copy."""
        if self.tokens.device == device:
            return self
        names = [field.name for field in fields(self) if field.name != "outputs"]
        parts = [getattr(self, name) for name in names]
        moved = torch.cat(parts).to(device).split([len(part) for part in parts])
        return replace(self, **dict(zip(names, moved, strict=True)))

    def padded(self, *, rows: int, context: int, runs: int, reads: int, outputs: int) -> Self:
        """The same pass at fixed sizes, as a captured graph needs. Outputs past the real ones are junk."""
        if rows < len(self.tokens) or context < len(self.context_slots) or runs < len(self.run_starts):
            raise ValueError("A pass cannot be padded to less than its size")
        if reads < len(self.read_rows) or outputs <= self.outputs:
            raise ValueError("A padded pass needs room for its reads, and one spare output")
        own_row = torch.arange(len(self.tokens), rows)

        def pad(size: int, *names: str, value: int = 0) -> dict[str, Tensor]:
            return {
                name: F.pad(getattr(self, name), (0, size - len(getattr(self, name))), value=value) for name in names
            }

        return replace(
            self,
            **pad(rows, "tokens", "positions", "write_rows", "write_slots"),
            **pad(context, "context_slots", "context_positions", "context_seen_from", "context_seen_until"),
            **pad(runs, "run_starts", "run_lengths", "run_state_in", "run_state_out"),
            **pad(runs, "run_parents", value=-1),
            **pad(reads, "read_rows"),
            **pad(reads, "read_outputs", value=outputs - 1),
            row_seen_from=torch.cat([self.row_seen_from, own_row]),
            row_seen_until=torch.cat([self.row_seen_until, own_row + 1]),
            outputs=outputs,
        )
