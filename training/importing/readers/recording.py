"""Cases from a server's recording.

An *outcome* is a true answer, from feedback or the console's fair sample. An *opinion* is the upstream's answer. A
request can give one case of each, since the two are never labels of the same case. A *picked* outcome, which the
operator found through a filter in the console, makes a third: it is learned from, but sets no threshold.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json

from turnout.heads.cases import AgentStateSettings, ImportSettings, Label
from turnout.heads.errors import TurnoutError
from turnout.heads.images import Asset
from turnout.heads.outputs import whole_or_not_at_all
from turnout.heads.questions import MalformedAnswer, Question
from turnout.heads.recording import ImageDigests, LabelSource, open_to_read, read_image, read_version
from turnout.training.cases.truth import OPINION, PICKED
from turnout.training.importing.groups import task_group
from turnout.training.importing.summary import Summary

NAME = "recording"
QUESTIONS: TypeAdapter[dict[str, Question]] = TypeAdapter(dict[str, Question])
# Importing never writes to a recording, so an older one is read as it would be after its migration.
REQUESTS = "(SELECT rowid AS position, * FROM requests)"
COLUMNS_OF_VERSION_4 = "NULL AS agent_state, NULL AS images"
OLDER_REQUESTS = {
    1: f"(SELECT rowid AS position, *, NULL AS chances, 0 AS masked, {COLUMNS_OF_VERSION_4} FROM requests)",
    **dict.fromkeys([2, 3], f"(SELECT rowid AS position, *, {COLUMNS_OF_VERSION_4} FROM requests)"),
}
OUTCOMES_BEFORE_VERSION_3 = "(SELECT *, 'feedback' AS source FROM outcomes)"
ROWS = """
    SELECT id, session, request, upstream_answers, chances, masked, agent_state, images,
           (SELECT json_group_array(json_array(question, label, source)) FROM {outcomes} WHERE request_id = id)
    FROM {requests} ORDER BY position"""
ROWS_WITHOUT_CHANCES = """
    SELECT id, answers, upstream_answers FROM {requests}
    WHERE chances IS NULL AND answers IS NOT NULL ORDER BY position"""

Json = dict[str, Any]


@dataclass(frozen=True)
class RecordedRequest:
    id: str
    session: str | None
    request: Json
    upstream_answers: dict[str, Json]
    chances: dict[str, float]  # By question, of going upstream.
    masked: bool
    agent_state: AgentStateSettings | None
    outcomes: dict[str, str | None]
    picked: dict[str, str | None]

    def chances_under_one(self, names: Iterable[str]) -> dict[str, float]:
        return {name: self.chances[name] for name in names if self.chances.get(name, 1) < 1}


@dataclass(kw_only=True)
class RecordingReader:
    """It adds to `summary` as it goes. The recording may be read while a server writes to it."""

    path: Path
    group_by: str | None
    keep_opinions: bool
    summary: Summary
    image_folder: Path | None = None  # Beside the file of cases. With none, the cases hold their images as base64.

    def cases(self) -> Iterator[Json]:
        has_opinions, never_audited = False, 0
        for row in self._rows():
            has_opinions |= bool(row.upstream_answers)
            never_audited += sum(chance == 0 for chance in row.chances.values())
            yield from self._cases_of(row)
        if has_opinions and never_audited and self.keep_opinions:
            self.summary.note(
                f"The server accepted its own answer to {never_audited:,} of the questions in {self.path} while it "
                "checked none against the upstream (see `turnout serve --audit`). These cases lack such easy "
                "questions, so a decider calibrated on them will accept less than it could."
            )

    def _rows(self) -> Iterator[RecordedRequest]:
        try:
            with closing(open_to_read(self.path)) as database:
                version = read_version(database, self.path)
                tables = {
                    "requests": OLDER_REQUESTS.get(version, REQUESTS),
                    "outcomes": OUTCOMES_BEFORE_VERSION_3 if version < 3 else "outcomes",
                }
                for reason, count in database.execute("SELECT reason, count FROM lost"):
                    self.summary.skips.add(
                        f"requests that the server could not record ({reason})", str(self.path), count
                    )
                inferred = self._infer_chances(database.execute(ROWS_WITHOUT_CHANCES.format(**tables)))
                rows = database.execute(ROWS.format(**tables))
                for id_, session, request, theirs, chances, masked, agent_state, images, outcomes in rows:
                    labels = json.loads(outcomes)
                    image_fields = self._image_fields(database, images) if images and (theirs or labels) else {}
                    yield RecordedRequest(
                        id=id_,
                        session=session,
                        request=from_json(request) | image_fields,
                        upstream_answers=from_json(theirs or "{}"),
                        chances=from_json(chances) if chances else inferred.get(id_, {}),
                        masked=bool(masked),
                        agent_state=AgentStateSettings.model_validate_json(agent_state) if agent_state else None,
                        outcomes={name: label for name, label, source in labels if source != LabelSource.PICKED},
                        picked={name: label for name, label, source in labels if source == LabelSource.PICKED},
                    )
        except sqlite3.Error as error:
            raise TurnoutError(f"Cannot read the recording {self.path}: {error}.") from None

    def _image_fields(self, database: sqlite3.Connection, digests_json: str) -> Json:
        """A case's `assets` and `images`."""
        digests = ImageDigests.model_validate_json(digests_json)
        fields = {
            "assets": {reference: self._image(database, digest) for reference, digest in digests.assets.items()},
            "images": [self._image(database, digest) for digest in digests.images],
        }
        return {name: images for name, images in fields.items() if images}

    def _image(self, database: sqlite3.Connection, digest: str) -> Json:
        image = Asset(read_image(database, digest).data, f"{self.path}: image {digest[:64]}")
        if self.image_folder is None:
            return image.as_inline_json()
        # The name is made from the bytes, so a file that is there already is the same one.
        suffix = image.header().media_type.removeprefix("image/")
        file = self.image_folder / f"{sha256(image.read_bytes()).hexdigest()[:32]}.{suffix}"
        if not file.exists():
            self.image_folder.mkdir(exist_ok=True)
            with whole_or_not_at_all(file) as unfinished:
                unfinished.write_bytes(image.read_bytes())
        self.summary.note(f"The recorded images are in {self.image_folder}. Keep that folder beside the cases.")
        return {"path": str(file.absolute())}

    def _infer_chances(self, rows: Iterable[tuple[str, str, str | None]]) -> dict[str, dict[str, float]]:
        """For the rows that version 1 wrote: the chances that are under 1, by request and question."""
        questions, accepted, answered = [], [], []
        for id_, ours, theirs in rows:
            upstream_answers = from_json(theirs or "{}")
            for name, answer in from_json(ours).items():
                questions.append((id_, name))
                accepted.append(bool(answer.get("x_accept")))
                answered.append(name in upstream_answers)
        if not any(accepted):
            return {}
        # Imported here since it loads SciPy, which takes a moment.
        from turnout.training.importing.readers.audit_rates import infer_chances

        chances: dict[str, dict[str, float]] = {}
        for (id_, name), chance in zip(questions, infer_chances(accepted, answered), strict=True):
            if chance < 1:
                chances.setdefault(id_, {})[name] = chance
            if 0 < chance < 1 and self.keep_opinions:
                self.summary.note(
                    f"{self.path} has requests from an earlier version, which did not record what share of its answers "
                    "it checked against the upstream (--audit). That share was estimated."
                )
        return chances

    def _cases_of(self, row: RecordedRequest) -> Iterator[Json]:
        place, questions = f"{self.path}:{row.id}", QUESTIONS.validate_python(row.request["questions"])
        opinions = self._sound_opinions(row, questions, place)
        if unlabelled := questions.keys() - row.outcomes.keys() - row.picked.keys() - row.upstream_answers.keys():
            self.summary.skips.add(
                "questions with neither feedback nor an answer from the upstream", place, len(unlabelled)
            )
        shared = _group(row.request["state"], row.session, self.group_by, place)
        if row.masked:
            settings = ImportSettings(mask_secrets=True, agent_state=row.agent_state)
            shared["imported_with"] = settings.model_dump(exclude_none=True)
        if row.outcomes:
            yield self._case_of_outcomes(row, questions, opinions) | shared
        if row.picked:
            yield _case_of_picks(row, questions) | shared
        # An opinion stays where a picked label overrules it. Without those, the others would agree with us too often.
        if only_opinions := {name: opinion for name, opinion in opinions.items() if name not in row.outcomes}:
            if self.keep_opinions:
                yield _case_of_opinions(row, questions, only_opinions) | shared
            else:
                self.summary.skips.add("cases with only the upstream's answers (--no-opinions)", str(self.path))

    def _sound_opinions(self, row: RecordedRequest, questions: dict[str, Question], place: str) -> dict[str, Json]:
        """Version 1 let some malformed answers in."""
        opinions = {}
        for name, answer in row.upstream_answers.items():
            try:
                if opinion := questions[name].read_opinion(answer):
                    opinions[name] = opinion
            except MalformedAnswer as fault:
                self.summary.skips.add(f"malformed answers from the upstream ({fault})", place)
        return opinions

    def _case_of_outcomes(
        self, row: RecordedRequest, questions: dict[str, Question], opinions: dict[str, Json]
    ) -> Json:
        """Feedback is stored whether or not its question went upstream, so only the opinions have chances."""
        case = _case(row.id, row)
        case["labels"] = {name: _as_label(questions[name], outcome) for name, outcome in row.outcomes.items()}
        theirs = {name: questions[name].top_in(opinions[name]) for name in row.outcomes if name in opinions}
        for name, outcome in theirs.items():
            self.summary.outcomes_compared += 1
            if questions[name].agree(outcome, row.outcomes[name]):
                self.summary.outcomes_upstream_got_right += 1
        if theirs and self.keep_opinions:
            case["opinions"] = {name: _as_label(questions[name], outcome) for name, outcome in theirs.items()}
            if chances := row.chances_under_one(theirs):
                case["opinion_chances"] = chances
        return case


