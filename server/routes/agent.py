"""`POST /v1/agent/step`. A step is rewritten as a request to `/v1/systemone`, and goes on as one.

So the model, an upstream and the recording see only the state that was built, and never the agent's raw messages.
"""

import asyncio
from weakref import WeakKeyDictionary

from fastapi import FastAPI
from pydantic_core import to_json

from turnout.engine.loading import Served
from turnout.heads.urls import AGENT_STEP_ROUTE, TYPESAFE_ROUTE
from turnout.server.answering.service import Service
from turnout.server.dialects.agent import AgentStepCall
from turnout.server.dialects.remarks import Remark
from turnout.server.exchange import Exchange
from turnout.server.intake import body
from turnout.server.listening.capacity import Intake, Upload
from turnout.server.routes.decisions import add_decision_route
from turnout.training.agent.requests import StepRequests
from turnout.training.agent.step import StepBody, read_step

# Building a state takes longer than tokenising as much text. Up to this size it takes about a millisecond.
INLINE_BYTES = 16 << 10
SETTINGS_ASSUMED = Remark(
    "model",
    "This decider kept no settings for its states, so they are built as Turnout 0.3.0 did by default. To store "
    "them, calibrate it on cases from `turnout import`.",
)


def add_routes(app: FastAPI, service: Service, intake: Intake) -> None:
    add_decision_route(app, service, intake, AGENT_STEP_ROUTE, AgentStepCall, StepReader(service, intake).read)


class StepReader:
    def __init__(self, service: Service, intake: Intake) -> None:
        self._decider = service.decider
        self._has_upstream = bool(service.options.upstream)
        self._large_body_thread = intake.large_body_thread
        self._requests: WeakKeyDictionary[Served, StepRequests] = WeakKeyDictionary()

    async def read(self, exchange: Exchange, _: Upload) -> None:
        if len(exchange.raw) <= INLINE_BYTES and "content-encoding" not in exchange.headers:
            self._rewrite(exchange)
        elif body.is_large(exchange.raw, exchange.headers):
            await asyncio.wrap_future(self._large_body_thread.submit(self._rewrite, exchange))
        else:
            await asyncio.to_thread(self._rewrite, exchange)

    def _rewrite(self, exchange: Exchange) -> None:
        sent = StepBody.parse(exchange.decode())
        step, requests = read_step(sent), self._requests_for(sent.model)
        if not self._has_upstream:  # An upstream can answer what this decider cannot.
            requests.check_can_answer(step)
        session = {"session_id": sent.session_id} if sent.session_id else {}
        exchange.raw = to_json({"model": sent.model} | requests.request(step) | session)
        exchange.path = TYPESAFE_ROUTE
        exchange.headers = {**exchange.headers, "content-type": "application/json"}
        exchange.headers.pop("content-encoding", None)
        exchange.agent_state = requests.options.as_stored().agent_state
        call = exchange.parse()
        if requests.assumes_settings:
            call.remarks.append(SETTINGS_ASSUMED)

    def _requests_for(self, model: str) -> StepRequests:
        """A name that is not served is refused later, as on any other route."""
        served = self._decider.served.get(model, self._decider.default)
        if served not in self._requests:
            self._requests[served] = StepRequests(served)
        return self._requests[served]
