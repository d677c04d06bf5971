"""A tool-calling loop in which a decider takes the steps that it is sure of. It needs only the standard library.

A decider picks a tool, but writes nothing. So a step that it accepts needs no model if the tool has no parameters, and
otherwise a small model to write the arguments or the reply. Every other step goes to the strong model, as before.
"""

import argparse
import json
import os
import uuid
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

Json = dict[str, Any]

TOOLS: list[Json] = json.loads(Path(__file__).with_name("tools.json").read_text())
MAX_STEPS = 10
DECIDER_TIMEOUT_S, MODEL_TIMEOUT_S = 2, 120


@dataclass(frozen=True)
class Agent:
    turnout_url: str
    model_url: str  # Of any API that is compatible with OpenAI's chat completions.
    strong_model: str
    small_model: str

    def run(self, task: str) -> str:
        messages: list[Json] = [{"role": "user", "content": task}]
        for _ in range(MAX_STEPS):
            message, taken_by = self.next_message(messages)
            messages.append(message)
            calls = message.get("tool_calls") or []
            print(f"{', '.join(call['function']['name'] for call in calls) or 'reply'}: {taken_by}")
            if not calls:
                return message["content"]
            for call in calls:
                result = run_tool(call["function"]["name"], json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        raise RuntimeError(f"The agent has not finished after {MAX_STEPS} steps.")

    def next_message(self, messages: list[Json]) -> tuple[Json, str]:
        """The agent's next message, and who made it."""
        answer = self.ask_decider(messages)
        if not answer.get("x_accept"):
            reason = answer.get("x_reason", "not_calibrated")
            return self.ask_model(self.strong_model, messages, TOOLS, "auto"), f"strong model ({reason})"
        name = answer["choice"]
        if name == "reply_to_user":
            return self.ask_model(self.small_model, messages, TOOLS, "none"), "decider, and the small model"
        [tool] = [tool for tool in TOOLS if tool["function"]["name"] == name]
        if tool["function"]["parameters"]["properties"]:
            forced = {"type": "function", "function": {"name": name}}
            return self.ask_model(self.small_model, messages, [tool], forced), "decider, and the small model"
        call = {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": {"name": name, "arguments": "{}"}}
        return {"role": "assistant", "content": None, "tool_calls": [call]}, "decider alone"

    def ask_decider(self, messages: list[Json]) -> Json:
        """The agent must go on without it, so any failure is one more reason to defer."""
        url, body = f"{self.turnout_url}/v1/agent/step", {"messages": messages, "tools": TOOLS}
        try:
            return post(url, body, os.environ.get("TURNOUT_API_KEY"), DECIDER_TIMEOUT_S)["answers"]["next_tool"]
        except (OSError, HTTPException, ValueError, KeyError) as error:
            return {"x_accept": False, "x_reason": f"no answer: {error}"}

    def ask_model(self, model: str, messages: list[Json], tools: list[Json], tool_choice: str | Json) -> Json:
        body = {"model": model, "messages": messages, "tools": tools, "tool_choice": tool_choice}
        reply = post(f"{self.model_url}/chat/completions", body, os.environ.get("MODEL_API_KEY"), MODEL_TIMEOUT_S)
        return reply["choices"][0]["message"]


def post(url: str, body: Json, key: str | None, timeout_s: float) -> Json:
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
    with urlopen(Request(url, json.dumps(body).encode(), headers), timeout=timeout_s) as reply:
        return json.load(reply)


def run_tool(name: str, arguments: Json) -> str:
    """An imaginary shop with one order. A failure begins with "Error:", as it did in the traces."""
    order = {"order": 4354, "item": "desk lamp", "total": 42, "status": "shipped"}
    if arguments.get("order", order["order"]) != order["order"]:
        return "Error: no order has this number."
    return {
        "find_order": json.dumps(order),
        "search_orders": json.dumps(order),
        "track_parcel": "At the local depot.",
        "refund_order": "Refund sent.",
        "cancel_order": "Error: the order has already shipped.",
        "hand_over": "A colleague has joined.",
    }.get(name, "Error: there is no such tool.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("--turnout", default="http://127.0.0.1:8000")
    parser.add_argument("--models", default="http://127.0.0.1:8001/v1", help="the base URL of the chat models")
    parser.add_argument("--strong", default="strong", help="the name of the strong model")
    parser.add_argument("--small", default="small", help="the name of the small model")
    args = parser.parse_args()
    print(Agent(args.turnout, args.models, args.strong, args.small).run(args.task))


if __name__ == "__main__":
    main()
