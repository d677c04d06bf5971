"""Fitting a whole `patches` head, and answering each of its cases with a head that lacked that case's fold."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from turnout.engine.patches.tower import PatchTower
from turnout.heads.answers import Outcome
from turnout.heads.cases import Case
from turnout.heads.errors import BadRequest, TurnoutError
from turnout.heads.formats.patches import SquareImages, only_image
from turnout.heads.images import Asset
from turnout.heads.patches.head import BOXES, Part, PartAnswer, PatchesHead
from turnout.heads.questions import Edges
from turnout.training.calibrating.image_guards import fit_image_guard
from turnout.training.cases.truth import truths
from turnout.training.matching.rows import Row, rows_by_key
from turnout.training.output.workspace import Workspace
from turnout.training.patches.box_fit import fit_boxes
from turnout.training.patches.lessons import Lessons
from turnout.training.patches.outcomes_fit import fit_outcomes
from turnout.training.patches.store import Store, encode_all

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeadFit:
    head: PatchesHead
    outcomes: dict[tuple[int, str], Outcome]  # By a case's `id()` and a question's name.


def check_one_image_each(cases: Sequence[Case]) -> None:
    for case in cases:
        for name in truths(case):
            try:
                only_image(case, name, case.questions[name])
            except BadRequest as error:
                raise TurnoutError(f"Case {case.id!r}, {error} Train on such cases apart, or take them out.") from None


def fit_head(
    rows: Sequence[Row], tower: PatchTower, squares: SquareImages, work: Workspace, seed: int, epochs: float | None
) -> HeadFit:
    box_rows = [row for row in rows if not row.question.labels_are_outcomes]
    by_key = rows_by_key([row for row in rows if row.question.labels_are_outcomes])
    if any(row.weight for row in box_rows):
        by_key[BOXES] = box_rows
    if not by_key:
        raise TurnoutError("Every case has a weight of 0, so there is nothing to learn from.")
    boxes = defaultdict(list)
    for row in box_rows:
        boxes[_image_of(row).digest].append(Edges.from_text(str(row.truth.label)))
    store = encode_all(list(map(_image_of, rows)), boxes, tower, squares, work, seed)
    group_of = {store.number_of[_image_of(row).digest]: row.group for row in rows}
    guard, is_familiar = fit_image_guard(store.overall.numpy(), [group_of[number] for number in sorted(group_of)])

    parts: list[Part] = []
    outcomes = {}
    for key, its_rows in by_key.items():
        lessons = Lessons.of(its_rows, [store.number_of[_image_of(row).digest] for row in its_rows])
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            part, answers = _fit_part(key, lessons, store, epochs)
        parts.append(part)
        for row, image, answer in zip(its_rows, lessons.images.tolist(), answers, strict=True):
            if row.is_real:
                logits, is_foreign = answer.logits.double().numpy(), answer.is_unusual or not is_familiar[image]
                outcomes[id(row.case), row.name] = Outcome.of(row.question, logits, is_foreign)
    return HeadFit(PatchesHead(squares.size, store.projection, guard, parts), outcomes)


def _fit_part(key: str, lessons: Lessons, store: Store, epochs: float | None) -> tuple[Part, list[PartAnswer]]:
    if key == BOXES:
        return fit_boxes(lessons, store, epochs)
    log.info("Learning %r from %s labels.", lessons.rows[0].name[:80], f"{len(lessons.rows):,}")
    return fit_outcomes(key, lessons, store, epochs)


def _image_of(row: Row) -> Asset:
    return only_image(row.case, row.name, row.question)
