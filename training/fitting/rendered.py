"""Labelled cases as a format's segments, exactly as a server would render them."""

from collections.abc import Sequence

from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.formats.format import Format, Readout, render
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.segments import Segment
from turnout.training.cases.truth import labelled_part, truths
from turnout.training.fitting.batches import packs
from turnout.training.fitting.losses import Target


class Rendered:
    """`readouts` and `targets` have one row for each label; `rows` says which are each case's."""

    def __init__(self, cases: Sequence[Case], format: Format, vocabulary: Vocabulary) -> None:
        self.cases = cases
        self.readouts: list[Readout] = []
        self.targets: list[Target] = []
        self.rows: list[range] = []
        for case in cases:
            known = truths(case)
            self.readouts += render_case(labelled_part(case), format, vocabulary)
            self.targets += [Target.of(case.questions[name], truth, case.weight) for name, truth in known.items()]
            self.rows.append(range(len(self.targets) - len(known), len(self.targets)))
        self.packs = packs(cases, [self.segments_of(rows) for rows in self.rows])

    def segments_of(self, rows: Sequence[int]) -> list[Segment]:
        return [segment for row in rows for segment in self.readouts[row].segments]

    def rows_of(self, cases: Sequence[int]) -> list[int]:
        return [row for case in cases for row in self.rows[case]]


def render_case(case: Case, format: Format, vocabulary: Vocabulary) -> list[Readout]:
    try:
        return render(format, case, vocabulary.max_tokens)[0]
    except TurnoutError as error:
        raise TurnoutError(f"Case {case.id!r}: {error}") from None
