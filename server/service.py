"""Who answers a request: we alone, the upstream with us in its shadow, or we with the upstream to fall back on."""

import asyncio
import logging
import random
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from turnout.engine import Decider
from turnout.heads.answers import Decision
from turnout.heads.errors import TurnoutError
from turnout.server.dialects.call import Json
from turnout.server.errors import UpstreamFailed, classify
from turnout.server.exchange import Exchange, Reply, is_ours
from turnout.server.metrics import Metrics
from turnout.server.options import ServerOptions
from turnout.server.recorder import Recorder
from turnout.server.upstream import Upstream, read_reply, well_formed

log = logging.getLogger(__name__)

# Up to this size, parsing and tokenising take a few milliseconds. Anything larger must not stall the event loop.
INLINE_BYTES = 64 << 10
MAX_BACKGROUND, MAX_BACKGROUND_BYTES = 1024, 256 << 20
CALLERS_FAULT = (400, 413, 415, 422)


class Service:
    """All of its methods run on one event loop."""

    def __init__(self, decider: Decider, options: ServerOptions) -> None:
        self.decider, self.options = decider, options
        self.metrics = Metrics(decider)
        path = options.record
        self.recorder = Recorder(path, options.record_gib, self.metrics.count_record) if path else None
        self.upstream = Upstream(options) if options.upstream else None
        self.background: dict[Exchange, asyncio.Task[None]] = {}  # What goes on after a caller has its reply.
        self._background_bytes = 0

    async def answer(self, exchange: Exchange) -> Reply:
        if self.upstream is None:
            await self._decide(exchange, inline=True)
            self._note(exchange)
            return self._local_reply(exchange)
        if self.options.upstream_mode == "shadow":
            return await self._shadow(exchange, self.upstream)
        return await self._fall_back(exchange, self.upstream)

    async def noted(self, request_id: str) -> None:
        """Wait until that request has gone to the recorder. An upstream's id may belong to any that is unfinished."""
        ours = [task for exchange, task in self.background.items() if exchange.id == request_id]
        if waiting := ours or ([] if is_ours(request_id) else list(self.background.values())):
            await asyncio.wait(waiting)

    async def close(self) -> None:
        await asyncio.gather(*self.background.values(), return_exceptions=True)
        if self.upstream:
            await self.upstream.close()
        if self.recorder:
            await asyncio.to_thread(self.recorder.close)

    async def _shadow(self, exchange: Exchange, upstream: Upstream) -> Reply:
        theirs = asyncio.ensure_future(upstream.post(exchange))

        async def compare() -> None:
            await self._try_to_decide(exchange, inline=False)
            await asyncio.wait([theirs])
            if exchange.call and not theirs.cancelled() and not theirs.exception() and theirs.result().status == 200:
                read_reply(exchange, theirs.result(), exchange.call.request.questions)

        self._in_background(exchange, compare())
        exchange.source = "upstream"
        return await theirs

    async def _fall_back(self, exchange: Exchange, upstream: Upstream) -> Reply:
        await self._try_to_decide(exchange, inline=True)
        ours = exchange.decision.answers if exchange.decision else {}
        accepted = {name for name, answer in ours.items() if answer.get("x_accept")}
        names = list(exchange.call.request.questions) if exchange.call else []
        sent = [name for name in names if name not in accepted or random.random() < self.options.audit_share]

        async def ask() -> tuple[Reply, Json, dict[str, Json]]:
            reply = await upstream.post(exchange, sent if len(sent) < len(names) else None)
            if reply.status != 200 and reply.status not in CALLERS_FAULT:
                raise UpstreamFailed(f"The upstream replied {reply.status}. Retry.", reply.headers)
            return reply, *(read_reply(exchange, reply, sent) if reply.status == 200 and names else ({}, {}))

        if ours and len(accepted) == len(ours):
            if sent:  # An audit neither delays the caller nor fails it.
                self._in_background(exchange, ask())
            else:
                self._note(exchange)
            return self._local_reply(exchange, {"x_source": "local"})
        exchange.source = "mixed" if accepted else "upstream"
        try:
            reply, envelope, answers = await ask()
        finally:
            self._note(exchange)
        if reply.status != 200:
            return reply
        with well_formed():
            return self._merged(exchange, envelope, answers, accepted) if names else _all_upstream(reply)

    def _local_reply(self, exchange: Exchange, extra: Json | None = None) -> Reply:
        call, decision = exchange.parse(), exchange.decision
        assert decision
        exchange.source = "local"
        envelope = call.envelope(self._model_name(exchange, decision.model), decision.input_tokens, exchange.id)
        answers = {name: call.to_wire(name, answer) | (extra or {}) for name, answer in decision.answers.items()}
        return Reply(to_json(call.with_answers(envelope, answers)))

    def _merged(self, exchange: Exchange, envelope: Json, theirs: dict[str, Json], accepted: set[str]) -> Reply:
        """The upstream's envelope is kept, since its usage is what was paid for."""
        call, answers = exchange.parse(), {name: answer | {"x_source": "upstream"} for name, answer in theirs.items()}
        if accepted and (decision := exchange.decision):
            answers |= {name: call.to_wire(name, decision.answers[name]) | {"x_source": "local"} for name in accepted}
            envelope |= {
                "model": self._model_name(exchange, decision.model),
                "x_upstream_model": exchange.upstream_model,
            }
        return Reply(to_json(call.with_answers(envelope, {name: answers[name] for name in call.request.questions})))

    def _model_name(self, exchange: Exchange, real: str) -> str:
        return exchange.parse().model if self.options.echo_model else real

    async def _decide(self, exchange: Exchange, inline: bool) -> None:
        def submit() -> Future[Decision]:
            call = exchange.parse()
            return self.decider.submit(call.request, None if call.model == self.options.upstream_model else call.model)

        inline = inline and len(exchange.raw) <= INLINE_BYTES and "content-encoding" not in exchange.headers
        exchange.decision = await asyncio.wrap_future(submit() if inline else await asyncio.to_thread(submit))

    async def _try_to_decide(self, exchange: Exchange, inline: bool) -> None:
        """With an upstream, no local failure reaches the caller."""
        try:
            await self._decide(exchange, inline)
        except Exception as error:
            if not isinstance(error, TurnoutError):
                log.exception("request=%s failed locally", exchange.id)
            self.metrics.count_local_failure(classify(error)[1])

    def _in_background(self, exchange: Exchange, work: Coroutine[Any, Any, object]) -> None:
        if len(self.background) >= MAX_BACKGROUND or self._background_bytes > MAX_BACKGROUND_BYTES:
            work.close()
            self.metrics.count_local_failure("overloaded_error")
            if self.recorder:
                self.recorder.count_lost("queue_full")
            return

        async def run() -> None:
            try:
                with suppress(TurnoutError):
                    await work
                self._note(exchange)
            finally:
                del self.background[exchange]
                self._background_bytes -= len(exchange.raw)

        self._background_bytes += len(exchange.raw)
        self.background[exchange] = asyncio.create_task(run())

    def _note(self, exchange: Exchange) -> None:
        self.metrics.count_answers(exchange)
        if self.recorder:
            self.recorder.add(exchange)


def _all_upstream(reply: Reply) -> Reply:
    """For a request that we could not even read, such as one with images."""
    envelope = from_json(reply.body)
    answers = envelope["answers"]
    for answer in answers.values() if isinstance(answers, dict) else answers:
        answer["x_source"] = "upstream"
    return Reply(to_json(envelope))
