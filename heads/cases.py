"""A case: a request, with what is known of its right answers."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from turnout.heads.questions import LabelValue, Request, Schema


def _whole(value: object) -> object:
    """pandas and spreadsheets write 2 as 2.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Label = Annotated[LabelValue, BeforeValidator(_whole)]
Chance = Annotated[float, Field(gt=0, le=1)]


class AgentStateSettings(Schema):
    """What shapes an agent's state and its questions, apart from masking. The names are `StateOptions`'."""

    state_version: int = Field(ge=1)  # Of the layout, the questions' wording and the built-in rule for failed calls.
    state_tokens: int = Field(ge=1)
    error_pattern: str | None = None  # None is the built-in rule.


class ImportSettings(Schema):
    """How `turnout import` built a case's state. A decider builds its live states the same way."""

    mask_secrets: bool = False
    agent_state: AgentStateSettings | None = None  # None unless the state was built from an agent's messages.
    text_columns: list[str] | None = None  # Of a table. Where there are several, they name the state's fields.


class CaseSource(Schema):
    """Where in a trace an agent's step was found."""

    place: str  # The file, and the line or the record in it.
    run: str | None = None  # The run's own id, if the trace has one.
    step: int | None = None  # The index of the step among the run's messages.


class RunOutcome(Schema):
    """How an agent's run ended, as far as its trace says. No state ever holds any of it."""

    succeeded: bool | None = None
    reward: float | None = None
    exit_status: str | None = None
    scores: dict[str, float] = Field(default_factory=dict)


class Case(Request):
    id: Annotated[str | int, BeforeValidator(_whole)]
    labels: dict[str, Label] = Field(default_factory=dict)
    soft_labels: dict[str, dict[str, Annotated[float, Field(ge=0)]]] = Field(default_factory=dict)
    group: Annotated[str | int | None, BeforeValidator(_whole)] = None
    tags: list[str] = Field(default_factory=list)
    weight: float = Field(default=1.0, ge=0)
    # By question: the chance that a request like this one got a label at all, where that is under 1, as in an audit.
    chances: dict[str, Chance] = Field(default_factory=dict)
    # By question: what the upstream answered, where the true outcome is known as well.
    opinions: dict[str, Label] = Field(default_factory=dict)
    opinion_chances: dict[str, Chance] = Field(default_factory=dict)  # As `chances`, for `opinions`.
    imported_with: ImportSettings | None = None
    imported_from: CaseSource | None = None
    run_outcome: RunOutcome | None = None
