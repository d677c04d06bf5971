"""A pass as the GPU's kernels read it: one flat buffer, in which a shape alone says where each field is.

So a captured graph can run any pass that fits its shape, once that pass is copied into its buffer.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from turnout.engine.passes import Pass
from turnout.engine.pools import Pools

Ints = NDArray[np.int64]
TILE_ROWS = 64
ROW_STEPS = ((512, 64), (1024, 128), (3072, 256), (4096, 512), (16384, 1024))  # Up to so many rows, in such steps.
RUNS = ((1, 8), (4, 32), (32, 256), (8, 32, 64))
NOTHING = -1  # As a source it is zeros, and as a destination it is no write.


@dataclass(frozen=True)
class Shape:
    rows: int
    runs: tuple[int, ...]  # Room for so many runs on each level of the recurrent scan. The last keeps no states.

    def holds(self, other: "Shape") -> bool:
        fits = all(theirs <= ours for ours, theirs in zip(self.runs, other.runs, strict=False))
        return fits and other.rows <= self.rows and len(other.runs) <= len(self.runs)


def grid(max_rows: int, recurrent: bool) -> list[Shape]:
    """The shapes that get a graph, cheapest first."""
    sizes = [0]
    for until, step in ROW_STEPS:
        sizes += range(sizes[-1] + step, min(until, max_rows + step - 1) + 1, step)
    patterns = RUNS if recurrent else ((),)
    return [Shape(rows, runs) for rows in sizes[1:] for runs in patterns if 2 * sum(runs) <= rows]


def needed(batch: Pass) -> Shape:
    levels = _levels(batch)
    counts = Counter(levels)
    depth = max(
        (level + 1 + bool(kept) for level, kept in zip(levels, batch.run_state_out.tolist(), strict=True)), default=0
    )
    return Shape(-(-len(batch.tokens) // TILE_ROWS) * TILE_ROWS, tuple(max(counts[n], 1) for n in range(depth)))


def _sizes(shape: Shape, taps: int) -> dict[str, int]:
    """A source is one of the pass's rows, or NOTHING, or row `-2 - source` of a pool."""
    sizes = dict.fromkeys(("tokens", "positions", "write_slots"), shape.rows)
    sizes["own_keys"] = 4 * shape.rows  # For each key: its row or slot, its position, and the rows that see it.
    sizes["key_ranges"] = 4 * shape.rows // TILE_ROWS  # For each tile: the cached keys and own keys that it may see.
    if shape.runs:
        # The scan takes rows level by level, and run by run. For each, the sources of its convolution, itself last.
        sizes["taps"] = taps * shape.rows
        sizes["tail_sources"] = sizes["tail_slots"] = (taps - 1) * sum(shape.runs[:-1])
    for level, runs in enumerate(shape.runs):
        sizes[f"bounds{level}"] = runs + 1
        sizes[f"state_sources{level}"] = sizes[f"state_slots{level}"] = runs
    return sizes


def _slices(shape: Shape, taps: int) -> dict[str, slice]:
    slices, start = {}, 0
    for name, size in _sizes(shape, taps).items():
        slices[name] = slice(start, start + size)
        start += size + size % 2  # Triton compiles anew for a pointer that is not a multiple of 16 bytes.
    return slices | {"cached_keys": slice(start, None)}  # Last, so that their number is no part of the shape.


def buffer_size(shape: Shape, taps: int, cached_keys: int) -> int:
    return _slices(shape, taps)["cached_keys"].start + 4 * max(cached_keys, 1)


class Layout:
    """Views of a buffer on the device. It travels to every layer as the `tree` keyword."""

    def __init__(self, buffer: Tensor, shape: Shape, taps: int, pools: Pools) -> None:
        self.shape, self.pools = shape, pools
        self._fields = {name: buffer[where] for name, where in _slices(shape, taps).items()}

    def __getitem__(self, name: str) -> Tensor:
        return self._fields[name]


def lay_out(batch: Pass, shape: Shape, taps: int) -> Tensor:
    """The buffer, on the host. Rows past the pass's own see only themselves, and write nothing."""
    buffer = np.full(buffer_size(shape, taps, len(batch.context_slots)), NOTHING, np.int64)
    fields, count = {name: buffer[where] for name, where in _slices(shape, taps).items()}, len(batch.tokens)
    for name in ("tokens", "positions"):
        fields[name][:count], fields[name][count:] = getattr(batch, name).numpy(), 0
    fields["write_slots"][batch.write_rows.numpy()] = batch.write_slots.numpy()

    rows, own = np.arange(shape.rows), fields["own_keys"].reshape(-1, 4)
    own[:] = np.stack([rows, fields["positions"], rows, rows + 1], 1)
    own[:count, 2], own[:count, 3] = batch.row_seen_from.numpy(), batch.row_seen_until.numpy()
    columns = (batch.context_slots, batch.context_positions, batch.context_seen_from, batch.context_seen_until)
    cached = np.stack([column.numpy() for column in columns], 1)
    fields["cached_keys"][: cached.size] = cached.ravel()
    fields["key_ranges"][:] = np.stack([*_ranges(cached, shape.rows), *_ranges(own, shape.rows)], 1).ravel()
    if shape.runs:
        _lay_out_scan(batch, shape, taps, fields)
    return torch.from_numpy(buffer)


def _ranges(keys: Ints, rows: int) -> tuple[Ints, Ints]:
    """For each tile, a range that holds every key that it sees. Keys come in the order of their first viewers."""
    starts = np.arange(0, rows, TILE_ROWS)
    first = np.searchsorted(np.maximum.accumulate(keys[:, 3]), starts, "right")
    return first, np.searchsorted(keys[:, 2], starts + TILE_ROWS, "left")


def _levels(batch: Pass) -> list[int]:
    levels: list[int] = []
    for parent in batch.run_parents.tolist():
        levels.append(levels[parent] + 1 if parent >= 0 else 0)
    return levels


def _lay_out_scan(batch: Pass, shape: Shape, taps: int, fields: dict[str, Ints]) -> None:
    columns = (batch.run_starts, batch.run_lengths, batch.run_parents, batch.run_state_in, batch.run_state_out)
    runs, levels = list(zip(*(column.tolist() for column in columns), strict=True)), _levels(batch)
    sources, tail = fields["taps"].reshape(-1, taps), np.arange(taps - 1)
    tails: dict[int, Ints] = {}
    places: dict[int, int] = {}
    done = kept = 0
    for level in range(len(shape.runs)):
        bounds = fields[f"bounds{level}"]
        bounds[:] = done
        for place, run in enumerate(run for run, its_level in enumerate(levels) if its_level == level):
            start, length, parent, slot_in, slot_out = runs[run]
            if parent >= 0:
                before, fields[f"state_sources{level}"][place] = tails[parent], places[parent]
            elif slot_in:
                before, fields[f"state_sources{level}"][place] = -2 - (slot_in * len(tail) + tail), -2 - slot_in
            else:
                before = np.full_like(tail, NOTHING)
            history = np.concatenate([before, np.arange(start, start + length)])
            for tap in range(taps):
                sources[done : done + length, tap] = history[tap : tap + length]
            tails[run], places[run], done = history[length:], place, done + length
            bounds[place + 1 :] = done
            if slot_out:
                fields[f"state_slots{level}"][place] = slot_out
                fields["tail_sources"][kept + tail], fields["tail_slots"][kept + tail] = (
                    tails[run],
                    slot_out * len(tail) + tail,
                )
                kept += len(tail)
