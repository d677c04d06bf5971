"""The head that most formats share: a row of weights for each option's label, against one hidden state."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import product
from string import ascii_uppercase

import torch
from torch import Tensor, nn

from turnout.heads.formats.format import Format, Readout

MAX_OPTIONS = 255
CODES = [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))]

Rows = tuple[Tensor, Tensor]  # A weight [labels, width] and a bias [labels].


class RowsFormat(Format):
    """`none` is a trained decider's own row for "none of these". It is not an option in the prompt."""

    none: nn.Linear | None = None

    @abstractmethod
    def scores(self, readout: Readout, vectors: Sequence[Tensor]) -> Tensor | Readout:
        """As `logits`, without the one for "none of these"."""

    def logits(self, readout: Readout, vectors: Sequence[Tensor], options: Tensor | None = None) -> Tensor | Readout:
        scores = self.scores(readout, vectors)
        if self.none is None or isinstance(scores, Readout) or not readout.question.has_options:
            return scores
        return torch.cat([scores, scores.mean() + self.none(vectors[0][0])])


def row_scores(rows: Rows, read: Tensor, count: int) -> Tensor:
    """The first `count` labels' logits at a segment's one read."""
    return torch.addmv(rows[1][:count], rows[0][:count], read[0])
