"""Writes traces.jsonl: runs of an imaginary shop's support agent. A model wrote the templates and the agent's rules."""

import json
import random
from pathlib import Path

ITEMS = ["kettle", "desk lamp", "rain jacket", "headset", "tent", "coffee grinder", "bike pump", "backpack", "drill"]
OPENINGS = ["", "", "Hello. ", "Hi there, ", "Good morning. ", "Sorry to bother you, but ", "Quick one: "]
REQUESTS = {
    "track_parcel": [
        "where is my {item}?",
        "the {item} still has not arrived.",
        "when will the {item} get here?",
        "I have waited two weeks for a {item}.",
        "has my {item} left the warehouse?",
    ],
    "refund_order": [
        "the {item} came broken and I want my money back.",
        "please refund the {item}.",
        "I was charged twice for one {item}.",
        "I sent the {item} back and have not been repaid.",
        "this {item} is not what was pictured, so repay me.",
    ],
    "cancel_order": [
        "cancel the {item}, please.",
        "I ordered a {item} by mistake.",
        "I no longer need the {item}.",
        "do not send the {item}, I found one nearby.",
        "can you stop my order for a {item}?",
    ],
}
RESULTS = {"track_parcel": "At the local depot.", "refund_order": "Refund sent.", "cancel_order": "Cancelled."}
ERRORS = {
    "track_parcel": "Error: the carrier timed out.",
    "refund_order": "Error: refunds over 100 need approval.",
    "cancel_order": "Error: the order has already shipped.",
}


def run(rng: random.Random) -> dict[str, object]:
    wanted, item, number = rng.choice(list(REQUESTS)), rng.choice(ITEMS), rng.randrange(1000, 9999)
    known, total, shipped = rng.random() < 0.7, rng.randrange(10, 160), rng.random() < 0.4
    request = rng.choice(OPENINGS) + rng.choice(REQUESTS[wanted]).format(item=item) + f" Order {number}." * known
    messages: list[dict[str, object]] = [{"role": "user", "content": request}]

    def call(name: str, result: str, **arguments: int) -> None:
        call_id, function = f"c{len(messages)}", {"name": name, "arguments": json.dumps(arguments)}
        messages.append(
            {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}
        )
        messages.append({"role": "tool", "tool_call_id": call_id, "content": result})

    if mistyped := known and rng.random() < 0.25:
        call("find_order", "Error: no order has this number.", order=number)
        number += 1
    order = json.dumps({"order": number, "item": item, "total": total, "status": "shipped" if shipped else "packing"})
    if known and not mistyped:
        call("find_order", order, order=number)
    else:
        call("search_orders", order)
    fails = {"track_parcel": rng.random() < 0.3, "refund_order": total > 100, "cancel_order": shipped}[wanted]
    call(wanted, (ERRORS if fails else RESULTS)[wanted], order=number)
    if fails and wanted == "track_parcel":
        call(wanted, RESULTS[wanted], order=number)
    elif fails:
        call("hand_over", "A colleague has joined.")
    messages.append({"role": "assistant", "content": f"About your {item}: {messages[-1]['content']}"})
    return {"messages": messages}


if __name__ == "__main__":
    rng = random.Random(0)
    Path(__file__).with_name("traces.jsonl").write_text("".join(json.dumps(run(rng)) + "\n" for _ in range(700)))
