"""Who answers a request: we alone, the upstream with us in its shadow, or we with the upstream to fall back on."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from pydantic_core import to_json

from turnout.engine import Decider
from turnout.heads.answers import Decision
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import MalformedAnswer
from turnout.server.dialects.call import Call, Json
from turnout.server.errors import UpstreamFailed, classify
from turnout.server.exchange import Exchange, Reply
from turnout.server.metrics import Metrics
from turnout.server.options import ServerOptions
from turnout.server.recording.recorder import Recorder
from turnout.server.upstream.answers import UpstreamAnswers, read_answers, relay_unread, well_formed
from turnout.server.upstream.client import Upstream

log = logging.getLogger(__name__)

# Up to this size, parsing and tokenising take a few milliseconds. Anything larger must not stall the event loop.
INLINE_BYTES = 64 << 10
MAX_BACKGROUND, MAX_BACKGROUND_BYTES = 1024, 256 << 20
MAX_WRITE_WAIT_S = 1.0  # For which a reply from the upstream waits to be recorded.
MAX_CLOSE_WAIT_S = 3.0  # For which closing waits for work in the background.

T = TypeVar("T")
Submit = Callable[[], Future[Decision] | None]


class Service:
    """All of its methods run on one event loop."""

    def __init__(self, decider: Decider, options: ServerOptions) -> None:
        self.decider, self.options = decider, options
        self.metrics = Metrics(decider)
        path = options.record
        self.recorder = Recorder(path, options.record_gib, self.metrics.count_record) if path else None
        self.upstream = Upstream(options, self.metrics.count_upstream_failure) if options.upstream else None
        self._background: set[asyncio.Task[None]] = set()  # What goes on after a caller has its reply.
        self._background_bytes = 0
        self._overdue_write: Future[None] | None = None
        # Shadow answers are tokenised apart, so that their backlog never stands ahead of a caller's own work.
        self._shadow_thread = ThreadPoolExecutor(1, "turnout-shadow")

    async def answer(self, exchange: Exchange) -> Reply:
        if self.upstream is None:
            return await self._answer_alone(exchange)
        if self.options.upstream_mode == "shadow":
            return await self._shadow(exchange, self.upstream)
        return await self._fall_back(exchange, self.upstream)

    async def close(self) -> None:
        """Every request is recorded already, so work that is cut off here loses only a comparison."""
        if self._background:
            await asyncio.wait(self._background, timeout=MAX_CLOSE_WAIT_S)
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        self._shadow_thread.shutdown(wait=False)
        if self.upstream:
            await self.upstream.close()
        if self.recorder:
            await asyncio.to_thread(self.recorder.close)

    async def _answer_alone(self, exchange: Exchange) -> Reply:
        def submit() -> Future[Decision]:
            call = exchange.parse()
            return self.decider.submit(call.request, self._local_model(call.model))

        exchange.decision = await asyncio.wrap_future(await _without_stalling(exchange, submit))
        self.metrics.count_answers(exchange)
        self._record(exchange, chances={})
        return self._local_reply(exchange)

    async def _shadow(self, exchange: Exchange, upstream: Upstream) -> Reply:
        """The request is recorded when the upstream has answered. Our own answer may take far longer."""
        loop, recorded = asyncio.get_running_loop(), asyncio.Event()

        async def answer_too() -> None:
            await self._try_to_decide(exchange, partial(loop.run_in_executor, self._shadow_thread))
            await recorded.wait()
            self.metrics.count_answers(exchange)
            if self.recorder and exchange.decision:
                self.recorder.add_late_answers(exchange)

        names = await self._try_to_read(exchange)
        if names and self._background_has_room():
            self._start_in_background(exchange, answer_too())
        elif names:
            self.metrics.count_local_failure("overloaded_error")
        exchange.source = "upstream"
        try:
            reply = await upstream.post(exchange)
            if reply.status == 200 and names:
                with suppress(UpstreamFailed):  # The caller gets the reply as it is, but it gives no label.
                    _take_answers(exchange, upstream, reply, names, needed=names)
        finally:
            written = self._record(exchange, chances=dict.fromkeys(names, 1.0))
            recorded.set()
        await self._wait_for_disk(written)
        return reply

    async def _fall_back(self, exchange: Exchange, upstream: Upstream) -> Reply:
        names = await self._try_to_read(exchange)
        if names:
            await self._try_to_decide(exchange, partial(_without_stalling, exchange))
        ours = exchange.decision.answers if exchange.decision else {}
        deferred = {name for name in names if not ours.get(name, {}).get("x_accept")}
        # Each accepted question is audited by a draw of its own, whether or not another one is deferred.
        audit_share = self.options.audit_share if deferred or self._background_has_room() else 0.0
        chances = {name: 1.0 if name in deferred else audit_share for name in names}
        sent = [name for name in names if random.random() < chances[name]]
        only = sent if len(sent) < len(names) else None

        if names and not deferred:
            self._record(exchange, chances)
            if sent:  # An audit neither delays the caller nor fails it.
                self._start_in_background(exchange, self._audit(exchange, upstream, sent))
            else:
                self.metrics.count_answers(exchange)
            return self._local_reply(exchange, {"x_source": "local"})

        exchange.source = "mixed" if len(deferred) < len(names) else "upstream"
        try:
            reply = await upstream.post(exchange, only)
            if reply.status == 200 and names:
                theirs = _take_answers(exchange, upstream, reply, sent, needed=deferred)
                with _malformed_as_failure(exchange, upstream):
                    reply = self._merged_reply(exchange, theirs, deferred)
            elif reply.status == 200:
                with _malformed_as_failure(exchange, upstream):
                    reply = relay_unread(reply)
        finally:
            self.metrics.count_answers(exchange)
            written = self._record(exchange, chances)
        await self._wait_for_disk(written)
        return reply

    async def _audit(self, exchange: Exchange, upstream: Upstream, names: list[str]) -> None:
        with suppress(TurnoutError):  # The upstream's failures are logged where they are found.
            reply = await upstream.post(exchange, names)
            if reply.status == 200:
                _take_answers(exchange, upstream, reply, names, needed=names)
        self.metrics.count_answers(exchange)
        if self.recorder and exchange.opinions:
            self.recorder.add_late_answers(exchange)

    def _local_reply(self, exchange: Exchange, extra: Json | None = None) -> Reply:
        call, decision = exchange.parse(), exchange.decision
        assert decision
        exchange.source = "local"
        envelope = call.envelope(self._model_name(exchange, decision.model), decision.input_tokens, exchange.id)
        answers = {name: call.to_wire(name, answer) | (extra or {}) for name, answer in decision.answers.items()}
        return Reply(to_json(call.with_answers(envelope, answers)))

    def _merged_reply(self, exchange: Exchange, theirs: UpstreamAnswers, deferred: Collection[str]) -> Reply:
        """The upstream's envelope is kept, since its usage is what was paid for."""
        call, ours = exchange.parse(), exchange.decision
        envelope, answers = theirs.envelope, {}
        for name in call.request.questions:
            if ours and name not in deferred:
                answers[name] = call.to_wire(name, ours.answers[name]) | {"x_source": "local"}
            else:
                answers[name] = theirs.answers[name] | {"x_source": "upstream"}
        if ours and len(deferred) < len(answers):
            envelope |= {"model": self._model_name(exchange, ours.model), "x_upstream_model": exchange.upstream_model}
        return Reply(to_json(call.with_answers(envelope, answers)))

    def _model_name(self, exchange: Exchange, real: str) -> str:
        return exchange.parse().model if self.options.echo_model else real

    def _local_model(self, asked_for: str) -> str | None:
        return None if asked_for == self.options.upstream_model else asked_for

    async def _try_to_read(self, exchange: Exchange) -> list[str]:
        """The names of the request's questions. There are none if only the upstream may be able to read it."""
        with self._left_to_upstream(exchange):
            await _without_stalling(exchange, exchange.parse)
        return list(exchange.call.request.questions) if exchange.call else []

    async def _try_to_decide(
        self, exchange: Exchange, run: Callable[[Submit], Awaitable[Future[Decision] | None]]
    ) -> None:
        """`run` settles which thread tokenises the request."""
        call = exchange.parse()

        with self._left_to_upstream(exchange):
            if pending := await run(partial(self._submit_known_questions, call)):
                exchange.decision = await asyncio.wrap_future(pending)
            if not exchange.decision or len(exchange.decision.answers) < len(call.request.questions):
                self.metrics.count_local_failure("unknown_question")

    def _submit_known_questions(self, call: Call) -> Future[Decision] | None:
        """Questions that the decider never learned are left to the upstream. None if that is all of them."""
        request, model = call.request, self._local_model(call.model)
        served = self.decider.served.get(model or "", self.decider.default)
        if unknown := set(served.unknown_questions(request.model_copy(update={"state": ""}))):
            known = {name: question for name, question in request.questions.items() if name not in unknown}
            request = request.model_copy(update={"questions": known})
        return self.decider.submit(request, model) if request.questions else None

    @contextmanager
    def _left_to_upstream(self, exchange: Exchange) -> Iterator[None]:
        """With an upstream, no local failure reaches the caller."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, TurnoutError):
                log.exception("request=%s failed locally", exchange.id)
            self.metrics.count_local_failure(classify(error)[1])

    def _background_has_room(self) -> bool:
        return len(self._background) < MAX_BACKGROUND and self._background_bytes <= MAX_BACKGROUND_BYTES

    def _start_in_background(self, exchange: Exchange, work: Coroutine[Any, Any, None]) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            self._background.remove(task)
            self._background_bytes -= exchange.unpacked_bytes

        task = asyncio.create_task(work)
        self._background.add(task)
        self._background_bytes += exchange.unpacked_bytes
        task.add_done_callback(finish)

    def _record(self, exchange: Exchange, chances: Mapping[str, float]) -> Future[None] | None:
        return self.recorder.add(exchange, chances) if self.recorder else None

    async def _wait_for_disk(self, written: Future[None] | None) -> None:
        """So that no kill loses an answer that was paid for. While the disk is stalled, replies do not wait for it."""
        if written is None or (self._overdue_write and not self._overdue_write.done()):
            return
        await asyncio.wait([asyncio.wrap_future(written)], timeout=MAX_WRITE_WAIT_S)
        if not written.done():
            self._overdue_write = written


async def _without_stalling(exchange: Exchange, work: Callable[[], T]) -> T:
    """Do work that grows with the request: at once for a small one, and on a thread for any other."""
    is_small = len(exchange.raw) <= INLINE_BYTES and "content-encoding" not in exchange.headers
    return work() if is_small else await asyncio.to_thread(work)


def _take_answers(
    exchange: Exchange, upstream: Upstream, reply: Reply, sent: Collection[str], needed: Collection[str]
) -> UpstreamAnswers:
    """Note the upstream's opinions in `exchange`. A reply with any malformed answer gives none.

    It fails only for a fault in a `needed` answer, so that an audit cannot fail the request that it rides on.
    """
    with _malformed_as_failure(exchange, upstream):
        theirs = read_answers(exchange.parse(), reply, sent)
        exchange.upstream_model, exchange.upstream_id = theirs.field("model"), theirs.field("id")
        for name, fault in theirs.faults.items():
            if name in needed:
                raise fault
    if theirs.faults:
        upstream.report(exchange, "malformed", _malformed(next(iter(theirs.faults.values()))))
    else:
        exchange.opinions = theirs.opinions
    return theirs


@contextmanager
def _malformed_as_failure(exchange: Exchange, upstream: Upstream) -> Iterator[None]:
    try:
        with well_formed():
            yield
    except MalformedAnswer as fault:
        upstream.report(exchange, "malformed", _malformed(fault))
        raise UpstreamFailed(f"The upstream {_malformed(fault)}. Retry.") from None


def _malformed(fault: MalformedAnswer) -> str:
    return f"sent a malformed reply: {fault}"
