"""Labelled cases as a format's segments, exactly as a server would render them."""

from collections.abc import Sequence

from turnout.heads.cases import Case
from turnout.heads.errors import TurnoutError
from turnout.heads.formats.format import Readout, Renderer, render
from turnout.heads.formats.vocabulary import Vocabulary
from turnout.heads.segments import Segment
from turnout.training.cases.truth import labelled_part, truths
from turnout.training.fitting.batches import make_packs
from turnout.training.fitting.losses import Target


class RenderedCases:
    """A row is one labelled question of one case. `readouts` and `targets` have an entry for each row."""

    def __init__(self, cases: Sequence[Case], format: Renderer, vocabulary: Vocabulary) -> None:
        self.cases = cases
        self.readouts: list[Readout] = []
        self.targets: list[Target] = []
        self._rows_by_case: list[range] = []
        for case in cases:
            first_row = len(self.targets)
            asked = as_asked(case, format)
            readouts = dict(zip(asked.questions, render_case(asked, format, vocabulary), strict=True))
            for name, truth in truths(case).items():
                self.readouts.append(readouts[name])
                self.targets.append(Target.of(case.questions[name], truth, case.weight))
            self._rows_by_case.append(range(first_row, len(self.targets)))
        self.packs = make_packs(cases, [self.segments_of(rows) for rows in self._rows_by_case])

    def segments_of(self, rows: Sequence[int]) -> list[Segment]:
        return [segment for row in rows for segment in self.readouts[row].segments]

    def rows_of(self, cases: Sequence[int]) -> list[int]:
        return [row for case in cases for row in self._rows_by_case[case]]


def as_asked(case: Case, format: Renderer) -> Case:
    """Questions with no label are left out, unless they sway the others. Then the prompt must be a live request's."""
    return case if format.questions_interact else labelled_part(case)


def render_case(case: Case, format: Renderer, vocabulary: Vocabulary) -> list[Readout]:
    try:
        readouts, _ = render(format, case, vocabulary.max_tokens)
    except TurnoutError as error:
        raise TurnoutError(f"Case {case.id!r}: {error}") from None
    return readouts
