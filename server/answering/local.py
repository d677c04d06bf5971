"""Asking this server's own model, without stalling the event loop."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from pydantic_core import to_json

from turnout.engine import Decider
from turnout.engine.loading import Served
from turnout.heads.answers import Decision
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Request
from turnout.server.answering.images import ImageDecoder
from turnout.server.answering.recent import RecentDecisions
from turnout.server.dialects.call import ApiCall, Json
from turnout.server.errors import classify
from turnout.server.exchange import Exchange, Reply
from turnout.server.metrics import Metrics
from turnout.server.options import ServerOptions
from turnout.server.profiles import Profile, ProfiledDecider
from turnout.server.watching.watch import Watch

log = logging.getLogger(__name__)

# Up to this size, parsing and tokenising take a few milliseconds. Anything larger must not stall the event loop.
INLINE_BYTES = 64 << 10

T = TypeVar("T")


class LocalModel:
    """Its answers go into `exchange.decision`.

    The `try_to_` methods are for a server with an upstream: they count a failure instead of raising it, since the
    upstream can still answer.
    """

    def __init__(self, decider: Decider, options: ServerOptions, metrics: Metrics, watch: Watch) -> None:
        self._decider = decider
        self._options = options
        self._metrics = metrics
        self._watch = watch
        self._recent = RecentDecisions(decider, metrics.count_repeated_answers)
        self._profiled: WeakKeyDictionary[Served, ProfiledDecider] = WeakKeyDictionary()
        # Background requests are tokenised apart, so that their backlog never stands ahead of a caller's own work.
        self._background_thread = ThreadPoolExecutor(1, "turnout-shadow")
        self._images = ImageDecoder()

    async def decide(self, exchange: Exchange) -> None:
        def submit() -> Future[Decision]:
            return self._submit(exchange, exchange.parse().request)

        await self._take_decision(exchange, await _without_stalling(exchange, submit))

    async def try_to_read(self, exchange: Exchange) -> list[str]:
        """The names of the request's questions, or none if this server cannot read it."""
        with self._failures_counted(exchange):
            call = await _without_stalling(exchange, exchange.parse)
            exchange.decider = self._profile(self._served_for(call))
        return list(exchange.call.request.questions) if exchange.call else []

    async def try_to_decide(self, exchange: Exchange, *, in_background: bool = False) -> bool:
        """Answer those of the questions that the decider knows. The request must have been read. False if it failed."""
        call = exchange.parse()
        submit = partial(self._submit_known_questions, exchange)
        with self._failures_counted(exchange):
            if in_background:
                pending = await asyncio.get_running_loop().run_in_executor(self._background_thread, submit)
            else:
                pending = await _without_stalling(exchange, submit)
            if pending:
                await self._take_decision(exchange, pending)
            if not exchange.decision or len(exchange.decision.answers) < len(call.request.questions):
                self._metrics.count_local_failure("unknown_question")
            return True
        return False

    def reply(self, exchange: Exchange, added_to_answers: Json | None = None) -> Reply:
        """The reply to a request whose every question was answered here."""
        call, decision = exchange.parse(), exchange.decision
        assert decision
        exchange.source = "local"
        envelope = call.envelope(self.name_in_reply(call, decision), decision.input_tokens, exchange.id)
        added = added_to_answers or {}
        answers = {name: call.to_wire(name, answer) | added for name, answer in decision.answers.items()}
        return Reply(to_json(call.with_answers(envelope, answers)))

    def name_in_reply(self, call: ApiCall, decision: Decision) -> str:
        return call.model if self._options.echo_model else decision.model

    def count(self, exchange: Exchange, audit_share: float = 1.0) -> None:
        """Once a request has all its answers. `audit_share` is an accepted one's chance of an audit."""
        self._metrics.count_answers(exchange)
        self._watch.observe(exchange, audit_share)

    def served_profiles(self) -> list[Profile]:
        """The default decider's is the first."""
        return [self._profile(served).profile for served in self._decider.served.values()]

    def close(self) -> None:
        self._background_thread.shutdown(wait=False)
        self._images.close()

    async def _take_decision(self, exchange: Exchange, pending: Future[Decision]) -> None:
        exchange.decision = pending.result() if pending.done() else await asyncio.wrap_future(pending)
        self._watch.hold_back_suspended(exchange)

    def _served_for(self, call: ApiCall) -> Served:
        return self._decider.served.get(self._model_to_ask(call) or "", self._decider.default)

    def _profile(self, served: Served) -> ProfiledDecider:
        if served not in self._profiled:
            checkpoint = served.checkpoint
            source = checkpoint.digest if checkpoint.manifest else str(checkpoint.source.path.resolve())
            self._profiled[served] = ProfiledDecider.of(served.name, served.description, source, served.calibrator)
        return self._profiled[served]

    def _model_to_ask(self, call: ApiCall) -> str | None:
        """None means the default decider, which stands in for the upstream's model."""
        return None if call.model == self._options.upstream_model else call.model

    def _submit_known_questions(self, exchange: Exchange) -> Future[Decision] | None:
        """Questions that the decider never learned are left to the upstream. None if that is all of them."""
        call = exchange.parse()
        request, served = call.request, self._served_for(call)
        if unknown := set(served.unknown_questions(request.model_copy(update={"state": ""}))):
            known = {name: question for name, question in request.questions.items() if name not in unknown}
            request = request.model_copy(update={"questions": known})
        return self._submit(exchange, request) if request.questions else None

    def _submit(self, exchange: Exchange, request: Request) -> Future[Decision]:
        """A model that cannot see refuses images without their being decoded."""
        call = exchange.parse()

        def ask(ready: Request) -> Future[Decision]:
            # There may have been a reload since the request was read, or while its images waited to be decoded.
            exchange.decider = self._profile(self._served_for(call))
            return self._recent.submit(ready, self._model_to_ask(call))

        if request.has_images and self._served_for(call).format.reads_images:
            return self._images.submit(request, ask)
        return ask(request)

    @contextmanager
    def _failures_counted(self, exchange: Exchange) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, TurnoutError):
                log.exception("request=%s failed locally", exchange.id)
            self._metrics.count_local_failure(classify(error).kind)


async def _without_stalling(exchange: Exchange, work: Callable[[], T]) -> T:
    """Do work that grows with the request: at once for a small one, and on a thread for any other."""
    is_small = len(exchange.raw) <= INLINE_BYTES and "content-encoding" not in exchange.headers
    return work() if is_small else await asyncio.to_thread(work)
