"""A pass as the GPU's kernels read it: one flat buffer, in which a shape alone says where each field is.

So a captured graph can run any pass that fits its shape, once that pass is copied into its buffer. The kernels read
the tree's form from the buffer, so neither its depth nor its number of branches is part of a shape.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from turnout.engine.batching.passes import Pass
from turnout.engine.tree.cuda import scan_order
from turnout.engine.tree.cuda.scan_order import LANES, NOTHING, in_pool
from turnout.engine.tree.pools import Pools

Ints = NDArray[np.int64]
TILE_ROWS = 64
CHUNK_ROWS = 32  # The recurrent scan takes so many rows of a run in one step.
# Up to so many rows, graphs come in such steps. Past 512 rows, padding adds at most an eighth.
ROW_STEPS = ((1024, 64), (2048, 128), (4096, 256), (8192, 512), (16384, 1024), (32768, 2048))
LEAST_SCRATCH_STATES = 16


@dataclass(frozen=True)
class Shape:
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
    return Shape(-(-len(batch.tokens) // TILE_ROWS) * TILE_ROWS, len(scan_order.unkept_forks(batch)))


def cheapest(shapes: list[Shape], batch: Pass) -> Shape | None:
    """Of a `grid`, the shape that runs this pass."""
    least = needed(batch)
    return next((shape for shape in shapes if shape.holds(least)), None)


def _sizes(shape: Shape, taps: int) -> dict[str, int]:
    """`taps` is the length of the recurrent layers' convolution, or 0 if there are none."""
    sizes = dict.fromkeys(("tokens", "positions", "write_slots"), shape.rows)
    sizes["own_keys"] = 4 * shape.rows  # For each key: its row or slot, its position, and the rows that see it.
    sizes["key_ranges"] = 4 * shape.rows // TILE_ROWS  # For each tile: the cached keys and own keys that it may see.
    if taps:
        sizes["taps"] = taps * shape.rows  # For each row: the places of its convolution's inputs, itself last.
        sizes["tail_slots"] = shape.rows  # For a row that ends a kept run: the slot for the convolution's tail.
        # There is room for a chunk and a run on every row, but the kernels visit only those that exist.
        sizes["chunk_count"] = 1
        sizes["chunks"] = 2 * shape.rows  # For each: its first row, and the row after its last.
        sizes["runs"] = 4 * shape.rows  # For each: the fields of a `scan_order.Run`.
        sizes["trunk_lanes"] = sizes["leaf_lanes"] = LANES + 1  # Where each lane's runs begin, and the last one's end.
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
    if taps:
        _lay_out_convolution(batch, taps, fields)
        _lay_out_scan(batch, fields)
    return torch.from_numpy(buffer)


def _ranges(keys: Ints, rows: int) -> tuple[Ints, Ints]:
    """For each tile, a range that holds every key that it sees. Keys come in the order of their first viewers."""
    starts = np.arange(0, rows, TILE_ROWS)
    first = np.searchsorted(np.maximum.accumulate(keys[:, 3]), starts, "right")
    return first, np.searchsorted(keys[:, 2], starts + TILE_ROWS, "left")


def _lay_out_convolution(batch: Pass, taps: int, fields: dict[str, Ints]) -> None:
    sources, tail = fields["taps"].reshape(-1, taps), np.arange(taps - 1)
    count = len(batch.tokens)
    sources[:count] = np.arange(count)[:, None] + np.arange(1 - taps, 1)
    # Only a run's first rows reach back past its start. A parent comes before its children, so its taps are final.
    last_rows = (batch.run_starts + batch.run_lengths - 1).tolist()
    columns = (batch.run_starts, batch.run_parents, batch.run_state_in)
    for last_row, start, parent, slot in zip(last_rows, *(column.tolist() for column in columns), strict=True):
        if parent >= 0:
            before = sources[last_rows[parent], 1:]
        elif slot:
            before = in_pool(slot * len(tail)) - tail
        else:
            before = np.full_like(tail, NOTHING)
        for offset in range(min(len(tail), last_row + 1 - start)):
            sources[start + offset, : len(tail) - offset] = before[offset:]
    kept_slots = batch.run_state_out.numpy()
    fields["tail_slots"][last_rows] = np.where(kept_slots > 0, kept_slots, NOTHING)


def _lay_out_scan(batch: Pass, fields: dict[str, Ints]) -> None:
    runs: list[scan_order.Run] = []
    for name, lanes in zip(("trunk_lanes", "leaf_lanes"), scan_order.trunks_and_leaves(batch), strict=True):
        fields[name][:] = np.cumsum([len(runs), *map(len, lanes)])
        runs += [run for lane in lanes for run in lane]
    chunks = [(row, min(row + CHUNK_ROWS, run.stop)) for run in runs for row in range(run.start, run.stop, CHUNK_ROWS)]
    fields["runs"].reshape(-1, 4)[: len(runs)] = runs
    fields["chunks"].reshape(-1, 2)[: len(chunks)] = chunks
    fields["chunk_count"][0] = len(chunks)
