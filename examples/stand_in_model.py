"""Stands in for the chat models of agent_loop.py and agent_loop.ts, so that they run with no key and no download.

It speaks OpenAI's chat completions, and follows the rules of the agent in make_traces.py. A model wrote those.
"""

import argparse
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from make_traces import ITEMS, REQUESTS

Json = dict[str, Any]


def wanted_tool(task: str) -> str | None:
    for tool, templates in REQUESTS.items():
        if any(template.format(item=item).lower() in task.lower() for template in templates for item in ITEMS):
            return tool
    return None


def choose_tool(messages: list[Json]) -> str | None:
    """None is a reply to the user."""
    task = messages[0]["content"]
    if (wanted := wanted_tool(task)) is None:
        return None
    if len(messages) == 1:
        return "find_order" if re.search(r"\d{4}", task) else "search_orders"
    last_tool, failed = messages[-2]["tool_calls"][0]["function"]["name"], messages[-1]["content"].startswith("Error")
    if failed:
        return {"find_order": "search_orders", "track_parcel": "track_parcel"}.get(last_tool, "hand_over")
    return wanted if last_tool in ("find_order", "search_orders") else None


def next_message(messages: list[Json], tools: list[Json], tool_choice: str | Json) -> Json:
    if isinstance(tool_choice, dict):
        name = tool_choice["function"]["name"]
    else:
        name = None if tool_choice == "none" else choose_tool(messages)
    if name is None:
        return {
            "role": "assistant",
            "content": messages[-1]["content"] if messages[1:] else "I only know about orders.",
        }
    [parameters] = [tool["function"]["parameters"] for tool in tools if tool["function"]["name"] == name]
    numbers = re.findall(r"\d{4}", " ".join(message["content"] or "" for message in messages))
    arguments = {"order": int(numbers[-1])} if numbers and parameters["properties"] else {}
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": f"call_{len(messages)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def completion(request: Json) -> Json:
    message = next_message(request["messages"], request["tools"], request["tool_choice"])
    return {"model": request["model"], "choices": [{"index": 0, "message": message}]}


class ChatApi(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        reply = json.dumps(completion(json.loads(self.rfile.read(int(self.headers["content-length"]))))).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8001)
    with ThreadingHTTPServer(("127.0.0.1", parser.parse_args().port), ChatApi) as server:
        print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
