"""A pass as the GPU's kernels read it: one flat buffer, in which a shape alone says where each field is.

So a captured graph can run any pass that fits its shape, once that pass is copied into its buffer. The kernels read
the tree's form from the buffer, so neither its depth nor its number of branches is part of a shape.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from turnout.engine.batching.passes import Pass
from turnout.engine.tree.cuda import scan_order
from turnout.engine.tree.cuda.scan_order import LANES, NOTHING, in_pool
from turnout.engine.tree.pools import Pools
from turnout.engine.tree.runs import Run, runs_of

Ints = NDArray[np.int64]
TILE_ROWS = 64  # The attention kernel takes so many rows at a time, so every shape has a multiple of them.
CHUNK_ROWS = 32  # The recurrent scan takes so many rows of a run in one step.
# Pairs of (up to so many rows, there is a graph every so many). Past 512 rows, padding adds at most an eighth.
ROW_STEPS = ((1024, 64), (2048, 128), (4096, 256), (8192, 512), (16384, 1024), (32768, 2048))
LEAST_SCRATCH_STATES = 16
# The columns of a table of keys. `SOURCE` is a key's row in the pass, or its slot in the pool if it is cached.
SOURCE, POSITION, SEEN_FROM, SEEN_UNTIL = range(4)


@dataclass(frozen=True)
class Shape:
    """The sizes that are fixed when a graph is captured."""

    rows: int
    # Room for the recurrent states at which the tree forks, where the cache does not keep them. It is one layer's
    # worth, and what a pass leaves unused is never touched.
    scratch_states: int = 0

    def holds(self, other: "Shape") -> bool:
        return other.rows <= self.rows and other.scratch_states <= self.scratch_states


def grid(max_rows: int) -> list[Shape]:
    """The shapes that get a graph, cheapest first. They differ only in their rows, so fewer rows never cost more."""
    sizes = [0]
    for until, step in ROW_STEPS:
        sizes += range(sizes[-1] + step, min(until, max_rows + step - 1) + 1, step)
    scratch_states = max(LEAST_SCRATCH_STATES, sizes[-1] // TILE_ROWS)
    return [Shape(rows, scratch_states) for rows in sizes[1:]]


def needed(batch: Pass) -> Shape:
    """The smallest shape that holds this pass."""
    rows = math.ceil(len(batch.tokens) / TILE_ROWS) * TILE_ROWS
    return Shape(rows, len(scan_order.unkept_forks(batch)))


def cheapest(shapes: list[Shape], batch: Pass) -> Shape | None:
    """Of a `grid`, the first shape that holds this pass, if any does."""
    least = needed(batch)
    return next((shape for shape in shapes if shape.holds(least)), None)


def _sizes(shape: Shape, taps: int) -> dict[str, int]:
    """Each field's length. `taps` is the length of the recurrent layers' convolution, or 0 if there are none."""
    sizes = dict.fromkeys(("tokens", "positions", "write_slots"), shape.rows)
    sizes["own_keys"] = 4 * shape.rows  # A table of keys.
    sizes["key_ranges"] = 4 * shape.rows // TILE_ROWS  # For each tile: its range of cached keys, then of own keys.
    if taps:
        sizes["tap_places"] = taps * shape.rows  # For each row: the places of its convolution's inputs, itself last.
        sizes["tail_slots"] = shape.rows  # For a row that ends a kept run: the slot for the convolution's tail.
        # There is room for a chunk and a run on every row, but the kernels visit only those that exist.
        sizes["chunk_count"] = 1
        sizes["chunks"] = 2 * shape.rows  # For each: its first row, and the row after its last.
        sizes["runs"] = 4 * shape.rows  # For each: the fields of a `scan_order.PlacedRun`.
        sizes["trunk_lanes"] = sizes["leaf_lanes"] = LANES + 1  # Where each lane's runs begin, and the last one's end.
    return sizes


def _slices(shape: Shape, taps: int) -> dict[str, slice]:
    slices, start = {}, 0
    for name, size in _sizes(shape, taps).items():
        slices[name] = slice(start, start + size)
        start += size + size % 2  # Triton compiles anew for a pointer that is not a multiple of 16 bytes.
    return slices | {"cached_keys": slice(start, None)}  # Last, so that its length is no part of the shape.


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
    fields = {name: buffer[where] for name, where in _slices(shape, taps).items()}
    row_count = len(batch.tokens)
    # Sliding windows use these positions too. No model has both a window and images with grid positions.
    for name, values in (("tokens", batch.tokens), ("positions", batch.rotary_positions)):
        fields[name][:row_count] = values.numpy()
        fields[name][row_count:] = 0
    fields["write_slots"][batch.write_rows.numpy()] = batch.write_slots.numpy()
    _lay_out_keys(batch, shape, fields)
    if taps:
        runs = runs_of(batch)
        _lay_out_convolution(runs, row_count, taps, fields)
        _lay_out_scan(runs, scan_order.unkept_forks(batch), fields)
    return torch.from_numpy(buffer)


def _lay_out_keys(batch: Pass, shape: Shape, fields: dict[str, Ints]) -> None:
    rows = np.arange(shape.rows)
    own = fields["own_keys"].reshape(-1, 4)
    own[:] = np.stack([rows, fields["positions"], rows, rows + 1], 1)
    own[: len(batch.tokens), SEEN_FROM] = batch.row_seen_from.numpy()
    own[: len(batch.tokens), SEEN_UNTIL] = batch.row_seen_until.numpy()

    columns = (batch.context_slots, batch.context_positions, batch.context_seen_from, batch.context_seen_until)
    cached = np.stack([column.numpy() for column in columns], 1)
    fields["cached_keys"][: cached.size] = cached.ravel()
    fields["key_ranges"][:] = np.stack([*_ranges(cached, shape.rows), *_ranges(own, shape.rows)], 1).ravel()


def _ranges(keys: Ints, rows: int) -> tuple[Ints, Ints]:
    """For each tile, the start and stop of a range of this table that holds every key that the tile sees.

    The table must be in the order of `SEEN_FROM`.
    """
    tile_starts = np.arange(0, rows, TILE_ROWS)
    starts = np.searchsorted(np.maximum.accumulate(keys[:, SEEN_UNTIL]), tile_starts, "right")
    stops = np.searchsorted(keys[:, SEEN_FROM], tile_starts + TILE_ROWS, "left")
    return starts, stops


def _lay_out_convolution(runs: list[Run], row_count: int, taps: int, fields: dict[str, Ints]) -> None:
    places = fields["tap_places"].reshape(-1, taps)
    places[:row_count] = np.arange(row_count)[:, None] + np.arange(1 - taps, 1)  # The rows just before, and itself.
    # That is wrong for a run's first rows, which reach back past its start: into the tail that came before it.
    tail_length = taps - 1
    offsets_in_tail = np.arange(tail_length)
    for run in runs:
        if run.parent is not None:  # A parent comes before its children, so its own places are already right.
            tail = places[runs[run.parent].stop - 1, 1:]
        elif run.slot_in is not None:
            tail = in_pool(run.slot_in * tail_length) - offsets_in_tail  # A pool's places count downwards.
        else:
            tail = np.full(tail_length, NOTHING)
        for offset in range(min(tail_length, run.length)):
            places[run.start + offset, : tail_length - offset] = tail[offset:]
        if run.slot_out is not None:
            fields["tail_slots"][run.stop - 1] = run.slot_out


def _lay_out_scan(runs: list[Run], scratch_runs: list[int], fields: dict[str, Ints]) -> None:
    trunk_lanes, leaf_lanes = scan_order.trunks_and_leaves(runs, scratch_runs)
    in_order: list[scan_order.PlacedRun] = []
    for name, lanes in (("trunk_lanes", trunk_lanes), ("leaf_lanes", leaf_lanes)):
        fields[name][:] = np.cumsum([len(in_order), *map(len, lanes)])
        for lane in lanes:
            in_order += lane
    fields["runs"].reshape(-1, 4)[: len(in_order)] = in_order

    chunks = []
    for run in in_order:
        chunks += [(start, min(start + CHUNK_ROWS, run.stop)) for start in range(run.start, run.stop, CHUNK_ROWS)]
    fields["chunks"].reshape(-1, 2)[: len(chunks)] = chunks
    fields["chunk_count"][0] = len(chunks)
