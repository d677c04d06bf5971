"""Work that goes on after a caller has its reply: the local answer in shadow mode, and audits in fallback mode."""

import asyncio
from collections.abc import Coroutine
from typing import Any

MAX_TASKS = 1024
MAX_HELD_BYTES = 256 << 20
MAX_CLOSE_WAIT_S = 3.0


class BackgroundWork:
    """Each task keeps its request in memory, so callers ask `has_room` before they start one."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._held_bytes = 0

    def has_room(self) -> bool:
        return len(self._tasks) < MAX_TASKS and self._held_bytes <= MAX_HELD_BYTES

    def start(self, work: Coroutine[Any, Any, None], held_bytes: int) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            self._held_bytes -= held_bytes

        task = asyncio.create_task(work)
        self._tasks.add(task)
        self._held_bytes += held_bytes
        task.add_done_callback(finish)

    async def close(self) -> None:
        """Every request is recorded already, so work that is cut off here loses only a comparison of two answers."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=MAX_CLOSE_WAIT_S)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
