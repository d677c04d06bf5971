"""The order in which the recurrent scan takes a pass's runs, and where each run finds and leaves its state.

The scan is two launches, whatever the tree. The first takes the trunks: the runs that others continue. The second
takes the leaves. A launch has a fixed number of lanes, which run side by side, and each takes its runs in turn.
"""

import heapq
from collections import defaultdict
from typing import NamedTuple

from turnout.engine.batching.passes import Pass
from turnout.engine.tree.runs import Run

LANES = 16  # A lane is already a program for each head and block of values, so a few of them fill a GPU.

# A *place* is a row of the pass's own tensor (from 0 up), or NOTHING, or a row of a pool (from -2 down).
NOTHING = -1  # As a source it is zeros, and as a destination it is no write.


def in_pool(row: int) -> int:
    """The place of this row of a pool."""
    return -2 - row


class PlacedRun(NamedTuple):
    """A run as the scan's kernel reads it."""

    start: int
    stop: int
    source: int  # The place of the state that it starts from.
    destination: int  # The place for the state that it ends with.


Lanes = list[list[PlacedRun]]


def unkept_forks(batch: Pass) -> list[int]:
    """The numbers of the runs whose final state others need, but which have no slot in the cache to leave it in."""
    kept_slots = batch.run_state_out.tolist()
    forks = sorted(set(batch.run_parents.tolist()) - {-1})
    return [number for number in forks if not kept_slots[number]]


def trunks_and_leaves(runs: list[Run], scratch_runs: list[int]) -> tuple[Lanes, Lanes]:
    """The lanes of the two launches. All the trunks of one tree share a lane, with parents ahead of children.

    `scratch_runs` are the pass's `unkept_forks`, whose states go to the pass's own scratch tensor in that order.
    """
    scratch_places = {number: place for place, number in enumerate(scratch_runs)}
    destinations: list[int] = []
    roots: list[int] = []  # For each run, the number of its tree's first run.
    trunks_by_root: dict[int, list[PlacedRun]] = defaultdict(list)
    leaves: list[list[PlacedRun]] = []  # Each is a group by itself, so it may go to any lane.
    for number, run in enumerate(runs):
        if run.parent is not None:
            source = destinations[run.parent]
            root = roots[run.parent]
        else:
            source = NOTHING if run.slot_in is None else in_pool(run.slot_in)
            root = number
        destination = scratch_places.get(number, NOTHING) if run.slot_out is None else in_pool(run.slot_out)
        destinations.append(destination)
        roots.append(root)

        placed = PlacedRun(run.start, run.stop, source, destination)
        if run.has_children:
            trunks_by_root[root].append(placed)
        else:
            leaves.append([placed])
    return _share_out(list(trunks_by_root.values())), _share_out(leaves)


def _share_out(groups: list[list[PlacedRun]]) -> Lanes:
    """Each group goes whole to the lane that has the fewest rows so far, the longest group first."""

    def rows_of(group: list[PlacedRun]) -> int:
        return sum(run.stop - run.start for run in group)

    lanes: Lanes = [[] for _ in range(LANES)]
    loads = [(0, lane) for lane in range(LANES)]  # A heap of (rows, lane).
    for group in sorted(groups, key=rows_of, reverse=True):
        rows, lane = loads[0]
        lanes[lane] += group
        heapq.heapreplace(loads, (rows + rows_of(group), lane))
    return lanes
