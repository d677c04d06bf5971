"""Running passes on a CPU. Under a backlog two run side by side, each on half of the cores.

Cores that share a pass wait for each other after every operation, and for Python between operations.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from turnout.engine.backbone import Backbone, checked_read
from turnout.engine.cpu.process import release_freed_memory
from turnout.engine.interface import Variant, settle
from turnout.engine.passes import Pass
from turnout.engine.pools import Pools

LEAST_PAIRED_ROWS = 128  # A smaller pass is not worth a thread.
RELEASE_EVERY_S = 30  # Rarely, since the next pass then has to fault its pages in again.


@dataclass
class Started:
    variant: Variant
    batch: Pass
    sums: Future[Tensor] = field(default_factory=Future)

    @property
    def rows(self) -> int:
        return len(self.batch.tokens)


class CpuRunner:
    """A pass runs once it is waited for, by which time the engine has started the next, if there is one."""

    description = "portable kernels"

    def __init__(self, backbone: Backbone, pools: Pools) -> None:
        self.backbone, self.pools = backbone, pools
        self.overlaps = torch.get_num_threads() > 1
        self._unrun: list[Started] = []
        self._release_at = 0.0

    def start(self, variant: Variant, batch: Pass) -> Callable[[], Tensor]:
        self._unrun.append(Started(variant, batch))
        return partial(self._wait, self._unrun[-1])

    def _wait(self, started: Started) -> Tensor:
        if not started.sums.done():
            self._run_next()
        return started.sums.result()

    def _run_next(self) -> None:
        if time.monotonic() > self._release_at:
            release_freed_memory()
            self._release_at = time.monotonic() + RELEASE_EVERY_S
        first = self._unrun.pop(0)
        self.backbone.select(first.variant)
        if self._unrun and _go_together(first, self._unrun[0]):
            self._run_pair(*sorted([first, self._unrun.pop(0)], key=lambda started: started.rows))
        else:
            self._run(first)

    def _run_pair(self, smaller: Started, larger: Started) -> None:
        """The helper thread ends with its pass, for the reason that `in_passing_thread` gives."""
        cores = torch.get_num_threads()

        def run_smaller() -> None:
            torch.get_num_threads()  # A thread's first use of torch would otherwise undo the next line.
            torch.set_num_threads(cores // 2)
            self._run(smaller)

        def take_freed_cores(*_: object) -> None:
            if smaller.sums.done() and torch.get_num_threads() < cores:
                torch.set_num_threads(cores)

        helper = threading.Thread(target=run_smaller, name="turnout-helper", daemon=True)
        with ExitStack() as undo:
            undo.callback(torch.set_num_threads, cores)
            torch.set_num_threads(cores - cores // 2)
            for layer in self.backbone.layers:
                undo.enter_context(layer.register_forward_pre_hook(take_freed_cores))
            helper.start()
            undo.callback(helper.join)
            self._run(larger)

    @torch.inference_mode()
    def _run(self, started: Started) -> None:
        settle(started.sums, lambda: checked_read(self.backbone.hidden(started.batch, self.pools), started.batch))


def _go_together(first: Started, second: Started) -> bool:
    """The first one's answers wait for both, so the second may not be much larger."""
    fits = min(first.rows, second.rows) >= LEAST_PAIRED_ROWS and second.rows <= 2 * first.rows
    return fits and first.variant == second.variant
