"""Pages of recorded requests, one question at a time, with our answer beside the upstream's."""

import json
import sqlite3
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import from_json

from turnout.heads.questions import Answer, Content, Question, Request, as_text
from turnout.server.console.pictures import files_seen_by, pictures_seen_by, with_recorded_images
from turnout.server.console.readiness import REASONS
from turnout.server.errors import NotFound
from turnout.server.recording.counting import sound_opinions
from turnout.server.verdicts import ACCEPTED, reason_of

PAGE_SIZE = 20
PREVIEW_CHARACTERS = 160

ViewName = Literal["sample", "disagreed", "deferred", "after_error", "labelled", "all"]


@dataclass(frozen=True)
class View:
    """`condition` starts with that of the view's own index, word for word, so that a page reads few other rows."""

    condition: str
    order: str = "position"


VIEWS: dict[ViewName, View] = {
    # A picked label is asked for again when the sample reaches it. Otherwise the sample would lack the hard cases.
    "sample": View("coalesce(label_source, 'picked') = 'picked'", order="draw"),
    "disagreed": View("ours != theirs AND NOT ours_near_theirs"),
    "deferred": View("reason != 'accepted'"),
    "after_error": View("after_error"),
    "labelled": View("label_source IS NOT NULL"),
    "all": View("1"),
}


def page(database: sqlite3.Connection, decider: str, question: str, view_name: ViewName, before: int) -> dict[str, Any]:
    """The newest first, or for the fair sample, in a random order that never changes. `next` is the next `before`."""
    view = VIEWS[view_name]
    rows = database.execute(
        f"""SELECT {view.order}, requests.id, name, time, ours, theirs, reason, truth, label_source,
                   substr(json_extract(request, '$.state'), 1, {PREVIEW_CHARACTERS}), images IS NOT NULL,
                   (SELECT json_extract(value, '$.type') FROM json_each(request, '$.questions') WHERE key = name),
                   ours_near_theirs
            FROM verdicts INDEXED BY verdicts_{view_name} CROSS JOIN requests ON requests.rowid = position
            WHERE topic = (SELECT id FROM topics WHERE decider = ? AND question = ?) AND {view.condition}
                  AND {view.order} < ?
            ORDER BY {view.order} DESC LIMIT {PAGE_SIZE}""",
        (decider, question, before),
    ).fetchall()
    columns = (
        *("id", "name", "time", "ours", "theirs", "reason", "truth", "label_source"),
        *("preview", "has_images", "type", "agree"),
    )
    return {
        "items": [dict(zip(columns, row[1:], strict=True)) for row in rows],
        "next": rows[-1][0] if len(rows) == PAGE_SIZE else None,
    }


def detail(database: sqlite3.Connection, request_id: str, name: str) -> dict[str, Any]:
    """One question of one request, with its whole state and its images."""
    request = _recorded_request(database, request_id, name)
    model, answers, upstream_model, upstream_answers = database.execute(
        "SELECT model, answers, upstream_model, upstream_answers FROM requests WHERE id = ?", (request_id,)
    ).fetchone()
    question = request.questions[name]
    ours = from_json(answers or "{}").get(name)
    theirs = sound_opinions(request.questions, from_json(upstream_answers or "{}")).get(name)
    return {
        "state": shown_text(request.state),
        "pictures": pictures_seen_by(request, question),
        "question": question_form(name, question),
        "outcomes": outcome_rows(question, ours, theirs),
        "boxes": {"ours": ours, "theirs": theirs} if question.type == "box" else None,
        "model": model,
        "upstream_model": upstream_model,
        "why_not_accepted": why_not_accepted(ours),
    }


def image_files(database: sqlite3.Connection, request_id: str, name: str) -> list[dict[str, Any]]:
    request = _recorded_request(database, request_id, name)
    return files_seen_by(request, request.questions[name])


def _recorded_request(database: sqlite3.Connection, request_id: str, name: str) -> Request:
    found = database.execute("SELECT request, images FROM requests WHERE id = ?", (request_id,)).fetchone()
    request = Request.model_validate_json(found[0]) if found else None
    if not request or name not in request.questions:
        raise NotFound("That request and question are not in the recording.")
    return with_recorded_images(database, request, found[1])


def _listed_outcomes(question: Question) -> dict[str, Content | None]:
    """A box has none that a person could choose from."""
    return question.described_outcomes() if question.labels_are_outcomes else {}


def outcome_rows(question: Question, ours: Answer | None, theirs: Answer | None = None) -> list[dict[str, Any]]:
    our_shares, their_shares = (question.shares_in(answer) if answer else {} for answer in (ours, theirs))
    return [
        {
            "outcome": outcome,
            "label": question.label_of(outcome),
            "description": as_text(description or ""),
            "ours": our_shares.get(outcome),
            "theirs": their_shares.get(outcome),
        }
        for outcome, description in _listed_outcomes(question).items()
    ]


def why_not_accepted(answer: Answer | None) -> str | None:
    reason = reason_of(answer)
    return None if reason == ACCEPTED else REASONS.get(reason, reason)


def question_form(name: str, question: Question) -> dict[str, Any]:
    """For the playground's editor. Content is JSON text, since a browser would round numbers and reorder keys."""
    return {
        "name": name,
        "type": question.type,
        "instructions": _as_json(question.instructions),
        "outcomes": [
            {"name": outcome, "description": _as_json(description)}
            for outcome, description in _listed_outcomes(question).items()
        ],
    }


def shown_text(state: Content) -> str:
    return state if isinstance(state, str) else json.dumps(state, indent=2, ensure_ascii=False)


def _as_json(content: Content | None) -> str:
    return json.dumps(content, ensure_ascii=False)
