"""The order in which the portable path takes a pass's runs through a recurrent layer."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from turnout.engine.tree.runs import Run

SCAN_CHUNK = 32  # The delta rule takes so many tokens in one step.
MAX_SCAN_RUNS = 32  # Each run of a scan holds its own copy of one layer's state.


@dataclass(frozen=True)
class Scan:
    """Runs of similar length that do not depend on each other, as one batch that is padded on the right."""

    run_numbers: list[int]
    rows: Tensor  # [runs, the longest run in whole chunks]. The padding repeats a run's first row.
    is_real: Tensor  # The same shape, false on the padding.


def order_scans(runs: list[Run], device: torch.device) -> list[Scan]:
    """Level by level of the tree, so that a run's parent has always been scanned before it."""
    levels: list[int] = []
    groups: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, run in enumerate(runs):
        level = 0 if run.parent is None else levels[run.parent] + 1
        levels.append(level)
        # Runs of 1, 2, 3 to 4, 5 to 8, ... chunks go together, so padding at most doubles a run's chunks.
        size_class = (_chunk_count(run.length) - 1).bit_length()
        groups[level, size_class].append(number)

    scans = []
    for _, numbers in sorted(groups.items()):
        for first in range(0, len(numbers), MAX_SCAN_RUNS):
            scans.append(_scan_of(numbers[first : first + MAX_SCAN_RUNS], runs, device))
    return scans


def places_in_scans(scans: list[Scan], row_count: int) -> Tensor:
    """[rows]: where each of the pass's rows is, once all the scans' padded rows are laid end to end."""
    # The padding gets a number past every row's, so that it sorts last.
    rows = torch.cat([torch.where(scan.is_real, scan.rows, row_count).flatten() for scan in scans])
    return rows.argsort()[:row_count]


def _scan_of(numbers: list[int], runs: list[Run], device: torch.device) -> Scan:
    starts = torch.tensor([runs[number].start for number in numbers])
    lengths = [runs[number].length for number in numbers]
    offsets = torch.arange(_chunk_count(max(lengths)) * SCAN_CHUNK)
    is_real = offsets < torch.tensor(lengths)[:, None]
    rows = starts[:, None] + torch.where(is_real, offsets, 0)
    return Scan(numbers, rows.to(device), is_real.to(device))


def _chunk_count(tokens: int) -> int:
    return math.ceil(tokens / SCAN_CHUNK)
