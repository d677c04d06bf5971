"""A first request to try, for the start-up text and the console."""

import json
from typing import Any

from turnout.engine.loading import Served
from turnout.heads.questions import Question, Request, parse
from turnout.server.console.browsing import question_form
from turnout.server.dialects.typesafe import EXAMPLE

# A decider's folder holds no user's text, so there is no real state to offer.
STATE_TO_REPLACE = "Replace this with a state like those that the decider was trained on."
STATE_AND_QUESTIONS_TO_REPLACE = "Fill in the state and the questions of a case that the decider was trained on."
# One white pixel.
IMAGE_TO_REPLACE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABAQAAAAA3bvkkAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
MAX_PLAYGROUND_QUESTIONS = 20


def example_request(served: Served, max_questions: int) -> dict[str, Any]:
    """A trained decider may refuse all but its own questions, so it is asked those, the shortest first.

    The request has no questions if it refuses the usual ones and its folder does not hold the wording of its own.
    """
    known = {name: question.model_dump(exclude_unset=True) for name, question in _own_questions(served).items()}
    if not known and served.unknown_questions(parse(Request, EXAMPLE)):
        return EXAMPLE | {"state": STATE_AND_QUESTIONS_TO_REPLACE, "questions": {}}
    if not known:
        return EXAMPLE
    shortest = sorted(known, key=lambda name: len(json.dumps(known[name])))[:max_questions]
    example = EXAMPLE | {"state": STATE_TO_REPLACE, "questions": {name: known[name] for name in shortest}}
    needs_image = served.checkpoint.head == "patches" or any(known[name]["type"] == "box" for name in shortest)
    return example | {"images": [IMAGE_TO_REPLACE]} if needs_image else example


def playground_start(served: Served) -> dict[str, Any]:
    """`fields` are those of a state that was made from several columns of a table. Any other state is one text."""
    manifest, own = served.checkpoint.manifest, _own_questions(served)
    columns = (manifest and manifest.text_columns) or []
    usual = parse(Request, EXAMPLE)
    takes_the_usual = not own and not served.unknown_questions(usual)
    questions = usual.questions if takes_the_usual else own
    return {
        "state": usual.state if takes_the_usual else "",
        "reads_images": served.format.reads_images,
        "fields": columns if len(columns) > 1 else [],
        "questions": [question_form(*named) for named in questions.items()][:MAX_PLAYGROUND_QUESTIONS],
    }


def _own_questions(served: Served) -> dict[str, Question]:
    manifest = served.checkpoint.manifest
    return ((manifest and manifest.questions) or {}) | served.known_questions()
