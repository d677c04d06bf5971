"""Knockouts, for the formats that have fewer letters than a choice may have options."""

from dataclasses import dataclass, field

from torch import Tensor

from turnout.heads.formats.format import Readout


@dataclass(frozen=True, kw_only=True)
class Round(Readout):
    """`heats` has each segment's options. A final also has the heats before it: their options and log-probabilities."""

    heats: list[list[int]]
    earlier: list[tuple[list[int], Tensor]] = field(default_factory=list)