def _case_of_picks(row: RecordedRequest, questions: dict[str, Question]) -> Json:
    labels = {name: _as_label(questions[name], outcome) for name, outcome in row.picked.items()}
    return _case(f"{row.id}.picked", row) | {"labels": labels, "tags": [PICKED]}


def _case_of_opinions(row: RecordedRequest, questions: dict[str, Question], opinions: dict[str, Json]) -> Json:
    labels, soft_labels = {}, {}
    for name, opinion in opinions.items():
        question = questions[name]
        if question.labels_are_outcomes:
            soft_labels[name] = {outcome: share for outcome, share in question.shares_in(opinion).items() if share}
        else:
            labels[name] = question.label_of(question.top_in(opinion))
    given = {field: values for field, values in (("labels", labels), ("soft_labels", soft_labels)) if values}
    case = _case(f"{row.id}.upstream", row) | given | {"tags": [OPINION]}
    if chances := row.chances_under_one(opinions):
        case["chances"] = chances
    return case


def _case(id_: str, row: RecordedRequest) -> Json:
    """With all of the request's questions, labelled or not, since some models answer each in the others' company."""
    return {"id": id_} | row.request


def _as_label(question: Question, outcome: str | None) -> Label:
    """A recording has every outcome as a string. A case has `false` and `2`."""
    return None if outcome is None else question.label_of(outcome)


def _group(state: Any, session: str | None, group_by: str | None, place: str) -> Json:
    """Steps of one task must not end up on both sides of a split."""
    fields = (state if isinstance(state, dict) else {}) | {"session_id": session}
    group = task_group(fields, group_by, place) or task_group({"task": session}, None, place)
    return {"group": group} if group else {}
