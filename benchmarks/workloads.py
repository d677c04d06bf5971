"""What the serving benchmarks send. Every state is new; the questions stay, as they do in an application."""

import random
from collections.abc import Callable
from itertools import product
from typing import Any

Questions = dict[str, dict[str, Any]]
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Each of these is one token in the usual vocabularies, so a count of words is a count of tokens.
WORDS = (
    "the a my our your order card account payment package screen password report team manager customer week "
    "today was is has not still again never already late wrong missing broken sent paid changed asked opened "
    "closed called returned and but because after before with from about please help money number address"
).split()


def text(rng: random.Random, tokens: int) -> str:
    return " ".join(rng.choices(WORDS, k=tokens))


def _choice(instructions: str, options: dict[str, str | None]) -> dict[str, Any]:
    return {"type": "choice", "instructions": instructions, "criteria": options}


TEAMS = {
    "billing": "Charges, invoices and refunds",
    "shipping": "Late, lost or damaged parcels",
    "accounts": "Signing in and personal details",
    "technical": "Faults in the product",
    "other": "Anything else",
}
MIXED: Questions = {
    "team": _choice("Which team should handle this?", dict(TEAMS)),
    "refund": {"type": "noul", "instructions": "Does the writer ask for money back?"},
    "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["low", "medium", "high"]},
    "repeat": {"type": "noul", "instructions": "Has the writer been in touch about this before?"},
    "tone": _choice("What is the writer's tone?", dict.fromkeys(["calm", "worried", "angry"])),
    "legal": {"type": "noul", "instructions": "Does the writer threaten legal action?"},
    "clarity": {"type": "score", "instructions": "How clear is it?", "criteria": ["unclear", "partly clear", "clear"]},
    "channel": _choice("How should we reply?", dict.fromkeys(["email", "phone", "chat", "no reply"])),
}
TICKET: Questions = {
    "team": _choice("Which team should own this ticket from start to finish?", dict(TEAMS)),
    "kind": _choice(
        "What does the customer want from us?",
        {
            "fix": "Something is broken and should be mended",
            "answer": "An explanation, with nothing to change",
            "change": "A change to an order or an account",
            "money": "A refund, a credit or a discount",
            "feedback": "Praise or a complaint, with no request",
        },
    ),
    "priority": {
        "type": "score",
        "instructions": "How soon does this ticket need a first reply?",
        "criteria": ["Within a week", "Within two days", "Within the day", "Within the hour"],
    },
    "private": {
        "type": "noul",
        "instructions": "Does the ticket contain sensitive data?",
        "criteria": {"true": "It shows a password, card number or identity number", "false": "It shows none of those"},
    },
    "human": {
        "type": "noul",
        "instructions": "Must a person read this ticket?",
        "criteria": {"true": "It is unusual, unclear or risky", "false": "A standard reply settles it"},
    },
}
THINGS = ["card", "transfer", "payment", "account", "deposit", "statement", "loan"]
TROUBLES = "missing late declined blocked limit fee cancel change duplicate pending wrong".split()
INTENTS: Questions = {
    "intent": _choice("What is the message about?", dict.fromkeys(map("_".join, product(THINGS, TROUBLES))))
}
TOOLS: Questions = {
    "next_tool": _choice(
        "Which tool should the agent call next?",
        {
            f"{verb}_{thing}": f"{verb.capitalize()} one {thing} by its id"
            for verb, thing in product(["get", "update", "cancel"], ["order", "payment", "booking", "account"])
        },
    )
}

# Each workload's state, and its questions.
WORKLOADS: dict[str, tuple[Callable[[random.Random], Any], Questions]] = {
    "300 tokens, 1 question": (lambda rng: text(rng, 300), {"team": MIXED["team"]}),
    "300 tokens, 8 questions": (lambda rng: text(rng, 300), MIXED),
    "20 tokens, 77 options": (lambda rng: text(rng, 20), INTENTS),
    "ticket, 5 questions": (lambda rng: {"subject": text(rng, 6), "body": text(rng, 45)}, TICKET),
    "2,000 tokens, 12 tools": (lambda rng: text(rng, 2000), TOOLS),
}
