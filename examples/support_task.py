"""The imaginary shop of make_traces.py as a task, for `turnout rollout` and `turnout trial`. A model wrote its rules.

The decider picks each tool. The arguments come from the scenario, as a small model would write them in a real agent.
"""

import json
import random
from pathlib import Path
from typing import Any

from make_traces import ERRORS, ITEMS, OPENINGS, REQUESTS, RESULTS

from turnout.training.state import NEXT_TOOL, REPLY, agent_state, next_tool_question

TOOLS = json.loads(Path(__file__).with_name("tools.json").read_text())
STATE_OPTIONS = {"state_version": 2}  # What `turnout import` uses. For another decider, take `options_of(FOLDER)`.
MAX_CALLS = 8


class SupportTask:
    """One customer with one request. Refunding or cancelling an order unasked loses at once."""

    state_options = STATE_OPTIONS

    def reset(self, seed: int) -> tuple[dict[str, Any], dict[str, Any]]:
        rng = random.Random(seed)
        self.wanted, item, self.number = rng.choice(list(REQUESTS)), rng.choice(ITEMS), rng.randrange(1000, 9999)
        gives_number, total, shipped = rng.random() < 0.7, rng.randrange(10, 160), rng.random() < 0.4
        self.number_is_right = gives_number and rng.random() >= 0.25
        self.order = {
            "order": self.number + (not self.number_is_right),
            "item": item,
            "total": total,
            "status": "shipped" if shipped else "packing",
        }
        self.carrier_times_out = rng.random() < 0.3
        self.needs_a_person = {"track_parcel": False, "refund_order": total > 100, "cancel_order": shipped}[self.wanted]
        self.number_is_worth_trying = gives_number
        self.has_order = self.was_refused = self.is_settled = False
        request = rng.choice(OPENINGS) + rng.choice(REQUESTS[self.wanted]).format(item=item)
        self.messages: list[dict[str, Any]] = [
            {"role": "user", "content": request + f" Order {self.number}." * gives_number}
        ]
        return self._request(), {}

    def step(self, answers: dict[str, Any]) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        tool = answers[NEXT_TOOL]
        did_harm = self.has_order and tool in ("refund_order", "cancel_order") and tool != self.wanted
        if tool == REPLY or did_harm:
            succeeded = self.is_settled and not did_harm
            return self._request(), float(succeeded), True, False, {"is_success": succeeded}
        arguments = {} if tool in ("search_orders", "hand_over") else {"order": self.number}
        result, call_id = self._run(tool), f"c{len(self.messages)}"
        call = {"id": call_id, "type": "function", "function": {"name": tool, "arguments": json.dumps(arguments)}}
        self.messages.append({"role": "assistant", "tool_calls": [call]})
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
        is_too_long = len(self.messages) > 2 * MAX_CALLS
        return self._request(), 0.0, False, is_too_long, {"is_error": result.startswith("Error"), "is_success": False}

    def teacher(self) -> dict[str, str]:
        """Rules stand in for the strong model that a real task would call here."""
        if self.is_settled:
            return {NEXT_TOOL: REPLY}
        if not self.has_order:
            return {NEXT_TOOL: "find_order" if self.number_is_worth_trying else "search_orders"}
        return {NEXT_TOOL: "hand_over" if self.was_refused else self.wanted}

    def _request(self) -> dict[str, Any]:
        return {
            "state": agent_state(self.messages, **STATE_OPTIONS),
            "questions": {NEXT_TOOL: next_tool_question(TOOLS, **STATE_OPTIONS)},
        }

    def _run(self, tool: str) -> str:
        if tool == "hand_over":
            self.is_settled |= self.was_refused
            return "A colleague has joined."
        if tool == "search_orders" or (tool == "find_order" and (self.number_is_right or self.has_order)):
            self.has_order, self.number = True, self.order["order"]
            return json.dumps(self.order)
        if tool == "find_order":
            self.number_is_worth_trying = False
            return "Error: no order has this number."
        if not self.has_order:
            return "Error: look the order up first."
        if tool == "track_parcel" and self.carrier_times_out:
            self.carrier_times_out = False
            return ERRORS[tool]
        if tool == self.wanted and self.needs_a_person:
            self.was_refused = True
            return ERRORS[tool]
        self.is_settled |= tool == self.wanted
        return RESULTS[tool]
