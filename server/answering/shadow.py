"""Shadow mode: the caller gets the upstream's reply, and the local model answers too, only to be compared with it."""

import asyncio
from contextlib import suppress

from turnout.server.answering.upstream_mode import UpstreamMode
from turnout.server.errors import UpstreamFailed
from turnout.server.exchange import Exchange, Reply


class ShadowMode(UpstreamMode):
    async def answer(self, exchange: Exchange) -> Reply:
        """The request is recorded when the upstream has answered. The local answer may take far longer."""
        upstream_finished = asyncio.Event()
        names = await self.local.try_to_read(exchange)
        if names and self.background.has_room():
            self.background.start(self._answer_locally(exchange, upstream_finished), exchange.unpacked_bytes)
        elif names:
            self.metrics.count_local_failure("overloaded_error")
        exchange.source = "upstream"
        try:
            reply = await self.upstream.post(exchange)
            if reply.status == 200 and names:
                with suppress(UpstreamFailed):  # The caller gets a malformed reply as it is, but it gives no label.
                    self.upstream.take_answers(exchange, reply, asked=names, needed=names)
        finally:
            if self.recorder:
                written = self.recorder.add(exchange, chances=dict.fromkeys(names, 1.0))
            upstream_finished.set()
        if self.recorder:
            await self.recorder.wait_briefly_for(written)
        return reply

    async def _answer_locally(self, exchange: Exchange, upstream_finished: asyncio.Event) -> None:
        await self.local.try_to_decide(exchange, in_background=True)
        await upstream_finished.wait()
        self.local.count(exchange)
        if self.recorder and exchange.decision:
            self.recorder.add_late_answers(exchange)
