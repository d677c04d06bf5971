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

from turnout.engine.batching.passes import Pass
from turnout.engine.futures import fail, settle
from turnout.engine.interface import Variant
from turnout.engine.machine.memory import release_freed_memory
from turnout.engine.machine.threads import threads_restored_to, use_threads
from turnout.engine.tree.backbone import Backbone, checked_read
from turnout.engine.tree.pools import Pools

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
        self.threads = torch.get_num_threads()  # Of the thread that loads. The engine's own may inherit any count.
        self.overlaps = self.threads > 1  # Each of a pair needs a thread.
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
        """Settles every pass that it takes up, whatever goes wrong."""
        taken = [self._unrun.pop(0)]
        if self._unrun and _go_together(taken[0], self._unrun[0]):
            taken.append(self._unrun.pop(0))
        try:
            if time.monotonic() > self._release_at:
                release_freed_memory()
                self._release_at = time.monotonic() + RELEASE_EVERY_S
            self.backbone.select(taken[0].variant)
            if len(taken) == 2:
                self._run_pair(*sorted(taken, key=lambda started: started.rows))
            for started in taken:  # A pass that is alone, or one whose helper thread died.
                if not started.sums.done():
                    self._run(started, self.threads)
        except Exception as error:
            for started in taken:
                fail(started.sums, error)

    def _run_pair(self, smaller: Started, larger: Started) -> None:
        """The helper thread ends with its pass, for the reason that `in_passing_thread` gives."""
        helper_threads = self.threads // 2

        def take_freed_cores(*_: object) -> None:
            if smaller.sums.done():
                use_threads(self.threads)

        helper = threading.Thread(target=self._run, args=(smaller, helper_threads), name="turnout-helper", daemon=True)
        with ExitStack() as undo:
            undo.enter_context(threads_restored_to(self.threads))
            for layer in self.backbone.layers:
                undo.enter_context(layer.register_forward_pre_hook(take_freed_cores))
            helper.start()
            undo.callback(helper.join)
            self._run(larger, self.threads - helper_threads)

    @torch.inference_mode()
    def _run(self, started: Started, threads: int) -> None:
        use_threads(threads)
        settle(started.sums, lambda: checked_read(self.backbone.hidden(started.batch, self.pools), started.batch))


def _go_together(first: Started, second: Started) -> bool:
    """The first one's answers wait for both, so the second may not be much larger."""
    fits = min(first.rows, second.rows) >= LEAST_PAIRED_ROWS and second.rows <= 2 * first.rows
    return fits and first.variant == second.variant
