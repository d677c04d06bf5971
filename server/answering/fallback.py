"""Fallback mode: the local model answers what it accepts, and the other questions are *deferred* to the upstream.

A share of the accepted questions goes upstream as well. These *audits* show how often the two agree.
"""

import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic_core import to_json

from turnout.heads.calibration.calibrator import Reason
from turnout.heads.errors import TurnoutError
from turnout.heads.questions.base import Answer
from turnout.server.answering.upstream_mode import UpstreamMode
from turnout.server.errors import UpstreamFailed
from turnout.server.exchange import Exchange, Reply
from turnout.server.upstream.answers import UpstreamAnswers, as_deferred, relay_unread

OUT_OF_SERVICE = {402, 408, 429}  # No credit, a timeout and a rate limit. No change to the request would help.


@dataclass(frozen=True)
class Routing:
    """Which of a request's questions go upstream. All three are empty for a request that this server cannot read."""

    chances: dict[str, float]  # By question, the chance that it had of being sent.
    deferred: dict[str, str]  # By question, the `x_reason` for which it is.
    sent: list[str]  # The deferred and the audited, in the request's order.


class FallbackMode(UpstreamMode):
    async def answer(self, exchange: Exchange) -> Reply:
        names = await self.local.try_to_read(exchange)
        has_decided = bool(names) and await self.local.try_to_decide(exchange)
        routing = self._route(exchange, names, has_decided)
        if names and not routing.deferred:
            return self._answer_locally(exchange, routing)
        return await self._answer_with_upstream(exchange, names, routing)

    def _route(self, exchange: Exchange, names: list[str], has_decided: bool) -> Routing:
        local_answers = exchange.decision.answers if exchange.decision else {}
        deferred = {
            name: _reason_to_defer(local_answers.get(name), has_decided)
            for name in names
            if not local_answers.get(name, {}).get("x_accept")
        }
        # An audit travels with the deferred questions if there are any, and otherwise in the background.
        can_audit = deferred or self.background.has_room()
        audit_share = self.upstream.options.audit_share if can_audit else 0.0
        # Each accepted question is audited by a draw of its own, whether or not another one is deferred.
        chances = {name: 1.0 if name in deferred else audit_share for name in names}
        sent = [name for name in names if random.random() < chances[name]]
        return Routing(chances, deferred, sent)

    def _answer_locally(self, exchange: Exchange, routing: Routing) -> Reply:
        if self.recorder:
            self.recorder.add(exchange, routing.chances)
        if routing.sent:  # An audit neither delays the caller nor fails it.
            self.background.start(self._audit(exchange, routing.sent), exchange.unpacked_bytes)
        else:
            self.local.count(exchange, self.upstream.options.audit_share)
        return self.local.reply(exchange, {"x_source": "local"})

    async def _audit(self, exchange: Exchange, names: list[str]) -> None:
        with suppress(TurnoutError):  # `Upstream` has logged and counted the failure.
            reply = await self.upstream.post(exchange, names)
            if reply.status == 200:
                self.upstream.take_answers(exchange, reply, asked=names, needed=names)
        self.local.count(exchange, self.upstream.options.audit_share)
        if self.recorder and exchange.opinions:
            self.recorder.add_late_answers(exchange)

    async def _answer_with_upstream(self, exchange: Exchange, names: list[str], routing: Routing) -> Reply:
        exchange.source = "mixed" if len(routing.deferred) < len(names) else "upstream"
        sends_whole_request = len(routing.sent) == len(names)
        try:
            reply = await self.upstream.post(exchange, None if sends_whole_request else routing.sent)
            if reply.status == 200 and names:
                theirs = self.upstream.take_answers(exchange, reply, asked=routing.sent, needed=routing.deferred)
                with self.upstream.malformed_as_failure(exchange):
                    reply = self._merged_reply(exchange, theirs, routing.deferred)
            elif reply.status == 200:
                with self.upstream.malformed_as_failure(exchange):
                    reply = relay_unread(reply)
            elif reply.status in OUT_OF_SERVICE and self._can_stand_in(exchange, names):
                reply = self._stand_in(exchange, routing.deferred)
        except UpstreamFailed:
            if not self._can_stand_in(exchange, names):
                raise
            reply = self._stand_in(exchange, routing.deferred)
        finally:
            self.local.count(exchange, self.upstream.options.audit_share)
            if self.recorder:
                written = self.recorder.add(exchange, routing.chances)
        if self.recorder:
            await self.recorder.wait_briefly_for(written)
        return reply

    def _can_stand_in(self, exchange: Exchange, names: list[str]) -> bool:
        has_every_answer = exchange.decision is not None and len(exchange.decision.answers) == len(names)
        return self.upstream.options.answer_when_down and has_every_answer

    def _stand_in(self, exchange: Exchange, deferred: Mapping[str, str]) -> Reply:
        """Our own answers in place of a failed upstream's. The deferred ones are marked, even with no calibration."""
        assert exchange.decision
        answers = dict(exchange.decision.answers)
        for name, reason in deferred.items():
            answers[name] = answers[name] | {"x_accept": False, "x_reason": reason, "x_upstream_failed": True}
        exchange.decision = replace(exchange.decision, answers=answers)
        return self.local.reply(exchange, {"x_source": "local"})

    def _merged_reply(self, exchange: Exchange, theirs: UpstreamAnswers, deferred: Mapping[str, str]) -> Reply:
        """The upstream's envelope is kept, since its usage is what was paid for."""
        call, ours = exchange.parse(), exchange.decision
        answers = {}
        for name in call.request.questions:
            if ours and name not in deferred:
                answers[name] = call.to_wire(name, ours.answers[name]) | {"x_source": "local"}
            else:
                answers[name] = as_deferred(theirs.answers[name], deferred[name])
        envelope = theirs.envelope
        if ours and len(deferred) < len(answers):
            envelope |= {"model": self.local.name_in_reply(call, ours), "x_upstream_model": exchange.upstream_model}
        return Reply(to_json(call.with_answers(envelope, answers)))


def _reason_to_defer(local_answer: Answer | None, has_decided: bool) -> str:
    if local_answer is None:
        return Reason.UNKNOWN_QUESTION if has_decided else Reason.NO_LOCAL_ANSWER
    return local_answer.get("x_reason", Reason.NOT_CALIBRATED)
