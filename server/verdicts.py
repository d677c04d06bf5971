"""What became of each question of a request: whether we accepted our answer, and whether the upstream's differs."""

from collections.abc import Mapping
from dataclasses import dataclass

from turnout.heads.calibration.calibrator import Reason
from turnout.heads.questions import Answer, Question

# A verdict's `reason` is an `x_reason`, or else one of these.
ACCEPTED = "accepted"
NOT_ACCEPTED = "not_accepted"  # Turnout 0.2.0 recorded no reasons.

# Answers that cleared their threshold. A promise is about these, whether or not the question is suspended.
CLEARED = (ACCEPTED, Reason.PROMISE_BROKEN.value)


@dataclass(frozen=True)
class Verdict:
    reason: str
    ours: str | None  # The top outcome. None if there is no answer.
    theirs: str | None
    are_near: bool = False  # Whether the two count as the same answer. Boxes need not be equal for that.

    @property
    def agree(self) -> bool:
        return self.are_near or self.ours == self.theirs

    @property
    def cleared(self) -> bool:
        return self.reason in CLEARED


def verdicts_of(
    questions: Mapping[str, Question], answers: Mapping[str, Answer], opinions: Mapping[str, Answer]
) -> dict[str, Verdict]:
    verdicts = {}
    for name, question in questions.items():
        ours, theirs = answers.get(name), opinions.get(name)
        our_top, their_top = (question.top_in(answer) if answer else None for answer in (ours, theirs))
        are_near = their_top is not None and question.agree(our_top, their_top)
        verdicts[name] = Verdict(reason_of(ours), our_top, their_top, are_near)
    return verdicts


def reason_of(answer: Answer | None) -> str:
    if answer is None:
        return Reason.NO_LOCAL_ANSWER.value
    if "x_accept" not in answer:
        return Reason.NOT_CALIBRATED.value
    return ACCEPTED if answer["x_accept"] else answer.get("x_reason", NOT_ACCEPTED)
