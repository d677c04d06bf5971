"""A first request to try, for the start-up text and the console."""

import json
from typing import Any

from turnout.engine.loading import Served
from turnout.server.dialects.typesafe import EXAMPLE

# A decider's folder holds no user's text, so there is no real state to offer.
STATE_TO_REPLACE = "Replace this with a state like those that the decider was trained on."


def example_request(served: Served, max_questions: int) -> dict[str, Any]:
    """A trained decider may refuse all but its own questions, so it is asked those, the shortest first."""
    known = {name: question.model_dump(exclude_unset=True) for name, question in served.known_questions().items()}
    if not known:
        return EXAMPLE
    shortest = sorted(known, key=lambda name: len(json.dumps(known[name])))[:max_questions]
    return EXAMPLE | {"state": STATE_TO_REPLACE, "questions": {name: known[name] for name in shortest}}
