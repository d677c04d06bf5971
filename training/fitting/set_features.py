"""The `set` head's inputs: the base model's vectors for cases and for options, computed with no gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from turnout.heads.segments import Segment
from turnout.training.fitting.batches import Pack, in_passes
from turnout.training.fitting.rendered import RenderedCases
from turnout.training.fitting.trainable import TrainableModel, mixed_precision


@dataclass(frozen=True)
class Features:
    """The head's input for some rows (labelled questions) of `data`."""

    data: RenderedCases
    rows: list[int]
    values: Tensor  # [rows, reads x width]: the vectors of a row's state and question, side by side.

    @property
    def has_every_row(self) -> bool:
        return len(self.rows) == len(self.data.targets)

    def select(self, positions: Tensor) -> "Features":
        """`positions` are indices into `rows` and `values`."""
        return Features(self.data, [self.rows[position] for position in positions.tolist()], self.values[positions])


def read_cases(
    model: TrainableModel,
    data: RenderedCases,
    packs: Sequence[Pack],
    depths: Sequence[int],
    progress_title: str | None = None,
) -> dict[int, Features]:
    """The features of the cases in `packs`, by depth. A progress bar is shown if it has a title."""
    rows_by_pass = [data.rows_of(cases) for cases in in_passes(packs)]
    parts = []
    for rows in tqdm(rows_by_pass, desc=progress_title, unit="batch", disable=progress_title is None):
        vectors = _read(model, data.segments_of(rows), depths)
        parts.append(vectors.view(len(depths), len(rows), -1))
    all_rows = [row for rows in rows_by_pass for row in rows]
    by_depth = zip(depths, torch.cat(parts, dim=1), strict=True)
    return {depth: Features(data, all_rows, values) for depth, values in by_depth}


def read_options(model: TrainableModel, options: Sequence[Segment], depths: Sequence[int]) -> dict[int, Tensor]:
    """[options, width], by depth."""
    one_pack_each = [Pack([index], len(option.tokens)) for index, option in enumerate(options)]
    parts = [_read(model, [options[index] for index in indices], depths) for indices in in_passes(one_pack_each)]
    return dict(zip(depths, torch.cat(parts, dim=1), strict=True))


@torch.no_grad()
def _read(model: TrainableModel, segments: Sequence[Segment], depths: Sequence[int]) -> Tensor:
    """[depths, reads, width], on the CPU."""
    with mixed_precision(model):
        return model.vectors_by_depth(segments, depths).cpu()
