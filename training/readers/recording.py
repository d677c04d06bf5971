"""Cases from a server's recording. True outcomes and the upstream's opinions never share a case."""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json

from turnout.heads.answers import shares_of, top_of
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Question
from turnout.heads.recording import check_version
from turnout.training.episodes import Skips
from turnout.training.steps import task_group
from turnout.training.truth import OPINION

NAME = "recording"
QUESTION: TypeAdapter[Question] = TypeAdapter(Question)
ROWS = """
    SELECT id, session, request, upstream_answers,
           (SELECT json_group_object(question, label) FROM outcomes WHERE request_id = requests.id)
    FROM requests ORDER BY rowid"""


def cases(path: Path, group_by: str | None, skips: Skips, counts: Counter[str]) -> Iterator[dict[str, Any]]:
    """It may be read while the server writes to it."""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            check_version(database, path)
            for reason, count in database.execute("SELECT reason, count FROM lost"):
                skips.add(f"requests that the server could not record ({reason})", str(path), count)
            for id_, session, request, upstream_answers, outcomes in database.execute(ROWS):
                asked, labels, place = from_json(request), json.loads(outcomes), f"{path}:{id_}"
                opinions = {}
                for name, answer in from_json(upstream_answers or "{}").items():
                    question = QUESTION.validate_python(asked["questions"][name])
                    if name not in labels:
                        opinions[name] = {
                            outcome: share for outcome, share in shares_of(question, answer).items() if share
                        }
                    else:
                        verdict = "right" if top_of(question, answer) == labels[name] else "wrong"
                        counts[f"outcomes on which the upstream was {verdict}"] += 1
                if unlabelled := len(asked["questions"].keys() - labels.keys() - opinions.keys()):
                    skips.add("questions with neither an outcome nor an upstream's answer", place, unlabelled)
                group = _group(asked["state"], session, group_by, place)
                if labels:
                    yield _case(id_, asked, labels) | {"labels": labels} | group
                if opinions:
                    yield (
                        _case(f"{id_}.upstream", asked, opinions) | {"soft_labels": opinions, "tags": [OPINION]} | group
                    )
    except sqlite3.Error as error:
        raise TurnoutError(f"Cannot read the recording {path}: {error}.") from None


def _case(id_: str, request: dict[str, Any], named: dict[str, Any]) -> dict[str, Any]:
    return {"id": id_, "state": request["state"], "questions": {name: request["questions"][name] for name in named}}


def _group(state: Any, session: str | None, group_by: str | None, place: str) -> dict[str, str]:
    """Steps of one task must not end up on both sides of a split."""
    fields = (state if isinstance(state, dict) else {}) | {"session_id": session}
    group = task_group(fields, group_by, place) or task_group({"task": session}, None, place)
    return {"group": group} if group else {}
