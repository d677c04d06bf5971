"""The true outcomes of a recorded request, as a caller reports them later."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from turnout.heads.cases import Label
from turnout.heads.errors import BadRequest
from turnout.heads.masking.requests import find_masked_name
from turnout.heads.questions import FIRST_BAD_ITEM_ONLY, Request, Schema


class Feedback(Schema):
    request_id: str = Field(description="The reply's x-request-id header, or the `id` in its body.")
    labels: Annotated[dict[str, Label], FIRST_BAD_ITEM_ONLY] = Field(
        min_length=1, description="By question, as in a case."
    )


def recorded_outcomes(request: Request, labels: Mapping[str, Label]) -> dict[str, str | None]:
    """Feedback has the caller's names for questions and options, and the recorded request has them masked."""
    outcomes = {}
    for name, label in labels.items():
        if (recorded_name := find_masked_name(name, request.questions)) is None:
            raise BadRequest(f"labels: that request has no question named {name[:80]!r}.")
        question = request.questions[recorded_name]
        outcome = question.outcome_of(label)
        if outcome is None and question.has_options and isinstance(label, str):
            outcome = find_masked_name(label, question.outcomes)
        says_none_is_right = label is None and question.has_options
        if outcome is None and not says_none_is_right:
            what = "one of the outcomes of" if question.labels_are_outcomes else f"{question.describe_labels()}, for"
            raise BadRequest(f"labels: {str(label)[:80]!r} is not {what} {name[:80]!r}.")
        outcomes[recorded_name] = outcome
    return outcomes
