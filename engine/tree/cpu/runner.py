"""Running passes on a CPU. Under a backlog two run side by side, each on half of the cores.

That is quicker than one after the other: cores that share a pass wait for each other after every operation, and for
Python between operations.
"""

import threading
import time
from collections import deque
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
class QueuedPass:
    """A pass that the engine has handed over. Once it has run, `result` holds its `checked_read`, or its error."""

    variant: Variant
    batch: Pass
    result: Future[Tensor] = field(default_factory=Future)

    @property
    def rows(self) -> int:
        return len(self.batch.tokens)


class CpuRunner:
    """`start` only queues a pass. It runs once the engine waits for it, and by then the next is queued, if any is."""

    description = "portable kernels"

    def __init__(self, backbone: Backbone, pools: Pools) -> None:
        self.backbone = backbone
        self.pools = pools
        self.threads = torch.get_num_threads()  # Of the thread that loads. The engine's own may inherit any count.
        self.overlaps = self.threads > 1  # Each of a pair needs a thread.
        self._queue: deque[QueuedPass] = deque()
        self._next_release_s = 0.0

    def start(self, variant: Variant, batch: Pass) -> Callable[[], Tensor]:
        queued = QueuedPass(variant, batch)
        self._queue.append(queued)
        return partial(self._wait, queued)

    def _wait(self, queued: QueuedPass) -> Tensor:
        if not queued.result.done():  # It is done already if it ran beside the one before it.
            self._run_next()
        return queued.result.result()

    def _run_next(self) -> None:
        """Runs the first pass in the queue, or the first two. Each gets a result or an error, whatever goes wrong."""
        first = self._queue.popleft()
        taken = [first]
        if self._queue and _go_together(first, self._queue[0]):
            taken.append(self._queue.popleft())
        try:
            self._release_memory_if_due()
            self.backbone.select(first.variant)
            if len(taken) == 2:
                smaller, larger = sorted(taken, key=lambda queued: queued.rows)
                self._run_pair(smaller, larger)
            for queued in taken:
                if not queued.result.done():  # It is alone, or its helper thread died.
                    self._run(queued, self.threads)
        except Exception as error:
            for queued in taken:
                fail(queued.result, error)

    def _release_memory_if_due(self) -> None:
        if time.monotonic() > self._next_release_s:
            release_freed_memory()
            self._next_release_s = time.monotonic() + RELEASE_EVERY_S

    def _run_pair(self, smaller: QueuedPass, larger: QueuedPass) -> None:
        """The smaller runs on a helper thread. When it ends, the larger takes all the cores from its next layer on.

        The helper is a new thread each time, for the reason that `in_passing_thread` gives.
        """
        helper_threads = self.threads // 2

        def take_freed_cores(*_: object) -> None:
            if smaller.result.done():
                use_threads(self.threads)

        helper = threading.Thread(target=self._run, args=(smaller, helper_threads), name="turnout-helper", daemon=True)
        with threads_restored_to(self.threads), ExitStack() as undo:
            for layer in self.backbone.layers:
                undo.enter_context(layer.register_forward_pre_hook(take_freed_cores))
            helper.start()
            undo.callback(helper.join)
            self._run(larger, self.threads - helper_threads)

    @torch.inference_mode()
    def _run(self, queued: QueuedPass, threads: int) -> None:
        use_threads(threads)
        settle(queued.result, lambda: checked_read(self.backbone.hidden(queued.batch, self.pools), queued.batch))


def _go_together(first: QueuedPass, second: QueuedPass) -> bool:
    """The first one's answers wait for both, so the second may not be much larger."""
    return (
        first.variant == second.variant
        and min(first.rows, second.rows) >= LEAST_PAIRED_ROWS
        and second.rows <= 2 * first.rows
        and bool(first.batch.view_parts) == bool(second.batch.view_parts)  # A vision tower's work shows in no rows.
    )
