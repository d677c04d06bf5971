"""Puts together the parts that answer requests, as the options ask, and closes them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from turnout.engine import Decider
from turnout.server.answering.background import BackgroundWork
from turnout.server.answering.local import LocalModel
from turnout.server.exchange import Exchange, Reply
from turnout.server.metrics import Metrics
from turnout.server.options import ServerOptions
from turnout.server.recording.recorder import Recorder
from turnout.server.watching.gauges import DriftGauges
from turnout.server.watching.watch import Watch

if TYPE_CHECKING:
    from turnout.server.answering.upstream_mode import UpstreamMode


class Service:
    """All of its methods run on one event loop."""

    def __init__(self, decider: Decider, options: ServerOptions) -> None:
        self.decider = decider
        self.options = options
        self.metrics = Metrics(decider)
        self.recorder: Recorder | None = None
        if options.record:
            self.recorder = Recorder(options.record, options.record_gib, self.metrics.count_record)
        self.watch = Watch(options.record)
        self.local = LocalModel(decider, options, self.metrics, self.watch)
        self.metrics.registry.register(DriftGauges(self.watch, self.local.served_profiles))
        self.console_thread = ThreadPoolExecutor(1, "turnout-console")  # One, however many consoles are open.
        self._background = BackgroundWork()
        self._upstream_mode = self._start_upstream_mode() if options.upstream else None

    async def answer(self, exchange: Exchange) -> Reply:
        if self._upstream_mode:
            return await self._upstream_mode.answer(exchange)
        await self.local.decide(exchange)
        self.local.count(exchange)
        if self.recorder:
            self.recorder.add(exchange, chances={})
        return self.local.reply(exchange)

    async def close(self) -> None:
        await self._background.close()
        self.local.close()
        if self._upstream_mode:
            await self._upstream_mode.upstream.close()
        self.console_thread.shutdown(wait=False, cancel_futures=True)
        await asyncio.to_thread(self.watch.close)
        if self.recorder:
            await asyncio.to_thread(self.recorder.close)

    def _start_upstream_mode(self) -> "UpstreamMode":
        # These bring in aiohttp, for which a server with no upstream need not wait.
        from turnout.server.answering.fallback import FallbackMode
        from turnout.server.answering.shadow import ShadowMode
        from turnout.server.upstream.client import Upstream

        upstream = Upstream(self.options, self.metrics.count_upstream_failure)
        mode = ShadowMode if self.options.upstream_mode == "shadow" else FallbackMode
        return mode(self.local, upstream, self._background, self.metrics, self.recorder)
