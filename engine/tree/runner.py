"""What runs a pass for the tree engine, and the portable path, which works on any device."""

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
    description: str  # Which kernels it runs, for logs.
    overlaps: bool  # Whether `start` returns before the pass has run, so that the next can be prepared.

    def start(self, variant: Variant, batch: Pass) -> Callable[[], Tensor]:
        """Starts a pass, which reads and writes `pools`, and returns a function that waits for it.

        That function returns the pass's `checked_read`, [outputs, width] on the host. Passes must be waited for in the
        order in which they were started.
        """


@dataclass
class PortableRunner:
    backbone: Backbone
    pools: Pools
    description: str = "portable kernels"
    overlaps: bool = False

    def start(self, variant: Variant, batch: Pass) -> Callable[[], Tensor]:
        self.backbone.select(variant)
        sums = checked_read(self.backbone.hidden(batch, self.pools), batch)
        return sums.cpu  # Copying to the host is what waits for the device.
