"""A pass's runs. A *run* is consecutive rows with no fork inside, which a recurrent layer scans in one go."""

from typing import NamedTuple

from turnout.engine.batching.passes import Pass


class Run(NamedTuple):
    start: int  # Its first row.
    stop: int  # The row after its last.
    parent: int | None  # The number of the run that it continues, which is always an earlier one.
    slot_in: int | None  # Or the slot of the cached state that it continues. With neither, it starts blank.
    slot_out: int | None  # The slot in which the cache keeps its final state.
    has_children: bool

    @property
    def length(self) -> int:
        return self.stop - self.start


def runs_of(batch: Pass) -> list[Run]:
    parents = batch.run_parents.tolist()
    continued = set(parents)
    columns = zip(
        batch.run_starts.tolist(),
        batch.run_lengths.tolist(),
        parents,
        batch.run_state_in.tolist(),
        batch.run_state_out.tolist(),
        strict=True,
    )
    runs = []
    for number, (start, length, parent, slot_in, slot_out) in enumerate(columns):
        # In a pass's tensors, -1 means no parent and 0 means no slot.
        parent = parent if parent >= 0 else None
        runs.append(Run(start, start + length, parent, slot_in or None, slot_out or None, number in continued))
    return runs
