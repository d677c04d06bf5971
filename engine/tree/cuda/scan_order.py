"""The order in which the recurrent scan takes a pass's runs, and where each run finds and leaves its state.

The scan is two launches, whatever the tree. The first takes the trunks: the runs that others continue. The second
takes the leaves. A launch has a fixed number of lanes, which run side by side, and each takes its runs in turn.
"""

import heapq
from collections import defaultdict
from typing import NamedTuple

from turnout.engine.batching.passes import Pass

LANES = 16  # A lane is already a program for each head and block of values, so a few of them fill a GPU.

# A *place* is a row of the pass's own tensor (from 0 up), or NOTHING, or a row of a pool (from -2 down).
NOTHING = -1  # As a source it is zeros, and as a destination it is no write.


def in_pool(row: int) -> int:
    return -2 - row


class Run(NamedTuple):
    start: int
    stop: int
    source: int  # The place of the state that it starts from.
    destination: int  # The place for the state that it ends with.


Lanes = list[list[Run]]


def unkept_forks(batch: Pass) -> list[int]:
    """The runs whose final state other runs need, but which have no slot in the cache to leave it in."""
    kept_slots = batch.run_state_out.tolist()
    return [run for run in sorted(set(batch.run_parents.tolist())) if run >= 0 and not kept_slots[run]]


def trunks_and_leaves(batch: Pass) -> tuple[Lanes, Lanes]:
    """The lanes of the two launches. All the trunks of one tree share a lane, with parents ahead of children."""
    scratch_places = {run: place for place, run in enumerate(unkept_forks(batch))}
    has_children = set(batch.run_parents.tolist())
    runs: list[Run] = []
    roots: list[int] = []
    trunks_by_root: dict[int, list[Run]] = defaultdict(list)
    leaves: list[list[Run]] = []
    columns = (batch.run_starts, batch.run_lengths, batch.run_parents, batch.run_state_in, batch.run_state_out)
    for number, (start, length, parent, slot_in, slot_out) in enumerate(
        zip(*(column.tolist() for column in columns), strict=True)
    ):
        if parent >= 0:
            source, root = runs[parent].destination, roots[parent]
        else:
            source, root = in_pool(slot_in) if slot_in else NOTHING, number
        destination = in_pool(slot_out) if slot_out else scratch_places.get(number, NOTHING)
        run = Run(start, start + length, source, destination)
        runs.append(run)
        roots.append(root)
        if number in has_children:
            trunks_by_root[root].append(run)
        else:
            leaves.append([run])
    return _share_out(list(trunks_by_root.values())), _share_out(leaves)


def _share_out(groups: list[list[Run]]) -> Lanes:
    """Each group goes whole to the lane that has the fewest rows so far, the longest group first."""

    def rows_of(group: list[Run]) -> int:
        return sum(run.stop - run.start for run in group)

    lanes: Lanes = [[] for _ in range(LANES)]
    loads = [(0, lane) for lane in range(LANES)]
    for group in sorted(groups, key=rows_of, reverse=True):
        rows, lane = loads[0]
        lanes[lane] += group
        heapq.heapreplace(loads, (rows + rows_of(group), lane))
    return lanes
