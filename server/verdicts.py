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

    @property
    def cleared(self) -> bool:
        return self.reason in CLEARED


def verdicts_of(
    questions: Mapping[str, Question], answers: Mapping[str, Answer], opinions: Mapping[str, Answer]
) -> dict[str, Verdict]:
    verdicts = {}
    for name, question in questions.items():
        ours, theirs = answers.get(name), opinions.get(name)
        verdicts[name] = Verdict(
            reason=reason_of(ours),
            ours=question.top_in(ours) if ours else None,
            theirs=question.top_in(theirs) if theirs else None,
        )
    return verdicts


def reason_of(answer: Answer | None) -> str:
    if answer is None:
        return Reason.NO_LOCAL_ANSWER.value
    if "x_accept" not in answer:
        return Reason.NOT_CALIBRATED.value
    return ACCEPTED if answer["x_accept"] else answer.get("x_reason", NOT_ACCEPTED)
