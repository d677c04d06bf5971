"""What runs a pass for the torch engine, and the path that works on any device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from turnout.engine.batching.passes import Pass
from turnout.engine.interface import Variant
from turnout.engine.tree.backbone import Backbone, checked_read
from turnout.engine.tree.pools import Pools


class Runner(Protocol):
    backbone: Backbone
    pools: Pools
    description: str
    overlaps: bool  # Whether `start` returns before the pass has run, so that the next can be prepared.

    def start(self, variant: Variant, batch: Pass) -> Callable[[], Tensor]:
        """Returns what waits for `checked_read` of the pass, on the host. Passes are waited for in order."""


@dataclass
class PortableRunner:
    backbone: Backbone
    pools: Pools
    description: str = "portable kernels"
    overlaps: bool = False

    def start(self, variant: Variant, batch: Pass) -> Callable[[], Tensor]:
        self.backbone.select(variant)
        return checked_read(self.backbone.hidden(batch, self.pools), batch).cpu
